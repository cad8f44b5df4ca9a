"""The HTTP server of one process: it admits a request, finds its route and sends the reply."""

import asyncio
import json
import logging
import math
import socket
import time
from collections.abc import Iterable, Iterator

from aiohttp import web

from . import cohere, completions, limits, metrics, openai, openapi, tei
from .body import BodyReader
from .credentials import Credentials, Identity
from .engine import Caller, Engine, Usage
from .errors import Fault, RequestError
from .routes import Api, Json, Route, to_json

_log = logging.getLogger("ringattn")

_ROUTES = {route.path: route for api in (openai, completions, tei, cohere) for route in api.ROUTES}
_MODEL_PREFIX = openai.MODEL_ROUTE.path.removesuffix("{name}")
_OWN_PATHS = ("/health", "/metrics", "/openapi.json")
_JSON = "application/json"
_HUNG_UP = 499  # As nginx counts it.

# A larger reply is written under a deadline, and beyond the second size it is made as it is sent.
_SMALL_REPLY_BYTES = 1 << 16
_WHOLE_REPLY_BYTES = 1 << 20


def _refusal(api: Api, error: RequestError) -> web.Response:
    status, body = api.render_error(error)
    response = web.Response(text=json.dumps(body), status=status, content_type=_JSON)
    if error.fault == Fault.UNAUTHORIZED:
        response.headers["WWW-Authenticate"] = "Bearer"
    if error.retry_seconds is not None:
        response.headers["Retry-After"] = str(max(math.ceil(error.retry_seconds), 1))
        response.headers["Retry-After-Ms"] = str(math.ceil(error.retry_seconds * 1000))
    return response


def _headers(usage: Usage, start: float) -> dict[str, str]:
    if usage.report is None:
        return {"Content-Type": _JSON}
    return {
        "Content-Type": _JSON,
        "X-Request-Id": usage.report.job_id,
        "X-Truncated-Inputs": str(len(usage.truncated)),
        "X-Compute-Characters": str(usage.characters),
        "X-Compute-Tokens": str(usage.tokens),
        "X-Total-Time": str(int(1000 * (time.perf_counter() - start))),
        "X-Tokenization-Time": str(int(1000 * usage.tokenizing_seconds)),
        "X-Queue-Time": str(int(1000 * usage.queue_seconds)),
        "X-Inference-Time": str(int(1000 * usage.inference_seconds)),
    }


def _next_block(pieces: Iterator[bytes]) -> bytes:
    """Only the last is shorter than a whole reply may be."""
    block, size = [], 0
    for piece in pieces:
        block.append(piece)
        if (size := size + len(piece)) >= _WHOLE_REPLY_BYTES:
            break
    return b"".join(block)


async def _send(
    request: web.BaseRequest, reply: Iterable[bytes], headers: dict[str, str]
) -> web.StreamResponse:
    block = _next_block(pieces := iter(reply))
    if len(block) <= _SMALL_REPLY_BYTES:
        return web.Response(body=block, headers=headers)
    response = web.StreamResponse(headers=headers)
    if len(block) < _WHOLE_REPLY_BYTES:
        response.content_length = len(block)
    try:
        await response.prepare(request)
        while block:
            async with asyncio.timeout(limits.IDLE_SECONDS):
                await response.write(block)
            if len(block) >= _WHOLE_REPLY_BYTES:
                await asyncio.sleep(0)  # A write that need not wait lets nobody else run.
            block = _next_block(pieces)
    except (TimeoutError, ConnectionError):
        if request.transport is not None:
            request.transport.abort()
        raise asyncio.CancelledError from None
    return response


