"""What compare.py measures: each case is one job, and what it is held against."""

from dataclasses import dataclass, replace
from typing import Literal

from ringattn._types import Device, DType, Kernel, Sage, Transport

K = 1024


@dataclass(frozen=True)
class Job:
    """The flags of `ringattn bench attend`."""

    tokens: int
    heads: int
    head_size: int
    causal: bool = False
    window: int | None = None  # On each side.
    bias: str = ""
    ring_share: int = 0
    ring_rank: int = 0
    ranks: int = 1
    kernel: Kernel = "auto"
    sage: Sage | None = None
    dtype: DType = "bf16"
    device: Device = "cuda"
    transport: Transport = "auto"
    server: str = ""  # The address of a running service. By default one is started.


# PyTorch's attention on one device. "cudnn-ring" follows each ring step with a fused merge.
Peer = Literal["cudnn", "flash-2", "cudnn-ring", "torch-cpu"]


@dataclass(frozen=True)
class Case:
    """The ratio is of arithmetic rates, so the baseline may be a job of another size."""

    group: str
    name: str
    jobs: tuple[Job, ...]  # The slowest counts.
    baseline: Peer | Job
    target: float | None = None
    baseline_name: str = ""

    @property
    def reference(self) -> tuple[Peer | None, Job]:
        """Who runs the baseline, where None is ringattn, and on what."""
        if isinstance(self.baseline, Job):
            return None, self.baseline
        return self.baseline, replace(self.jobs[0], kernel="auto", sage=None, transport="auto")


def _kernel(tokens: int, heads: int, size: int, target: float | None, causal: bool = False) -> Case:
    name = f"size {size}, {tokens // K}K x {heads}{', causal' * causal}"
    return Case("kernel", name, (Job(tokens, heads, size, causal),), "cudnn", target)


def _ring_share(tokens: int, transport: Transport) -> Case:
    name = f"1 of 8 ranks, {tokens // K}K a rank, {transport}"
    job = Job(tokens, 32, 128, ring_share=8, transport=transport)
    return Case("ring", name, (job,), "cudnn-ring", 1.10)


def _sage(exact: Case, target: float | None = None, sage: Sage = "auto") -> Case:
    name = f"Sage {sage if sage == 'auto' else ','.join(map(str, sage))}, {exact.name}"
    return Case("sage", name, (replace(exact.jobs[0], sage=sage),), exact.baseline, target)


def all_cases(gpus: int) -> list[Case]:
    plain = Job(16 * K, 32, 128)
    causal = replace(plain, causal=True)
    window = replace(plain, window=64)
    # Under zigzag, the first, middle and last ranks have the three kinds of schedule.
    shares = tuple(replace(causal, ring_share=8, ring_rank=rank) for rank in (0, 3, 7))
    on_cudnn = replace(plain, ring_share=8, kernel="cudnn", transport="peer-copy")
    cpu = Job(4 * K, 8, 64, dtype="f32", device="cpu")
    transports: tuple[Transport, ...] = ("peer-copy", "nccl")
    cases = [
        short := _kernel(16 * K, 32, 128, 1.05),
        long := _kernel(64 * K, 16, 128, 1.05),
        masked := _kernel(16 * K, 32, 128, 1.05, causal=True),
        _kernel(64 * K, 16, 128, 1.15, causal=True),
        narrow := _kernel(16 * K, 32, 64, 1.0),
        _kernel(16 * K, 16, 256, 0.95),
        _kernel(16 * K, 16, 72, 1.25),
        _kernel(16 * K, 16, 80, 1.25),
        Case("kernel", "size 128, 16K x 32", (plain,), "flash-2"),
        *(_ring_share(n * K, transport) for n in (4, 16) for transport in transports),
        *(replace(_ring_share(K, transport), target=None) for transport in transports),
        Case("ring", "1 of 8 ranks, 16K a rank, cudnn kernel", (on_cudnn,), "cudnn-ring", 0.95),
        Case("ring", "slowest of 8 ranks, 16K a rank, causal", shares, causal, 0.93, "one GPU"),
        Case("features", "T5 bias", (replace(plain, bias="t5"),), plain, 0.85, "no bias"),
        Case("features", "window of 64, 64K", (replace(window, tokens=64 * K),), window, 1, "16K"),
        Case("features", "portable kernel", (replace(plain, kernel="portable"),), "flash-2", 0.85),
        _sage(short, 1.35),
        _sage(long, 1.45),
        _sage(short, sage=(64, 64, 256)),
        _sage(short, sage=(64, 32, 32)),
        _sage(masked),
        _sage(narrow),
        _sage(_ring_share(16 * K, "peer-copy")),
        Case("cpu", "fp32, size 64, 4K x 8", (cpu,), "torch-cpu", 0.8),
        Case("cpu", "fp32, size 128, 4K x 8", (replace(cpu, head_size=128),), "torch-cpu", 0.8),
    ]
    if gpus > 1:
        for job in (plain, causal):
            ring = replace(job, tokens=job.tokens * gpus, ranks=gpus)
            name = f"{gpus} GPUs, 16K each{', causal' * job.causal}"
            cases.append(Case("node", name, (ring,), job, None, "one GPU"))
    return cases
