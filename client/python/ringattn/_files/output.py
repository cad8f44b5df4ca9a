"""Output files that are never left half written."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from .._errors import Error, InvalidInputError


def check_output(output: Path, inputs: Iterable[Path | None]) -> None:
    if os.path.realpath(output) in (os.path.realpath(path) for path in inputs if path):
        raise InvalidInputError(f"the output {output} is also an input")


def _open_nameless(folder: Path) -> BinaryIO | None:
    """A file that goes with this process. Only Linux has them, and not on NFS."""
    with contextlib.suppress(AttributeError, OSError):
        return open(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "r+b")
    return None


def _give_name(file: BinaryIO, path: Path) -> None:
    # Python follows the link in /proc only if it gets a `src_dir_fd`, which is otherwise unused.
    os.link(f"/proc/self/fd/{file.fileno()}", path, src_dir_fd=file.fileno())


@contextlib.contextmanager
def write_whole(path: Path) -> Iterator[BinaryIO]:
    """`path` appears, whole, only if the block succeeds. An unwritable one fails on entry."""
    if str(path) == "-":
        raise InvalidInputError("cannot write to -: the output must be a file")
    target = Path(os.path.realpath(path))
    draft = target.parent / f".{target.name[:50]}.{os.urandom(4).hex()}.part"
    try:
        if target.exists() and not target.is_file():
            raise InvalidInputError(f"cannot write {path}: it is not a regular file")
        nameless = _open_nameless(target.parent)
        file = nameless or draft.open("x+b")
    except OSError as error:
        raise InvalidInputError(f"cannot write {path}: {error.strerror}") from None
    try:
        with file:
            yield file
            if nameless:
                file.flush()
                _give_name(file, draft)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)
