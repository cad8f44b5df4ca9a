"""Holds the gateway's ports, and keeps its processes running."""

import contextlib
import ipaddress
import logging
import os
import pickle
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path

from prometheus_client import multiprocess

from .._errors import Error, InvalidInputError
from .._local.scratch import scratch_folder
from .._sdk.rpc import check_address
from .credentials import Credentials
from .limits import DRAIN_SECONDS
from .settings import Assignment, Settings

_log = logging.getLogger("ringattn")

_MOST_BY_DEFAULT = 8
_POLL_SECONDS = 0.1
_STALL_SECONDS = 30
_LONGEST_PAUSE_SECONDS = 10


def _bind(flag: str, address: str, settings: Settings) -> socket.socket:
    check_address(address, lowest_port=0)
    host, _, port = address.rpartition(":")
    try:
        family, *_, place = socket.getaddrinfo(host.strip("[]"), port, 0, socket.SOCK_STREAM)[0]
        guarded = settings.token_file or settings.tls_client_ca or settings.insecure
        if not (guarded or ipaddress.ip_address(place[0]).is_loopback):
            raise InvalidInputError(
                f"{flag} is {address}, which is open to other hosts: "
                "give --token-file or --tls-client-ca, or else --insecure"
            )
        both = family == socket.AF_INET6 and place[0] == "::"
        return socket.create_server(
            place, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
        )
    except OSError as error:
        raise InvalidInputError(f"cannot listen on {address}: {error.strerror}") from None


def _reserve(listener: socket.socket) -> socket.socket:
    """gRPC cannot be handed a socket, so each process binds the port. This keeps it for them."""
    family, place = listener.family, listener.getsockname()
    listener.close()
    holder = socket.socket(family)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(place)
    return holder


def _with_port(address: str, bound: socket.socket) -> str:
    return f"{address.rpartition(':')[0]}:{bound.getsockname()[1]}"


class _Process:
    def __init__(self, assignment: Assignment) -> None:
        environment = {
            # Processes and threads share the cores. A pool in each would queue short texts
            # behind long ones.
            "TOKENIZERS_PARALLELISM": "false",
            "OPENBLAS_NUM_THREADS": "1",
            "PROMETHEUS_MULTIPROC_DIR": str(assignment.folder),
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        }
        self.child = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.process"],
            env=os.environ | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            pass_fds=[] if assignment.http_socket is None else [assignment.http_socket],
            start_new_session=True,  # Ctrl-C reaches the supervisor alone.
        )
        self.last_beat: float | None = None
        assert self.child.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self.child.stdin.write(pickle.dumps(assignment))

    def ending(self) -> str | None:
        """How it has ended, or None while it runs. One that has stalled is killed."""
        beats = self.child.stdout
        assert beats is not None
        if select.select([beats], [], [], 0)[0] and beats.read(1 << 16):
            self.last_beat = time.monotonic()
        name = f"gateway process {self.child.pid}"
        if self.last_beat is not None and time.monotonic() - self.last_beat > _STALL_SECONDS:
            self.child.kill()
            return f"{name} has stalled"
        if (code := self.child.poll()) is None:
            return None
        return f"{name} was ended by signal {-code}" if code < 0 else f"{name} exited with {code}"

    def reap(self, seconds: float) -> None:
        with self.child:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.child.wait(max(seconds, 0))
            self.child.kill()


class Gateway:
    """Takes its ports at once, so that a bad address fails before a model is loaded."""

    def __init__(self, settings: Settings) -> None:
        Credentials(settings)
        self._settings = settings
        self._http = self._grpc = None
        if settings.http is not None:
            self._http = _bind("--http", settings.http, settings)
        if settings.tei_grpc is not None:
            self._grpc = _reserve(_bind("--tei-grpc", settings.tei_grpc, settings))
        self._processes: list[_Process] = []
        self._stopping = threading.Event()

    @property
    def http_port(self) -> int:
        assert self._http is not None
        return int(self._http.getsockname()[1])

    @property
    def pids(self) -> list[int]:
        return [process.child.pid for process in self._processes]

    @contextlib.contextmanager
    def serving(self, server: str) -> Iterator[None]:
        """Answers for the service at `server`. At the block's end, running requests may finish."""
        started: Future[None] = Future()
        thread = threading.Thread(target=self._run, args=(server, started), daemon=True)
        thread.start()
        try:
            started.result()
            settings = self._settings
            if settings.tei_grpc and self._grpc:
                _log.info("serving tei.v1 on %s", _with_port(settings.tei_grpc, self._grpc))
            if settings.http and self._http:
                scheme = "https" if settings.tls_cert else "http"
                _log.info(
                    "serving HTTP on %s://%s/v1", scheme, _with_port(settings.http, self._http)
                )
            yield
        finally:
            self._stopping.set()
            thread.join()

    def _assign(self, server: str, folder: Path) -> Assignment:
        grpc_address = None
        if self._grpc is not None:
            host, port, *_ = self._grpc.getsockname()
            grpc_address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        return Assignment(
            settings=self._settings,
            server=server,
            http_socket=None if self._http is None else self._http.fileno(),
            grpc_address=grpc_address,
            folder=folder,
        )

    def _run(self, server: str, started: Future[None]) -> None:
        cores = len(os.sched_getaffinity(0))
        count = self._settings.processes or min(max(cores // 2, 1), _MOST_BY_DEFAULT)
        processes = self._processes
        with contextlib.ExitStack() as stack:
            try:
                assignment = self._assign(server, stack.enter_context(scratch_folder()))
                stack.callback(self._stop, processes)
                processes.extend(_Process(assignment) for _ in range(count))
                self._await_start(processes)
            except Exception as error:
                started.set_exception(error)
                return
            started.set_result(None)
            self._supervise(processes, assignment)

    def _await_start(self, processes: list[_Process]) -> None:
        while not all(process.last_beat for process in processes):
            if self._stopping.wait(_POLL_SECONDS / 4):
                return
            if ending := next(filter(None, map(_Process.ending, processes)), None):
                raise Error(ending)

    def _supervise(self, processes: list[_Process], assignment: Assignment) -> None:
        count, pause, due = len(processes), 0.0, 0.0
        while not self._stopping.wait(_POLL_SECONDS):
            for process in list(processes):
                if ending := process.ending():
                    _log.warning("%s. Starting another.", ending)
                    processes.remove(process)
                    process.reap(0)
                    with contextlib.suppress(OSError):
                        multiprocess.mark_process_dead(process.child.pid, assignment.folder)  # type: ignore[no-untyped-call]
                    # Only one that never got as far as serving is likely to fail again at once.
                    pause = 0 if process.last_beat else min(2 * pause + 0.5, _LONGEST_PAUSE_SECONDS)
                    due = time.monotonic() + pause
            if len(processes) < count and time.monotonic() >= due:
                try:
                    assignment.folder.mkdir(mode=0o700, exist_ok=True)  # /tmp may have been swept.
                    processes.append(_Process(assignment))
                except OSError as error:
                    _log.warning("cannot start a gateway process: %s", error)
                    due = time.monotonic() + _LONGEST_PAUSE_SECONDS

    def _stop(self, processes: list[_Process]) -> None:
        for held in filter(None, (self._http, self._grpc)):
            held.close()
        for process in processes:
            process.child.terminate()
        deadline = time.monotonic() + DRAIN_SECONDS + 2
        for process in processes:
            process.reap(deadline - time.monotonic())
