"""Takes a request's inputs to the service and its rows back, with whichever model is served."""

import asyncio
import collections
import contextlib
import logging
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._errors import Error, InvalidInputError
from .._sdk.encode import TOKEN_ROWS, groups
from .._sdk.messages import to_enum
from .._sdk.tokenizer import TooLongError
from .._types import EncodeOptions, Input, Item, Pair
from ..v1 import ringattn_pb2 as pb
from . import limits, metrics
from .errors import Fault, ModelChangedError, RequestError, invalid
from .gather import Gatherer, Kind
from .model import Sequences, ServedModel, Side
from .service import CLIENT_HEADER, PRIORITY_HEADER, Service, unavailable

_log = logging.getLogger("ringattn")

T = TypeVar("T")

# Work on so many characters takes less time than handing it to another thread.
_INLINE_SIZE = 1 << 9
# Larger work has a thread of its own, so that it holds up only its like.
_LARGE_SIZE = 1 << 18
TOKENIZING_THREADS = 3
# The most that the coordinator still packs into a batch with other calls.
_CALL_TOKENS_ON_CPU, _CALL_TOKENS_ON_GPU = 512, 8192
_NAME = re.compile(r"[ -~]{1,128}")
_MODEL_CHANGES = 3  # That one request follows.


def size_of(content: Input) -> int:
    return len(content.first) + len(content.second) if isinstance(content, Pair) else len(content)


@dataclass(slots=True, kw_only=True)
class Reading:
    """How a request's inputs become tokens."""

    truncate: bool
    side: Side | None = None
    prompt: str | None = None
    prompt_name: str | None = None
    remedy: str = 'Send "truncate": true to cut it.'
    """For an input that is too long."""


@dataclass(slots=True)
class Usage:
    """What a request has had of the service."""

    characters: int = 0
    tokens: int = 0
    truncated: dict[int, int] = field(default_factory=dict)
    tokenizing_seconds: float = 0
    waiting_seconds: float = 0
    report: pb.Report | None = None

    @property
    def inference_seconds(self) -> float:
        # It is a difference of clocks, which for a tiny job can come out below 0.
        return max(self.report.timings.compute_ms, 0) / 1000 if self.report else 0

    @property
    def queue_seconds(self) -> float:
        return max(self.waiting_seconds - self.inference_seconds, 0)


class Caller:
    """Who sent a request, as its address and headers say."""

    def __init__(self, host: str, headers: Mapping[str, Any]) -> None:
        self.host = host
        self.name: str | None = headers.get(CLIENT_HEADER)
        if self.name is not None and not _NAME.fullmatch(self.name):
            raise invalid(f"the header {CLIENT_HEADER} must be 1 to 128 printable ASCII characters")
        priority = headers.get(PRIORITY_HEADER)
        try:
            self.priority: Any = priority and to_enum(pb.Priority, priority)
        except InvalidInputError as error:
            raise invalid(f"in the header {PRIORITY_HEADER}: {error}") from None


class Engine:
    """One for each process."""

    def __init__(self, service: Service, folder: Path, auto_truncate: bool) -> None:
        self.service = service
        self.auto_truncate = auto_truncate
        self.gatherer = Gatherer(service.encode)
        self.memory = limits.Memory()
        self.model: ServedModel | None = None
        self.trouble: str | None = "the gateway is starting"
        """Why requests would fail now."""
        self.active = 0
        self._requests = collections.Counter[str]()  # No client may hold more than it leaves.
        self._folder = folder
        self._refreshing: asyncio.Task[None] | None = None
        self._threads = ThreadPoolExecutor(TOKENIZING_THREADS - 1)
        self._large_thread = ThreadPoolExecutor(1)

    async def refresh(self) -> None:
        """Asks how the service is, and loads its model if that has changed."""
        if self._refreshing is None or self._refreshing.done():
            self._refreshing = asyncio.create_task(self._refresh())
        await asyncio.shield(self._refreshing)

    async def run(
        self, work: "Callable[[Job], Awaitable[T]]", lease: limits.Lease, caller: Caller
    ) -> tuple[T, Usage]:
        """Does `work` again from its start if the model changes under it."""
        client = caller.name or caller.host
        if (own := self._requests[client]) >= 2 * limits.MAX_REQUESTS - self.active:
            message = f"the queue is full: this client has {own} requests in it"
            raise RequestError(Fault.OVERLOADED, message, retry_seconds=1)
        self._requests[client] += 1
        self.active += 1
        try:
            for _ in range(_MODEL_CHANGES):
                job = Job(self, await self.current_model(), lease, caller)
                try:
                    return await work(job), job.usage
                except ModelChangedError:
                    await self.refresh()
                except InvalidInputError as error:
                    raise invalid(str(error)) from None
            raise ModelChangedError
        finally:
            self.active -= 1
            self._requests[client] -= 1
            if not self._requests[client]:
                del self._requests[client]

    async def current_model(self) -> ServedModel:
        if self.model is None:
            await self.refresh()
        if self.model is None:
            raise RequestError(Fault.UNAVAILABLE, str(self.trouble), retry_seconds=1)
        return self.model

    async def compute(self, size: int, function: Callable[..., T], *arguments: object) -> T:
        """Runs work on `size` characters or ids where it holds up no smaller request."""
        if size <= _INLINE_SIZE:
            return function(*arguments)
        threads = self._threads if size <= _LARGE_SIZE else self._large_thread
        return await asyncio.get_running_loop().run_in_executor(threads, function, *arguments)

    def warn_once(self, topic: str, message: str) -> None:
        """Once for all the processes."""
        with contextlib.suppress(OSError):
            (self._folder / f"{topic}.warned").touch(exist_ok=False)
            _log.warning("%s", message)

    async def _refresh(self) -> None:
        try:
            status = await self.service.status()
            # The first rank runs calls before the service is ready, so requests need its model.
            if status.model and (self.model is None or not self.model.is_current(status)):
                self.model = await asyncio.to_thread(ServedModel, await self.service.model())
            if not status.ready:
                raise unavailable("its ranks are not ready")
            if not status.model:
                self.model = None
                raise unavailable("it has no model, so start it with --model")
        except RequestError as error:
            if str(error) != self.trouble:
                cause = getattr(error.__cause__, "details", str)()
                _log.info("%s (%s)", error, f"{self.service.address}: {cause}".rstrip(": "))
            self.trouble = str(error)
            return
        on_cpu = all(rank.device == "cpu" for rank in status.ranks)
        self.gatherer.call_tokens = _CALL_TOKENS_ON_CPU if on_cpu else _CALL_TOKENS_ON_GPU
        # For each rank, one call that computes and one that comes or goes.
        self.gatherer.most_calls = 2 * max(len(status.ranks), 1)
        self.trouble = None


