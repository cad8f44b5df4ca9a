"""Times whole encoders on random weights and ids, in turn with transformers or with our default."""

import argparse
import contextlib
import importlib
import json
import multiprocessing
import re
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import ringattn
from common import serving
from ringattn._types import Device, DType, Quantize

ROOT = Path(__file__).parents[1]
PEERS = {
    "eager": "transformers, eager",
    "compiled": "transformers, compiled",
    "graph": "transformers, compiled, in a CUDA graph",
    "default": "our default",
}
LEAST_MEDIAN_COSINE = 0.995


@dataclass(frozen=True)
class Model:
    shape: str
    dtype: DType = "bf16"
    quantize: Quantize | None = None
    batch_invariant: bool = False

    def __str__(self) -> str:
        invariant = ", batch-invariant" if self.batch_invariant else ""
        return f"{self.shape}, {self.quantize or self.dtype}{invariant}"


@dataclass(frozen=True)
class Case:
    model: Model
    batch: int
    tokens: int
    peer: str = "graph"
    target: float | None = None


BERT, QWEN3 = Model("bert-base"), Model("qwen3-0.6b")
TARGETS = {
    "bert-16": Case(BERT, 1, 16, target=1.05),
    "bert-512": Case(BERT, 1, 512, target=1.05),
    "bert-8": Case(BERT, 8, 512, target=1.1),
    "bert": Case(BERT, 64, 512, target=1.15),
    "qwen3-32": Case(QWEN3, 1, 32, target=1.05),
    "qwen3-short": Case(QWEN3, 32, 512, target=1.1),
    "fp8": Case(Model("qwen3-8b", quantize="fp8"), 32, 512, "default", 1.45),
    "invariant": Case(replace(QWEN3, batch_invariant=True), 32, 512, "default", 0.85),
}
CASES = TARGETS | {
    "qwen3-long": Case(QWEN3, 1, 32768),
    "qwen3-fp8": Case(replace(QWEN3, quantize="fp8"), 32, 512, "default"),
    "bert-f16": Case(replace(BERT, dtype="f16"), 64, 512),
    "modernbert": Case(Model("modernbert-base"), 4, 8192, "compiled"),
    "genos": Case(Model("genos-1.2b"), 32, 1024, "eager", 1.3),
    "genos-long": Case(Model("genos-1.2b"), 1, 131072, "eager", 1.2),
}

# Takes the seconds to time for, and gives the median milliseconds of a call.
Contender = Callable[[float], float]


def default_of(model: Model) -> Model:
    return Model(model.shape, model.dtype)


def ours(client: ringattn.Client, case: Case) -> Contender:
    """Makes the call that `ringattn bench encode` makes."""
    job = {"batch": case.batch, "tokens": case.tokens}
    return lambda seconds: client._channel.bench(encode=job, seconds=seconds).ms


def in_peer(function: str, *arguments: object) -> Any:
    """Only the peers' processes import PyTorch."""
    return getattr(importlib.import_module("encoder_peer"), function)(*arguments)


def theirs(process: ProcessPoolExecutor) -> Contender:
    return lambda seconds: float(process.submit(in_peer, "milliseconds", seconds).result())


def start_peers(
    cases: list[Case], shapes: Path, device: Device, stack: contextlib.ExitStack
) -> dict[Case, tuple[ProcessPoolExecutor, Future[Any]]]:
    """A process for each case, since compiling takes far longer than timing."""
    peers = {}
    for case in cases:
        if case.peer != "default":
            process = stack.enter_context(
                ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            )
            job = (shapes / case.model.shape, case.batch, case.tokens, case.model.dtype)
            peers[case] = process, process.submit(in_peer, "prepare", *job, case.peer, device)
    return peers


def start_services(
    cases: list[Case], shapes: Path, device: Device, stack: contextlib.ExitStack
) -> dict[Model, ringattn.Client]:
    models = {case.model for case in cases}
    models |= {default_of(case.model) for case in cases if case.peer == "default"}

    def start(model: Model) -> ringattn.Client:
        flags = {name: value for name, value in vars(model).items() if name != "shape"}
        flags |= {"model": shapes / model.shape, "ranks": 1, "device": device}
        return stack.enter_context(serving(**flags, random_weights=True))

    with ThreadPoolExecutor() as threads:
        return dict(zip(models, threads.map(start, models), strict=True))


def compare(first: Contender, second: Contender, rounds: int, seconds: float) -> list[list[float]]:
    times: list[list[float]] = [[], []]
    turns = list(zip(times, (first, second), strict=True))
    for _ in range(rounds):
        for results, contender in turns:
            results.append(contender(seconds))
        turns.reverse()  # Whoever goes second meets a warmer card.
    return times


