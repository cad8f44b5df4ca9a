"""The C++ library, through the C interface of ringattn/binding/c_api.h."""

import ctypes
import functools
import os
from array import array
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_char_p, c_double, c_int, c_int64, c_void_p
from pathlib import Path

import torch
from torch.utils.dlpack import to_dlpack

from .._errors import Error, ExhaustedError, InvalidInputError, UnavailableError
from ._job import DTYPES, STRATEGIES, Job, Tokens

# By absl::StatusCode.
_ERRORS = {
    3: InvalidInputError,
    4: UnavailableError,
    8: ExhaustedError,
    10: UnavailableError,
    14: UnavailableError,
}

_Rendezvous = ctypes.CFUNCTYPE(c_int, c_void_p, c_int64, POINTER(c_char_p), POINTER(c_int64))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _integers(names: str) -> list[tuple[str, type[c_int64]]]:
    return [(name, c_int64) for name in names.split()]


class _Connection(ctypes.Structure):
    _fields_ = (
        *_integers("gpu threads rank size timeout_ms"),
        ("address", c_char_p),
        ("rendezvous", _Rendezvous),
    )


class _Tokens(ctypes.Structure):
    _fields_ = (("lengths", POINTER(c_int64)), ("ranges", POINTER(c_int64)), ("count", c_int64))


class _BlockMask(ctypes.Structure):
    _fields_ = (*_integers("block_size heads query_blocks key_blocks"), ("kept", c_void_p))


class _Job(ctypes.Structure):
    _fields_ = (
        *_integers("dtype strategy heads kv_heads head_size v_head_size causal sage left right"),
        ("q_scaling", c_double),
        ("softcap", c_double),
        ("sequences", c_int64),
        ("queries", _Tokens),
        ("keys", _Tokens),
        ("block_mask", _BlockMask),
    )


class _Prepared(ctypes.Structure):
    _fields_ = (
        ("plan", c_void_p),
        ("workspace_bytes", c_int64),
        ("strategy", c_char_p),
        ("sage_obstacle", c_char_p),
    )


@functools.cache
def _load() -> ctypes.CDLL:
    """PyTorch is imported by now, so the loader gives the library the NCCL that it has loaded."""
    path = Path(__file__).parent.parent / "_lib" / "libringattn_binding.so"
    if not path.exists():
        raise Error(
            f"{path} is missing. Install ringattn without RINGATTN_CLIENT_ONLY, "
            "or in a checkout run ./dev build"
        )
    # PyTorch has another version of Gloo inside. An extension may have made its symbols global.
    clash = hasattr(ctypes.CDLL(None), "_ZN4gloo7Context7getPairEi")
    try:
        library = ctypes.CDLL(str(path), os.RTLD_DEEPBIND if clash else os.RTLD_LOCAL)
    except OSError as error:
        raise Error(f"ringattn's library cannot be loaded: {error}") from error
    library.ringattn_error.restype = c_char_p
    library.ringattn_allocated_bytes.restype = c_int64
    library.ringattn_all_gather.argtypes = [c_void_p, c_char_p, c_int64, c_char_p]
    library.ringattn_run.argtypes = [c_void_p] * 9
    return library


def _check(code: int) -> None:
    if code != 0:
        raise _ERRORS.get(code, Error)(_load().ringattn_error().decode(errors="replace"))


def _to_c(tokens: Tokens) -> _Tokens:
    def to_array(values: Sequence[int]) -> "ctypes.Array[c_int64]":
        return (c_int64 * len(values)).from_buffer(array("q", values))

    ranges = [value for held in tokens.ranges for value in held]
    return _Tokens(to_array(tokens.lengths), to_array(ranges), len(tokens.ranges))


class Plan:
    """A rank's part of one shape of job. It holds small tables, and borrows its workspace."""

    def __init__(self, prepared: _Prepared) -> None:
        self._handle = c_void_p(prepared.plan)
        self.workspace_bytes: int = prepared.workspace_bytes
        self.strategy: str = prepared.strategy.decode()
        self.sage_obstacle: str = prepared.sage_obstacle.decode()

    def run(self, tensors: Sequence[torch.Tensor | None], stream: int | None) -> None:
        """Takes q, k, v, out, lse, the block mask and the workspace."""
        capsules = [None if tensor is None else to_dlpack(tensor) for tensor in tensors]
        pointers = [capsule and _capsule_pointer(capsule, b"dltensor") for capsule in capsules]
        _check(_load().ringattn_run(self._handle, *pointers, stream))

    def release(self) -> None:
        _load().ringattn_release(self._handle)


class Rank:
    """One device, and its connections to the other ranks' devices."""

    def __init__(
        self,
        device: torch.device,
        rank: int = 0,
        size: int = 1,
        timeout: float = 0,
        address: str = "",
        meet: Callable[[bytes], list[bytes]] = lambda own: [own],
    ) -> None:
        met: list[bytes] = []  # The library reads these after each call has returned.
        failures: list[BaseException] = []

        def rendezvous(own: int, length: int, parts: list[bytes], sizes: list[int]) -> int:
            try:
                met[:] = meet(ctypes.string_at(own, length))
            except BaseException as error:  # It cannot pass through C.
                failures.append(error)
                return 1
            for index, part in enumerate(met):
                parts[index], sizes[index] = part, len(part)
            return 0

        gpu = device.index if device.type == "cuda" else -1
        self.threads = torch.get_num_threads()
        connection = _Connection(
            *(gpu, self.threads, rank, size, round(timeout * 1000)),
            *(address.encode(), _Rendezvous(rendezvous)),
        )
        self.device = device
        self._size = size
        self._handle = c_void_p()
        code = _load().ringattn_connect(byref(connection), byref(self._handle))
        if failures:
            raise failures[0]
        _check(code)

    def measure_rates(self) -> None:
        _check(_load().ringattn_measure_rates(self._handle))

    def all_gather(self, own: bytes) -> bytes:
        """Every rank gives as many bytes."""
        everyone = ctypes.create_string_buffer(len(own) * self._size)
        _check(_load().ringattn_all_gather(self._handle, own, len(own), everyone))
        return everyone.raw

    def prepare(self, job: Job, kept: torch.Tensor | None) -> Plan:
        """`kept` has the bytes of the job's block mask, on the CPU, if the plan is to hold them."""
        shape, options = job.shape, job.options
        given = _Job(
            *(DTYPES.index(shape.dtype), STRATEGIES.index(options.strategy)),
            *(shape.heads, shape.kv_heads, shape.head_size, shape.v_head_size),
            *(options.causal, options.sage, *(options.window or (-1, -1))),
            1 if options.scale is None else 1 / (options.scale * shape.head_size**0.5),
            options.softcap or 0,
            *(len(job.queries.lengths), _to_c(job.queries), _to_c(job.keys)),
        )
        if (mask := options.block_mask) is not None:
            values = None if kept is None else kept.data_ptr()
            given.block_mask = _BlockMask(mask.block_size, *mask.shape, values)
        prepared = _Prepared()
        _check(_load().ringattn_prepare(self._handle, byref(given), byref(prepared)))
        return Plan(prepared)

    def allocated_bytes(self) -> int:
        return int(_load().ringattn_allocated_bytes(self._handle))

    def check(self) -> None:
        _check(_load().ringattn_check(self._handle))

    def abort(self) -> None:
        _load().ringattn_abort(self._handle)

    def close(self) -> None:
        _load().ringattn_close(self._handle)
