"""Finds the most Encodes a second that a local service with default settings can serve, and offers
it ten times as many. Exits 1 unless throughput holds, memory stays flat and the rest is refused.

With --deadlines it offers three and ten times as many, in five runs each, and every call has a
deadline. It exits 1 unless each run completes 85% of what the service can, in time."""

import argparse
import contextlib
import itertools
import json
import math
import statistics
import time
from typing import NamedTuple

import grpc

import ringattn
from common import check, coordinator_pid, cpu_seconds, memory_mib, run, serving
from flood import Flood
from ringattn.v1 import ringattn_pb2 as pb

OVERLOAD = 10
MARGIN = 1.03  # So that what is measured to arrive is no less.
LEAST_SHARE = 0.9
MOST_GROWTH = 0.02
MOST_REFUSAL_MS = 100  # For 99 in 100.
# The flood sends what is due and reads the answers this often, as each waking costs the generator
# more than several calls do. A refusal's time thus includes up to two ticks.
TICK_SECONDS = 0.02
PEAK_SECONDS = 3
SETTLING_SECONDS = 4
MOST_CALLERS = 768  # Fewer than the queue holds.
TIMEOUT_SECONDS = 120
LENGTH = 256
GPU_SEQUENCES = 32
MOST_SEQUENCES = 128
# A CPU rank has every core, so whatever the generator and the refusals take is taken from it.
CPU_CALL_SECONDS = 0.075
MINILM_SHAPE = {
    "model_type": "bert",
    "vocab_size": 1000,
    "hidden_size": 384,
    "num_hidden_layers": 6,
    "num_attention_heads": 12,
    "intermediate_size": 1536,
    "max_position_embeddings": LENGTH,
    "type_vocab_size": 2,
}
DEADLINE_OVERLOADS = (3, 10)
DEADLINE_RUNS = 5
DEADLINE_LEAST_SHARE = 0.85
DEADLINE_CALLS = 8  # A deadline is the time of this many calls alone, or the least below.
LEAST_DEADLINE_SECONDS = 0.1
DEADLINE_TICK_SECONDS = 0.004  # A tick counts against a call's deadline.
OK, REFUSED = grpc.StatusCode.OK.value[0], grpc.StatusCode.RESOURCE_EXHAUSTED.value[0]
EXPIRED = (grpc.StatusCode.DEADLINE_EXCEEDED.value[0], grpc.StatusCode.CANCELLED.value[0])


class Tally(NamedTuple):
    seconds: float
    served: float
    refused: float
    coordinator_cpu: float
    workers_cpu: float
    generator_cpu: float

    def since(self, start: "Tally") -> "Tally":
        return Tally(*(now - then for now, then in zip(self, start, strict=True)))

    @property
    def rate(self) -> float:
        return self.served / self.seconds

    def cpu_ms(self) -> dict[str, float]:
        """For each call served."""
        names = ("coordinator", "workers", "generator")
        return {n: round(1000 * getattr(self, f"{n}_cpu") / self.served, 2) for n in names}


