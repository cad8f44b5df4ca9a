"""Times whole encoders in turn with transformers, eager and compiled, on random weights and ids."""

import argparse
import contextlib
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModel

import ringattn
from ringattn._sdk.rpc import Channel
from ringattn._types import Device, DType
from ringattn.internal import bench_pb2

SHAPES = Path(__file__).parent / "shapes"
TORCH_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# Both as in the service's own timing.
WARM_UP_SECONDS = 0.3
MIN_CALLS = 3


@dataclass(frozen=True)
class Case:
    shape: str
    batch: int
    tokens: int
    dtype: DType = "bf16"
    target: float | None = None  # Against eager transformers.


CASES = {
    "qwen3-long": Case("qwen3-0.6b", 1, 32768, target=1.4),
    "bert": Case("bert-base", 64, 512, target=1.2),
    "bert-f16": Case("bert-base", 64, 512, "f16"),
    "qwen3-short": Case("qwen3-0.6b", 64, 512),
    "modernbert": Case("modernbert-base", 4, 8192),
}

# Takes the seconds to time for, and gives the median milliseconds of a call.
Contender = Callable[[float], float]


@contextlib.contextmanager
def ours(folder: str, case: Case, device: Device) -> Iterator[Contender]:
    """Makes the call that `ringattn bench encode` makes."""
    job = bench_pb2.EncodeBench(batch=case.batch, tokens=case.tokens)
    with (
        ringattn.LocalService(
            model=folder, ranks=1, device=device, dtype=case.dtype, random_weights=True
        ) as service,
        contextlib.closing(Channel(service.address, None)) as channel,
    ):

        def milliseconds(seconds: float) -> float:
            request = bench_pb2.BenchRequest(encode=job, seconds=seconds)
            method = "/ringattn.internal.Bench/Run"
            return float(channel.call(method, request, bench_pb2.BenchResult, None).ms)

        yield milliseconds


def theirs(folder: str, case: Case, device: Device, *, compiled: bool) -> Contender:
    config = AutoConfig.from_pretrained(folder)
    with torch.device(device):
        dtype = TORCH_TYPES[case.dtype]
        model = AutoModel.from_config(config, dtype=dtype, attn_implementation="sdpa").eval()
        ids = torch.randint(config.vocab_size, (case.batch, case.tokens))
    if compiled:  # Layer by layer, so that alike layers compile once.
        torch.compiler.reset()
        for layer in next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList)):
            layer.compile(dynamic=False)

    def call() -> None:
        with torch.no_grad():
            model(input_ids=ids).last_hidden_state.mean(dim=1).cpu()

    def median_ms(seconds: float) -> float:
        marks = [time.perf_counter()]
        while len(marks) <= MIN_CALLS or marks[-1] - marks[0] < seconds:
            call()
            marks.append(time.perf_counter())
        return 1e3 * statistics.median(end - start for start, end in itertools.pairwise(marks))

    def milliseconds(seconds: float) -> float:
        median_ms(WARM_UP_SECONDS)
        return median_ms(seconds)

    return milliseconds


def compare(first: Contender, second: Contender, rounds: int, seconds: float) -> list[list[float]]:
    times: list[list[float]] = [[], []]
    turns = list(zip(times, (first, second), strict=True))
    for _ in range(rounds):
        for results, contender in turns:
            results.append(contender(seconds))
        turns.reverse()  # Whoever goes second meets a warmer card.
    return times


def row(case: Case, against: str, our_ms: list[float], their_ms: list[float]) -> str:
    ratios = [other / own for own, other in zip(our_ms, their_ms, strict=True)]
    ratio = statistics.median(ratios)
    target = case.target if against == "eager" else None
    cells = (
        f"{case.shape}, {case.batch} x {case.tokens:,}, {case.dtype}",
        f"{statistics.median(our_ms):.2f}",
        against,
        f"{statistics.median(their_ms):.2f}",
        f"{ratio:.3f}",
        f"{min(ratios):.2f}-{max(ratios):.2f}",
        "" if target is None else f"{target}{'' if ratio >= target else ', missed'}",
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    baselines = ["eager", "compiled"]
    parser.add_argument("--against", nargs="+", choices=baselines, default=baselines)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.5, help="of timing, in each turn")
    parser.add_argument("--cpu", action="store_true", help="try the script on tiny cuts, in f32")
    options = parser.parse_args()
    if not (options.cpu or torch.cuda.is_available()):
        parser.error("there is no GPU: --cpu tries the script without one")
    device: Device = "cpu" if options.cpu else "cuda"

    print("CPU" if options.cpu else torch.cuda.get_device_name(), "PyTorch", torch.__version__)
    print("\n| Case | ringattn, ms | transformers | Its ms | Speed-up | Range | Target |")
    print("| --- | ---: | --- | ---: | ---: | --- | --- |", flush=True)
    for name in options.cases:
        case = CASES[name]
        config = json.loads((SHAPES / case.shape / "config.json").read_text())
        if options.cpu:
            case = replace(case, batch=1, tokens=64, dtype="f32", target=None)
            config["num_hidden_layers"] = 2
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            with ours(folder, case, device) as own:
                for against in options.against:
                    other = theirs(folder, case, device, compiled=against == "compiled")
                    times = compare(own, other, options.rounds, options.seconds)
                    print(row(case, against, *times), flush=True)


if __name__ == "__main__":
    main()
