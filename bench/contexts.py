"""Times a short query against a resident context as it grows, and counts the bytes that move.

With --prefix, it times questions after a model's shared prefix instead.
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import ringattn
from common import serving

Array = NDArray[Any]

QUERIES, HEADS, HEAD_SIZE = 128, 8, 128
SHAPE: dict[str, Any] = {"kv_heads": HEADS, "head_size": HEAD_SIZE, "dtype": "bf16"}
BLOCKS = 64
SAMPLED_ROWS = slice(None, None, 18)
TOLERANCE = 3e-3
# NVIDIA's figures for the SXM cards: dense bf16 operations, and bytes of memory, a second.
PEAKS = {"H100 80GB HBM3": (989e12, 3.35e12), "H200": (989e12, 4.8e12)}

MODEL = Path(__file__).parent / "shapes/qwen3-0.6b"
QUESTIONS, QUESTION_TOKENS = 32, 64
# The most that the questions may cost, beside the prefix alone.
TARGETS = {"computed": 1.5, "found": 0.4}


def loopback_bytes() -> int:
    """All that this host's processes have sent each other over TCP."""
    for line in Path("/proc/net/dev").read_text().splitlines():
        name, _, counters = line.partition(":")
        if name.strip() == "lo":
            return int(counters.split()[0])
    return 0


def sample_error(q: Array, k: Array, v: Array, blocks: int, out: Array) -> float:
    """Against float64. Block i is `k` and `v` with their channels rolled by i."""
    q, k, v = (x.astype(np.float64).transpose(1, 0, 2) for x in (q[SAMPLED_ROWS], k, v))
    sums, totals = np.zeros(q.shape), np.zeros((*q.shape[:2], 1))
    for block in range(blocks):
        weights = np.exp(np.roll(q, -block, 2) @ k.transpose(0, 2, 1) / HEAD_SIZE**0.5)
        sums += np.roll(weights @ v, block, 2)
        totals += weights.sum(2, keepdims=True)
    expected = (sums / totals).transpose(1, 0, 2)
    difference = out[SAMPLED_ROWS].astype(np.float64) - expected
    return float(np.linalg.norm(difference) / np.linalg.norm(expected))


def measure(context: ringattn.Context, q: Array, calls: int) -> Array:
    """Prints medians, and returns the output."""
    samples = []
    for _ in range(calls + 1):
        sent, start = loopback_bytes(), time.perf_counter()
        result = context.attend({"q": q})
        ms = (time.perf_counter() - start) * 1e3
        samples.append((ms, result.report.timings.device_ms, loopback_bytes() - sent))
    call_ms, device_ms, moved = map(statistics.median, zip(*samples[1:], strict=True))
    tensors = q.nbytes + result.out.nbytes + result.lse.nbytes
    print(
        f"  call {call_ms:.2f} ms, of which the device takes {device_ms:.3f} ms "
        f"({result.report.kernel})\n"
        f"  {moved:,.0f} bytes over loopback, for {tensors:,} of tensors; "
        f"{result.report.exchanged_bytes:,} between ranks",
        flush=True,
    )
    return np.asarray(result.out)


def print_floors(device_name: str, tokens: float) -> None:
    values = tokens * HEADS * HEAD_SIZE
    for name, (flops, bandwidth) in PEAKS.items():
        if name in device_name:
            print(
                f"  floors: arithmetic {4 * QUERIES * values / flops * 1e3:.3f} ms, "
                f"memory {4 * values / bandwidth * 1e3:.3f} ms",
                flush=True,
            )


def compare_appends(client: ringattn.Client, tokens: int) -> None:
    """Replaces the same block by each route in turn, and prints the median rates."""
    plain = [np.ones((tokens, HEADS, HEAD_SIZE), ml_dtypes.bfloat16) for _ in range(2)]
    shared = [ringattn.shared_array(x.shape, x.dtype) for x in plain]
    for target in shared:
        target[:] = 1
    ways: dict[str, tuple[list[Any], Any]] = {
        "through the coordinator": (plain, "coordinator"),
        "on direct streams": (plain, "direct"),
        "copied into shared memory": (plain, "shared-memory"),
        "from shared arrays": (shared, "shared-memory"),
    }
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    with client.create_context(max_tokens=tokens, **SHAPE) as context:
        for _ in range(15):
            for name, (block, route) in ways.items():
                start = time.perf_counter()
                context.append(*block, position=0, route=route)
                seconds[name].append(time.perf_counter() - start)
    for name, samples in seconds.items():
        rate = 2 * plain[0].nbytes / statistics.median(samples) / 1e9
        print(f"{tokens:,} tokens are appended at {rate:.2f} GB/s {name}", flush=True)