class Job:
    """One try at a request, with one model."""

    def __init__(
        self, engine: Engine, model: ServedModel, lease: limits.Lease, caller: Caller
    ) -> None:
        self.engine = engine
        self.model = model
        self.lease = lease
        self.usage = Usage()
        self._caller = caller

    async def tokenize(
        self, inputs: list[Input], reading: Reading, pooling: Literal["auto", "none", "logprobs"]
    ) -> Sequences:
        """Under pooling "auto", the checkpoint's own embeddings may leave out the prompt."""
        start, model, sequences = time.perf_counter(), self.model, Sequences()
        size = sum(map(size_of, inputs)) + len(reading.prompt or "") * len(inputs)
        if size > limits.MAX_BODY_BYTES:
            raise RequestError(
                Fault.TOO_LARGE,
                f"the inputs have {size:,} characters, with the query or prompt of each, and the "
                f"limit is {limits.MAX_BODY_BYTES:,}. Send fewer in each request.",
            )
        options = EncodeOptions(
            pooling=pooling,
            truncate=reading.truncate,
            prompt=reading.prompt,
            prompt_name=reading.prompt_name,
        )
        items = [Item(f"input {index}", content) for index, content in enumerate(inputs)]
        # Without a loaded tokenizer, cutting ids tries to load it again.
        weight = size + 16 * len(items) + _INLINE_SIZE * (not model.takes_text)
        held = 0
        for group in groups(items, reading.prompt) if weight > _LARGE_SIZE else [items]:
            try:
                await self.engine.compute(
                    weight, model.prepare, group, options, reading.side, sequences
                )
            except TooLongError as error:
                raise invalid(f"{error.args[0]} {reading.remedy}") from None
            except (RequestError, InvalidInputError):
                raise
            except Error as error:
                raise RequestError(Fault.TOKENIZER, str(error)) from None
            added = sum(map(len, sequences.messages[-len(group) :]))
            self.lease.take("the ids", added, beside=held)
            held += added
        self.usage.characters = size
        self.usage.tokens = sum(sequences.lengths)
        self.usage.truncated = sequences.truncated
        self.usage.tokenizing_seconds = time.perf_counter() - start
        return sequences

    async def encode(
        self, sequences: Sequences, settings: pb.EncodeRequest, width: int
    ) -> NDArray[np.float32]:
        """A row for each sequence, or under no pooling for each token."""
        start, engine, caller = time.perf_counter(), self.engine, self._caller
        tokens, pooled = sum(sequences.lengths), settings.pooling not in TOKEN_ROWS
        rows = len(sequences.lengths) if pooled else tokens
        self.lease.take("the result", 4 * rows * width)
        settings.model_fingerprint = self.model.description.fingerprint
        if caller.priority:
            settings.execution.priority = caller.priority
        kind = Kind(settings.SerializeToString(), width, caller.name)
        if pooled and tokens <= engine.gatherer.call_tokens:
            data = b"".join(sequences.messages)
            values, self.usage.report = await engine.gatherer.encode(kind, data, tokens, rows)
        else:  # As its host's own call, it takes nothing from the share of the short ones.
            client, blocks = caller.name or f"gateway for {caller.host}", []
            for part in sequences.split(limits.MAX_CALL_TOKENS):
                request = b"".join([*part.messages, kind.settings])
                shape = len(part.lengths) if pooled else sum(part.lengths), width
                block, self.usage.report = await engine.service.encode(request, shape, client)
                blocks.append(block)
            values = np.concatenate(blocks) if len(blocks) > 1 else blocks[0]
        self.usage.waiting_seconds += time.perf_counter() - start
        metrics.tokens.inc(tokens)
        if sequences.truncated:
            metrics.truncated.inc(len(sequences.truncated))
        return values
