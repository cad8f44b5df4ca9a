"""Checks whether this host can serve, and says what to do where it cannot."""

import ctypes
import os
import re
import shutil
import socket
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from .. import __version__
from .._errors import Error
from .._types import Device, Execution, Transport
from .daemon import find_program
from .driver import Driver
from .service import LocalService

_MIB = 2**20
# NCCL's fallback between GPUs without peer access buffers there. Docker's default is 64 MiB.
_SHARED_BYTES = 1024 * _MIB
_RING_SECONDS = 120
_REINSTALL = (
    "Install ringattn again on this host, without RINGATTN_CLIENT_ONLY, or run ./dev build."
)


@dataclass(frozen=True)
class Finding:
    check: str
    result: Literal["ok", "skipped", "warning", "failed"]
    detail: str
    remedy: str = ""


def _output(*command: str) -> str:
    try:
        reply = subprocess.run(command, capture_output=True, text=True, timeout=30, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return (reply.stdout or reply.stderr).strip()


def _libraries(program: str) -> dict[str, str]:
    """The path of each that it links, or "not found"."""
    return dict(re.findall(r"(\S+) => (not found|/.*?(?= \(0x))", _output("ldd", program)))


def _check_daemons() -> Finding:
    for name in ("ringattn-coordinator", "ringattn-worker"):
        try:
            program = find_program(name)
        except Error:
            return Finding("daemons", "failed", f"{name} is not installed", _REINSTALL)
        if missing := [one for one, path in _libraries(program).items() if path == "not found"]:
            remedy = "Install those libraries, or add their folder to LD_LIBRARY_PATH."
            return Finding("daemons", "failed", f"{name} lacks {', '.join(missing)}", remedy)
        if (version := _output(program, "--version")) != __version__:
            detail = f"{program} --version says {version!r}, but this command is {__version__}"
            return Finding("daemons", "failed", detail, _REINSTALL)
    return Finding("daemons", "ok", f"{__version__}, in {os.path.dirname(program)}")


def _check_driver(device: Device, built_for: int | None) -> tuple[Finding, Driver | None]:
    """`built_for` is the major version of CUDA that the worker links."""
    if device == "cpu":
        return Finding("driver", "skipped", "--device is cpu"), None
    try:
        driver = Driver()
    except OSError:
        remedy = "To use GPUs, install NVIDIA's driver. A container needs --gpus or a GPU request."
        detail = "there is no libcuda.so.1, so ranks can use only the CPU"
        return Finding("driver", "failed" if device == "cuda" else "warning", detail, remedy), None
    except Error as error:
        remedy = (
            "See what nvidia-smi says. Reboot after a driver upgrade, and on a host with "
            "NVSwitch start nvidia-fabricmanager."
        )
        return Finding("driver", "failed", str(error), remedy), None
    detail = "supports CUDA {}.{}".format(*driver.cuda_version)
    if built_for is not None and driver.cuda_version[0] < built_for:
        detail += f", but the worker was built with CUDA {built_for}"
        remedy = "Upgrade the driver, or build ringattn with an older CUDA toolkit."
        return Finding("driver", "failed", detail, remedy), None
    return Finding("driver", "ok", detail), driver


def _check_gpus(driver: Driver, device: Device, built_for: int | None) -> Finding:
    kinds = Counter(driver.gpus())
    if not kinds:
        remedy = "Check CUDA_VISIBLE_DEVICES, and that the job or the container asked for GPUs."
        result: Literal["failed", "warning"] = "failed" if device == "cuda" else "warning"
        return Finding("GPUs", result, "none is visible", remedy)
    detail = ", ".join(
        "{} of {} (sm_{}{})".format(count, gpu.name, *gpu.capability)
        for gpu, count in kinds.items()
    )
    if built_for is None:
        remedy = "Build ringattn again with nvcc on PATH, or pass --device cpu."
        return Finding("GPUs", "failed", f"{detail}, but no worker here has CUDA", remedy)
    if len(kinds) > 1:
        remedy = "A ring goes at its slowest GPU's pace. Choose one kind by CUDA_VISIBLE_DEVICES."
        return Finding("GPUs", "warning", detail, remedy)
    return Finding("GPUs", "ok", detail)


def _check_peer_access(driver: Driver | None) -> Finding:
    if driver is None or driver.count < 2:
        return Finding("peer access", "skipped", "it takes two GPUs")
    if pairs := driver.pairs_without_peer_access():
        detail = "none between GPUs " + ", ".join(f"{a} and {b}" for a, b in pairs)
        remedy = "Their traffic will cross host memory. Choose linked GPUs: nvidia-smi topo -p2p r"
        return Finding("peer access", "warning", detail, remedy)
    return Finding("peer access", "ok", "between every pair")


def _check_nccl(path: str | None) -> Finding:
    if path is None:
        return Finding("NCCL", "skipped", "no worker here has CUDA")
    code = ctypes.c_int(0)
    try:
        ctypes.CDLL(path).ncclGetVersion(ctypes.byref(code))
    except OSError as error:
        remedy = "Install libnccl2, or add its folder to LD_LIBRARY_PATH."
        return Finding("NCCL", "failed", f"it does not load: {error}", remedy)
    version = f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"
    return Finding("NCCL", "ok", f"{version}, at {path}")


def _check_mpi() -> Finding:
    remedy = "To launch by mpirun, put Open MPI 4 or 5 on PATH. Other launchers do not need it."
    if (program := shutil.which("mpirun")) is None:
        return Finding("MPI", "warning", "mpirun is not on PATH", remedy)
    version = _output(program, "--version").partition("\n")[0]
    if re.search(r"\((Open MPI|OpenRTE)\) [4-9]\.", version):
        return Finding("MPI", "ok", version)
    return Finding("MPI", "warning", f"{program} says {version!r}", remedy)


def _check_shared_memory(gpus: int) -> Finding:
    remedy = "Give a container --shm-size=1g, or a pod an emptyDir of medium Memory at /dev/shm."
    try:
        with tempfile.TemporaryFile(dir="/dev/shm") as file:
            os.posix_fallocate(file.fileno(), 0, _MIB)
    except OSError as error:
        detail = f"/dev/shm cannot be written: {error.strerror}"
        return Finding("shared memory", "failed" if gpus else "warning", detail, remedy)
    free = shutil.disk_usage("/dev/shm").free
    detail = f"{free // _MIB:,} MiB free in /dev/shm"
    if gpus > 1 and free < _SHARED_BYTES - 64 * _MIB:
        return Finding("shared memory", "warning", detail, remedy)
    return Finding("shared memory", "ok", detail)


def _check_port(address: str) -> Finding:
    host, _, port = address.rpartition(":")
    family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
    try:
        socket.create_server((host.strip("[]"), int(port)), family=family).close()
    except OSError as error:
        remedy = f"Choose another --listen, or find what holds the port: ss -ltnp sport = :{port}"
        return Finding("port", "failed", f"cannot listen on {address}: {error.strerror}", remedy)
    return Finding("port", "ok", f"{address} is free")


def _check_ring(ranks: int, device: Device, transport: Transport) -> Finding:
    """Attention over real ranks, against NumPy's. Inputs and output are fp16, good to 1e-3."""
    q, k, v = np.random.default_rng(0).standard_normal((3, 64 * ranks, 2, 64)).astype(np.float16)
    weights = np.exp(np.einsum("qhd,khd->hqk", q, k, dtype=np.float64) / 8)
    expected = np.einsum("hqk,khd->qhd", weights / weights.sum(axis=-1, keepdims=True), v)
    remedy = "NCCL_DEBUG=INFO ringattn serve shows the ranks' logs. See docs/operations.md."
    try:
        with (
            LocalService(ranks=ranks, device=device, transport=transport, restart=False) as service,
            service.client() as client,
        ):
            execution = Execution(cp_size=ranks, strategy="ring")
            tensors = {"q": q, "k": k, "v": v}
            result = client.attend(tensors, execution=execution, timeout=_RING_SECONDS)
    except Error as error:
        return Finding("ring", "failed", str(error), remedy)
    deviation = np.linalg.norm(result.out - expected) / np.linalg.norm(expected)
    report = result.report
    detail = f"{ranks} ranks over {report.transport}, {report.kernel} kernel, error {deviation:.0e}"
    if not deviation < 2e-3:
        remedy = "The result is wrong. Look for GPU faults with nvidia-smi -q -d ECC and dmesg."
        return Finding("ring", "failed", detail, remedy)
    return Finding("ring", "ok", detail)


def examine(device: Device, transport: Transport, addresses: Sequence[str]) -> Iterator[Finding]:
    daemons = _check_daemons()
    yield daemons
    try:
        linked = _libraries(find_program("ringattn-worker"))
    except Error:
        linked = {}
    cublas = re.search(r"libcublasLt\.so\.(\d+)", " ".join(linked))
    built_for = int(cublas[1]) if cublas else None

    finding, driver = _check_driver(device, built_for)
    yield finding
    if driver is None:
        yield Finding("GPUs", "skipped", "they need the driver")
    else:
        yield _check_gpus(driver, device, built_for)
    yield _check_peer_access(driver)
    nccl = linked.get("libnccl.so.2")
    yield _check_nccl("libnccl.so.2" if nccl == "not found" else nccl)
    yield _check_mpi()
    gpus = driver.count if driver is not None and built_for is not None else 0
    yield _check_shared_memory(gpus)
    yield from map(_check_port, addresses)
    if daemons.result == "ok":
        yield _check_ring(max(gpus, 2), "cuda" if gpus else device, transport)
    else:
        yield Finding("ring", "skipped", "it needs the daemons")
