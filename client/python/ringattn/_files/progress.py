"""The file in which an Encode's rows gather, and from which `--resume` continues.

Version 1 has three parts:

1. One line of JSON, padded with spaces to HEADER_BYTES. It has the fields of `Run`, `version`, and
   `done`: how many leading rows are on the disk.
2. `rows` by `width` little-endian fp32 values.
3. For each of the `inputs`, its `Sizes` as three little-endian 32-bit integers.

The first part has room for the header of a safetensors or .npy file, so it can become one in place.
"""

import contextlib
import dataclasses
import fcntl
import json
import logging
import os
import struct
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._errors import Error, InvalidInputError
from .output import Draft, drafting

_log = logging.getLogger("ringattn")

VERSION = 1
HEADER_BYTES = 8192
_SAVE_SECONDS = 1
_SIZES = struct.Struct("<3I")
_START_AGAIN = "Leave out --resume to start again."


class Sizes(NamedTuple):
    """Of one input. All are 0 if it was skipped."""

    tokens: int = 0
    uncut: int = 0
    rows: int = 0

    def pack(self) -> bytes:
        return _SIZES.pack(*self)


def read_sizes(file: IO[bytes]) -> Iterator[Sizes]:
    """From where the file stands, to its end."""
    while block := file.read(_SIZES.size << 12):
        yield from map(Sizes._make, _SIZES.iter_unpack(block))


@dataclasses.dataclass(frozen=True)
class Run:
    """All that decides an Encode's rows."""

    model: str
    fingerprint: str
    settings: dict[str, object]
    """By their flags."""
    digest: str
    """Of the inputs."""
    inputs: int
    rows: int
    width: int

    @property
    def sizes_offset(self) -> int:
        return HEADER_BYTES + 4 * self.rows * self.width


class Progress:
    """The file gets its name once it holds work that is worth keeping."""

    def __init__(self, draft: Draft, path: Path, earlier: tuple[Run, int] | None) -> None:
        self.draft = draft
        self.path = path
        self._run: Run | None
        self._run, self.done = earlier or (None, 0)
        self._ends: dict[int, int] = {}  # Of the blocks past `done`, by their first rows.
        self._save_at = 0.0
        self.replaces: tuple[Run, int] | None = None
        """A run that is not being resumed. Its file stays while it holds more of the same work."""
        self.has_begun = False
        self.is_resumable = True

    def finished_inputs(self, fingerprint: str, settings: dict[str, object]) -> Iterator[Sizes]:
        """The leading inputs that an earlier run has encoded. Its last row is always left to do."""
        if (run := self._run) is None:
            return iter(())
        if run.fingerprint != fingerprint:
            raise self._changed(f"the model is not the {run.model} that it began with")
        for flag, value in settings.items():
            if run.settings.get(flag) != value:
                raise self._changed(f"{flag} has changed")
        done, self.done = min(self.done, run.rows - 1), 0

        def leading() -> Iterator[Sizes]:
            self.draft.file.seek(run.sizes_offset)
            for sizes in read_sizes(self.draft.file):
                if self.done + sizes.rows > done:
                    return
                self.done += sizes.rows
                yield sizes

        return leading()

    def begin(self, run: Run, sizes: Iterable[Sizes]) -> None:
        if self._run is None:
            self.draft.file.seek(run.sizes_offset)
            self.draft.file.writelines(map(Sizes.pack, sizes))
        elif dataclasses.replace(self._run, model=run.model, settings=run.settings) != run:
            raise self._changed("the input has changed")
        self.has_begun = True
        self._run, self._save_at = run, time.monotonic() + _SAVE_SECONDS

    def write(self, first: int, rows: NDArray[np.float32]) -> None:
        """Each row comes once, in any order."""
        self.draft.file.seek(HEADER_BYTES + first * rows[0].nbytes)
        self.draft.file.write(rows.tobytes())
        self._ends[first] = first + len(rows)
        while self.done in self._ends:
            self.done = self._ends.pop(self.done)
        if time.monotonic() >= self._save_at:
            self.save()

    def save(self) -> None:
        if not (self.has_begun and self.done and self.is_resumable):
            return
        assert self._run is not None
        if self.replaces and self.replaces[0] == self._run and self.replaces[1] > self.done:
            return
        file = self.draft.file
        file.flush()
        os.fsync(file.fileno())  # The header never counts rows that a power cut could lose.
        fields = {"version": VERSION, "done": self.done} | dataclasses.asdict(self._run)
        os.pwrite(file.fileno(), json.dumps(fields).ljust(HEADER_BYTES - 1).encode() + b"\n", 0)
        self.draft.rename(self.path)
        self._save_at = time.monotonic() + _SAVE_SECONDS

    def read(self, count: int) -> Iterator[NDArray[np.float32]]:
        """All the rows, `count` at a time."""
        assert self._run is not None
        rows, width = self._run.rows, self._run.width
        self.draft.file.seek(HEADER_BYTES)
        for first in range(0, rows, count):
            data = self.draft.file.read(4 * width * min(count, rows - first))
            yield np.frombuffer(data, "<f4").reshape(-1, width)

    def _changed(self, what: str) -> InvalidInputError:
        return InvalidInputError(f"cannot resume from {self.path}: {what}. {_START_AGAIN}")


def _read_header(path: Path, file: IO[bytes]) -> tuple[Run, int]:
    try:
        fields = json.loads(file.read(HEADER_BYTES))
        if (version := fields.pop("version")) != VERSION:
            fault = f"it has version {version!r:.20}, and this release reads version {VERSION}"
        else:
            done, run = fields.pop("done"), Run(**fields)
            size = run.sizes_offset + run.inputs * _SIZES.size
            if 0 <= done <= run.rows and os.fstat(file.fileno()).st_size == size:
                return run, done
            fault = "it is cut off or damaged"
    except (ValueError, TypeError, KeyError, AttributeError):
        fault = "it is damaged, or not a progress file"
    raise InvalidInputError(f"cannot resume from {path}: {fault}. {_START_AGAIN}")


def _lock(output: Path, file: IO[bytes]) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InvalidInputError(f"another command is writing {output}") from None
    except OSError:  # Some cluster file systems have no locks.
        pass


def progress_path(output: Path) -> Path:
    return Path(f"{os.path.realpath(output)}.progress")


@contextlib.contextmanager
def keep_progress(output: Path, resume: bool) -> Iterator[Progress]:
    """The file stays if the block fails after some rows, and goes if it succeeds."""
    path, earlier, replaces = progress_path(output), None, None
    with contextlib.ExitStack() as stack:
        draft = stack.enter_context(drafting(output))
        _lock(output, draft.file)
        if path.exists():
            file = stack.enter_context(path.open("r+b"))
            _lock(output, file)
            if resume:
                earlier, draft = _read_header(path, file), Draft(file, path)
            else:
                _log.warning("starting again. To continue from %s, stop now and add --resume", path)
                with contextlib.suppress(InvalidInputError):
                    replaces = _read_header(path, file)
        progress = Progress(draft, path, earlier)
        progress.replaces = replaces
        try:
            yield progress
        except BaseException:
            with contextlib.suppress(OSError, Error):
                progress.save()
            if draft.path == path and progress.is_resumable and progress.has_begun:
                _log.warning("%s keeps the finished rows. Add --resume to continue.", path)
            raise
        path.unlink(missing_ok=True)
