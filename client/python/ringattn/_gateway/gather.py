"""Gathers short requests that wait at the same time into one Encode call.

A call costs the gateway and the coordinator more than a short text does. No request waits for
company: calls grow only from what queues up while enough are running to keep the ranks busy.
"""

import asyncio
import functools
import heapq
import itertools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from .errors import RequestError
from .service import Rows

Encode = Callable[[bytes, tuple[int, int], str | None], Awaitable[Rows]]


class Kind(NamedTuple):
    """Only requests of one kind share a call."""

    settings: bytes
    """An EncodeRequest without sequences."""
    width: int
    client: str | None


@dataclass(slots=True)
class _Waiter:
    sequences: bytes
    tokens: int
    rows: int
    result: asyncio.Future[Rows]
    call: "_Call | None" = None


@dataclass(slots=True)
class _Call:
    task: asyncio.Task[None]
    wanted_by: int


@dataclass
class _Queue:
    """In the order in which its requests would end if all of them advanced at one rate.

    So a short request passes long ones, and none waits for ever.
    """

    heap: list[tuple[float, int, _Waiter]] = field(default_factory=list)
    progress: float = 0
    """The tokens that each waiting request would have had by now."""
    running: set[asyncio.Task[None]] = field(default_factory=set)

    def take(self, most_tokens: int) -> list[_Waiter]:
        waiters, tokens = list[_Waiter](), 0
        while self.heap and (not waiters or tokens + self.heap[0][2].tokens <= most_tokens):
            waiter = heapq.heappop(self.heap)[2]
            if not waiter.result.cancelled():
                waiters.append(waiter)
                tokens += waiter.tokens
                self.progress += waiter.tokens / (len(self.heap) + 1)
        return waiters


class Gatherer:
    def __init__(self, encode: Encode) -> None:
        self.call_tokens = 512
        self.most_calls = 2
        """Of one kind at a time."""
        self._encode = encode
        self._queues: dict[Kind, _Queue] = {}
        self._arrivals = itertools.count()

    async def encode(self, kind: Kind, sequences: bytes, tokens: int, rows: int) -> Rows:
        """`sequences` is an EncodeRequest with nothing else. Cancelling harms no other request."""
        waiter = _Waiter(sequences, tokens, rows, asyncio.get_running_loop().create_future())
        queue = self._queues.get(kind) or self._queues.setdefault(kind, _Queue())
        heapq.heappush(queue.heap, (queue.progress + tokens, next(self._arrivals), waiter))
        self._start_call(kind, queue)
        try:
            return await waiter.result
        except asyncio.CancelledError:
            waiter.sequences = b""
            if call := waiter.call:
                call.wanted_by -= 1
                if not call.wanted_by:
                    call.task.cancel()
            raise

    def _start_call(self, kind: Kind, queue: _Queue) -> None:
        if queue.heap and len(queue.running) < self.most_calls:
            task = asyncio.create_task(self._call(kind, queue))
            queue.running.add(task)
            task.add_done_callback(functools.partial(self._end_call, kind, queue))

    def _end_call(self, kind: Kind, queue: _Queue, task: asyncio.Task[None]) -> None:
        queue.running.remove(task)
        self._start_call(kind, queue)
        if not queue.running:
            del self._queues[kind]

    async def _call(self, kind: Kind, queue: _Queue) -> None:
        waiters, task = queue.take(self.call_tokens), asyncio.current_task()
        assert task is not None
        call = _Call(task, len(waiters))
        for waiter in waiters:
            waiter.call = call
        self._start_call(kind, queue)
        await self._run(kind, waiters)

    async def _run(self, kind: Kind, waiters: list[_Waiter]) -> None:
        if not (waiters := [waiter for waiter in waiters if not waiter.result.cancelled()]):
            return
        # Serialised messages that stand end to end are read as one.
        request = b"".join([*(waiter.sequences for waiter in waiters), kind.settings])
        shape = sum(waiter.rows for waiter in waiters), kind.width
        try:
            values, report = await self._encode(request, shape, kind.client)
        except Exception as error:
            passing = isinstance(error, RequestError) and error.retry_seconds is not None
            if len(waiters) > 1 and not passing:  # One input may be at fault. Halving finds out.
                await self._run(kind, waiters[: len(waiters) // 2])
                await self._run(kind, waiters[len(waiters) // 2 :])
                return
            for waiter in waiters:
                if not waiter.result.cancelled():
                    waiter.result.set_exception(error)
            return
        first = 0
        for waiter in waiters:
            if not waiter.result.cancelled():
                waiter.result.set_result(Rows(values[first : first + waiter.rows], report))
            first += waiter.rows
