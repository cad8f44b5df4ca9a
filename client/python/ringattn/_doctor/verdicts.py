"""What the measurements of a service mean. Pure: nothing here reads a clock or calls a service."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from .._types import Status

# How many times as long as the fastest a rank may take. Other programs disturb a CPU's timings.
_SLOW_GPU = 1.3
_SLOW_CPU = 2.0
# The longest that a GPU may wait for its host. Linux's scheduler causes waits of a few ms.
_STALL_MS = 20
# How many times as slow as its like a link may be. PCIe alone can halve one between sockets.
_SLOW_LINK = 3.0
# How many times as long as predicted a job may take, where each rank has a GPU to itself.
_SLOW_JOB = 2.0
_MOST_NAMED = 16
# The words of a worker that shares its GPU by design (worker/topology.cc).
_SHARED_BY_DESIGN = "more ranks than GPUs"


@dataclass(frozen=True)
class Link:
    source: int
    target: int
    transport: str
    gb_per_s: float
    intact: bool = True


@dataclass(frozen=True)
class Run:
    """Attention on several ranks, a sample of whose result has been compared with float64."""

    ranks: int
    strategy: str
    ms: float
    predicted_ms: float | None
    error: float


@dataclass
class Survey:
    status: Status
    links: list[Link] = field(default_factory=list)
    rank_ms: dict[int, float] = field(default_factory=dict)
    """The same job on each rank alone."""
    runs: list[Run] = field(default_factory=list)
    failures: dict[str, list[str]] = field(default_factory=dict)
    """The jobs that failed, by the name of their check."""
    stall_ms: dict[int, float] = field(default_factory=dict)
    """The longest that each rank's GPU waited for its host, in a run of tiny calls."""


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str


def on_gpus(status: Status) -> bool:
    return any(rank.device != "cpu" for rank in status.ranks)


def slow_ranks(survey: Survey) -> dict[int, float]:
    """How many times as long as the fastest each one takes."""
    limit = _SLOW_GPU if on_gpus(survey.status) else _SLOW_CPU
    best = min(survey.rank_ms.values(), default=0)
    return {rank: ms / best for rank, ms in survey.rank_ms.items() if ms > limit * best}


def stalling_ranks(survey: Survey) -> dict[int, float]:
    return {rank: ms for rank, ms in survey.stall_ms.items() if ms > _STALL_MS}


def slow_links(survey: Survey) -> dict[Link, float]:
    """Each with the usual rate of its like: those of its transport, within a host or between two.

    That is their upper quartile, since one bad host of three slows most of the links.
    """
    hosts = {rank.rank: rank.host for rank in survey.status.ranks}
    kinds = defaultdict[tuple[str, bool], list[Link]](list)
    for link in survey.links:
        kinds[link.transport, hosts.get(link.source) == hosts.get(link.target)].append(link)
    slow: dict[Link, float] = {}
    for links in kinds.values():
        usual = sorted(link.gb_per_s for link in links)[len(links) * 3 // 4]
        slow |= {link: usual for link in links if link.gb_per_s * _SLOW_LINK < usual}
    return slow


def _listed(ranks: Iterable[int]) -> str:
    numbers = list(map(str, ranks))
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(numbers)}"


def _verdict(name: str, faults: Sequence[str], remedy: str, otherwise: str) -> Check:
    if not faults:
        return Check(name, True, otherwise)
    more = [f"and {len(faults) - _MOST_NAMED} more"] * (len(faults) > _MOST_NAMED)
    return Check(name, False, f"{'; '.join([*faults[:_MOST_NAMED], *more])}. {remedy}")


def _check_ranks(status: Status) -> Check:
    missing = sorted(set(range(status.expected_ranks)) - {rank.rank for rank in status.ranks})
    faults = [f"the service lacks {_listed(missing)}"] * bool(missing)
    faults += ["the service is not ready"] * (not status.ready)
    remedy = "Read the warnings, the coordinator's log, and the last line of each missing worker's."
    return _verdict(
        "ranks", faults, remedy, f"{len(status.ranks)} of {status.expected_ranks} serve"
    )


def _shared_gpus(status: Status) -> dict[str, list[int]]:
    users = defaultdict[str, list[int]](list)
    for rank in status.ranks:
        users[rank.device_uuid].append(rank.rank)
    return {uuid: ranks for uuid, ranks in users.items() if uuid and len(ranks) > 1}


