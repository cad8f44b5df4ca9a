"""Turns an Encode's finished rows into the kind of file that the output's suffix names."""

import contextlib
import dataclasses
import itertools
import json
import os
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import orjson
from numpy.typing import NDArray

from .._errors import InvalidInputError
from .output import write_whole
from .progress import HEADER_BYTES, Progress
from .tensors import Layout, TensorWriter

_KINDS = {
    ".npy": "npy",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
}
# Any suffix that is in neither list gets safetensors.
_NOT_WRITTEN = (
    ".arrow .csv .feather .gz .h5 .hdf5 .json .npz .pickle .pkl .pt .pth .tsv .txt .xlsx .zip .zst"
)
_SIDECAR_VERSION = 1
_SIDECAR_START = re.compile(rb'{"version": \d+, "model": ".*", "revision": ".*", "fingerprint": "')
_BLOCK_VALUES = 1 << 20
_MAX_BLOCK_ROWS = 1 << 15


@dataclasses.dataclass(frozen=True)
class Naming:
    """What an output calls its rows. With layers, each has an equal part of every row."""

    name: str
    layers: Sequence[int] = ()

    @property
    def tensors(self) -> list[str]:
        return self._for_each_layer(self.name)

    @property
    def columns(self) -> list[str]:
        return self._for_each_layer("embedding")

    @property
    def is_flat(self) -> bool:
        """Whether a row is a single value, and not a vector."""
        return self.name == "logprobs"

    def kind_of(self, output: Path) -> str:
        """Refuses a kind of file that cannot hold the rows."""
        kinds = ["safetensors", "parquet", "npy", "jsonl"]
        if self.is_flat:
            kinds = ["safetensors", "npy"]
        elif len(self.layers) > 1:
            kinds.remove("npy")
        suffix = output.suffix.lower()
        kind = _KINDS.get(suffix, "safetensors")
        if suffix in _NOT_WRITTEN.split() or kind not in kinds:
            what = " with several layers" * (len(self.layers) > 1)
            choices = f".{', .'.join(kinds[:-1])} or .{kinds[-1]}"
            raise InvalidInputError(f"cannot write {output}{what}: name a {choices} file")
        return kind

    def _for_each_layer(self, name: str) -> list[str]:
        return [f"{name}.{layer}" for layer in self.layers] or [name]


@dataclasses.dataclass(frozen=True)
class Embeddings:
    """All that an output holds but its rows."""

    naming: Naming
    shape: tuple[int, int]
    origin: Mapping[str, str]
    """The model, its revision and its fingerprint."""
    ids: Callable[[], Iterator[int | str]]
    """One for each row."""
    has_integer_ids: bool
    needs_ids: bool
    """Whether they say more than a row's place does."""
    integers: Mapping[str, NDArray[np.int32]]

    @property
    def layout(self) -> Layout:
        """Of each tensor."""
        rows, width = self.shape[0], self.shape[1] // len(self.naming.tensors)
        return Layout("F32", (rows,) if self.naming.is_flat else (rows, width))


def sidecar_path(output: Path) -> Path:
    return Path(f"{output}.meta.json")


def write_embeddings(output: Path, progress: Progress, result: Embeddings) -> None:
    kind = result.naming.kind_of(output)
    lists: dict[str, Iterable[int | str]] = {}
    if kind in ("safetensors", "npy") and result.needs_ids:
        lists["ids"] = result.ids()
    if kind == "npy":
        lists |= {name: values.tolist() for name, values in result.integers.items()}
    has_sidecar = bool(lists) or kind in ("npy", "jsonl")
    with contextlib.ExitStack() as stack:
        if has_sidecar:
            _write_sidecar(stack.enter_context(write_whole(sidecar_path(output))), result, lists)
        if kind in ("parquet", "jsonl"):
            progress.save()
            write = _write_parquet if kind == "parquet" else _write_lines
            write(stack.enter_context(write_whole(output)), result, _blocks(progress, result))
        elif len(result.naming.tensors) > 1:
            progress.save()
            _write_tensors(stack.enter_context(write_whole(output)), progress, result)
        else:
            progress.is_resumable = False
            file = progress.draft.file
            file.truncate(HEADER_BYTES + Layout("F32", result.shape).bytes)
            (_complete_npy if kind == "npy" else _complete_tensors)(file, result)
            progress.draft.rename(Path(os.path.realpath(output)))
    if not has_sidecar:
        _remove_sidecar(sidecar_path(output))
    if output.is_symlink():  # The file that it names may have been written by that name before.
        other = sidecar_path(output.resolve())
        if other.resolve() != sidecar_path(output).resolve():
            _remove_sidecar(other)


