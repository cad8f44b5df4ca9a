"""What a call through the SDK adds to the ranks' own time, from one caller on an idle service."""

import argparse
import contextlib
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import ringattn
from ringattn.internal import bench_pb2

BERT_BASE = Path(__file__).parent / "shapes" / "bert-base"
ONE_LAYER = {
    "model_type": "bert",
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "num_attention_heads": 2,
    "intermediate_size": 64,
    "vocab_size": 128,
}
MOST_ADDED_MS = {(1, 16): 2.0, (1, 512): 2.0, (64, 512): 5.0}  # By texts and tokens.
MOST_STATUS_CALLS = 3.0


def median_ms(call: Callable[[], object], seconds: float) -> float:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < 3:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def in_turn(timers: list[Callable[[], float]], rounds: int) -> list[float]:
    """The median of each, after a round that warms up."""
    times = [[timer() for timer in timers] for _ in range(rounds + 1)]
    return [statistics.median(own) for own in zip(*times[1:], strict=True)]


def verdict(figures: str, met: bool) -> bool:
    print(f"{figures}: {'met' if met else 'MISSED'}", flush=True)
    return met


def against_bench(client: ringattn.Client, texts: int, tokens: int, rounds: int) -> bool:
    ids = np.random.default_rng(0).integers(1000, 30000, (texts, tokens)).tolist()
    job = bench_pb2.EncodeBench(batch=texts, tokens=tokens)

    def on_rank() -> float:
        request = bench_pb2.BenchRequest(encode=job, seconds=0.3)
        method = "/ringattn.internal.Bench/Run"
        return float(client._channel.call(method, request, bench_pb2.BenchResult, None).ms)

    rank, sdk = in_turn([on_rank, lambda: median_ms(lambda: client.encode(ids), 0.5)], rounds)
    most = MOST_ADDED_MS[texts, tokens]
    return verdict(
        f"{texts} x {tokens}: bench encode {rank:.2f} ms, the SDK {sdk:.2f} ms, "
        f"which adds {sdk - rank:.2f} (at most {most:g})",
        sdk - rank <= most,
    )


def against_status(client: ringattn.Client, rounds: int) -> bool:
    status, encode = in_turn(
        [
            lambda: median_ms(client.status, 0.3),
            lambda: median_ms(lambda: client.encode([[1, 2, 3, 4]]), 0.3),
        ],
        rounds,
    )
    return verdict(
        f"GetStatus {status:.3f} ms, a four-token Encode {encode:.3f} ms, "
        f"which is {encode / status:.2f} times (under {MOST_STATUS_CALLS:g})",
        encode / status < MOST_STATUS_CALLS,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        model = BERT_BASE
        if options.device == "cpu":
            model = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            (model / "config.json").write_text(json.dumps(ONE_LAYER))
        service = stack.enter_context(
            ringattn.LocalService(
                model=str(model), ranks=1, device=options.device, random_weights=True
            )
        )
        client = stack.enter_context(service.client())
        if options.device == "cpu":
            met = [against_status(client, options.rounds)]
        else:
            met = [against_bench(client, *shape, options.rounds) for shape in MOST_ADDED_MS]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
