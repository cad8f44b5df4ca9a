"""`ringattn bench attend` and `ringattn bench encode`."""

import contextlib
import json
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from .._errors import InvalidInputError
from .._files.output import write_whole
from . import console, options, shape

_Seconds = Annotated[
    float, options.seconds_option("S", "How long to keep timing, after a warm-up.")
]


def _run(
    service: options.Service,
    execution: options.Execution,
    seconds: float,
    as_json: bool,
    weightless: bool = False,
    **job: Any,
) -> list[str]:
    """Prints the result, and returns each rank's trace."""
    from .._sdk.messages import from_report, to_execution

    how = to_execution(execution.read())
    with (
        service.connect(execution.cp_size or 1, random_weights=weightless) as client,
        console.progress_bars(),
    ):
        result = client._channel.bench(execution=how, seconds=seconds, **job)
    report = from_report(result.report)
    console.print_notes(report.notes)
    if as_json:
        names = ("ms", "min_ms", "max_ms", "calls", "tflops", "error")
        console.print_json(report, **{name: getattr(result, name) for name in names})
    else:
        print(
            f"{result.ms:.3f} ms, the median of {console.counted(result.calls, 'call')} "
            f"({result.min_ms:.3f} to {result.max_ms:.3f})\n"
            f"{result.tflops:.4g} TFLOP/s on {console.describe(report)}\n"
            f"relative error of a sample: {result.error:.1e}"
        )
    return list(result.traces)


def attend(
    *,
    sequence: shape.Sequence,
    bias: Annotated[Literal["t5", "alibi"] | None, Option(help="Add a bias.")] = None,
    ring_share: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Time one rank's part of an N-rank ring, S tokens a rank."),
    ] = None,
    ring_rank: Annotated[
        int | None, Option(min=0, metavar="R", help="Whose part that is. By default rank 0's.")
    ] = None,
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="Write a Perfetto timeline of three more passes.")
    ] = None,
    execution: options.Execution,
    seconds: _Seconds = 1,
    as_json: options.Json = False,
    service: options.Service,
) -> None:
    """Time attention on inputs that already lie on the devices, by default on one rank."""
    if ring_rank is not None and ring_share is None:
        raise InvalidInputError("--ring-rank needs --ring-share")
    job = sequence.describe(
        bias=bias, ring_share=ring_share, ring_rank=ring_rank, trace=trace is not None
    )
    with write_whole(trace) if trace else contextlib.nullcontext() as trace_file:
        traces = _run(service, execution, seconds, as_json, attend=job)
        if trace_file:
            events = [event for rank in traces for event in json.loads(rank)["traceEvents"]]
            trace_file.write(json.dumps({"displayTimeUnit": "ms", "traceEvents": events}).encode())


def encode(
    *,
    tokens: Annotated[int, Option(min=1, metavar="S", help="The length of each sequence.")],
    batch: Annotated[int, Option(min=1, metavar="B", help="How many sequences.")] = 1,
    execution: options.Execution,
    seconds: _Seconds = 1,
    as_json: options.Json = False,
    service: options.ModelService,
) -> None:
    """Time a model on random token ids, by default on one rank.

    A folder with a config.json and no weights gets random ones.
    """
    from .._sdk.messages import build
    from ..internal import bench_pb2

    job = build(bench_pb2.EncodeBench, batch=batch, tokens=tokens)
    _run(service, execution, seconds, as_json, service.is_weightless(), encode=job)
