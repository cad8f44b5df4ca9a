"""One process of the gateway. The supervisor runs this module.

Its assignment comes on standard input, whose end means that the supervisor has died. It writes a
byte to standard output every second, from the time that it serves.
"""

import asyncio
import contextlib
import gc
import logging
import os
import pickle
import resource
import shutil
import signal
import socket
import sys
import threading
from typing import Protocol

import uvloop

from .._cli import console
from .._errors import Error
from . import metrics
from .credentials import Credentials
from .engine import Engine
from .http import HttpServer
from .service import Service
from .settings import Assignment

_TICK_SECONDS = 1


class _Server(Protocol):
    async def listen(self) -> None: ...
    async def drain(self) -> None: ...


async def _follow_service(engine: Engine) -> None:
    while True:
        await asyncio.sleep(_TICK_SECONDS)
        await engine.refresh()


async def _serve(assignment: Assignment) -> None:
    credentials = Credentials(assignment.settings)
    service = Service(assignment.server, credentials)
    engine = Engine(service, assignment.folder, assignment.settings.auto_truncate)
    servers: list[_Server] = []
    if assignment.http_socket is not None:
        listener = socket.socket(fileno=assignment.http_socket)
        servers.append(HttpServer(listener, engine, credentials))
    if assignment.grpc_address is not None:
        from .tei_grpc import GrpcServer

        servers.append(GrpcServer(assignment.grpc_address, engine, credentials))
    metrics.starts.inc()
    await engine.refresh()  # Meanwhile the other processes take all the requests.
    gc.freeze()

    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    async with asyncio.TaskGroup() as group:
        following = group.create_task(_follow_service(engine))
        while not stop.is_set():
            credentials.refresh()
            for server in servers:
                await server.listen()
            metrics.ready.set(engine.trouble is None)
            metrics.active.set(engine.active)
            metrics.held_bytes.set(engine.memory.size - engine.memory.free)
            with contextlib.suppress(OSError):
                os.write(sys.stdout.fileno(), b".")
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), _TICK_SECONDS)
        await asyncio.gather(*(server.drain() for server in servers))
        following.cancel()
    console.exit_now(0)  # A thread may still be tokenising for a client that has gone.


def _end_with_supervisor(assignment: Assignment) -> None:
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(assignment.folder, ignore_errors=True)
    os._exit(1)


def main() -> None:
    console.log_to_stderr()
    console.log.setLevel(logging.INFO)
    # It has a traceback for each request that is not valid HTTP, whose sender is told the cause.
    logging.getLogger("aiohttp.server").disabled = True
    assignment = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_supervisor, args=[assignment], daemon=True).start()
    os.set_blocking(sys.stdout.fileno(), False)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # How long the event loop waits for Python's lock, each time, while a thread computes.
    sys.setswitchinterval(0.0005)
    gc.set_threshold(20_000)
    try:
        uvloop.run(_serve(assignment))
    except* Error as errors:
        sys.exit(f"error: {errors.exceptions[0]}")


if __name__ == "__main__":
    main()
