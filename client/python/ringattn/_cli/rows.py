"""Where `ringattn encode` puts its rows, which come in any order: in a file, or on the screen."""

import dataclasses
import json
import sys
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from .._files.tensors import Layout, TensorWriter
from .._sdk.encode import EncodeJob
from .._types import EncodeResult, OnRows


def save_rows(writer: TensorWriter, name: str, job: EncodeJob) -> OnRows:
    integers: dict[str, Any] = {}
    if name == "hidden" or job.token_ids:
        integers["input_lengths"] = job.lengths
    if job.token_ids:
        offsets = zip(job.token_offsets, job.lengths, strict=True)
        integers["token_ids"] = np.concatenate(job.token_ids)
        integers["token_offsets"] = np.concatenate([each or [(0, 0)] * n for each, n in offsets])
    layouts = {key: Layout("I32", np.shape(values)) for key, values in integers.items()}
    writer.begin({name: Layout("F32", (job.rows, job.width))} | layouts)
    for key, values in integers.items():
        writer.write(key, 0, np.asarray(values, "<i4").tobytes())
    return lambda first, rows: writer.write(name, first * rows[0].nbytes, rows.tobytes())


class RowSpool:
    """Keeps rows in a file until all are there."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._row_bytes = 0

    def write(self, first: int, rows: NDArray[np.float32]) -> None:
        self._row_bytes = rows[0].nbytes
        self._file.seek(first * self._row_bytes)
        self._file.write(rows.tobytes())

    def as_json(self) -> Iterator[str]:
        """With the fewest digits that give the same fp32 values back."""
        self._file.seek(0)
        while row := self._file.read(self._row_bytes):
            yield f"[{', '.join(map(str, np.frombuffer(row, np.float32)))}]"


def print_json(result: EncodeResult, name: str, rows: Iterator[str]) -> None:
    fields = dataclasses.asdict(result.report) | {
        "tokens": sum(result.input_lengths),
        "input_lengths": result.input_lengths,
        "truncated": result.truncated,
    }
    if result.token_ids is not None:
        fields |= {"token_ids": result.token_ids, "token_offsets": result.token_offsets}
    sys.stdout.write(json.dumps(fields).removesuffix("}"))
    if first := next(rows, None):
        sys.stdout.write(f', "{name}": [{first}')
        sys.stdout.writelines(f", {row}" for row in rows)
        sys.stdout.write("]")
    print("}")