class Load:
    """Sends one request over and over, and counts what becomes of it."""

    def __init__(
        self, address: str, sequences: int, status: ringattn.Status, deadline: float | None = None
    ) -> None:
        request = pb.EncodeRequest(sequences=[pb.Sequence(ids=range(LENGTH))] * sequences)
        self._flood = Flood(
            address,
            "/ringattn.v1.RingAttention/Encode",
            request.SerializeToString(),
            self._count,
            deadline,
        )
        self._deadline = deadline
        self._coordinator = coordinator_pid()
        self._workers = [rank.pid for rank in status.ranks]
        self._served = self._pending = self.late = 0
        self._due: float | None = None
        self._last_served = time.monotonic()
        self.refusal_seconds: list[float] = []

    def close(self) -> None:
        self._flood.close()

    def tally(self) -> Tally:
        return Tally(
            time.monotonic(),
            self._served,
            len(self.refusal_seconds),
            cpu_seconds(self._coordinator),
            cpu_seconds(*self._workers),
            time.process_time(),
        )

    def peak_mib(self) -> tuple[float, float]:
        """The most that the coordinator, and the workers, have had so far."""
        workers = sum(memory_mib(pid, "VmHWM") for pid in self._workers)
        return memory_mib(self._coordinator, "VmHWM"), round(workers, 1)

    def closed_loop(self, callers: int, seconds: float) -> Tally:
        """From the first call until the last has ended."""
        start = self.tally()
        now = start.seconds
        while now <= start.seconds + seconds or self._pending:
            while now <= start.seconds + seconds and self._pending < callers:
                self._start(now)
            self._flood.flush()
            self._receive(1)
            now = time.monotonic()
        return self.tally().since(start)

    def open_loop(self, rate: float, seconds: float) -> None:
        """Starts calls on a schedule, whatever became of earlier ones. It goes on from the last."""
        end = time.monotonic() + seconds
        due = self._due or time.monotonic()
        while (now := time.monotonic()) < end:
            while due <= now:
                self._start(due)
                due += 1 / rate
            self._flood.flush()
            time.sleep(TICK_SECONDS if self._deadline is None else DEADLINE_TICK_SECONDS)
            self._receive(0)
        self._due = due

    def _start(self, when: float) -> None:
        self._pending += 1
        self._flood.start(when)

    def _receive(self, timeout: float) -> None:
        if time.monotonic() > self._last_served + TIMEOUT_SECONDS:
            raise TimeoutError(f"no call has been served for {TIMEOUT_SECONDS} s")
        self._flood.receive(timeout)

    def _count(self, code: int, started: float) -> None:
        self._pending -= 1
        if self._deadline is not None and (
            code in EXPIRED or (code == OK and time.monotonic() - started > self._deadline)
        ):
            self.late += 1
        elif code == OK:
            self._served += 1
            self._last_served = time.monotonic()
        elif code == REFUSED:
            self.refusal_seconds.append(time.monotonic() - started)
        else:
            raise RuntimeError(f"a call failed with gRPC code {code}")


def choose_sequences(address: str, status: ringattn.Status) -> int:
    if status.ranks[0].device != "cpu":
        return GPU_SEQUENCES
    for sequences in (1, 2, 4, 8, 16, 32, 64):
        with contextlib.closing(Load(address, sequences, status)) as load:
            if min(load.closed_loop(1, 0).seconds for _ in range(3)) >= CPU_CALL_SECONDS:
                return sequences
    return MOST_SEQUENCES


def find_peak(load: Load, ranks: int) -> Tally:
    """The best of one caller a rank, of four, and of a queue that is a second long or more."""
    load.closed_loop(8 * ranks, 0.5)  # Warms up.
    paces = [load.closed_loop(n * ranks, PEAK_SECONDS) for n in (1, 4)]
    many = min(max(math.ceil(paces[-1].rate), 16 * ranks), MOST_CALLERS)
    paces.append(load.closed_loop(many, PEAK_SECONDS))
    if load.refusal_seconds:
        raise RuntimeError("calls were refused without overload")
    return max(paces, key=lambda pace: pace.rate)


def measure(load: Load, ranks: int, seconds: float) -> None:
    peak = find_peak(load, ranks)
    rate = OVERLOAD * MARGIN * peak.rate
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not load.refusal_seconds:  # The queue fills.
        if time.monotonic() > deadline:
            raise TimeoutError(f"no call was refused in {TIMEOUT_SECONDS} s")
        load.open_loop(rate, 0.1)
    load.open_loop(rate, SETTLING_SECONDS)
    start, memory = load.tally(), [load.peak_mib()]
    for _ in range(4):
        load.open_loop(rate, seconds / 4)
        memory.append(load.peak_mib())
    flood = load.tally().since(start)

    refusals = statistics.quantiles(load.refusal_seconds[int(start.refused) :], n=100)
    offered = (flood.served + flood.refused) / flood.seconds / peak.rate
    share, slowest = flood.rate / peak.rate, 1000 * refusals[98]
    coordinator_mib, workers_mib = zip(*memory, strict=True)
    figures = {
        "peak_per_s": round(peak.rate, 2),
        "served_per_s": round(flood.rate, 2),
        "refused_per_s": round(flood.refused / flood.seconds, 2),
        "refusal_median_ms": round(1000 * refusals[49], 2),
        "peak_cpu_ms": peak.cpu_ms(),
        "overload_cpu_ms": flood.cpu_ms(),
        "coordinator_mib": coordinator_mib,
        "workers_mib": workers_mib,
    }
    print(json.dumps(figures))
    check(offered >= OVERLOAD, f"{offered:.2f} times the peak was answered (at least {OVERLOAD})")
    check(share >= LEAST_SHARE, f"{share:.1%} of the peak was served (at least {LEAST_SHARE:.0%})")
    limit = f"{slowest:.1f} ms (at most {MOST_REFUSAL_MS})"
    check(slowest <= MOST_REFUSAL_MS, f"99% of refusals came within {limit}")
    for whose, peaks in ("the coordinator's", coordinator_mib), ("the workers'", workers_mib):
        grew = peaks[-1] / peaks[0] - 1
        check(grew <= MOST_GROWTH, f"{whose} memory grew {grew:.1%} (at most {MOST_GROWTH:.0%})")


