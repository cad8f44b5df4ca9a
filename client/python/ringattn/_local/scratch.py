"""Temporary folders that do not pile up when their owners are killed."""

import contextlib
import fcntl
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX = "ringattn-"


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder for this user alone. It first removes those that killed processes have left.

    Each has a file that is locked while its owner lives. Not every shared file system shares its
    locks, so the file is named for the host.
    """
    mark = f"in-use-on-{socket.gethostname()}"
    for left in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            if left.lstat().st_uid == os.getuid():
                with (left / mark).open("r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(left)
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as folder,
        Path(folder, "new").open("wb") as lock,
    ):
        with contextlib.suppress(OSError):  # Where there are no locks, it stays unmarked.
            fcntl.flock(lock, fcntl.LOCK_EX)
            os.rename(lock.name, Path(folder, mark))
        yield Path(folder)
