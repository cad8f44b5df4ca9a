"""Times streamed weights against resident ones, and a million tokens, on random weights and ids."""

import argparse
import contextlib
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import ringattn
from common import serving, with_peak_memory

SHAPES = Path(__file__).parent / "shapes"
LEAST_SHARE_OF_RESIDENT_SPEED = 0.95
GIB = 2**30


@contextlib.contextmanager
def serve(folder: Path, budgets: list[str | None]) -> Iterator[list[ringattn.Client]]:
    """A service of one rank for each budget."""
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as threads:

        def start(budget: str | None) -> ringattn.Client:
            service = serving(
                model=folder, ranks=1, random_weights=True, memory_budget=budget, restart=False
            )
            return stack.enter_context(service)

        yield list(threads.map(start, budgets))


def random_ids(client: ringattn.Client, tokens: int) -> list[list[int]]:
    return [np.random.default_rng(0).integers(client.model().vocab_size, size=tokens).tolist()]


def compare_streaming(
    resident: ringattn.Client, streamed: ringattn.Client, lengths: list[int], rounds: int
) -> None:
    """The two take turns, and each first runs once untimed. The first length has the target."""
    rank = streamed.status().ranks[0]
    print(
        f"{rank.device_name}, a budget of {rank.memory_budget_bytes / GIB:.1f} GiB: "
        f"{rank.resident_weight_bytes / GIB:.2f} GiB resident, "
        f"{rank.streamed_weight_bytes / GIB:.2f} streamed, and "
        f"{rank.streamed_bytes_per_pass / GIB:.2f} copied a pass "
        f"at {rank.streamed_bytes_per_second / 1e9:.1f} GB/s\n\n"
        "| Tokens | Resident, ms | Streamed, ms | Share of resident speed | Range | Target |\n"
        "| ---: | ---: | ---: | ---: | --- | --- |"
    )
    for tokens in lengths:
        ids = random_ids(resident, tokens)
        times: dict[ringattn.Client, list[float]] = {resident: [], streamed: []}
        want, got = (client.encode(ids, pooling="mean").values for client in times)
        if not np.array_equal(got, want):
            raise SystemExit(f"streamed weights give other bits for {tokens:,} tokens")
        for turn in range(rounds):
            for client in reversed(times) if turn % 2 else times:
                times[client].append(client.encode(ids, pooling="mean").report.timings.total_ms)
        shares = np.divide(times[resident], times[streamed])
        share = float(np.median(shares))
        missed = ", missed" if share < LEAST_SHARE_OF_RESIDENT_SPEED else ""
        target = f"{LEAST_SHARE_OF_RESIDENT_SPEED}{missed}" if tokens == lengths[0] else ""
        medians = " | ".join(f"{statistics.median(each):,.1f}" for each in times.values())
        spread = f"{shares.min():.3f}-{shares.max():.3f}"
        print(f"| {tokens:,} | {medians} | {share:.3f} | {spread} | {target} |", flush=True)


def time_one_call(
    client: ringattn.Client, name: str, call: Callable[[], tuple[np.ndarray, ringattn.Report]]
) -> None:
    (values, report), peak = with_peak_memory(client, call)
    if not np.isfinite(values).all():
        raise SystemExit(f"{name} gave values that are not finite")
    print(
        f"{name}: {report.timings.total_ms / 1e3:.1f} s on the {report.kernel} kernel, "
        f"{peak / GIB:.2f} GiB at the peak, {values.size:,} values with a mean of "
        f"{values.mean():.4f}",
        flush=True,
    )


def encode_and_score(client: ringattn.Client, tokens: int) -> None:
    ids, rank = random_ids(client, tokens), client.status().ranks[0]
    print(f"{rank.device_name}, {tokens:,} tokens, {rank.memory_used_bytes / GIB:.2f} GiB at rest")

    def encode() -> tuple[np.ndarray, ringattn.Report]:
        result = client.encode(ids, pooling="mean")
        return result.values, result.report

    def score() -> tuple[np.ndarray, ringattn.Report]:
        result = client.score(ids)
        return result.logprobs, result.report

    time_one_call(client, "score", score)
    time_one_call(client, "encode", encode)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cases = parser.add_subparsers(dest="case", required=True)
    streaming = cases.add_parser(
        "streaming", help="a budget below the weights, against the default"
    )
    streaming.add_argument("--model", type=Path, default=SHAPES / "qwen3-8b")
    streaming.add_argument("--memory-budget", default="8GiB")
    streaming.add_argument("--tokens", type=int, nargs="+", default=[32768, 8192, 512])
    streaming.add_argument("--rounds", type=int, default=4)
    million = cases.add_parser("million", help="encodes and scores one sequence, once each")
    million.add_argument("--model", type=Path, default=SHAPES / "genos-1.2b")
    million.add_argument("--tokens", type=int, default=1 << 20)
    options = parser.parse_args()
    if options.case == "streaming":
        with serve(options.model, [None, options.memory_budget]) as (resident, streamed):
            compare_streaming(resident, streamed, options.tokens, options.rounds)
    else:
        with serve(options.model, [None]) as (client,):
            encode_and_score(client, options.tokens)


if __name__ == "__main__":
    main()
