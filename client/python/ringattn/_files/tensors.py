"""Safetensors files as raw bytes: mapped for reading, and written piece by piece.

The safetensors package reads and checks the header. It is not given the data, which may be larger
than memory: it copies what it reads (a 1 GiB tensor took 1 GiB), and writes only whole tensors.
"""

import contextlib
import json
import math
import mmap
import shutil
import struct
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from .._errors import InvalidInputError
from .output import write_whole

_ITEM_BYTES = {
    **dict.fromkeys(["BOOL", "I8", "U8", "F8_E4M3", "F8_E5M2"], 1),
    **dict.fromkeys(["F16", "BF16", "I16", "U16"], 2),
    **dict.fromkeys(["F32", "I32", "U32"], 4),
    **dict.fromkeys(["F64", "I64", "U64"], 8),
}
_PREFIX = struct.Struct("<Q")  # The length of the JSON header.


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


def read_tensors(path: Path) -> dict[str, RawTensor]:
    """Checks the whole header, and reads none of the data."""
    try:
        with path.open("rb") as file:
            if path.is_file():
                return _map(path, file)
            with tempfile.NamedTemporaryFile() as copy:  # A pipe cannot be mapped.
                shutil.copyfileobj(file, copy)
                copy.flush()
                return _map(path, copy)
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror or error}") from None


def _map(path: Path, file: IO[bytes]) -> dict[str, RawTensor]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(file.name, "numpy") as header:
            slices = {name: header.get_slice(name) for name in header.offset_keys()}
    except SafetensorError as error:
        raise InvalidInputError(f"{path} is cut off, or not valid safetensors: {error}") from None
    data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    tensors, begin = {}, _PREFIX.size + _PREFIX.unpack_from(data)[0]
    for name, one in slices.items():  # The format allows no gap between them.
        layout = Layout(one.get_dtype(), tuple(one.get_shape()))
        if layout.dtype not in _ITEM_BYTES:
            raise InvalidInputError(f"{path}: tensor {name!r} has the unknown dtype {layout.dtype}")
        tensors[name] = RawTensor(layout, data[begin : begin + layout.bytes])
        begin += layout.bytes
    return tensors


class TensorWriter:
    """Takes the layouts first, and then pieces of the tensors in any order."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._starts: dict[str, int] = {}

    def begin(
        self,
        layouts: Mapping[str, Layout],
        metadata: Mapping[str, str] | None = None,
        data_offset: int = 0,
    ) -> None:
        """The header is padded to `data_offset`, for a file that already has data there."""
        header: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
        starts, end = {}, 0
        # The widest types go first, so that every tensor is aligned.
        for name, layout in sorted(layouts.items(), key=lambda item: -_ITEM_BYTES[item[1].dtype]):
            starts[name], end = end, end + layout.bytes
            offsets = [starts[name], end]
            header[name] = {"dtype": layout.dtype, "shape": layout.shape, "data_offsets": offsets}
        text = json.dumps(header).encode()
        text = (text + b" " * (-len(text) % 8)).ljust(data_offset - _PREFIX.size)
        assert data_offset in (0, _PREFIX.size + len(text))
        self._file.seek(0)
        self._file.write(_PREFIX.pack(len(text)) + text)
        self._starts = {name: self._file.tell() + start for name, start in starts.items()}

    def write(self, name: str, offset: int, data: bytes | memoryview) -> None:
        self._file.seek(self._starts[name] + offset)
        self._file.write(data)


@contextlib.contextmanager
def write_tensors(path: Path) -> Iterator[TensorWriter]:
    with write_whole(path) as file:
        yield TensorWriter(file)