def _remove_sidecar(path: Path) -> None:
    """An earlier output's would give wrong ids. Another program's file of that name stays."""
    with contextlib.suppress(FileNotFoundError, IsADirectoryError), path.open("rb") as file:
        if _SIDECAR_START.match(file.read(HEADER_BYTES)):
            path.unlink()


def _write_sidecar(
    file: IO[bytes], result: Embeddings, lists: Mapping[str, Iterable[int | str]]
) -> None:
    file.write(json.dumps({"version": _SIDECAR_VERSION, **result.origin})[:-1].encode())
    for name, values in lists.items():
        file.write(f', "{name}": ['.encode())
        file.writelines(f"{', ' * bool(n)}{json.dumps(x)}".encode() for n, x in enumerate(values))
        file.write(b"]")
    file.write(b"}\n")


def _complete_tensors(
    file: IO[bytes], result: Embeddings, offset: int = HEADER_BYTES
) -> TensorWriter:
    """Writes all but the rows."""
    layouts = dict.fromkeys(result.naming.tensors, result.layout)
    layouts |= {name: Layout("I32", values.shape) for name, values in result.integers.items()}
    writer = TensorWriter(file)
    writer.begin(layouts, result.origin, offset)
    for name, values in result.integers.items():
        writer.write(name, 0, values.astype("<i4").tobytes())
    return writer


def _write_tensors(file: IO[bytes], progress: Progress, result: Embeddings) -> None:
    writer, names, offset = _complete_tensors(file, result, 0), result.naming.tensors, 0
    for _, parts in _blocks(progress, result):
        for name, part in zip(names, parts, strict=True):
            writer.write(name, offset, part.tobytes())
        offset += parts[0].nbytes


def _complete_npy(file: IO[bytes], result: Embeddings) -> None:
    start = np.lib.format.magic(1, 0) + struct.pack("<H", HEADER_BYTES - 10)
    fields = repr({"descr": "<f4", "fortran_order": False, "shape": result.layout.shape}).encode()
    file.seek(0)
    file.write((start + fields).ljust(HEADER_BYTES - 1) + b"\n")


_Block = tuple[list[int | str], list[NDArray[np.float32]]]
"""Some rows' ids, and each layer's part of them."""


def _blocks(progress: Progress, result: Embeddings) -> Iterator[_Block]:
    ids = result.ids()
    for rows in progress.read(min(_BLOCK_VALUES // result.shape[1] + 1, _MAX_BLOCK_ROWS)):
        parts = np.hsplit(rows, len(result.naming.tensors))
        yield list(itertools.islice(ids, len(rows))), list(map(np.ascontiguousarray, parts))


def _write_parquet(file: IO[bytes], result: Embeddings, blocks: Iterable[_Block]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    width = result.layout.shape[1]
    columns = {
        "id": pa.int64() if result.has_integer_ids else pa.string(),
        **dict.fromkeys(result.naming.columns, pa.list_(pa.float32(), width)),
    }
    schema = pa.schema(columns, metadata=dict(result.origin))
    with pq.ParquetWriter(file, schema, use_dictionary=False) as writer:
        for ids, parts in blocks:
            keys: Any = ids if result.has_integer_ids else list(map(str, ids))
            vectors = [pa.FixedSizeListArray.from_arrays(part.ravel(), width) for part in parts]
            writer.write_batch(pa.record_batch([keys, *vectors], schema=schema))


def _write_lines(file: IO[bytes], result: Embeddings, blocks: Iterable[_Block]) -> None:
    fields = "".join(f', "{name}": %b' for name in result.naming.columns)
    line = f'{{"id": %b{fields}}}\n'.encode()
    for ids, parts in blocks:
        for key, *rows in zip(ids, *parts, strict=True):
            vectors = (orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY) for row in rows)
            file.write(line % (json.dumps(key).encode(), *vectors))
