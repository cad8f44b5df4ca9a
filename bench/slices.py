"""A long Attend's effect on other calls: how long a short Encode waits beside it, how soon its
ranks are free once it is cancelled, and what slicing it costs."""

import argparse
import contextlib
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ml_dtypes
import numpy as np

import ringattn
from common import BERT_BASE, check, in_turn, run, serving

HEAD_SIZE = 128
MOST_WAIT_MS, MOST_CANCEL_MS, MOST_COST = 100, 250, 0.02


def short_call_ms(client: ringattn.Client) -> float:
    start = time.perf_counter()
    client.encode([list(range(1000, 1016))])
    return (time.perf_counter() - start) * 1e3


def cost(client: ringattn.Client, job: dict[str, Any], rounds: int) -> float:
    """Against `bench attend`, which is not sliced. It gives the job's seconds."""
    tokens, heads, size = job["tensors"]["q"].shape
    shape = {"tokens": tokens, "heads": heads, "head_size": size}
    whole, sliced = in_turn(
        [
            lambda: client._channel.bench(attend=shape, seconds=0.01).ms,
            lambda: client.attend(**job).report.timings.compute_ms,
        ],
        rounds,
    )
    figures = f"whole {whole:.0f} ms, in slices {sliced:.0f} ms, or {sliced / whole - 1:+.1%}"
    check(sliced / whole - 1 < MOST_COST, figures)
    return sliced / 1e3


def waits(client: ringattn.Client, job: dict[str, Any], rounds: int) -> None:
    alone = statistics.median(short_call_ms(client) for _ in range(20))
    times = []
    with ThreadPoolExecutor(1) as pool:
        for _ in range(rounds):
            running = pool.submit(client.attend, **job)
            while not running.done():
                times.append(short_call_ms(client))
                time.sleep(0.02)
            running.result()
    median, tail = np.percentile(times, [50, 99])
    check(
        tail <= MOST_WAIT_MS,
        f"a short Encode takes {alone:.0f} ms alone. Beside the job, {len(times)} took "
        f"{median:.0f} ms at the median and {tail:.0f} at the 99th percentile",
    )


def cancels(client: ringattn.Client, job: dict[str, Any], seconds: float) -> None:
    times = []
    for share in (0.3, 0.4, 0.5, 0.6, 0.7):
        with contextlib.suppress(ringattn.Error):
            client.attend(**job, timeout=share * seconds)
        start = time.perf_counter()
        while client.status().running_jobs:  # It runs until all its ranks have stopped.
            time.sleep(0.002)
        times.append((time.perf_counter() - start) * 1e3)
    figures = f"its ranks stop {min(times):.0f} to {max(times):.0f} ms after its deadline"
    check(max(times) <= MOST_CANCEL_MS, figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=1 << 20)
    parser.add_argument("--heads", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rows = ringattn.shared_array((options.tokens, options.heads, HEAD_SIZE), ml_dtypes.bfloat16)
    rows[:] = np.random.default_rng(0).standard_normal(rows.shape, np.float32)
    job = {
        "tensors": dict.fromkeys("qkv", rows),
        "execution": ringattn.Execution(cp_size=options.ranks),
    }
    launch = {"ranks": options.ranks, "device": options.device}
    with serving(model=BERT_BASE, random_weights=True, **launch) as client:
        seconds = cost(client, job, options.rounds)
        waits(client, job, options.rounds)
        cancels(client, job, seconds)


if __name__ == "__main__":
    run(main)
