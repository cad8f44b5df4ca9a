"""A load generator: many clients, each with one short Encode in flight, against one large call."""

import asyncio
import contextlib
import itertools
import math
import multiprocessing
import signal
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from .._access import Access
from .._errors import Error, InvalidInputError
from .._sdk.aio import AsyncChannel
from .._sdk.client import Client
from .._types import Report
from ..v1 import ringattn_pb2 as pb

_TEXTS = 2048  # Different ones, which the clients and the large call both go round.
_SAMPLES = 64  # The first so many texts have their vectors compared.
_TOLERANCES = {"f32": 1e-4, "f16": 1e-2, "bf16": 8e-2}  # Of a text in two different batches.


@dataclass
class _Log:
    """What some clients saw. Every process reads the same monotonic clock."""

    requests: list[tuple[float, float, int, float]] = field(default_factory=list)
    """The start, the end, the tokens, and the milliseconds that the batch computed."""
    vectors: dict[int, list[float]] = field(default_factory=dict)


async def _run_clients(
    address: str, access: Access, texts: list[list[int]], firsts: Sequence[int], pipe: Connection
) -> _Log:
    requests = [pb.EncodeRequest(sequences=[{"ids": ids}]).SerializeToString() for ids in texts]
    log, stop = _Log(), asyncio.Event()
    asyncio.get_running_loop().add_reader(pipe.fileno(), stop.set)

    async def run_client(channel: AsyncChannel, index: int) -> None:
        while not stop.is_set():
            start = time.monotonic()
            with channel.encode(requests[index], None) as replies:
                async for reply in replies:
                    if index < _SAMPLES and reply.HasField("embeddings"):
                        log.vectors[index] = list(reply.embeddings.values)
            batch_ms = reply.report.timings.compute_ms
            log.requests.append((start, time.monotonic(), len(texts[index]), batch_ms))
            index = (index + 1) % len(texts)

    async with contextlib.AsyncExitStack() as stack:
        channels = [AsyncChannel(address, **access) for _ in firsts]
        for channel in channels:
            stack.push_async_callback(channel.close)
        pipe.send(None)
        await asyncio.gather(*map(run_client, channels, firsts))
    return log


def _generate(pipe: Connection) -> None:
    """One process of clients. It says when it starts, and sends its log once it is told to stop."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with contextlib.suppress(EOFError, BrokenPipeError):  # The parent has gone.
        address, access, texts, firsts = pipe.recv()
        try:
            pipe.send(asyncio.run(_run_clients(address, access, texts, firsts, pipe)))
        except Error as error:
            pipe.send(error)
        pipe.recv()  # Closing the pipe with a message unread would reset it.


def _receive(pipe: Connection) -> Any:
    try:
        message = pipe.recv()
    except (EOFError, ConnectionError):
        raise Error("a process of the load generator has died") from None
    if isinstance(message, Error):
        raise message
    return message


@contextlib.contextmanager
def _load(
    address: str, access: Access, texts: list[list[int]], clients: int, processes: int
) -> Iterator[_Log]:
    """Clients send for as long as the block runs. The log is filled when it ends."""
    context = multiprocessing.get_context("spawn")  # gRPC does not survive a fork.
    firsts = [client * len(texts) // clients for client in range(clients)]
    with contextlib.ExitStack() as stack:
        pipes = []
        for _ in range(processes):
            pipe, far_end = context.Pipe()
            process = context.Process(target=_generate, args=(far_end,))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            far_end.close()
            pipes.append(pipe)
        for index, pipe in enumerate(pipes):
            pipe.send((address, access, texts, firsts[index::processes]))
        for pipe in pipes:
            _receive(pipe)
        yield (log := _Log())
        for pipe in pipes:
            pipe.send(None)
        for part in map(_receive, pipes):
            log.requests += part.requests
            log.vectors |= part.vectors


def _describe(log: _Log, begin: float, end: float) -> dict[str, float]:
    """Of the requests that finished between two times."""
    done = np.array([request for request in log.requests if begin <= request[1] < end])
    if len(done) == 0:
        return {"requests": 0}
    median, slow = np.percentile(done[:, 1] - done[:, 0], [50, 99]) * 1e3
    batches = np.unique(done[:, 3])  # Calls of one batch report one time, to the nanosecond.
    return {
        "requests": len(done),
        "requests_per_second": len(done) / (end - begin),
        "tokens_per_second": done[:, 2].sum() / (end - begin),
        "p50_ms": median,
        "p99_ms": slow,
        "batch_tokens": done[:, 2].sum() / len(batches),
        "batch_ms": batches.mean(),
    }


class _Offline:
    """The same texts, all in one call, timed by the coordinator."""

    def __init__(self, client: Client, texts: list[list[int]], seconds: float) -> None:
        self._client, self._texts = client, texts
        self._count = 4
        # The warm-up also finds how many texts take that long. A size's first call loads kernels.
        while (took := min(self._call()[1], self._call()[1])) < seconds / 8:
            self._count *= 4
        self._count = math.ceil(self._count * seconds / took)

    def rate(self) -> float:
        tokens, seconds = self._call()
        return tokens / seconds

    def _call(self) -> tuple[int, float]:
        texts = list(itertools.islice(itertools.cycle(self._texts), self._count))
        result = self._client.encode(texts, on_rows=lambda first, rows: None)
        return sum(result.input_lengths), result.report.timings.total_ms / 1e3


def _sample_error(client: Client, texts: list[list[int]], log: _Log, dtype: str) -> float:
    """The worst relative error of a vector from the load, against the text's in one call."""
    got = np.array(list(log.vectors.values()))
    want = client.encode([texts[index] for index in log.vectors]).values
    error = float(np.max(np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)))
    if not error <= _TOLERANCES[dtype]:
        raise Error(f"a text's vector depends on its batch: a relative error of {error:.1e}")
    return error


