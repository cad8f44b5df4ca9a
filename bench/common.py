"""What the scripts share: a local service, timing in turn, verdicts, and processes' figures."""

import contextlib
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, TypeVar

import ringattn

T = TypeVar("T")

BERT_BASE = Path(__file__).parent / "shapes" / "bert-base"

_missed: list[str] = []


@contextlib.contextmanager
def serving(shape: dict[str, Any] | None = None, **options: Any) -> Iterator[ringattn.Client]:
    """A LocalService's client. Without a `model`, `shape` is the config of a random one."""
    with tempfile.TemporaryDirectory() as folder:
        if shape and not options.get("model"):
            Path(folder, "config.json").write_text(json.dumps(shape))
            options |= {"model": folder, "random_weights": True}
        with ringattn.LocalService(**options) as service, service.client() as client:
            yield client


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


def with_peak_memory(client: ringattn.Client, call: Callable[[], T]) -> tuple[T, int]:
    """Also gives the most bytes that a rank has used meanwhile."""
    peak = 0
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(call)
        while wait([running], timeout=0.05).not_done:
            peak = max(peak, *(rank.memory_used_bytes for rank in client.status().ranks))
    return running.result(), peak


def check(met: bool, claim: str) -> None:
    print(f"{'met' if met else 'MISSED':6}  {claim}", flush=True)
    if not met:
        _missed.append(claim)


def run(main: Callable[[], None]) -> None:
    """Exits with 1 if `main` has missed a check."""
    main()
    raise SystemExit(1 if _missed else 0)


def wait_for(condition: Callable[[], bool], seconds: float = 600) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"the service did not come to the awaited state in {seconds} s")
        time.sleep(0.02)


def process_status(pid: int | str) -> dict[str, str]:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return dict(line.split(":", 1) for line in lines)


def memory_mib(pid: int, field: str) -> float:
    """0 for a process that has ended, but has not been waited for."""
    return round(int(process_status(pid).get(field, "0").split()[0]) / 1024, 1)


def cpu_seconds(*pids: int) -> float:
    stats = [Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split() for pid in pids]
    return sum(int(stat[11]) + int(stat[12]) for stat in stats) / os.sysconf("SC_CLK_TCK")


def coordinator_pid() -> int:
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # The process has ended.
            fields = process_status(folder.name)
            if int(fields["PPid"]) == os.getpid() and "ringattn-coord" in fields["Name"]:
                return int(folder.name)
    raise RuntimeError("the coordinator is not running")
