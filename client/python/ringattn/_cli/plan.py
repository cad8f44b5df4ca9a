"""`ringattn plan`."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Option

from .._errors import InvalidInputError
from . import console, options, shape

if TYPE_CHECKING:
    from ..internal.bench_pb2 import PlanResult, StreamingCost

# Assumptions: the kernel rates suit an H100, and the links are NVLink 4 and 400 Gb/s, derated.
_ASSUMED = {
    "flops": 650e12,
    "f32_flops": 15e12,
    "node_bytes": 350e9,
    "network_bytes": 45e9,
    "latency_seconds": 20e-6,
}


def _scaled(flag: str, value: float | None, unit: float) -> float | None:
    if value is None:
        return None
    if not 1e-6 <= value <= 1e9:
        raise InvalidInputError(f"{flag} is {value:g}, and must be from 1e-6 to 1e9")
    return value * unit


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print()
    for name, *cells in rows:
        print(name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="  ")


def _print_streaming(cost: "StreamingCost") -> None:
    print(
        f"\nThe model streams {console.size(cost.bytes)} of weights a pass, which takes "
        f"{cost.copy_ms:,.3f} ms at {cost.bytes_per_second / 1e9:.3g} GB/s."
    )
    if cost.compute_ms:
        print(
            f"Its arithmetic for this sequence takes {cost.compute_ms:,.3f} ms, so streaming adds "
            f"{cost.added_ms:,.3f} ms. It adds nothing from {cost.hidden_from_tokens:,} tokens on."
        )


def _print_plan(result: "PlanResult", f32: bool) -> None:
    choice, rates = result.predictions[0], result.rates
    bits = console.describe_precision(result.precision)
    print(
        f"{choice.strategy} on {console.counted(choice.cp_size, 'rank')}, "
        f"mesh {choice.mesh[0]} x {choice.mesh[1]}{bits}: {choice.ms:,.3f} ms predicted\n"
        f"from {(rates.f32_flops if f32 else rates.flops) / 1e12:.3g} TFLOP/s a rank, "
        f"{rates.node_bytes / 1e9:.3g} GB/s within a node, "
        f"{rates.network_bytes / 1e9:.3g} GB/s between nodes "
        f"and {rates.latency_seconds * 1e6:.0f} us an exchange"
    )
    steps = [
        (s.name, f"{s.bytes:,}", *(f"{ms:,.3f}" for ms in (s.transfer_ms, s.compute_ms, s.ms)))
        for s in choice.steps
    ]
    _print_table([("step", "bytes", "transfer ms", "kernel ms", "ms"), *steps])
    others = [
        (p.strategy, str(p.cp_size), "{} x {}".format(*p.mesh), f"{p.ms:,.3f}", f"{p.tflops:,.1f}")
        for p in sorted(result.predictions, key=lambda p: p.cp_size)
    ]
    _print_table([("compared", "ranks", "mesh", "ms", "TFLOP/s"), *others])
    if result.HasField("streaming"):
        _print_streaming(result.streaming)


def _as_json(result: "PlanResult") -> str:
    choice, *others = (
        {
            **{name: getattr(p, name) for name in ("cp_size", "strategy", "ms", "tflops")},
            "mesh": list(p.mesh),
        }
        for p in result.predictions
    )
    fields = ("name", "bytes", "transfer_ms", "compute_ms", "ms")
    steps = [{name: getattr(s, name) for name in fields} for s in result.predictions[0].steps]
    rates = {name: getattr(result.rates, name) for name in _ASSUMED}
    choice |= {"precision": result.precision, "notes": list(result.notes)}
    if result.HasField("streaming"):
        names = result.streaming.DESCRIPTOR.fields_by_name
        choice["streaming"] = {name: getattr(result.streaming, name) for name in names}
    return json.dumps({**choice, "steps": steps, "rates": rates, "alternatives": others})


def plan(
    *,
    sequence: shape.Sequence,
    strategy: options.Strategy = "auto",
    sage: options.Sage = None,
    cp_size: options.CpSize = None,
    nodes: Annotated[int | None, Option(min=1, metavar="N", help="By default 1.")] = None,
    gpus_per_node: Annotated[int | None, Option(min=1, metavar="N", help="By default 8.")] = None,
    tflops: Annotated[float | None, Option(metavar="X", help="One GPU's attention rate.")] = None,
    node_gb_s: Annotated[
        float | None, Option(metavar="X", help="GB/s that a GPU sends within its node.")
    ] = None,
    network_gb_s: Annotated[
        float | None, Option(metavar="X", help="GB/s that a GPU sends to another node.")
    ] = None,
    latency_us: Annotated[float | None, Option(metavar="X", help="Of one exchange.")] = None,
    as_json: options.Json = False,
    server: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Use this service's ranks and measured rates.")
    ] = None,
    credentials: options.Credentials,
) -> None:
    """Show how attention would be spread over a cluster, and predict its time.

    It needs no GPU. Without --server, rates that are not given are an H100 node's.
    """
    from .._sdk.messages import build, to_execution
    from .._sdk.rpc import BENCH
    from ..internal import bench_pb2, rates_pb2

    given = {
        "f32_flops" if sequence.dtype == "f32" else "flops": _scaled("--tflops", tflops, 1e12),
        "node_bytes": _scaled("--node-gb-s", node_gb_s, 1e9),
        "network_bytes": _scaled("--network-gb-s", network_gb_s, 1e9),
        "latency_seconds": _scaled("--latency-us", latency_us, 1e-6),
    }
    rates = {} if server else dict(_ASSUMED)
    rates.update({name: value for name, value in given.items() if value is not None})
    imagined = server is None or nodes is not None or gpus_per_node is not None
    request = build(
        bench_pb2.PlanRequest,
        job=sequence.describe(),
        execution=to_execution(options.Execution(cp_size, strategy, "auto", sage).read()),
        nodes=(nodes or 1) if imagined else None,
        ranks_per_node=(gpus_per_node or 8) if imagined else None,
        rates=build(rates_pb2.Rates, **rates),
    )
    service = options.Service(
        **vars(credentials), server=server, device="auto" if server else "cpu"
    )
    with service.connect() as client:
        result = client._channel.call(f"{BENCH}/Plan", request, bench_pb2.PlanResult, None)
    console.print_notes(result.notes)
    if as_json:
        print(_as_json(result))
    else:
        _print_plan(result, sequence.dtype == "f32")