def verdict(value: float, target: float | None) -> str:
    return "" if target is None else f"{target}{'' if value >= target else ', missed'}"


def row(case: Case, our_ms: list[float], their_ms: list[float]) -> str:
    ratios = [other / own for own, other in zip(our_ms, their_ms, strict=True)]
    ratio = statistics.median(ratios)
    cells = (
        f"{case.model}, {case.batch} x {case.tokens:,}",
        f"{statistics.median(our_ms):.3f}",
        PEERS[case.peer],
        f"{statistics.median(their_ms):.3f}",
        f"{ratio:.3f}",
        f"{min(ratios):.2f}-{max(ratios):.2f}",
        verdict(ratio, case.target),
    )
    return f"| {' | '.join(cells)} |"


def print_cosines(checkpoint: str, device: Device) -> None:
    """Of FP8's embeddings with f32's, for the paragraphs of the docs and their sentences."""
    pages = [page.read_text() for page in sorted((ROOT / "docs").glob("*.md"))]
    paragraphs = [" ".join(part.split()) for page in pages for part in page.split("\n\n")]
    paragraphs = [paragraph for paragraph in paragraphs if paragraph[:1].isalpha()]
    texts = sorted({*paragraphs, *(s for p in paragraphs for s in re.split(r"(?<=\.) ", p))})

    def embed(settings: dict[str, Any]) -> ringattn.EncodeResult:
        with serving(model=checkpoint, ranks=1, device=device, **settings) as client:
            return client.encode(texts, truncate=True)

    with ThreadPoolExecutor() as threads:
        exact, rounded = threads.map(embed, [{"dtype": "f32"}, {"quantize": "fp8"}])
    want, got = (r.values / np.linalg.norm(r.values, axis=1)[:, None] for r in (exact, rounded))
    cosines = np.sum(want * got, axis=1)
    median = float(np.median(cosines))
    print(
        f"\n{len(texts)} texts in {rounded.report.weights}: the cosine with f32 is {median:.5f} at "
        f"the median (target {verdict(median, LEAST_MEDIAN_COSINE)}), "
        f"and {cosines.min():.5f} at worst"
    )


def cut_down(cases: list[Case], shapes: Path) -> list[Case]:
    """Writes tiny forms of their shapes."""
    for shape in {case.model.shape for case in cases}:
        config = json.loads((ROOT / "bench/shapes" / shape / "config.json").read_text())
        config |= {"num_hidden_layers": 1, "hidden_size": 384, "intermediate_size": 128}
        (shapes / shape).mkdir()
        (shapes / shape / "config.json").write_text(json.dumps(config))
    return [Case(replace(case.model, dtype="f32"), 1, 64, case.peer) for case in cases]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(TARGETS))
    parser.add_argument(
        "--against", nargs="+", choices=PEERS, help="in place of each case's own peer"
    )
    parser.add_argument("--rounds", type=int, default=3, help="0 only fills the compiler's cache")
    parser.add_argument("--seconds", type=float, default=0.5, help="of timing, in each turn")
    parser.add_argument("--cosine", metavar="MODEL", help="also compare its FP8 with its f32")
    parser.add_argument("--cpu", action="store_true", help="try the script on tiny cuts, in f32")
    options = parser.parse_args()
    device: Device = "cpu" if options.cpu else "cuda"
    cases = [
        case if peer == case.peer else replace(case, peer=peer, target=None)
        for case in map(CASES.__getitem__, options.cases)
        for peer in options.against or [case.peer]
    ]
    if any(case.peer == "graph" and "modernbert" in case.model.shape for case in cases):
        parser.error("ModernBERT's windows need the masks that the peer's graph leaves out")

    with contextlib.ExitStack() as stack:
        shapes = ROOT / "bench/shapes"
        if options.cpu:
            shapes = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            cases = list(dict.fromkeys(cut_down(cases, shapes)))
        timed = cases if options.rounds > 0 else []
        peers = start_peers(cases, shapes, device, stack)
        services = start_services(timed, shapes, device, stack)
        print(*{prepared.result() for _, prepared in peers.values()}, flush=True)
        if timed:
            print("\n| Case | ringattn, ms | Peer | Its ms | Speed-up | Range | Target |")
            print("| --- | ---: | --- | ---: | ---: | --- | --- |", flush=True)
        for case in timed:
            own = ours(services[case.model], case)
            peer = (
                theirs(peers[case][0])
                if case in peers
                else ours(services[default_of(case.model)], case)
            )
            print(row(case, *compare(own, peer, options.rounds, options.seconds)), flush=True)
    if options.cosine:
        print_cosines(options.cosine, device)


if __name__ == "__main__":
    main()
