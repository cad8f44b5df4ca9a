"""`ringattn bench load`."""

import os
from typing import Annotated, Any

from typer import Option

from .._errors import InvalidInputError
from . import console, options


def _describe(part: dict[str, Any]) -> str:
    if part["requests"] == 0:
        return "no request finished"
    return (
        f"{part['tokens_per_second']:,.0f} tokens/s in {part['requests_per_second']:,.1f} "
        f"requests/s, latency {part['p50_ms']:,.1f} ms (p99 {part['p99_ms']:,.1f})"
    )


def load(
    *,
    clients: Annotated[
        int, Option(min=1, metavar="N", help="Connections, each with one request in flight.")
    ] = 256,
    tokens: Annotated[int, Option(min=1, metavar="S", help="The longest text.")] = 512,
    min_tokens: Annotated[int, Option(min=1, metavar="S", help="The shortest text.")] = 1,
    long_tokens: Annotated[
        int | None, Option(min=1, metavar="S", help="Also time one such job, alone and under load.")
    ] = None,
    processes: Annotated[
        int | None,
        Option(
            min=1, metavar="N", help="That hold the clients. By default half the cores, up to 8."
        ),
    ] = None,
    seconds: Annotated[float, options.seconds_option("S", "How long to time each of the two.")] = 4,
    as_json: options.Json = False,
    service: options.ModelService,
) -> None:
    """Compare many clients that send single texts with one call that holds them all.

    A folder with a config.json and no weights gets random ones.
    """
    from .load_generator import measure

    if min_tokens > tokens:
        raise InvalidInputError(f"--min-tokens is {min_tokens}, which is above --tokens, {tokens}")
    with (
        service.open(random_weights=service.is_weightless()) as (address, access),
        console.progress_bars(),
    ):
        report, figures = measure(
            address,
            access,
            clients=clients,
            processes=processes or min(max(len(os.sched_getaffinity(0)) // 2, 1), 8),
            lengths=(min_tokens, tokens),
            long_tokens=long_tokens,
            seconds=seconds,
        )
    if as_json:
        console.print_json(report, **figures)
        return
    print(f"{console.counted(clients, 'client')}: {_describe(figures)}")
    print(f"a batch: {figures['batch_tokens']:,.0f} tokens in {figures['batch_ms']:,.1f} ms")
    print(f"one call: {figures['offline_tokens_per_second']:,.0f} tokens/s")
    print(f"the clients reach {figures['ratio']:.1%} of that")
    print(f"one text on the idle service: {report.timings.total_ms:,.1f} ms")
    print(f"relative error between batches: {figures['error']:.1e}")
    if long := figures.get("long"):
        print(
            f"the long job: {long['alone_ms']:,.0f} ms alone, and {long['ms']:,.0f} ms under load"
        )
        print(f"meanwhile: {_describe(long['meanwhile'])}")
