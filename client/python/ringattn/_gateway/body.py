"""Reads a request's JSON, and refuses one that passes a limit as soon as it does.

Parsing holds Python's lock, and its result can be twenty times the body's size. So the body is
measured piece by piece as it arrives, before any of it is parsed.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Mapping

from aiohttp import web

from .._errors import InvalidInputError
from .._files.text import parse_json
from . import limits
from .errors import Fault, RequestError, invalid
from .routes import Field, Json, check_fields

_SMALL_BYTES = 1 << 12  # Not worth measuring.
_LARGE_BYTES = 1 << 18
_BYTES_A_VALUE = 40  # An integer, and its place in a list.


class Gauge:
    """Counts JSON's values without parsing it."""

    def __init__(self) -> None:
        self.values = 0
        self.longest_array = 0
        """The most commas between one opening bracket and the next."""
        self._commas = 0  # Since the last of those.
        self._in_text = False
        self._escaped = False

    def feed(self, piece: bytes | bytearray) -> None:
        if self._escaped:
            piece = b"_" + piece[1:]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._escaped = piece.endswith(b"\\")
        parts = piece.split(b'"')
        outside = b"".join(parts[self._in_text :: 2])
        self.values += outside.count(b",") + outside.count(b"[") + outside.count(b"{")
        commas = [stretch.count(b",") for stretch in outside.split(b"[")]
        commas[0] += self._commas
        self._commas, self.longest_array = commas[-1], max(self.longest_array, *commas)
        self._in_text ^= len(parts) % 2 == 0


def _too_large(fact: str, remedy: str = "Send fewer inputs in each request.") -> RequestError:
    return RequestError(Fault.TOO_LARGE, f"{fact}. {remedy}")


def _check_size(size: int) -> None:
    if size > limits.MAX_BODY_BYTES:
        raise _too_large(f"the body passes the limit of {limits.MAX_BODY_BYTES >> 20} MiB")


def _check_gauge(gauge: Gauge, model_tokens: int) -> None:
    if gauge.longest_array > (most := limits.max_array_values(model_tokens)):
        raise _too_large(f"an array passes the limit of {most:,} token ids", "Split it, or cut it.")
    if gauge.values > (most := limits.max_json_values(model_tokens)):
        raise _too_large(f"the body passes the limit of {most:,} token ids or other values")


async def _next_piece(request: web.BaseRequest) -> bytes:
    try:
        if request.content.is_eof():
            return request.content.read_nowait()
        async with asyncio.timeout(limits.IDLE_SECONDS):
            return await request.content.readany()
    except TimeoutError:
        message = f"no more of the body came for {limits.IDLE_SECONDS} s"
        raise RequestError(Fault.STALLED, message) from None
    except web.RequestPayloadError as error:
        raise invalid(f"the body cannot be read: {error}") from None


def _parse(body: bytearray, fields: Mapping[str, Field]) -> Json:
    try:
        text = body.decode().removeprefix("\ufeff")
        body.clear()
        given = parse_json(text, "the body")
    except UnicodeDecodeError as error:
        raise invalid(f"the body is not UTF-8, at byte {error.start}") from None
    except InvalidInputError as error:
        raise invalid(str(error)) from None
    if not isinstance(given, dict):
        raise invalid("the body must be a JSON object")
    return check_fields(given, fields)


class BodyReader:
    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._rest_until = 0.0

    async def read(
        self,
        request: web.BaseRequest,
        fields: Mapping[str, Field],
        lease: limits.Lease,
        model_tokens: int,
    ) -> Json:
        _check_size(request.content_length or 0)
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body, gauge, measured = bytearray(), Gauge(), 0
        while piece := await _next_piece(request):
            _check_size(len(body) + len(piece))
            lease.take("the body", len(piece), beside=len(body))
            body += piece
            if len(body) > _SMALL_BYTES:
                async with self._turn(len(body)):
                    gauge.feed(body[measured:])
                measured = len(body)
                _check_gauge(gauge, model_tokens)
        async with self._turn(len(body)):
            lease.take("the parsed body", min(gauge.values * _BYTES_A_VALUE, limits.MAX_BODY_BYTES))
            return _parse(body, fields)

    def _turn(self, size: int) -> contextlib.AbstractAsyncContextManager[None]:
        return contextlib.nullcontext() if size <= _LARGE_BYTES else self._large_turn()

    @contextlib.asynccontextmanager
    async def _large_turn(self) -> AsyncIterator[None]:
        """Large bodies take turns, and get at most half of the event loop's time between them."""
        async with self._lock:
            await asyncio.sleep(self._rest_until - time.monotonic())
            start = time.monotonic()
            try:
                yield
            finally:
                self._rest_until = 2 * time.monotonic() - start