def _check_gpus(status: Status) -> Check:
    faults = [f"{_listed(ranks)} share {uuid}" for uuid, ranks in _shared_gpus(status).items()]
    if faults and any(_SHARED_BY_DESIGN in warning for warning in status.warnings):
        return Check("distinct GPUs", True, f"{'; '.join(faults)}, as they were started to")
    remedy = "Give each worker of a host its own --local-rank, or its own CUDA_VISIBLE_DEVICES."
    healthy = "each rank has its own" if on_gpus(status) else "the ranks use CPUs"
    return _verdict("distinct GPUs", faults, remedy, healthy)


def _check_links(survey: Survey) -> Iterator[Check]:
    def name(link: Link) -> str:
        return f"the {link.transport} link from rank {link.source} to rank {link.target}"

    faults = [f"{name(link)} lost or changed data" for link in survey.links if not link.intact]
    faults += survey.failures.get("links", [])
    remedy = "Do not trust this service's results. Between GPUs, try NCCL_P2P_DISABLE=1."
    if faults or survey.links:
        yield _verdict(
            "links", faults, remedy, f"all {len(survey.links)} deliver fresh data intact"
        )
    if not survey.links:
        return
    faults = [
        f"{name(link)} moves {link.gb_per_s:.3g} GB/s, where its like move {usual:.3g}"
        for link, usual in slow_links(survey).items()
    ]
    remedy = "Look at those hosts' network ports, and at nvidia-smi topo -m and nvlink -s."
    rates = [link.gb_per_s for link in survey.links]
    yield _verdict("link speed", faults, remedy, f"{min(rates):.3g} to {max(rates):.3g} GB/s")


def _check_rank_speed(survey: Survey) -> Iterator[Check]:
    hosts = {rank.rank: f" on {rank.host}" for rank in survey.status.ranks}
    faults = [
        f"rank {rank}{hosts.get(rank, '')} takes {times:.1f} times as long as the fastest"
        for rank, times in slow_ranks(survey).items()
    ]
    faults += [
        f"rank {rank}{hosts.get(rank, '')} leaves its GPU waiting for {ms:,.0f} ms at a time"
        for rank, ms in stalling_ranks(survey).items()
    ]
    faults += survey.failures.get("rank speed", [])
    remedy = "A ring goes at its slowest rank's pace. Look for throttling, and for other programs."
    if faults or survey.rank_ms:
        times = survey.rank_ms.values() or [0]
        healthy = f"{min(times):,.1f} to {max(times):,.1f} ms for the same job"
        yield _verdict("rank speed", faults, remedy, healthy)


def _check_runs(survey: Survey) -> Iterator[Check]:
    remedy = "The workers' logs say more. On GPUs, look at nvidia-smi -q -d ECC and dmesg."
    for strategy in ("ring", "ulysses", "hybrid"):
        errors = [run.error for run in survey.runs if run.strategy == strategy]
        if (faults := survey.failures.get(strategy, [])) or errors:
            healthy = f"a sample is within {max(errors, default=0):.0e} of float64"
            yield _verdict(strategy, faults, remedy, healthy)
    ratios = {run: run.ms / run.predicted_ms for run in survey.runs if run.predicted_ms}
    if not ratios:
        return
    detail = f"{min(ratios.values()):.2f} to {max(ratios.values()):.2f} times the predicted time"
    if not on_gpus(survey.status) or _shared_gpus(survey.status):
        yield Check("scaling", True, f"{detail}, which binds only ranks with GPUs of their own")
        return
    faults = [
        f"{run.strategy} on {run.ranks} takes {ratio:.1f} times the predicted time"
        for run, ratio in ratios.items()
        if ratio > _SLOW_JOB
    ]
    remedy = "ringattn bench attend --trace shows whether transfers overlap the kernels."
    yield _verdict("scaling", faults, remedy, detail)


def judge(survey: Survey) -> list[Check]:
    """A check is left out if nothing was measured for it."""
    return [
        _check_ranks(survey.status),
        _check_gpus(survey.status),
        *_check_links(survey),
        *_check_rank_speed(survey),
        *_check_runs(survey),
    ]
