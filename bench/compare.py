"""Times ringattn and its peers in turn, and writes a table and the plot for docs/performance.md."""

import argparse
import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import cast

import torch

import peers
import report
import ringattn
from cases import Case, Job, all_cases
from common import serving
from ringattn._sdk.messages import to_enum, to_execution
from ringattn._sdk.rpc import Channel
from ringattn._types import Transport
from ringattn.v1 import ringattn_pb2

LEAST_SHARE = 0.98  # Of an earlier release's rate.


class Services(contextlib.ExitStack):
    """One running service for each device, transport and number of ranks that is asked for."""

    def __init__(self) -> None:
        super().__init__()
        self._channels: dict[object, Channel] = {}

    def tflops(self, job: Job, seconds: float) -> float:
        """Makes the call that `ringattn bench attend` makes."""
        names = "tokens", "heads", "head_size", "causal", "bias", "ring_share", "ring_rank"
        attend = {name: getattr(job, name) for name in names}
        attend["dtype"] = to_enum(ringattn_pb2.DType, job.dtype)
        attend["window"] = None if job.window is None else {"left": job.window, "right": job.window}
        execution = to_execution(ringattn.Execution(kernel=job.kernel, sage=job.sage))
        result = self._channel(job).bench(attend=attend, execution=execution, seconds=seconds)
        stayed_exact = job.sage and result.report.precision != "sage"
        if stayed_exact or job.kernel not in ("auto", result.report.kernel):
            raise ringattn.Error("; ".join(result.report.notes))
        return float(result.tflops)

    def _channel(self, job: Job) -> Channel:
        key = job.server or (job.device, job.transport, job.ranks)
        if key not in self._channels:
            service = (
                ringattn.Client(job.server)
                if job.server
                else serving(device=job.device, transport=job.transport, ranks=job.ranks)
            )
            self._channels[key] = self.enter_context(service)._channel
        return self._channels[key]


def measure(
    services: Services, cases: list[Case], rounds: int, seconds: float
) -> list[report.Result]:
    """Times cases that have one baseline. Its turn is in the middle of each round."""
    peer, job = cases[0].reference
    time_baseline: Callable[[], float]
    if peer is None:
        time_baseline = partial(services.tflops, job, seconds)
    else:
        time_baseline = partial(peers.tflops, peers.prepare(peer, job), job, seconds)

    theirs: list[float] = []
    results = [report.Result(case, theirs=theirs) for case in cases]

    def time_case(result: report.Result) -> None:
        if result.failure:
            return
        try:
            result.ours.append(min(services.tflops(one, seconds) for one in result.case.jobs))
        except ringattn.Error as error:
            result.failure = str(error)

    turns: list[Callable[[], None]] = [partial(time_case, result) for result in results]
    turns.insert((len(turns) + 1) // 2, lambda: theirs.append(time_baseline()))
    for _ in range(rounds):
        for turn in turns:
            turn()
        turns.reverse()  # Whoever goes later meets a warmer card.
    return results


def against_service(cases: list[Case], address: str) -> list[Case]:
    """The cases that a running service can do, each with that service as its baseline."""
    with ringattn.Client(address) as client:
        status = client.status()
    ranks = status.ranks

    def suits(job: Job) -> bool:
        return (
            ranks[0].device.startswith(job.device)
            and job.ranks == len(ranks)
            and job.transport in ("auto", status.transport)
            and job.kernel in ("auto", *ranks[0].kernels)
            and (job.sage is None or "hopper" in ranks[0].kernels)
        )

    names = {  # A job that several cases share keeps the name of the first.
        replace(job, transport=cast(Transport, status.transport)): case.name
        + (f", rank {job.ring_rank}" if len(case.jobs) > 1 else "")
        for case in reversed(cases)
        for job in reversed(case.jobs)
        if suits(job)
    }
    return [
        Case("service", name, (job,), replace(job, server=address), LEAST_SHARE, address)
        for job, name in reversed(names.items())
    ]


def save(results: list[report.Result], host: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    lines = [host, "", report.HEADER, *map(report.row, results)]
    (folder / "performance.md").write_text("\n".join(lines) + "\n")
    report.plot(results, host, folder / "performance.png")


def describe_host() -> str:
    if not torch.cuda.is_available():
        return f"{torch.get_num_threads()} CPU threads, PyTorch {torch.__version__}"
    cudnn = torch.backends.cudnn.version()
    return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, cuDNN {cudnn}"


def main() -> None:
    gpus = torch.cuda.device_count()
    cases = [case for case in all_cases(gpus) if gpus or case.group == "cpu"]
    groups = sorted({case.group for case in cases})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=groups, default=groups)
    parser.add_argument("--only", default="", help="run the cases whose name holds this")
    parser.add_argument("--with-target", action="store_true", help="skip the cases without one")
    parser.add_argument("--against-service", metavar="HOST:PORT", help="in place of the peers")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.3, help="of timing, in each turn")
    parser.add_argument("--out", type=Path, help="a folder for performance.md and performance.png")
    options = parser.parse_args()
    cases = [c for c in cases if c.group in options.groups and options.only in c.name]
    cases = [c for c in cases if c.target or not options.with_target]
    if options.against_service:
        cases = against_service(cases, options.against_service)
    if not cases or options.rounds < 1:
        parser.error("these options leave nothing to measure")

    host = describe_host()
    print(host, "", report.HEADER, sep="\n", flush=True)
    results = []
    with Services() as services:
        for reference in dict.fromkeys(case.reference for case in cases):
            together = [case for case in cases if case.reference == reference]
            for result in measure(services, together, options.rounds, options.seconds):
                print(report.row(result), flush=True)
                results.append(result)
            results.sort(key=lambda result: cases.index(result.case))
            if options.out:  # Each time, so that a run that is cut short keeps its results.
                save(results, host, options.out)
    if any(result.failure for result in results):
        raise SystemExit("some cases failed")
    if options.against_service and any(median(r.ratios) < LEAST_SHARE for r in results):
        raise SystemExit(f"some cases are slower than on {options.against_service}")


if __name__ == "__main__":
    main()
