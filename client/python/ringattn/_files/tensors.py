"""Safetensors files as raw bytes: mapped for reading, and written piece by piece.

The safetensors package wants whole tensors in memory, and these can be larger than that.
"""

import contextlib
import json
import math
import mmap
import os
import stat
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from .._errors import InvalidInputError
from .output import write_whole
from .text import parse_json

_ITEM_BYTES = {
    **dict.fromkeys(["BOOL", "I8", "U8", "F8_E4M3", "F8_E5M2"], 1),
    **dict.fromkeys(["F16", "BF16", "I16", "U16"], 2),
    **dict.fromkeys(["F32", "I32", "U32"], 4),
    **dict.fromkeys(["F64", "I64", "U64"], 8),
}
_PREFIX = struct.Struct("<Q")  # The length of the JSON header.
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


@dataclass(frozen=True)
class Layout:
    dtype: str
    """As safetensors spells it."""
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * _ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class RawTensor:
    layout: Layout
    data: memoryview


def _map(path: Path) -> memoryview:
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode) or status.st_size == 0:
                return memoryview(file.read())  # A pipe or an empty file cannot be mapped.
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from None


def _split(path: Path, file: memoryview) -> tuple[dict[str, object], memoryview]:
    """The header and the tensors' bytes."""
    if len(file) <= _PREFIX.size:
        raise InvalidInputError(f"{path} is cut off: it has only {len(file)} bytes")
    (size,) = _PREFIX.unpack_from(file)
    if size > _MAX_HEADER_BYTES or file[_PREFIX.size] != ord("{"):
        raise InvalidInputError(f"{path} is not a safetensors file")
    end = _PREFIX.size + size
    if end > len(file):
        raise InvalidInputError(
            f"{path} is cut off: its header needs {end} bytes, and the file has {len(file)}"
        )
    text = bytes(file[_PREFIX.size : end]).decode(errors="replace")
    header = parse_json(text, f"the header of {path}")
    assert isinstance(header, dict)  # It starts with a brace.
    header.pop("__metadata__", None)
    return header, file[end:]


def _counts(where: str, entry: Mapping[str, object], field: str) -> list[int]:
    values = entry.get(field)
    if not isinstance(values, list) or any(type(n) is not int or n < 0 for n in values):
        raise InvalidInputError(f"{where} has {field} {values!r:.80}, not a list of counts")
    return values


def _locate(where: str, entry: object) -> tuple[int, int, Layout]:
    if not isinstance(entry, dict):
        raise InvalidInputError(f"{where} has no dtype, shape and data_offsets")
    dtype = entry.get("dtype")
    if not isinstance(dtype, str) or dtype not in _ITEM_BYTES:
        raise InvalidInputError(f"{where} has the unknown dtype {dtype!r}")
    layout = Layout(dtype, tuple(_counts(where, entry, "shape")))
    offsets = _counts(where, entry, "data_offsets")
    if len(offsets) != 2 or offsets[1] - offsets[0] != layout.bytes:
        raise InvalidInputError(
            f"{where} is {dtype} {list(layout.shape)}, which takes {layout.bytes} bytes, "
            f"but its data_offsets are {offsets}"
        )
    return offsets[0], offsets[1], layout


def read_tensors(path: Path) -> dict[str, RawTensor]:
    """Checks the whole header, and reads none of the data."""
    header, data = _split(path, _map(path))
    places = {name: _locate(f"{path}: tensor {name!r}", entry) for name, entry in header.items()}
    tensors, covered = {}, 0
    for name, (begin, end, layout) in sorted(places.items(), key=lambda item: item[1][:2]):
        if begin != covered:
            fault = "overlaps the one before it" if begin < covered else "follows a gap"
            raise InvalidInputError(
                f"{path}: tensor {name!r} {fault}: it starts at byte {begin}, not {covered}"
            )
        if end > len(data):
            raise InvalidInputError(
                f"{path} is cut off: tensor {name!r} ends at byte {end} of the data, "
                f"and the file holds {len(data)}"
            )
        tensors[name], covered = RawTensor(layout, data[begin:end]), end
    if covered != len(data):
        raise InvalidInputError(f"{path} has {len(data) - covered} bytes after its last tensor")
    return tensors


class TensorWriter:
    """Takes the layouts first, and then pieces of the tensors in any order."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._starts: dict[str, int] = {}

    def begin(self, layouts: Mapping[str, Layout]) -> None:
        header, starts, end = {}, {}, 0
        # The widest types go first, so that every tensor is aligned.
        for name, layout in sorted(layouts.items(), key=lambda item: -_ITEM_BYTES[item[1].dtype]):
            starts[name], end = end, end + layout.bytes
            offsets = [starts[name], end]
            header[name] = {"dtype": layout.dtype, "shape": layout.shape, "data_offsets": offsets}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        self._file.seek(0)
        self._file.write(_PREFIX.pack(len(text)) + text)
        self._starts = {name: self._file.tell() + start for name, start in starts.items()}

    def write(self, name: str, offset: int, data: bytes | memoryview) -> None:
        self._file.seek(self._starts[name] + offset)
        self._file.write(data)

    def write_all(self, tensors: Mapping[str, RawTensor]) -> None:
        self.begin({name: tensor.layout for name, tensor in tensors.items()})
        for name, tensor in tensors.items():
            self.write(name, 0, tensor.data)


@contextlib.contextmanager
def write_tensors(path: Path) -> Iterator[TensorWriter]:
    with write_whole(path) as file:
        yield TensorWriter(file)
