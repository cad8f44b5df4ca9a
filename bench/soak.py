"""Sends every kind of job to a local service through a seeded series of faults. Exits 1 unless
every result is right, no call fails, and memory, threads and descriptors stay flat.

A restart would hide a leak. So after the first third of the run, the coordinator and rank 0 are
spared, and they and the clients are measured at rest, at half time and at the end.
"""

import argparse
import collections
import contextlib
import ctypes
import dataclasses
import gc
import logging
import os
import random
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc

import ringattn
from common import check, coordinator_pid, memory_mib, process_status, run, serving, wait_for
from relay import Relay
from soak_jobs import Answers, Jobs, WrongResultError, answers_of
from tiny_model import save_model

CLIENTS = 3
LIBC = ctypes.CDLL(None)
M_MMAP_THRESHOLD = -3
# Pools of threads, streams and memory keep their high-water marks, which a leak soon passes.
MOST_GROWTH = 0.1
SLACK = {"MiB": 16, "threads": 8, "descriptors": 8}


@dataclasses.dataclass
class Tally:
    done: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    faults: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    excused: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    wrong: list[str] = dataclasses.field(default_factory=list)
    failed: list[str] = dataclasses.field(default_factory=list)
    slowest_seconds: float = 0


class Soak:
    def __init__(
        self, client: ringattn.Client, relay: Relay, folder: Path, jobs: list[Jobs], seed: int
    ) -> None:
        self._client, self._relay, self._folder = client, relay, folder
        self._staller, *self._jobs = jobs
        self._random = random.Random(seed)
        self._ranks = client.status().expected_ranks
        self._first_victim = self._checkpoint = 0
        self._harmed_until = self._changed_until = 0.0
        self._lock = threading.Lock()
        self.tally = Tally()

    def run(self, seconds: float, spare: bool) -> None:
        """Makes each kind of fault in turn, at least once."""
        faults = [self.kill_rank, self.freeze_rank, self.cut_link, self.stall_clients]
        faults += [] if spare else [self.kill_coordinator, self.change_checkpoint]
        self._first_victim = int(spare)
        end, over = time.monotonic() + seconds, threading.Event()
        with ThreadPoolExecutor(len(self._jobs)) as pool:
            callers = [
                pool.submit(self._call, jobs, self._random.random(), over) for jobs in self._jobs
            ]
            try:
                while True:
                    for fault in self._random.sample(faults, len(faults)):
                        time.sleep(self._random.uniform(0, min(3, seconds / 20)))
                        fault()
                        self.tally.faults[fault.__name__] += 1
                    if time.monotonic() >= end:
                        break
            finally:
                over.set()
        for caller in callers:
            caller.result()

    def usage(self) -> dict[tuple[str, str], float]:
        def is_idle(status: ringattn.Status) -> bool:
            return status.running_jobs + status.queued_jobs == 0

        self._await(is_idle)
        time.sleep(1)  # Cancelled calls' connections close.
        gc.collect()
        LIBC.malloc_trim(0)
        pids = {
            "the coordinator": coordinator_pid(),
            "rank 0": self._pids()[0],
            "the clients": os.getpid(),
        }
        usage = {}
        for name, pid in pids.items():
            usage[name, "MiB"] = memory_mib(pid, "VmRSS")
            usage[name, "threads"] = int(process_status(pid)["Threads"])
            usage[name, "descriptors"] = len(os.listdir(f"/proc/{pid}/fd"))
        return usage

    def kill_rank(self) -> None:
        with self._harm():
            self._replace(self._victim())

    def freeze_rank(self) -> None:
        """Some wake by themselves, and `serve` replaces the others."""
        pid, wakes = self._victim(), self._random.random() < 0.7
        with self._harm():
            os.kill(pid, signal.SIGSTOP)
            if wakes:
                time.sleep(self._random.uniform(0.2, 2))
                os.kill(pid, signal.SIGCONT)
            else:
                wait_for(lambda: not Path(f"/proc/{pid}").exists())

    def kill_coordinator(self) -> None:
        with self._harm():
            epoch = self._client.status().epoch
            os.kill(coordinator_pid(), signal.SIGKILL)
            self._await(lambda status: status.epoch != epoch)

    def cut_link(self) -> None:
        """Between the clients and the coordinator."""
        self._relay.cut(seconds := self._random.uniform(0, 2))
        time.sleep(seconds)

    def stall_clients(self) -> None:
        """One stops reading its rows, one goes quiet in a call, and one as soon as it connects."""
        over, seconds = threading.Event(), self._random.uniform(0.5, 3)
        host, _, port = self._relay.address.rpartition(":")

        def pause_once() -> None:
            over.wait(seconds)
            over.set()

        def stop_reading() -> None:
            self._staller.hidden_states(pause_once, texts=200)

        def silence() -> Iterator[bytes]:
            over.wait()
            yield from ()

        with (
            socket.create_connection((host, int(port))),
            grpc.insecure_channel(self._relay.address, [("grpc.enable_http_proxy", 0)]) as channel,
        ):
            method: grpc.StreamStreamMultiCallable[bytes, bytes]
            method = channel.stream_stream("/ringattn.v1.RingAttention/Attend")
            calls = [method(silence()) for _ in range(4)]
            self._try(stop_reading)
            for call in calls:
                call.cancel()
            over.set()

    def change_checkpoint(self) -> None:
        """The files are replaced, and then each rank in turn."""
        self._checkpoint ^= 1
        self._changed_until = float("inf")
        before = self._client.status().model_fingerprint
        with self._harm():
            save_model(self._folder, self._checkpoint)
            for pid in self._pids().values():
                os.kill(pid, signal.SIGKILL)
                time.sleep(self._random.uniform(0, 2))
            self._await(lambda status: status.model_fingerprint != before)
        self._changed_until = time.monotonic()

    @contextlib.contextmanager
    def _harm(self) -> Iterator[None]:
        """A fault that may cost a context. The block ends once the service is whole again."""
        self._harmed_until = float("inf")
        yield
        self._await(lambda status: len(status.ranks) == self._ranks)
        self._harmed_until = time.monotonic()

    def _pids(self) -> dict[int, int]:
        return {rank.rank: rank.pid for rank in self._client.status().ranks}

    def _victim(self) -> int:
        return self._pids()[self._random.randrange(self._first_victim, self._ranks)]

    def _replace(self, pid: int) -> None:
        os.kill(pid, signal.SIGKILL)
        self._await(lambda status: pid not in [rank.pid for rank in status.ranks])

    def _await(self, condition: Callable[[ringattn.Status], bool]) -> None:
        def holds() -> bool:
            with contextlib.suppress(ringattn.UnavailableError):
                return (status := self._client.status()).ready and condition(status)
            return False

        wait_for(holds)

    def _call(self, jobs: Jobs, seed: float, over: threading.Event) -> None:
        choices = random.Random(seed)
        while not over.wait(choices.uniform(0, 0.1)):
            self._try(choices.choice(jobs.kinds))

    def _try(self, job: Callable[[], None]) -> None:
        start, name, failure = time.monotonic(), job.__name__, None
        try:
            job()
        except (ringattn.Error, WrongResultError) as error:
            failure = error
        with self._lock:
            tally, text = self.tally, f"{name}: {type(failure).__name__}: {failure}"
            tally.slowest_seconds = max(tally.slowest_seconds, time.monotonic() - start)
            if failure is None:
                tally.done[name] += 1
            elif isinstance(failure, WrongResultError):
                tally.wrong.append(text)
            elif isinstance(failure, ringattn.ContextLostError) and start < self._harmed_until:
                tally.excused["a context was lost with a daemon"] += 1
            elif name == "hidden_states" and "fingerprint" in text and start < self._changed_until:
                tally.excused["the model changed after a callback had rows"] += 1
            else:
                tally.failed.append(text)