def run(client: ringattn.Client, tokens: int, calls: int) -> None:
    ranks = client.status().ranks
    generator = np.random.default_rng(0)
    q, k, v = (
        generator.standard_normal((rows, HEADS, HEAD_SIZE), np.float32).astype(ml_dtypes.bfloat16)
        for rows in (QUERIES, tokens // BLOCKS, tokens // BLOCKS)
    )
    errors, filling = [], 0.0
    with client.create_context(max_tokens=tokens, **SHAPE) as context:
        for block in range(BLOCKS):
            rolled = np.roll(k, block, 2), np.roll(v, block, 2)
            start = time.perf_counter()
            held = context.append(*rolled)
            filling += time.perf_counter() - start
            if block + 1 not in (BLOCKS // 16, BLOCKS):
                continue
            rate = (block + 1) * 2 * k.nbytes / filling / 1e9
            print(
                f"{held:,} tokens on {len(ranks)} x {ranks[0].device_name}, "
                f"appended at {rate:.2f} GB/s",
                flush=True,
            )
            out = measure(context, q, calls)
            print_floors(ranks[0].device_name, held / len(ranks))
            errors.append(sample_error(q, k, v, block + 1, out))
            print(f"  error {errors[-1]:.1e}", flush=True)
    if not all(error <= TOLERANCE for error in errors):
        raise SystemExit(f"a result is wrong: its error is above {TOLERANCE}")


def time_prefix(client: ringattn.Client, tokens: int, rounds: int) -> None:
    """Each round has a new prefix. Times are whole calls, and the first round is left out."""
    generator, vocabulary = np.random.default_rng(0), client.model().vocab_size
    samples: dict[str, list[float]] = {name: [] for name in ("alone", *TARGETS)}
    for _ in range(rounds + 1):
        prefix = generator.integers(vocabulary, size=tokens).tolist()
        for name, times in samples.items():
            questions = generator.integers(vocabulary, size=(QUESTIONS, QUESTION_TOKENS)).tolist()
            start = time.perf_counter()
            if name == "alone":
                client.encode([prefix], pooling="last")
            elif client.encode(questions, prefix=prefix, pooling="last").report.prefix != name:
                raise SystemExit(f"the prefix was not {name}")
            times.append((time.perf_counter() - start) * 1e3)
    ms = {name: statistics.median(times[1:]) for name, times in samples.items()}
    print(
        f"{tokens:,} tokens alone on {client.status().ranks[0].device_name}: {ms['alone']:.1f} ms"
    )
    for name, target in TARGETS.items():
        print(
            f"{QUESTIONS} questions of {QUESTION_TOKENS} tokens, prefix {name}: {ms[name]:.1f} ms "
            f"({min(samples[name][1:]):.1f} to {max(samples[name][1:]):.1f}), "
            f"{ms[name] / ms['alone']:.2f} times as long (target: under {target})"
        )
    if any(ms[name] >= target * ms["alone"] for name, target in TARGETS.items()):
        raise SystemExit("a target was missed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1 << 20, help="and first a sixteenth of it")
    parser.add_argument("--calls", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--appends-only", action="store_true")
    parser.add_argument("--prefix", type=int, metavar="TOKENS", help="such as 32768")
    parser.add_argument("--model", default=MODEL, help="for --prefix. Its weights are random")
    options = parser.parse_args()
    if options.tokens < BLOCKS or options.calls < 1:
        parser.error(f"--tokens must be at least {BLOCKS}, and --calls at least 1")
    model: dict[str, Any] = {}
    if options.prefix:
        limit = options.prefix + QUESTION_TOKENS
        model = {"model": options.model, "random_weights": True, "max_tokens": limit}
    with serving(ranks=options.ranks, device=options.device, **model) as client:
        if options.prefix:
            time_prefix(client, options.prefix, options.calls)
            return
        compare_appends(client, options.tokens // BLOCKS)
        if not options.appends_only:
            run(client, options.tokens, options.calls)


if __name__ == "__main__":
    main()
