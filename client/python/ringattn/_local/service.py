"""A coordinator and its workers on this host, started and watched from Python."""

import logging
import math
import os
import secrets
import tempfile
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, Self

from .._access import read_token
from .._errors import Error, InvalidInputError
from .._sdk.client import Client
from .._sdk.rpc import check_address
from .._types import Device, DType, Status, Transport
from .daemon import Daemon, find_program, stop_all
from .driver import count_gpus
from .hub import find_checkpoint

if TYPE_CHECKING:
    from .._sdk.aio import AsyncClient

_log = logging.getLogger("ringattn")

_MAX_RANKS = 256
_POLL_SECONDS = 0.05
_DRAIN_SECONDS = 30
_EXIT_SECONDS = 2
# A rank is given up after this many restarts in a row. A life this long ends the run.
_MAX_RESTARTS = 5
_STEADY_SECONDS = 60
# A worker that the coordinator has dropped is killed, unless it is back within this time.
_ABSENCE_SECONDS = 5
_ROLL_CALL_SECONDS = 0.5


def _flags(**values: object) -> list[str]:
    given = {name.replace("_", "-"): value for name, value in values.items() if value is not None}
    return [word for name, value in given.items() for word in (f"--{name}", str(value))]


def _ask_status(client: Client) -> Status | None:
    try:
        return client.status(timeout=1)
    except Error as error:
        _log.debug("no status: %s", error)
        return None


