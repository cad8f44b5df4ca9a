"""Output files that are never left half written."""

import contextlib
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from .._errors import Error, InvalidInputError


def check_output(output: Path, inputs: Iterable[Path | None]) -> None:
    """Standard input, "-", may be a file too."""
    names = ("/dev/stdin" if str(path) == "-" else path for path in inputs if path)
    if os.path.realpath(output) in map(os.path.realpath, names):
        raise InvalidInputError(f"the output {output} is also an input")


class Draft:
    """An open file. While `path` is None it has no name, and goes with this process."""

    def __init__(self, file: BinaryIO, path: Path | None) -> None:
        self.file = file
        self.path = path

    def rename(self, target: Path) -> None:
        """A file that is there is replaced, and hands on its permissions."""
        self.file.flush()
        number = self.file.fileno()
        if self.path is None:
            self.path = _hidden_beside(target)
            # Python follows the link in /proc only if it gets a `src_dir_fd`, though unused.
            os.link(f"/proc/self/fd/{number}", self.path, src_dir_fd=number)
        if not os.path.samestat(os.fstat(number), self.path.stat()):
            raise Error(f"another command has replaced {self.path}")
        if self.path != target:
            if target.exists():
                shutil.copymode(target, self.path)
            self.path = self.path.replace(target)


def _hidden_beside(target: Path) -> Path:
    return target.parent / f".{target.name[:50]}.{os.urandom(4).hex()}.part"


def _create(target: Path) -> Draft:
    # What will replace a private file is private from the start.
    mode = stat.S_IMODE(target.stat().st_mode) | 0o600 if target.exists() else 0o666
    with contextlib.suppress(AttributeError, OSError):  # Only Linux can do this, and not on NFS.
        return Draft(os.fdopen(os.open(target.parent, os.O_TMPFILE | os.O_RDWR, mode), "r+b"), None)
    path = _hidden_beside(target)
    return Draft(os.fdopen(os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, mode), "r+b"), path)


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Draft]:
    """A draft of `path`, which goes unless it is renamed. An unwritable one fails on entry."""
    if str(path) == "-":
        raise InvalidInputError("cannot write to -: the output must be a file")
    target = Path(os.path.realpath(path))
    try:
        if target.exists() and not target.is_file():
            raise InvalidInputError(f"cannot write {path}: it is not a regular file")
        draft = _create(target)
    except OSError as error:
        raise InvalidInputError(f"cannot write {path}: {error.strerror}") from None
    try:
        with draft.file:
            yield draft
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        if draft.path and draft.path != target and draft.path.suffix == ".part":
            draft.path.unlink(missing_ok=True)


@contextlib.contextmanager
def write_whole(path: Path) -> Iterator[BinaryIO]:
    """`path` appears, whole, only if the block succeeds."""
    with drafting(path) as draft:
        yield draft.file
        draft.rename(Path(os.path.realpath(path)))