def measure(
    address: str,
    access: Access,
    *,
    clients: int,
    processes: int,
    lengths: tuple[int, int],
    long_tokens: int | None,
    seconds: float,
) -> tuple[Report, dict[str, Any]]:
    """What ran one text on the idle service, and the figures that docs/cli.md describes."""
    with Client(address, **access) as client:
        model = client.model()
        for flag, tokens in ("--tokens", lengths[1]), ("--long-tokens", long_tokens or 0):
            if tokens > model.max_tokens:
                raise InvalidInputError(
                    f"{flag} is {tokens}, and the model's limit is {model.max_tokens}"
                )
        random = np.random.default_rng(0)
        sizes = random.integers(*lengths, size=_TEXTS, endpoint=True)
        texts = [random.integers(model.vocab_size, size=size).tolist() for size in sizes]
        long = [random.integers(model.vocab_size, size=long_tokens or 1).tolist()]

        # Half before the load and half after, since a GPU slows down as it warms up.
        offline = _Offline(client, texts, seconds / 2)
        long_alone = [client.encode(long).report for _ in range(2 if long_tokens else 0)]
        before = offline.rate()
        with _load(address, access, texts, clients, min(processes, clients)) as log:
            time.sleep(seconds / 4)
            begin = time.monotonic()
            time.sleep(seconds)
            end = time.monotonic()
            long_loaded = client.encode(long).report if long_tokens else None
            long_end = time.monotonic()
        offline_rate = (before + offline.rate()) / 2

        figures: dict[str, Any] = _describe(log, begin, end)
        if figures["requests"] == 0:
            raise Error(f"no request finished within {seconds:g} s: raise --seconds")
        figures |= {
            "clients": clients,
            "offline_tokens_per_second": offline_rate,
            "ratio": figures["tokens_per_second"] / offline_rate,
            "error": _sample_error(client, texts, log, model.dtype),
        }
        if long_loaded is not None:
            figures["long"] = {
                "alone_ms": long_alone[-1].timings.total_ms,
                "ms": long_loaded.timings.total_ms,
                "cp_size": long_loaded.cp_size,
                "meanwhile": _describe(log, end, long_end),
            }
        return client.encode(texts[:1]).report, figures
