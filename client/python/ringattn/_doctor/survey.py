"""Measures a running service with benchmarks, each a job like any other."""

import contextlib
import itertools
from collections import Counter
from typing import Any

from .._errors import Error, InvalidInputError
from .._sdk.client import Client
from .._sdk.rpc import BENCH
from ..internal import bench_pb2
from ..v1 import ringattn_pb2 as pb
from .verdicts import Link, Run, Survey, on_gpus, slow_links, slow_ranks, stalling_ranks

_STATUS_SECONDS = 10
# For a job to wait for its ranks, warm up and check its result.
_SPARE_SECONDS = 300
# What seems slow is measured this many times more, since other work may have disturbed it.
_REPEATS = 2
_STALL_SECONDS = 0.3


class _RankLostError(Exception):
    """Ends the survey, whose further jobs would wait for that rank."""


class _Surveyor:
    def __init__(self, client: Client, survey: Survey, seconds: float) -> None:
        self._client, self._survey, self._seconds = client, survey, seconds
        # Host by host, and the fullest first, as the coordinator places a job.
        live = survey.status.ranks
        sizes = Counter(rank.host for rank in live)
        self._ranks = [r.rank for r in sorted(live, key=lambda r: (-sizes[r.host], r.host, r.rank))]

    def _attention(self, ranks: int) -> bench_pb2.AttendBench:
        """A causal job that takes one rank some tens of milliseconds, and can keep `ranks` busy."""
        if on_gpus(self._survey.status):
            tokens = max(65536, 4096 * ranks)
            return bench_pb2.AttendBench(
                dtype=pb.DTYPE_F16, tokens=tokens, heads=16, head_size=128, causal=True
            )
        return bench_pb2.AttendBench(
            dtype=pb.DTYPE_F32, tokens=3072, heads=4, head_size=64, causal=True
        )

    def _bench(self, check: str, ranks: list[int], **job: Any) -> bench_pb2.BenchResult | None:
        try:
            return self._client._channel.bench(self._seconds + _SPARE_SECONDS, ranks=ranks, **job)
        except InvalidInputError:
            raise
        except Error as error:
            fault = f"a job on ranks {ranks} failed: {error}"
            self._survey.failures.setdefault(check, []).append(fault)
        self._survey.status = self._client.status(timeout=_STATUS_SECONDS)
        if set(self._ranks) - {rank.rank for rank in self._survey.status.ranks}:
            raise _RankLostError
        return None

    def _links_between(self, a: int, b: int) -> list[Link]:
        result = self._bench("links", [a, b], links=bench_pb2.LinkBench())
        return [
            Link(
                getattr(one, "from"), one.to, one.transport, one.bytes_per_second / 1e9, one.intact
            )
            for one in (result.links if result else ())
        ]

    def try_links(self) -> None:
        """A pair at a time, so that no two links compete, and other jobs run in between."""
        links = self._survey.links
        for a, b in itertools.combinations(sorted(self._ranks), 2):
            links += self._links_between(a, b)
        for _ in range(_REPEATS):
            for old in slow_links(self._survey):
                for new in self._links_between(old.source, old.target):
                    if new.source == old.source and old.intact:
                        faster = new.gb_per_s > old.gb_per_s
                        links[links.index(old)] = new if faster or not new.intact else old
        links.sort(key=lambda link: (link.source, link.target))

    def time_ranks(self) -> None:
        times, job, ranks = self._survey.rank_ms, self._attention(1), sorted(self._ranks)
        for _ in range(1 + _REPEATS):
            for rank in ranks:
                if result := self._bench("rank speed", [rank], attend=job, seconds=self._seconds):
                    times[rank] = min(result.ms, times.get(rank, result.ms))
            ranks = list(slow_ranks(self._survey))

    def find_stalls(self) -> None:
        """A GPU works on through long calls while its host stalls, but waits between tiny ones."""
        stalls, ranks = self._survey.stall_ms, sorted(self._ranks)
        job = bench_pb2.AttendBench(dtype=pb.DTYPE_F16, tokens=128, heads=2, head_size=64)
        for _ in range(1 + _REPEATS):
            for rank in ranks:
                if result := self._bench("rank speed", [rank], attend=job, seconds=_STALL_SECONDS):
                    stalls[rank] = min(result.max_ms, stalls.get(rank, result.max_ms))
            ranks = list(stalling_ranks(self._survey))

    def _predict(self, job: bench_pb2.AttendBench, execution: pb.Execution) -> float | None:
        request = bench_pb2.PlanRequest(job=job, execution=execution)
        with contextlib.suppress(Error):  # The service may lack a rate that it needs.
            plan = self._client._channel.call(f"{BENCH}/Plan", request, bench_pb2.PlanResult, 60)
            return float(plan.predictions[0].ms)
        return None

    def run_strategies(self) -> None:
        """One job on rings of 1, 2, 4 ... and all ranks, and on their other meshes."""
        count = len(self._ranks)
        meshes = [("ring", 2**power) for power in range((count - 1).bit_length())]
        meshes += [("ring", count)] + [("ulysses", count)] * (count > 1)
        if any(count % groups == 0 for groups in range(2, count)):
            meshes.append(("hybrid", count))
        job = self._attention(count)
        for strategy, size in meshes:
            execution = pb.Execution(cp_size=size, strategy=f"STRATEGY_{strategy.upper()}")
            request = {"attend": job, "execution": execution, "seconds": self._seconds}
            if result := self._bench(strategy, self._ranks[:size], **request):
                predicted = self._predict(job, execution)
                self._survey.runs.append(Run(size, strategy, result.ms, predicted, result.error))


def take_survey(client: Client, seconds: float) -> Survey:
    """Each job of attention is timed for `seconds`."""
    survey = Survey(client.status(timeout=_STATUS_SECONDS))
    if survey.status.ready and survey.status.ranks:
        surveyor = _Surveyor(client, survey, seconds)
        with contextlib.suppress(_RankLostError):
            surveyor.time_ranks()
            if on_gpus(survey.status):
                surveyor.find_stalls()
            surveyor.try_links()
            surveyor.run_strategies()
    return survey
