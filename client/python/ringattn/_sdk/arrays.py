"""NumPy arrays and PyTorch tensors to raw tensors, and back. It never imports PyTorch."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .._errors import Error, InvalidInputError
from .._files.tensors import Layout, RawTensor
from .._routes.regions import create_region
from .._types import AttendResult, Report

_DTYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "int32": "I32", "int64": "I64"}
_MASK_DTYPES = {"bool": "BOOL", "uint8": "U8"}
_NUMPY = {"F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16, "I32": "<i4", "I64": "<i8"}


def _is_torch(value: object, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), kind, ()))


def _spell(name: str, dtype: Any) -> str:
    """As safetensors does."""
    given = str(dtype).removeprefix("torch.") if _is_torch(dtype, "dtype") else np.dtype(dtype).name
    if name == "block_mask":  # A wrong type is refused later, with the shape that is wanted.
        return (_DTYPES | _MASK_DTYPES).get(given, given)
    if given not in _DTYPES:
        raise InvalidInputError(
            f"{name} is {given}. Tensors are float32, float16 or bfloat16, "
            "and lengths are int32 or int64."
        )
    return _DTYPES[given]


def _from_torch(name: str, tensor: Any) -> NDArray[Any]:
    bf16 = _spell(name, tensor.dtype) == "BF16"
    try:
        bits = tensor.detach().view(sys.modules["torch"].int16) if bf16 else tensor
        array: NDArray[Any] = bits.numpy(force=True)
    except (RuntimeError, TypeError) as error:  # It is sparse, say, or has no data.
        raise InvalidInputError(f"{name} cannot be read: {error}") from None
    return array.view(ml_dtypes.bfloat16) if bf16 else array


def _to_torch(array: NDArray[Any]) -> Any:
    torch = sys.modules["torch"]
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_raw(name: str, values: Any) -> RawTensor:
    """Copies only what is not already on the host, row-major and little-endian."""
    array = _from_torch(name, values) if _is_torch(values, "Tensor") else np.asarray(values)
    layout = Layout(_spell(name, array.dtype), array.shape)
    if array.dtype.hasobject:
        return RawTensor(layout, memoryview(b""))
    if array.dtype.byteorder == ">":
        array = array.astype(array.dtype.newbyteorder("<"))
    return RawTensor(layout, _bytes_of(np.ascontiguousarray(array)))


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _from_raw(tensor: RawTensor) -> NDArray[Any]:
    values: NDArray[Any] = np.frombuffer(tensor.data, np.uint8).view(_NUMPY[tensor.layout.dtype])
    return values.reshape(tensor.layout.shape)


def shared_array(shape: Sequence[int], dtype: Any) -> Any:
    """Zeros, in memory that ranks on this host read in place: a NumPy array, or for a PyTorch
    `dtype` a tensor. Ranks pin it on its first use, so keep it for many calls.

    A call with an input in such memory gets its results in shared memory too.
    """
    layout = Layout(_spell("dtype", dtype), tuple(shape))
    if min(shape, default=0) < 0 or math.prod(shape) > sys.maxsize // 8:
        raise InvalidInputError(f"shape is {list(shape)}, which no array can have")
    try:
        region = create_region(layout.bytes)
    except OSError as error:
        raise Error(f"cannot make {layout.bytes} bytes of shared memory: {error}") from None
    array = _from_raw(RawTensor(layout, memoryview(region)[: layout.bytes]))
    return _to_torch(array) if _is_torch(dtype, "dtype") else array


class ArraySink:
    """Collects a result in memory."""

    def __init__(self) -> None:
        self.arrays: dict[str, NDArray[Any]] = {}

    def begin(self, layouts: Mapping[str, Layout]) -> None:
        self.arrays = {name: np.empty(x.shape, _NUMPY[x.dtype]) for name, x in layouts.items()}

    def view(self, name: str) -> memoryview:
        return _bytes_of(self.arrays[name])

    def write(self, name: str, offset: int, data: bytes | memoryview) -> None:
        self.view(name)[offset : offset + len(data)] = data

    def adopt(self, tensors: Mapping[str, RawTensor]) -> None:
        self.arrays = {name: _from_raw(tensor) for name, tensor in tensors.items()}

    def result(self, queries: Any, report: Report) -> AttendResult:
        out, lse = self.arrays["out"], self.arrays["lse"]
        if _is_torch(queries, "Tensor"):
            out, lse = _to_torch(out).to(queries.device), _to_torch(lse).to(queries.device)
        return AttendResult(out=out, lse=lse, report=report)
