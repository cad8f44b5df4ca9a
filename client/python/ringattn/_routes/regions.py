"""Memory that ranks on this host can map."""

import collections
import contextlib
import ctypes
import mmap
import os
import threading
import weakref

_KEPT_REGIONS = 4

_live: "weakref.WeakSet[Region]" = weakref.WeakSet()
_live_lock = threading.Lock()
_forks = 0  # Of this process and its ancestors.


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)


def _address(memory: memoryview | mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


class Region(mmap.mmap):
    """A sealed memfd. It has no name, and ranks let go of it when its pipe closes, so a crash
    leaves nothing behind."""

    key: bytes
    descriptors: tuple[int, int]
    """The memfd, and the end of the pipe that ranks watch."""
    forks: int
    """Before it was made. After another, a second process has the same bytes."""


def create_region(size: int) -> Region:
    if not hasattr(os, "memfd_create"):
        raise OSError("shared memory needs Linux")
    import fcntl

    forks = _forks
    with contextlib.ExitStack() as files:
        memory = os.memfd_create("ringattn", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        files.callback(os.close, memory)
        pipe = os.pipe()
        for end in pipe:
            files.callback(os.close, end)
        os.ftruncate(memory, max(size, 1))
        fcntl.fcntl(memory, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        region = Region(memory, max(size, 1))
        region.key, region.descriptors, region.forks = os.urandom(16), (memory, pipe[0]), forks
        weakref.finalize(region, files.pop_all().close)
    with _live_lock:
        _live.add(region)
    return region


def locate(data: memoryview) -> tuple[Region, int] | None:
    """The region that holds `data`, and where."""
    if not data or data.readonly:
        return None
    with _live_lock:
        regions = list(_live)
    for region in regions:
        if 0 <= (offset := _address(data) - _address(region)) <= len(region) - len(data):
            return region, offset
    return None


class RegionPool:
    """Keeps a few regions for later calls, since ranks are slow to pin a new one.

    It has no lock, because the garbage collector calls it too.
    """

    def __init__(self) -> None:
        self._idle: collections.deque[Region] = collections.deque(maxlen=_KEPT_REGIONS)

    def take(self, size: int) -> Region:
        with contextlib.suppress(IndexError):
            while len(region := self._idle.pop()) < size or region.forks != _forks:
                pass
            return region
        return create_region(size + size // 8)  # It also suits a slightly larger call.

    def give(self, region: Region) -> None:
        """Only once no rank can still write to it: never after a failed call."""
        self._idle.append(region)

    def lend(self, region: Region) -> memoryview:
        """The region comes back once nothing refers to these bytes."""
        loan = (ctypes.c_ubyte * len(region)).from_buffer(region)
        weakref.finalize(loan, self.give, region)
        return memoryview(loan).cast("B")

    def close(self) -> None:
        self._idle = collections.deque(maxlen=0)
