"""Where `ringattn encode` puts its rows, which come in any order: in a file, or on the screen."""

import dataclasses
import hashlib
import itertools
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from .._errors import InvalidInputError
from .._files.embeddings import Embeddings, Naming, write_embeddings
from .._files.progress import Progress, Run, Sizes
from .._sdk.corpus import CorpusJob
from .._types import EncodeOptions, Execution, Item, OnProgress, Report
from . import console
from .inputs import warn_of_cuts

_NAME_CHARACTERS = 500  # Of a model's name, which must fit in a file's header.


def prepare(job: CorpusJob, items: Iterator[Item], finished: Iterable[Sizes] = ()) -> None:
    job.prepare(items, finished)
    if not job.sequences:
        raise InvalidInputError("there is nothing to encode: every input was skipped")
    warn_of_cuts(job)


def deciding_flags(options: EncodeOptions, skip_bad: bool) -> dict[str, object]:
    """Those that a resumed run must repeat."""
    prompt, name = options.get("prompt"), options.get("prompt_name")
    prefix = options.get("prefix")
    return {
        "--pooling": options.get("pooling"),
        "--dimensions": options.get("dimensions"),
        "--layer": options.get("layers"),
        "--truncate": options.get("truncate"),
        "--skip-bad": skip_bad,
        "--sage": str((options.get("execution") or Execution()).sage),
        "--prompt or --prompt-name": hashlib.sha256(ascii((prompt, name)).encode()).hexdigest(),
        "--prefix or --prefix-ids": prefix and hashlib.sha256(ascii(prefix).encode()).hexdigest(),
    }


def encode_into(
    progress: Progress,
    job: CorpusJob,
    items: Iterator[Item],
    flags: dict[str, object],
    on_progress: OnProgress,
) -> Report:
    """It goes on from any rows that `progress` has."""
    name, fingerprint = job.model.name[-_NAME_CHARACTERS:], job.model.fingerprint
    prepare(job, items, progress.finished_inputs(fingerprint, flags))
    run = Run(name, fingerprint, flags, job.digest, job.inputs, job.rows, job.width)
    progress.begin(run, job.sizes())
    if progress.done:
        console.print_notes([f"resuming after {progress.done:,} of {job.rows:,} rows"])
    return job.run(progress.write, on_progress)


def save(output: Path, progress: Progress, job: CorpusJob, naming: Naming, needs_ids: bool) -> None:
    integers: dict[str, Any] = {}
    if naming.name in ("hidden", "logprobs") or job.token_ids:
        integers["input_lengths"] = np.fromiter(job.lengths(), np.int32)
    if job.token_ids:
        offsets = zip(job.token_offsets, job.lengths(), strict=True)
        integers["token_ids"] = np.concatenate(job.token_ids)
        integers["token_offsets"] = np.concatenate([each or [(0, 0)] * n for each, n in offsets])
    origin = {
        "model": job.model.name[-_NAME_CHARACTERS:],
        "revision": job.model.revision,
        "fingerprint": job.model.fingerprint,
    }
    shape = (job.rows, job.width)
    result = Embeddings(
        naming, shape, origin, job.row_ids, job.has_integer_ids, needs_ids, integers
    )
    write_embeddings(output, progress, result)


class RowSpool:
    """Keeps rows in a file until all are there."""

    def __init__(self, file: IO[bytes], naming: Naming) -> None:
        self._file = file
        self.naming = naming
        self._row_bytes = 0

    def write(self, first: int, rows: NDArray[np.float32]) -> None:
        self._row_bytes = rows[0].nbytes
        self._file.seek(first * self._row_bytes)
        self._file.write(rows.tobytes())

    def items(self, part: int) -> Iterator[str]:
        """The JSON of each row of one tensor."""
        for values in self._read(itertools.repeat(1)):
            own = np.split(values, len(self.naming.tensors))[part]
            yield str(own[0]) if self.naming.is_flat else _to_json(own)

    def lines(self, lengths: Iterable[int]) -> Iterator[str]:
        """An array for each row, or each input's log-probabilities. Several layers get names."""
        names = self.naming.tensors
        for values in self._read(lengths if self.naming.is_flat else itertools.repeat(1)):
            arrays = list(map(_to_json, np.split(values, len(names))))
            fields = (f'"{name}": {array}' for name, array in zip(names, arrays, strict=True))
            yield arrays[0] if len(names) == 1 else f"{{{', '.join(fields)}}}"

    def _read(self, counts: Iterable[int]) -> Iterator[NDArray[np.float32]]:
        self._file.seek(0)
        for data in itertools.takewhile(
            len, (self._file.read(n * self._row_bytes) for n in counts)
        ):
            yield np.frombuffer(data, np.float32)


def _to_json(values: NDArray[np.float32]) -> str:
    """With the fewest digits that give the same fp32 values back."""
    return f"[{', '.join(map(str, values))}]"


def print_json(
    job: CorpusJob,
    report: Report,
    spool: RowSpool | None,
    skipped: list[str],
    needs_ids: bool,
) -> None:
    result = job.result(report)
    fields = dataclasses.asdict(result.report) | {
        "tokens": sum(result.input_lengths),
        "input_lengths": result.input_lengths,
        "truncated": result.truncated,
        "skipped": skipped,
    }
    if result.token_ids is not None:
        fields |= {"token_ids": result.token_ids, "token_offsets": result.token_offsets}
    sys.stdout.write(json.dumps(fields).removesuffix("}"))
    if spool:
        if needs_ids:
            sys.stdout.write(f', "ids": {json.dumps(list(job.row_ids()))}')
        for part, name in enumerate(spool.naming.tensors):
            rows = spool.items(part)
            sys.stdout.write(f', "{name}": [{next(rows)}')
            sys.stdout.writelines(f", {row}" for row in rows)
            sys.stdout.write("]")
    print("}")