class LocalService:
    """Starts a service and waits until it is ready. Its processes end with this one, if not before.

    The arguments are the flags of `ringattn serve`. There is one rank for each GPU by default, or
    one on the CPU. `model` is a folder or a name on the Hugging Face hub. A worker that dies or
    hangs is started again if `restart` is set, and otherwise ends the service. `random_weights`
    reads only the model's config.json, for benchmarks.
    """

    address: str
    """HOST:PORT, for a `Client`."""

    metrics_address: str | None
    """HOST:PORT, if it was asked to serve metrics."""

    def __init__(
        self,
        *,
        model: str | os.PathLike[str] | None = None,
        revision: str | None = None,
        ranks: int | None = None,
        device: Device = "auto",
        transport: Transport = "auto",
        dtype: DType | None = None,
        max_tokens: int | None = None,
        listen: str = "127.0.0.1:0",
        token_file: str | os.PathLike[str] | None = None,
        tls_cert: str | os.PathLike[str] | None = None,
        tls_key: str | os.PathLike[str] | None = None,
        tls_client_ca: str | os.PathLike[str] | None = None,
        metrics: str | None = None,
        metrics_token_file: str | os.PathLike[str] | None = None,
        insecure: bool = False,
        random_weights: bool = False,
        restart: bool = True,
    ) -> None:
        check_address(listen, lowest_port=0)
        if ranks is None:
            ranks = 1 if device == "cpu" else max(1, count_gpus())
        if not 1 <= ranks <= _MAX_RANKS:
            raise InvalidInputError(f"ranks is {ranks}, and must be from 1 to {_MAX_RANKS}")
        coordinator = [find_program("ringattn-coordinator"), *_flags(listen=listen, ranks=ranks)]
        coordinator += _flags(token_file=token_file) + ["--insecure"] * insecure
        coordinator += _flags(tls_cert=tls_cert, tls_key=tls_key, tls_client_ca=tls_client_ca)
        coordinator += _flags(metrics=metrics, metrics_token_file=metrics_token_file)
        worker = [find_program("ringattn-worker")]
        worker += _flags(local_ranks=ranks, device=device, transport=transport)
        if model is not None:
            worker += _flags(model=find_checkpoint(model, revision), model_name=os.fspath(model))
            worker += _flags(dtype=dtype, max_tokens=max_tokens)
            worker += ["--random-weights"] * random_weights
        elif revision is not None:
            raise InvalidInputError("--revision describes a model, and none is given")
        elif dtype is not None or max_tokens is not None:
            raise InvalidInputError("--dtype and --max-tokens describe a model, and none is given")

        self._token = read_token(token_file)
        # Only this user may enter it. With credentials it keeps clients from posing as workers.
        self._private: tempfile.TemporaryDirectory[str] | None = None
        self._socket: str | None = None
        if token_file or tls_cert:
            self._private = tempfile.TemporaryDirectory(prefix="ringattn-")
            worker_token = Path(self._private.name, "token")
            worker_token.write_text(secrets.token_hex())
            coordinator += _flags(worker_token_file=worker_token)
            worker += _flags(token_file=worker_token)
            if tls_cert:  # The certificate need not name this host, nor suit a client.
                self._socket = os.path.join(self._private.name, "socket")
                coordinator += _flags(socket=self._socket)
        self._restart = restart
        self._drain = False
        self._warned: set[str] = set()
        self._coordinator: Daemon | None = None
        self._workers: dict[int, Daemon] = {}
        self._failure: Exception | None = None
        self._started = threading.Event()
        self._stopping = threading.Event()
        self._stopped = threading.Event()
        # The kernel kills a daemon when the thread that started it ends, so one thread owns all.
        threading.Thread(target=self._run, args=(coordinator, worker, ranks), daemon=True).start()
        try:
            self._started.wait()
            if self._failure is not None:
                raise self._failure
        except BaseException:
            self.stop(drain=False)
            raise

    def client(self) -> Client:
        """A new connection, which has whatever credentials the service asks for."""
        return Client(self._own_address(), token=self._token)

    def async_client(self) -> "AsyncClient":
        """As `client`, for the running event loop."""
        from .._sdk.aio import AsyncClient

        return AsyncClient(self._own_address(), token=self._token)

    def _own_address(self) -> str:
        return f"unix:{self._socket}" if self._socket else self.address

    def wait(self) -> None:
        """Blocks until the service has stopped, and raises the cause if it failed."""
        while not self._stopped.wait(0.2):  # Signal handlers run between the waits.
            pass
        if self._failure is not None:
            raise self._failure

    def stop(self, *, drain: bool = True) -> None:
        """Ends every process. With `drain`, running calls first get some time to finish."""
        self._drain = drain
        self._stopping.set()
        self._stopped.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.stop()
        # A daemon's death explains a job's failure better than the broken connection does.
        if isinstance(error, Error) and self._failure not in (None, error):
            raise Error(str(self._failure)) from error

    def _run(self, coordinator: list[str], worker: list[str], ranks: int) -> None:
        try:
            inner_address = self._start_coordinator(coordinator)
            for rank in range(ranks):
                place = _flags(coordinator=inner_address, rank=rank, local_rank=rank)
                self._workers[rank] = Daemon(f"rank {rank}", worker + place, self._warned)
            with self.client() as client:
                self._await_ready(client)
                self._started.set()
                self._supervise(client)
        except _StopRequestedError:
            pass
        except Exception as error:
            self._failure = error
        finally:
            # The coordinator goes first, as the calls that it lets finish need the workers.
            if self._coordinator is not None:
                stop_all([self._coordinator], _DRAIN_SECONDS if self._drain else 0)
            stop_all(self._workers.values(), _EXIT_SECONDS)
            if self._private is not None:
                self._private.cleanup()
            self._started.set()
            self._stopped.set()

    def _tick(self, *, watch_workers: bool) -> None:
        """Pauses, then raises if the service should end."""
        stopping = self._stopping.wait(_POLL_SECONDS)
        for daemon in [self._coordinator, *(self._workers.values() if watch_workers else ())]:
            if daemon is not None and (failure := daemon.failure()):
                raise failure
        if stopping:
            raise _StopRequestedError

    def _start_coordinator(self, command: list[str]) -> str:
        """Returns the address for workers."""
        with tempfile.TemporaryDirectory(prefix="ringattn-") as folder:
            file = Path(folder, "address")
            self._coordinator = Daemon(
                "coordinator", command + _flags(address_file=file), self._warned
            )
            while not file.exists():
                self._tick(watch_workers=True)
            self.address, inner, *metrics = file.read_text().splitlines()
        self.metrics_address = metrics[0] if metrics else None
        return f"unix:{self._socket}" if self._socket else inner

    def _await_ready(self, client: Client) -> None:
        while not ((status := _ask_status(client)) and status.ready):
            self._tick(watch_workers=True)

    def _kill_absentees(self, client: Client, absent: dict[Daemon, float]) -> None:
        """`absent` says since when each worker that has joined is missing, or holds infinity."""
        if (status := _ask_status(client)) is None:
            return
        live, now = {rank.pid for rank in status.ranks}, time.monotonic()
        for worker in self._workers.values():
            if worker.process.pid in live:
                absent[worker] = math.inf
            elif worker in absent:
                absent[worker] = min(absent[worker], now)
                if now - absent[worker] > _ABSENCE_SECONDS and worker.process.poll() is None:
                    _log.warning("%s has stalled. Killing it.", worker.label)
                    worker.process.kill()
                    del absent[worker]

    def _supervise(self, client: Client) -> None:
        absent = dict.fromkeys(self._workers.values(), math.inf)
        roll_call = 0.0
        restarts = dict.fromkeys(self._workers, 0)
        born = dict.fromkeys(self._workers, time.monotonic())
        due: dict[int, float] = {}
        while self._workers:
            self._tick(watch_workers=not self._restart)
            now = time.monotonic()
            if now >= roll_call:
                self._kill_absentees(client, absent)
                roll_call = now + _ROLL_CALL_SECONDS
            for rank, worker in list(self._workers.items() if self._restart else ()):
                if rank in due:
                    if now >= due[rank]:
                        self._workers[rank] = Daemon(worker.label, worker.command, self._warned)
                        born[rank] = now
                        del due[rank]
                elif failure := worker.failure():
                    absent.pop(worker, None)
                    if now - born[rank] > _STEADY_SECONDS:
                        restarts[rank] = 0
                    if restarts[rank] == _MAX_RESTARTS:
                        _log.warning("%s. Giving up on rank %d.", failure, rank)
                        del self._workers[rank]
                    else:
                        _log.warning("%s. Restarting rank %d.", failure, rank)
                        due[rank] = now + 0.1 * 2 ** restarts[rank]
                        restarts[rank] += 1
        raise Error(f"every rank has died after {_MAX_RESTARTS} restarts")


class _StopRequestedError(Exception):
    """Unwinds the supervising thread."""
