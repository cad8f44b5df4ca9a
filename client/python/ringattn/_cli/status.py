"""`ringattn status`."""

import dataclasses
import json
from typing import Annotated

from typer import Option

from .._errors import UnavailableError
from .._types import Rank, Status
from . import console, options


def _describe_streaming(rank: Rank) -> str:
    streamed, per_pass = rank.streamed_weight_bytes, rank.streamed_bytes_per_pass
    whole = console.size(streamed + rank.resident_weight_bytes)
    text = f"rank {rank.rank} streams {console.size(streamed)} of its {whole} of weights"
    if not per_pass:
        return text
    rate = rank.streamed_bytes_per_second / 1e9
    return f"{text}, and copies {console.size(per_pass)} a pass at {rate:.3g} GB/s"


def _print_table(server: str, service: Status) -> None:
    print(f"service    {server}, version {service.version}")
    print(f"ready      {'yes' if service.ready else 'no'}")
    print(f"model      {console.one_line(service.model or 'none')}")
    if service.model_revision:
        print(f"revision   {service.model_revision}")
    print(f"transport  {service.transport}")
    print(f"jobs       {service.running_jobs} running, {service.queued_jobs} queued")
    print(f"ranks      {len(service.ranks)} of {service.expected_ranks}\n")
    rows = [["RANK", "HOST", "PID", "DEVICE", "MEMORY", "KERNELS"]]
    for rank in service.ranks:
        device = rank.device if rank.device == "cpu" else f"{rank.device} {rank.device_name}"
        memory = f"{rank.memory_used_bytes / 2**30:.1f}/{rank.memory_budget_bytes / 2**30:.1f} GiB"
        kernels = ",".join(rank.kernels)
        rows.append([str(rank.rank), rank.host, str(rank.pid), device, memory, kernels])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    if streaming := [rank for rank in service.ranks if rank.streamed_weight_bytes]:
        print("", *map(_describe_streaming, streaming), sep="\n")
    for warning in service.warnings:
        print(f"\nwarning: {warning}")


def status(
    *,
    server: Annotated[
        str, Option(metavar="HOST:PORT", help="The service to ask.")
    ] = options.DEFAULT_ADDRESS,
    timeout: Annotated[float, options.seconds_option("SECONDS", "How long to wait.")] = 10,
    credentials: options.Credentials,
    as_json: options.Json = False,
) -> None:
    """Show a service's ranks, and exit 0 if it is ready."""
    from .._sdk.client import Client

    with Client(server, **credentials.access(server)) as client:
        service = client.status(timeout=timeout)
    if as_json:
        print(json.dumps(dataclasses.asdict(service)))
    else:
        _print_table(server, service)
    if not service.ready:
        raise UnavailableError(
            f"the service is not ready: {len(service.ranks)} of {service.expected_ranks} ranks live"
        )
