"""Times a video model's Attend by each route, and checks its targets.

It prints each result as soon as it has it, and exits with 1 if a target is missed.
"""

import argparse
import functools
import json
import logging
import statistics
import subprocess
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import ringattn
from common import check, run
from ringattn._local.daemon import find_program

HEAD_SIZE = 128
TIMEOUT_SECONDS = 120
MAX_CALL_OVER_KERNEL = 1.6
MIN_DIRECT_SPEEDUP = 3
Route = Literal["coordinator", "direct", "shared-memory"]
STREAMS: tuple[Route, ...] = ("direct", "coordinator")


def attempt(part: Callable[..., None], *arguments: object) -> None:
    """One part's failure does not keep the others from running."""
    try:
        part(*arguments)
    except Exception:
        traceback.print_exc()
        check(False, f"{part.__name__} ran to its end")


def make_inputs(tokens: int, heads: int) -> dict[str, NDArray[Any]]:
    """Normal values in shared memory. They repeat after a prime number, so that no rows do."""
    pattern = np.random.default_rng(0).normal(size=4_000_037).astype(ml_dtypes.bfloat16)
    bits = np.tile(pattern.view(np.uint16), 2)
    shape = (tokens, heads, HEAD_SIZE)
    inputs = {name: ringattn.shared_array(shape, ml_dtypes.bfloat16) for name in "qkv"}
    with ThreadPoolExecutor(8) as threads:
        for index, array in enumerate(inputs.values()):
            flat = array.reshape(-1).view(np.uint16)
            for at in range(0, flat.size, pattern.size):
                part = flat[at : at + pattern.size]
                threads.submit(np.copyto, part, bits[index * 999_331 :][: part.size])
    return inputs


def same_bits(a: ringattn.AttendResult, b: ringattn.AttendResult) -> bool:
    pairs = [(a.out, b.out), (a.lse, b.lse)]
    return all(np.array_equal(x.view(np.uint32), y.view(np.uint32)) for x, y in pairs)


def sample_error(inputs: dict[str, NDArray[Any]], out: NDArray[Any]) -> float:
    """Of some queries of the last head, against float64."""
    rows = np.linspace(0, len(out) - 1, 8).astype(int)
    k, v = (inputs[name][:, -1].astype(np.float64) for name in "kv")
    weights = np.exp(inputs["q"][rows, -1].astype(np.float64) @ k.T / np.sqrt(HEAD_SIZE))
    want = weights @ v / weights.sum(-1, keepdims=True)
    return float(np.linalg.norm(out[rows, -1].astype(np.float64) - want) / np.linalg.norm(want))


class OneRank:
    def __init__(self, service: ringattn.LocalService, inputs: dict[str, NDArray[Any]]) -> None:
        self.client = service.client()
        self.inputs = inputs

    def call(self, route: Route) -> tuple[ringattn.AttendResult, float]:
        start = time.perf_counter()
        result = self.client.attend(self.inputs, route=route, timeout=TIMEOUT_SECONDS)
        call_ms, timings = 1000 * (time.perf_counter() - start), result.report.timings
        print(
            f"1 rank, {result.report.route}: {call_ms:.1f} ms (upload {timings.upload_ms:.1f}, "
            f"{result.report.kernel} {timings.compute_ms:.1f}, download {timings.download_ms:.1f})"
        )
        return result, call_ms

    def kernel_ms(self) -> float:
        job = dict(zip(("tokens", "heads", "head_size"), self.inputs["q"].shape, strict=True))
        return self.client._channel.bench(TIMEOUT_SECONDS, attend=job, seconds=0.5).ms

    def time_shared_memory(self) -> None:
        calls, computes = [], []
        for _ in range(8):
            result, call_ms = self.call("shared-memory")
            calls.append(call_ms)
            computes.append(result.report.timings.compute_ms)
            del result  # The next call takes its region.
        call_ms = statistics.median(calls[1:])  # The first registers the regions.
        in_call, alone = statistics.median(computes[1:]), self.kernel_ms()
        ratio = call_ms / min(in_call, alone)
        check(
            ratio <= MAX_CALL_OVER_KERNEL,
            f"a call in shared memory takes {call_ms:.1f} ms, {ratio:.2f} times the kernel's "
            f"({alone:.1f} ms alone, {in_call:.1f} in the call). At most {MAX_CALL_OVER_KERNEL}.",
        )

    def compare_routes(self) -> None:
        shared, _ = self.call("shared-memory")
        error = sample_error(self.inputs, shared.out)
        check(error < 1e-2, f"a sample of the output is off by {error:.1e}")
        for route in STREAMS:
            result, _ = self.call(route)
            same = result.report.route == route and same_bits(result, shared)
            check(same, f"{route} gives the same bits as shared memory")

    def compare_fused(self) -> None:
        """Its rows take another kind of copy."""
        qkv = self.inputs["q"].reshape(-1)[: 200 * 6 * HEAD_SIZE].reshape(2, 100, -1)
        call = functools.partial(
            self.client.attend,
            {"qkv": qkv, "input_lengths": np.array([100, 37])},
            ringattn.AttentionOptions(num_heads=2),
            timeout=TIMEOUT_SECONDS,
        )
        shared = call(route="shared-memory")
        same = all(same_bits(call(route=route), shared) for route in STREAMS)
        check(same, "a padded, fused qkv gives the same bits by all three routes")


def time_streams(starting: Future[ringattn.LocalService], options: argparse.Namespace) -> None:
    """What counts is the best call of each route, as its client sees it, less the kernel."""
    routes = ["DIRECT", "COORDINATOR", "DIRECT", "COORDINATOR", "DIRECT", "SHARED_MEMORY"]
    sizes = map(str, [options.ranks, options.tokens, options.heads])
    command = [find_program("routes-client"), starting.result().address, *sizes]
    command += [f"ROUTE_{route}" for route in routes]
    calls: list[dict[str, Any]] = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as client:
        for line in client.stdout or ():
            print(f"{options.ranks} ranks, C++: {line.strip()}")
            calls.append(json.loads(line))
            if len(calls) == len(routes) - 1:
                direct, relayed = (
                    min(x["call_ms"] - x["compute_ms"] for x in calls if x["route"] == route)
                    for route in STREAMS
                )
                check(
                    relayed / direct >= MIN_DIRECT_SPEEDUP,
                    f"direct streams move the tensors in {direct:.0f} ms, {relayed / direct:.1f} "
                    f"times as fast as the coordinator's {relayed:.0f}. "
                    f"At least {MIN_DIRECT_SPEEDUP}.",
                )
    same = all(x["out_is_v"] and x["lse_digest"] == calls[0]["lse_digest"] for x in calls)
    check(same and len(calls) == len(routes), f"{options.ranks} ranks give the same bits by all")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=75_600)
    parser.add_argument("--heads", type=int, default=40)
    parser.add_argument("--ranks", type=int, default=8, help="for the C++ client")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    logging.basicConfig(format="warning: %(message)s")
    start = functools.partial(ringattn.LocalService, device=options.device, restart=False)
    with ThreadPoolExecutor(1) as background:
        inputs = background.submit(make_inputs, options.tokens, options.heads)
        with start(ranks=1) as service:
            one = OneRank(service, inputs.result())
            print(f"{sum(x.nbytes for x in one.inputs.values()) / 1e9:.2f} GB of input is ready")
            attempt(one.time_shared_memory)
            many = background.submit(start, ranks=options.ranks)
            attempt(one.compare_routes)
            attempt(one.compare_fused)
        attempt(time_streams, many, options)
        if many.exception() is None:
            many.result().stop(drain=False)


if __name__ == "__main__":
    run(main)
