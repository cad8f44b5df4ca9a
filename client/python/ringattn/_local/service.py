"""A coordinator and its workers on this host, started and watched from Python."""

import contextlib
import logging
import os
import secrets
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, Self

from .._access import read_token
from .._errors import Error, InvalidInputError
from .._sdk.client import Client
from .._sdk.rpc import check_address
from .._types import Device, DType, Quantize, Status, Transport
from .daemon import Daemon, find_program, stop_all
from .driver import count_gpus
from .hub import find_checkpoint, public_name
from .scratch import scratch_folder

if TYPE_CHECKING:
    from .._sdk.aio import AsyncClient

_log = logging.getLogger("ringattn")

_MAX_RANKS = 256
_POLL_SECONDS = 0.05
_DRAIN_SECONDS = 30  # At least.
_EXIT_SECONDS = 2
# A worker that the coordinator has dropped is killed, unless it is back within this time.
_ABSENCE_SECONDS = 5
# It has longer to find a new coordinator, as it first waits for the kernel that it is running.
_REJOIN_SECONDS = 90
_ROLL_CALL_SECONDS = 0.5


def _flags(**values: object) -> list[str]:
    given = {name.replace("_", "-"): value for name, value in values.items() if value is not None}
    return [word for name, value in given.items() for word in (f"--{name}", str(value))]


def _drain_seconds() -> float:
    """The coordinator has checked the variable, and ends its calls by itself after that time."""
    with contextlib.suppress(KeyError, ValueError):
        return max(_DRAIN_SECONDS, float(os.environ["RINGATTN_DRAIN_TIMEOUT"]) + _EXIT_SECONDS)
    return _DRAIN_SECONDS