class HttpServer:
    def __init__(self, listener: socket.socket, engine: Engine, credentials: Credentials) -> None:
        self._listener = listener
        self._engine = engine
        self._credentials = credentials
        self._bodies = BodyReader()
        self._server = web.Server(
            self._handle,
            access_log=None,
            handler_cancellation=True,  # A client that hangs up cancels its job.
            keepalive_timeout=limits.IDLE_SECONDS,
            read_bufsize=1 << 16,
        )
        self._accepting: asyncio.Server | None = None
        self._identity: Identity | None = None
        self._active = 0
        self._draining = False

    async def listen(self) -> None:
        """Call it again to show new connections a replaced certificate."""
        identity, old = self._credentials.identity.value, self._accepting
        if old is not None and identity is self._identity:
            return
        self._identity = identity
        self._accepting = await asyncio.get_running_loop().create_server(
            self._server,
            sock=self._listener.dup(),
            ssl=identity.context if identity else None,
            backlog=socket.SOMAXCONN,
        )
        if old is not None:
            old.close()

    async def drain(self) -> None:
        assert self._accepting is not None
        self._draining = True
        self._accepting.close()
        self._listener.close()
        deadline = time.monotonic() + limits.DRAIN_SECONDS
        await asyncio.sleep(0.05)  # For a connection whose request is about to come.
        while self._unfinished() and time.monotonic() < deadline:
            await asyncio.sleep(0.05)

    def _unfinished(self) -> bool:
        transports = (connection.transport for connection in self._server.connections)
        return bool(self._active) or any(t and t.get_write_buffer_size() for t in transports)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        start, path, status = time.perf_counter(), request.path, _HUNG_UP
        route = openai.MODEL_ROUTE if path.startswith(_MODEL_PREFIX) else _ROUTES.get(path)
        api = route.api if route else tei.API if path in _OWN_PATHS else openai.API
        self._active += 1
        try:
            try:
                if route is None:
                    response = await self._answer_own(request)
                else:
                    response = await self._answer(request, route, start)
            except RequestError as error:
                response = _refusal(api, error)
            except ConnectionError:
                raise asyncio.CancelledError from None
            except Exception:
                _log.warning("%s failed:", route and route.path, exc_info=True)
                response = _refusal(api, RequestError(Fault.FAILED, "see the gateway's log"))
            if self._draining:
                response.force_close()
            status = response.status
            return response
        finally:
            self._active -= 1
            if path not in _OWN_PATHS:
                name = route.path if route else "other"
                metrics.count_request(name, status, time.perf_counter() - start)

    async def _answer(
        self, request: web.BaseRequest, route: Route, start: float
    ) -> web.StreamResponse:
        engine = self._engine
        self._credentials.check(request.headers.get("Authorization", ""))
        _check_method(request, route.method)
        caller = Caller(request.remote or "", request.headers)
        with limits.Lease(engine.memory) as lease:
            asked: Json
            if route.method == "POST":
                model = await engine.current_model()
                asked = await self._bodies.read(request, route.fields, lease, model.max_tokens)
            else:
                asked = {"name": request.path.removeprefix(_MODEL_PREFIX)}
            reply, usage = await engine.run(lambda job: route.answer(job, asked), lease, caller)
            return await _send(request, reply, _headers(usage, start))

    async def _answer_own(self, request: web.BaseRequest) -> web.StreamResponse:
        path, credentials = request.path, self._credentials
        if path != "/health":
            credentials.check(request.headers.get("Authorization", ""), path == "/metrics")
        if path not in _OWN_PATHS:
            raise RequestError(
                Fault.NOT_FOUND,
                f"there is no {request.method} {path:.80}. Try POST /v1/embeddings, "
                "or GET /openapi.json for all the routes.",
            )
        _check_method(request, "GET")
        if path == "/metrics":
            body = await asyncio.to_thread(metrics.render)
            return web.Response(body=body, headers={"Content-Type": metrics.CONTENT_TYPE})
        if path == "/openapi.json":
            description = openapi.describe(_ROUTES.values(), credentials.token.value is not None)
            return web.Response(body=to_json(description), content_type=_JSON)
        if trouble := "the gateway is stopping" if self._draining else self._engine.trouble:
            raise RequestError(Fault.UNAVAILABLE, trouble)
        return web.Response()


def _check_method(request: web.BaseRequest, method: str) -> None:
    if request.method != method and (request.method, method) != ("HEAD", "GET"):
        message = f"there is no {request.method} {request.path:.80}. It takes {method}."
        raise RequestError(Fault.WRONG_METHOD, message)
