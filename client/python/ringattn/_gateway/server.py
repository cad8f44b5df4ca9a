"""`serve --http`: OpenAI's embeddings API over HTTP, in front of a local service."""

import asyncio
import contextlib
import hmac
import ipaddress
import logging
import socket
import ssl
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from .._access import read_token
from .._errors import Error, ExhaustedError, InvalidInputError, UnavailableError
from .._local.service import LocalService
from .._sdk.aio import AsyncClient
from .._sdk.rpc import check_address
from . import openai

_log = logging.getLogger("ringattn")

# The coordinator's own: its largest message, its calls, and how long it waits for a client.
_MAX_BODY_BYTES = 128 << 20
_MAX_REQUESTS = 1024
_IDLE_SECONDS = 60
_DRAIN_SECONDS = 15

_STATUSES = [(InvalidInputError, 400), (ExhaustedError, 429), (UnavailableError, 503), (Error, 500)]


def _refusal(status: int, message: str, field: str | None = None) -> web.Response:
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    body = openai.render_error(status, message, field)
    return web.json_response(text=body, status=status, headers=headers)


async def _read_body(request: web.Request) -> bytes:
    body = bytearray()
    while max(len(body), request.content_length or 0) <= _MAX_BODY_BYTES:
        async with asyncio.timeout(_IDLE_SECONDS):
            piece = await request.content.readany()
        if not piece:
            return bytes(body)
        body += piece
    raise web.HTTPRequestEntityTooLarge(_MAX_BODY_BYTES, request.content_length or len(body))


class _Routes:
    def __init__(self, client: AsyncClient, model: str, token: str | None) -> None:
        self._client = client
        self._model = model
        self._token = token
        self._requests = 0

    def application(self) -> web.Application:
        application = web.Application(middlewares=[self._guard])
        application.router.add_post("/v1/embeddings", self._embeddings)
        application.router.add_get("/v1/models", self._models)
        application.router.add_get("/v1/models/{name:.+}", self._models)
        return application

    def _admits(self, request: web.Request) -> bool:
        scheme, _, shown = request.headers.get("Authorization", "").partition(" ")
        return self._token is None or (
            scheme.lower() == "bearer"
            and hmac.compare_digest(shown.encode(errors="replace"), self._token.encode())
        )

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Checks the token and the load before any body is read, and words every failure."""
        if not self._admits(request):
            return _refusal(401, "the API key is missing or wrong: it is the service's token")
        if self._requests >= _MAX_REQUESTS:
            return _refusal(429, f"the queue is full: the limit is {_MAX_REQUESTS} requests")
        self._requests += 1
        try:
            return await handler(request)
        except Error as error:
            status = next(status for kind, status in _STATUSES if isinstance(error, kind))
            return _refusal(status, str(error), getattr(error, "field", None))
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
            asked = f"{request.method} {request.path:.80}"
            return _refusal(error.status, f"there is no {asked}. Try POST /v1/embeddings.")
        except web.HTTPClientError as error:
            return _refusal(error.status, error.text or error.reason)
        except web.RequestPayloadError as error:
            return _refusal(400, f"the body cannot be read: {error}")
        except TimeoutError:
            return _refusal(408, f"no more of the body came for {_IDLE_SECONDS} s")
        finally:
            self._requests -= 1

    async def _embeddings(self, request: web.Request) -> web.Response:
        asked = await asyncio.to_thread(openai.parse_request, await _read_body(request))
        result = await self._client._encode(asked.inputs, asked.options)
        body = await asyncio.to_thread(openai.render_reply, result, self._model, asked)
        return web.json_response(text=body, headers={"X-Request-Id": result.report.job_id})

    async def _models(self, request: web.Request) -> web.Response:
        model = {"id": self._model, "object": "model", "created": 0, "owned_by": "ringattn"}
        name = request.match_info.get("name")
        if name is None:
            return web.json_response({"object": "list", "data": [model]})
        if name != self._model:
            return _refusal(404, f"there is no model {name!r:.80}, but {self._model!r}", "model")
        return web.json_response(model)


class HttpFront:
    """Takes its port at once, so that a bad address fails before a model is loaded."""

    def __init__(
        self,
        address: str,
        token_file: Path | None,
        tls_cert: Path | None,
        tls_key: Path | None,
        tls_client_ca: Path | None,
        insecure: bool,
    ) -> None:
        check_address(address, lowest_port=0)
        self._token = read_token(token_file)
        self._certificate, self._key, self._client_authority = tls_cert, tls_key, tls_client_ca
        host, _, port = address.rpartition(":")
        try:
            family, *_, place = socket.getaddrinfo(host.strip("[]"), port, 0, socket.SOCK_STREAM)[0]
            guarded = self._token or tls_client_ca or insecure
            if not (guarded or ipaddress.ip_address(place[0]).is_loopback):
                raise InvalidInputError(
                    f"--http is {address}, which is open to other hosts: "
                    "give --token-file or --tls-client-ca, or else --insecure"
                )
            self._socket = socket.create_server(place, family=family)
        except OSError as error:
            raise InvalidInputError(f"cannot listen on {address}: {error.strerror}") from None
        self._url = f"http{'s' if tls_cert else ''}://{host}:{self._socket.getsockname()[1]}/v1"

    @contextlib.contextmanager
    def serving(self, service: LocalService) -> Iterator[None]:
        """Answers on a thread of its own. At the block's end, running requests may finish."""
        started: Future[None] = Future()
        stop: Future[None] = Future()

        def run() -> None:
            try:
                asyncio.run(self._serve(service, started, stop))
            except Exception as error:
                if started.done():
                    raise
                started.set_exception(error)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        try:
            started.result()
            _log.info("serving HTTP on %s", self._url)
            yield
        finally:
            stop.set_result(None)
            thread.join()

    def _tls(self) -> ssl.SSLContext | None:
        if self._certificate is None:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self._certificate, self._key)
        if self._client_authority is not None:
            context.load_verify_locations(self._client_authority)
            context.verify_mode = ssl.CERT_REQUIRED
        return context

    async def _serve(
        self, service: LocalService, started: Future[None], stop: Future[None]
    ) -> None:
        async with service.async_client() as client:
            routes = _Routes(client, (await client.model()).name, self._token)
            runner = web.AppRunner(
                routes.application(),
                access_log=None,
                handler_cancellation=True,  # A client that hangs up cancels its job.
                keepalive_timeout=_IDLE_SECONDS,
                shutdown_timeout=_DRAIN_SECONDS,
            )
            await runner.setup()
            try:
                tls = self._tls()
                await web.SockSite(
                    runner, self._socket, ssl_context=tls, backlog=_MAX_REQUESTS
                ).start()
                started.set_result(None)
                await asyncio.wrap_future(stop)
            finally:
                await runner.cleanup()