def reference(folder: Path, seed: int, device: Any) -> Answers:
    save_model(folder, seed)
    with serving(model=folder, device=device, ranks=1, dtype="f32") as client:
        return answers_of(client)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--seconds", type=float, default=1800, help="each fault comes at least once"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ranks", type=int, default=3, choices=range(2, 17), metavar="N")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--verbose", action="store_true", help="show the daemons' logs")
    options = parser.parse_args()
    logging.basicConfig(
        level="INFO" if options.verbose else "ERROR", format="%(asctime)s %(message)s"
    )
    # Left to adapt this, glibc keeps up to 64 MiB of the checks' freed arrays for each thread.
    LIBC.mallopt(M_MMAP_THRESHOLD, 128 << 10)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        models = [reference(folder, seed, options.device) for seed in (1, 0)]
        client = stack.enter_context(
            serving(model=folder, device=options.device, ranks=options.ranks, dtype="f32")
        )
        relay = stack.enter_context(contextlib.closing(Relay(client._channel.address)))
        jobs = [
            stack.enter_context(
                contextlib.closing(Jobs(relay.address, seed, models, options.ranks))
            )
            for seed in range(options.seed * 100, options.seed * 100 + 1 + CLIENTS)
        ]
        soak = Soak(client, relay, folder, jobs, options.seed)
        soak.run(options.seconds / 3, spare=False)
        soak.run(options.seconds / 6, spare=True)
        before = soak.usage()
        soak.run(options.seconds / 2, spare=True)
        after = soak.usage()

    tally = soak.tally
    print(f"jobs: {dict(tally.done)}\nfaults: {dict(tally.faults)}\nexcused: {dict(tally.excused)}")
    print(f"the slowest job took {tally.slowest_seconds:.1f} s")
    print(*tally.wrong[:20], *tally.failed[:20], sep="\n")
    check(not tally.wrong, f"{len(tally.wrong)} results were wrong")
    check(not tally.failed, f"{len(tally.failed)} calls failed")
    check(all(tally.done[kind.__name__] for kind in jobs[0].kinds), "every kind of job ran")
    for (whose, unit), then in before.items():
        limit, now = then * (1 + MOST_GROWTH) + SLACK[unit], after[whose, unit]
        check(now <= limit, f"{whose} went from {then:g} to {now:g} {unit} (at most {limit:.0f})")


if __name__ == "__main__":
    run(main)
