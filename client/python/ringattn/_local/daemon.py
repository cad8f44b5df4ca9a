"""One daemon's process, which never outlives the thread that started it."""

import collections
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Sequence

from .._errors import Error, InvalidInputError

_log = logging.getLogger("ringattn")

# The delay before a restart doubles each time, until the daemon has had a steady life.
_FIRST_DELAY_SECONDS = 0.1
_LONGEST_DELAY_SECONDS = 10.0
_STEADY_SECONDS = 60

# Sets PR_SET_PDEATHSIG, then becomes the daemon. Popen's preexec_fn is unsafe beside threads.
_EXEC_TIED_TO_PARENT = """
import ctypes, os, sys
ctypes.CDLL(None).prctl(1, 9)
if os.getppid() == int(sys.argv[1]):
    os.execv(sys.argv[2], sys.argv[2:])
"""

# The daemons read flags from the environment. These are for LocalService's arguments alone.
WITHHELD = re.compile(
    r"RINGATTN_(MODEL.*|CHECK_MODEL|DTYPE|MAX_TOKENS|RANDOM_WEIGHTS|.*TOKEN_FILE|TLS_.*|INSECURE|METRICS"
    r"|QUANTIZE|BATCH_INVARIANT|SOCKET|READY_FILE|ADDRESS_FILE|LOCAL_RANKS)"
)


def find_program(name: str) -> str:
    """In RINGATTN_BIN_DIR if that is set. Otherwise beside this Python, and then on PATH."""
    usual = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    chosen = os.environ.get("RINGATTN_BIN_DIR")
    if program := shutil.which(name, path=chosen or usual):
        return program
    place = f"in RINGATTN_BIN_DIR ({chosen})" if chosen else "on PATH"
    raise Error(f"{name} is not {place}. Install ringattn in full, or use a running service.")


def _environment() -> dict[str, str]:
    """With the folder of a cuDNN that pip has installed, where a worker's loader would not look."""
    variables = {name: value for name, value in os.environ.items() if not WITHHELD.fullmatch(name)}
    folders = (f"{packages}/nvidia/cudnn/lib" for packages in sys.path if os.path.isabs(packages))
    if cudnn := next(filter(os.path.isdir, folders), None):
        given = variables.get("LD_LIBRARY_PATH")
        variables["LD_LIBRARY_PATH"] = f"{given}:{cudnn}" if given else cudnn
    return variables


class Daemon:
    """Its output goes to the "ringattn" logger: warnings as such, and the rest as information.

    Daemons that share a `warned` set give each warning once between them. The process inherits
    `descriptors`.
    """

    def __init__(
        self, label: str, command: Sequence[str], warned: set[str], descriptors: Sequence[int] = ()
    ) -> None:
        self._warned = warned
        self._descriptors = descriptors
        self.label = label
        self.command = command
        self._delay = _FIRST_DELAY_SECONDS
        self._restart_at: float | None = None
        self._start()

    def keep_running(self) -> bool:
        """Starts it again if it has ended and its delay is over. Says whether it did."""
        now = time.monotonic()
        if self._restart_at is None and (failure := self.failure()):
            if now - self._started_at > _STEADY_SECONDS:
                self._delay = _FIRST_DELAY_SECONDS
            _log.warning("%s. Restarting %s in %.1f s.", failure, self.label, self._delay)
            self._restart_at = now + self._delay
            self._delay = min(2 * self._delay, _LONGEST_DELAY_SECONDS)
        if self._restart_at is None or now < self._restart_at:
            return False
        self._restart_at = None
        self._start()
        return True

    def _start(self) -> None:
        self._started_at = time.monotonic()
        self._tail: collections.deque[str] = collections.deque(maxlen=10)
        self.process = subprocess.Popen(
            [sys.executable, "-IS", "-c", _EXEC_TIED_TO_PARENT, str(os.getpid()), *self.command],
            env=_environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=self._descriptors,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # Ctrl-C reaches the parent alone, which stops all in order.
        )
        self._reader = threading.Thread(target=self._relay, daemon=True)
        self._reader.start()

    def _relay(self) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as output:
            for line in map(str.rstrip, output):
                self._tail.append(line)
                warning = re.search(r"(?:^|: )warning: (.*)", line)
                if not warning:
                    _log.info("%s", line)
                elif warning[1] not in self._warned:
                    self._warned.add(warning[1])
                    _log.warning("%s", warning[1])

    def failure(self) -> Error | None:
        """Why it ended, or None while it runs."""
        code = self.process.poll()
        if code is None:
            return None
        self._reader.join(1)
        tail = list(self._tail)
        causes = [line.removeprefix("error: ") for line in tail if line.startswith("error: ")]
        if code == 2 and causes:
            return InvalidInputError(causes[-1])
        if code < 0:
            ending = f"{self.label} was ended by signal {-code} ({signal.strsignal(-code)})"
        else:
            ending = f"{self.label} exited with status {code}"
        if causes:
            return Error(f"{ending}: {causes[-1]}")
        return Error(ending if code in (0, -signal.SIGKILL) else "\n  ".join([ending, *tail]))


def stop_all(daemons: Iterable[Daemon], grace_seconds: float) -> None:
    """SIGTERM for each, and SIGKILL for those that are still there after the grace."""
    processes = [daemon.process for daemon in daemons]
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + grace_seconds
    for process in processes:
        try:
            process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