def measure_deadlines(client: ringattn.Client, sequences: int, seconds: float) -> None:
    """The capacity is measured again before each run, as a host's speed drifts."""
    status, address = client.status(), client._channel.address
    for overload, number in itertools.product(DEADLINE_OVERLOADS, range(1, DEADLINE_RUNS + 1)):
        with contextlib.closing(Load(address, sequences, status)) as load:
            capacity = find_peak(load, len(status.ranks)).rate
            alone = statistics.median(load.closed_loop(1, 0).seconds for _ in range(5))
        deadline = max(DEADLINE_CALLS * alone, LEAST_DEADLINE_SECONDS)
        with contextlib.closing(Load(address, sequences, status, deadline)) as load:
            load.open_loop(overload * MARGIN * capacity, 2 * deadline)  # The queue fills.
            start, late = load.tally(), load.late
            load.open_loop(overload * MARGIN * capacity, seconds)
            flood, late = load.tally().since(start), load.late - late
        share = flood.rate / capacity
        check(
            share >= DEADLINE_LEAST_SHARE,
            f"at {overload} times {capacity:.1f} calls a second, run {number}: {share:.1%} was "
            f"served within {1000 * deadline:.0f} ms (at least {DEADLINE_LEAST_SHARE:.0%}), with "
            f"{flood.refused:.0f} calls refused and {late} late",
        )
        comes_to_rest(client, status)


def device_bytes(status: ringattn.Status) -> int:
    return sum(rank.memory_used_bytes for rank in status.ranks)


def comes_to_rest(client: ringattn.Client, before: ringattn.Status) -> bool:
    deadline = time.monotonic() + 15
    while time.monotonic() < deadline:
        now = client.status()
        if now.queued_jobs + now.running_jobs == 0 and device_bytes(now) == device_bytes(before):
            return now.epoch == before.epoch
        time.sleep(0.1)
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--model", help="default: random weights of MiniLM's shape")
    parser.add_argument(
        "--sequences",
        type=int,
        choices=range(1, MOST_SEQUENCES + 1),
        metavar="N",
        help=f"of {LENGTH} tokens, in each call. Default: {GPU_SEQUENCES} on a GPU, and on a CPU "
        f"as many as take {CPU_CALL_SECONDS} s",
    )
    parser.add_argument("--seconds", type=float, default=20, help="of overload that are measured")
    parser.add_argument("--deadlines", action="store_true", help="give each call a deadline")
    options = parser.parse_args()
    launch = {"model": options.model, "ranks": options.ranks, "device": options.device}
    with serving(MINILM_SHAPE, **launch, restart=False) as client:
        before, address = client.status(), client._channel.address
        sequences = options.sequences or choose_sequences(address, before)
        print(f"{sequences * LENGTH} tokens a call, on {before.ranks[0].device_name}", flush=True)
        if options.deadlines:
            measure_deadlines(client, sequences, options.seconds)
        else:
            with contextlib.closing(Load(address, sequences, before)) as load:
                measure(load, options.ranks, options.seconds)
        rested = comes_to_rest(client, before)
        check(rested, "the queue then emptied, and the ranks' memory was as at first")


if __name__ == "__main__":
    run(main)