class LocalService:
    """Starts a service and waits until it is ready. Its processes end with this one, if not before.

    The arguments are the flags of `ringattn serve`. There is one rank for each GPU by default, or
    one on the CPU. `model` is a folder or a name on the Hugging Face hub. A coordinator that
    dies, or a worker that dies or hangs, is started again if `restart` is set, and otherwise ends
    the service. `random_weights` reads only the model's config.json, for benchmarks.
    `memory_budget` is each rank's, in bytes or with a unit, such as "8GiB".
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
        model_name: str | None = None,
        ranks: int | None = None,
        device: Device = "auto",
        transport: Transport = "auto",
        dtype: DType | None = None,
        max_tokens: int | None = None,
        quantize: Quantize | None = None,
        batch_invariant: bool = False,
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
        memory_budget: int | str | None = None,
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
        worker += _flags(memory_budget=memory_budget)
        if model is not None:
            model_name = public_name(model) if model_name is None else model_name
            worker += _flags(model=find_checkpoint(model, revision), model_name=model_name)
            worker += _flags(dtype=dtype, max_tokens=max_tokens, quantize=quantize)
            worker += ["--batch-invariant"] * batch_invariant
            worker += ["--random-weights"] * random_weights
        elif model_name is not None:
            raise InvalidInputError("--model-name describes a model, and none is given")
        elif revision is not None:
            raise InvalidInputError("--revision describes a model, and none is given")
        elif dtype is not None or max_tokens is not None:
            raise InvalidInputError("--dtype and --max-tokens describe a model, and none is given")
        elif quantize is not None or batch_invariant:
            flag = "--batch-invariant" if batch_invariant else "--quantize"
            raise InvalidInputError(f"{flag} describes a model, and none is given")

        self._token_file = token_file
        self._token = read_token(token_file)
        self._resources = contextlib.ExitStack()
        self._descriptors: list[int] = []
        if token_file or tls_cert:
            # It keeps clients from posing as workers. Having no name, it cannot be left behind.
            worker_token = os.memfd_create("token")
            self._resources.callback(os.close, worker_token)
            self._descriptors.append(worker_token)
            os.write(worker_token, secrets.token_hex().encode())
            coordinator += _flags(worker_token_file=f"/proc/self/fd/{worker_token}")
            worker += _flags(token_file=f"/proc/self/fd/{worker_token}")
        self._socket: Path | None = None
        if tls_cert:  # The certificate need not name this host, nor suit a client.
            self._socket = self._resources.enter_context(scratch_folder()) / "socket"
            coordinator += _flags(socket=self._socket)
        self._restart = restart
        self._drain = False
        self._warned: set[str] = set()
        self._coordinator: Daemon | None = None
        self._workers: list[Daemon] = []
        self._status_client: Client | None = None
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
        return Client(self._own_address(), token=self._current_token())

    def async_client(self) -> "AsyncClient":
        """As `client`, for the running event loop."""
        from .._sdk.aio import AsyncClient

        return AsyncClient(self._own_address(), token=self._current_token())

    def _current_token(self) -> str | None:
        """Like the coordinator, it keeps the last one while the file is away or empty."""
        with contextlib.suppress(Error, OSError):
            self._token = read_token(self._token_file) or self._token
        return self._token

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
                self._workers.append(self._start(f"rank {rank}", worker + place))
            while not ((status := self._ask_status()) and status.ready):
                self._tick(restart=False)
            self._started.set()
            self._supervise()
        except _StopRequestedError:
            pass
        except Exception as error:
            self._failure = error
        finally:
            self._close_status_client()
            # The coordinator goes first, as the calls that it lets finish need the workers.
            if self._coordinator is not None:
                stop_all([self._coordinator], _drain_seconds() if self._drain else 0)
            stop_all(self._workers, _EXIT_SECONDS)
            self._resources.close()
            self._started.set()
            self._stopped.set()

    def _start(self, label: str, command: list[str]) -> Daemon:
        return Daemon(label, command, self._warned, self._descriptors)

    def _tick(self, *, restart: bool) -> list[Daemon]:
        """Pauses, then raises if the service should end. Gives the daemons that it restarted."""
        stopping = self._stopping.wait(_POLL_SECONDS)
        daemons = list(filter(None, [self._coordinator, *self._workers]))
        for daemon in daemons:
            if not restart and (failure := daemon.failure()):
                raise failure
        if stopping:
            raise _StopRequestedError
        return [daemon for daemon in daemons if restart and daemon.keep_running()]

    def _start_coordinator(self, command: list[str]) -> str:
        """Returns the address for workers."""
        with scratch_folder() as folder:
            file = folder / "address"
            self._coordinator = self._start("coordinator", command + _flags(address_file=file))
            while not file.exists():
                self._tick(restart=False)
            self.address, inner, *metrics = file.read_text().splitlines()
        self.metrics_address = metrics[0] if metrics else None
        # The next one takes the same ports, even if this one picked them.
        same_ports = _flags(listen=self.address, metrics=self.metrics_address)
        self._coordinator.command = command + same_ports
        return f"unix:{self._socket}" if self._socket else inner

    def _ask_status(self) -> Status | None:
        try:
            self._status_client = self._status_client or self.client()
            return self._status_client.status(timeout=1)
        except Error as error:
            _log.debug("no status: %s", error)
            self._close_status_client()  # The token may have been replaced.
            return None

    def _close_status_client(self) -> None:
        if self._status_client is not None:
            self._status_client.close()
            self._status_client = None

    def _kill_absentees(self, deadlines: dict[Daemon, float | None]) -> None:
        """`deadlines` has each worker that has joined, and if it is missing, its time to return."""
        if (status := self._ask_status()) is None:
            return
        live, now = {rank.pid for rank in status.ranks}, time.monotonic()
        for worker in self._workers:
            if worker.process.pid in live:
                deadlines[worker] = None
            elif worker in deadlines:
                deadline = deadlines[worker] = deadlines[worker] or now + _ABSENCE_SECONDS
                if now > deadline and worker.process.poll() is None:
                    _log.warning("%s has stalled. Killing it.", worker.label)
                    worker.process.kill()
                    del deadlines[worker]

    def _supervise(self) -> NoReturn:
        deadlines: dict[Daemon, float | None] = dict.fromkeys(self._workers)
        roll_call = 0.0
        while True:
            for daemon in self._tick(restart=self._restart):
                if daemon is self._coordinator:
                    deadlines = dict.fromkeys(deadlines, time.monotonic() + _REJOIN_SECONDS)
                deadlines.pop(daemon, None)
            if time.monotonic() >= roll_call:
                self._kill_absentees(deadlines)
                roll_call = time.monotonic() + _ROLL_CALL_SECONDS


class _StopRequestedError(Exception):
    """Unwinds the supervising thread."""
