"""`ringattn bench attend` and `ringattn bench encode`."""

import contextlib
import json
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from .._access import Access
from .._errors import InvalidInputError
from .._files.output import write_whole
from .._types import Execution
from . import console, options, shape

_Seconds = Annotated[float, Option(metavar="S", help="How long to keep timing, after a warm-up.")]
_Ranks = Annotated[
    int | None, Option(min=1, metavar="N", help="Ranks to start, all of which work. By default 1.")
]


def is_weightless(model: str | None) -> bool:
    folder = Path(model).expanduser() if model else None
    return folder is not None and folder.is_dir() and not any(folder.glob("*.safetensors"))


def _run(
    address: str,
    access: Access,
    execution: Execution,
    seconds: float,
    as_json: bool,
    **job: object,
) -> list[str]:
    """Prints the result, and returns each rank's trace."""
    from .._sdk.messages import build, from_report, to_execution
    from .._sdk.rpc import Channel
    from ..internal import bench_pb2

    request = build(
        bench_pb2.BenchRequest, execution=to_execution(execution), seconds=seconds, **job
    )
    with contextlib.closing(Channel(address, **access)) as channel, console.progress_bars():
        result = channel.call("/ringattn.internal.Bench/Run", request, bench_pb2.BenchResult, None)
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
    tokens: shape.Tokens,
    heads: shape.Heads,
    head_size: shape.HeadSize,
    kv_heads: shape.KvHeads = None,
    v_head_size: shape.VHeadSize = None,
    dtype: shape.DType = "bf16",
    causal: options.Causal = False,
    window: options.Window = None,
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
    strategy: options.Strategy = "auto",
    kernel: options.Kernel = "auto",
    sage: options.Sage = None,
    cp_size: options.CpSize = None,
    seconds: _Seconds = 1,
    as_json: options.Json = False,
    server: options.Server = None,
    token_file: options.TokenFile = None,
    tls_ca: options.TlsCa = None,
    tls_cert: options.TlsCert = None,
    tls_key: options.TlsKey = None,
    ranks: _Ranks = None,
    device: options.Device = "auto",
    transport: options.Transport = "auto",
) -> None:
    """Time attention on inputs that already lie on the devices."""
    options.check_seconds("--seconds", seconds)
    if ring_rank is not None and ring_share is None:
        raise InvalidInputError("--ring-rank needs --ring-share")
    job = shape.describe(
        *(tokens, heads, head_size, kv_heads, v_head_size, dtype, causal, window),
        bias=bias,
        ring_share=ring_share,
        ring_rank=ring_rank,
        trace=trace is not None,
    )
    access = options.read_access(server, token_file, tls_ca, tls_cert, tls_key)
    execution = options.read_execution(cp_size, strategy, kernel, sage)
    with (
        write_whole(trace) if trace else contextlib.nullcontext() as trace_file,
        options.service_address(
            server, cp_size or 1, ranks=ranks, device=device, transport=transport
        ) as address,
    ):
        traces = _run(address, access, execution, seconds, as_json, attend=job)
        if trace_file:
            events = [event for rank in traces for event in json.loads(rank)["traceEvents"]]
            trace_file.write(json.dumps({"displayTimeUnit": "ms", "traceEvents": events}).encode())


def encode(
    tokens: Annotated[int, Option(min=1, metavar="S", help="The length of each sequence.")],
    batch: Annotated[int, Option(min=1, metavar="B", help="How many sequences.")] = 1,
    strategy: options.Strategy = "auto",
    kernel: options.Kernel = "auto",
    sage: options.Sage = None,
    cp_size: options.CpSize = None,
    seconds: _Seconds = 1,
    as_json: options.Json = False,
    server: options.Server = None,
    token_file: options.TokenFile = None,
    tls_ca: options.TlsCa = None,
    tls_cert: options.TlsCert = None,
    tls_key: options.TlsKey = None,
    model: options.Model = None,
    revision: options.Revision = None,
    ranks: _Ranks = None,
    device: options.Device = "auto",
    transport: options.Transport = "auto",
    dtype: options.ModelDType = None,
    max_tokens: options.MaxTokens = None,
) -> None:
    """Time a model on random token ids.

    A folder with a config.json and no weights gets random ones.
    """
    from .._sdk.messages import build
    from ..internal import bench_pb2

    options.check_seconds("--seconds", seconds)
    if server is None and model is None:
        raise InvalidInputError("give --model to start ranks, or --server to call a service")
    job = build(bench_pb2.EncodeBench, batch=batch, tokens=tokens)
    access = options.read_access(server, token_file, tls_ca, tls_cert, tls_key)
    execution = options.read_execution(cp_size, strategy, kernel, sage)
    with options.service_address(
        server,
        cp_size or 1,
        model=model,
        revision=revision,
        ranks=ranks,
        device=device,
        transport=transport,
        dtype=dtype,
        max_tokens=max_tokens,
        random_weights=server is None and is_weightless(model),
    ) as address:
        _run(address, access, execution, seconds, as_json, encode=job)
