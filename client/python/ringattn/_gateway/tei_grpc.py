"""text-embeddings-inference's gRPC package, tei.v1, with reflection and health."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NoReturn

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from .._errors import Error
from .._types import Input, Pair
from ..v1 import tei_pb2 as tei
from . import limits, metrics, operations
from .credentials import Credentials, Identity, Watched
from .engine import Caller, Engine, Job, Reading, Usage
from .errors import Fault, RequestError, invalid
from .service import PUSHBACK_TRAILER

_log = logging.getLogger("ringattn")

Context = grpc.aio.ServicerContext[Any, Any]
Answer = Callable[[Job, Any], Awaitable[Any]]

_STREAM_REQUESTS = 64  # Of one stream that run at a time.
_SERVICES = [service.full_name for service in tei.DESCRIPTOR.services_by_name.values()]
_OPTIONS = [
    ("grpc.so_reuseport", 1),
    ("grpc.max_receive_message_length", limits.MAX_GRPC_MESSAGE_BYTES),
]


def _optional(request: Any, name: str) -> Any:
    has = name in request.DESCRIPTOR.fields_by_name and request.HasField(name)
    return getattr(request, name) if has else None


def _reading(request: Any) -> Reading:
    if (direction := request.truncation_direction) not in tei.TruncationDirection.values():
        raise invalid(f"truncation_direction is {direction}, and must be 0 or 1")
    return Reading(
        truncate=request.truncate,
        side="left" if direction == tei.TRUNCATION_DIRECTION_LEFT else "right",
        prompt_name=_optional(request, "prompt_name"),
        remedy="Set truncate in the request to cut it.",
    )


def _one(content: Input) -> list[Input]:
    operations.check_filled(inputs := [content])
    return inputs


async def _info(job: Job, request: tei.InfoRequest) -> tei.InfoResponse:
    kind = f"MODEL_TYPE_{job.model.kind.upper()}"
    return tei.InfoResponse(model_type=kind, **operations.describe(job.model))


async def _embed(job: Job, request: tei.EmbedRequest) -> tei.EmbedResponse:
    operations.check_embeds(job.model)
    values = await operations.embed(
        job,
        _one(request.inputs),
        _reading(request),
        dimensions=_optional(request, "dimensions"),
        normalize=_optional(request, "normalize") is not False,
    )
    return tei.EmbedResponse(embeddings=values[0].tolist())


def _token_embeddings(rows: operations.Floats) -> tei.EmbedAllResponse:
    return tei.EmbedAllResponse(token_embeddings=({"embeddings": row.tolist()} for row in rows))


async def _embed_all(job: Job, request: tei.EmbedAllRequest) -> tei.EmbedAllResponse:
    operations.check_embeds(job.model)
    (rows,) = await operations.embed_all(job, _one(request.inputs), _reading(request))
    return await job.engine.compute(rows.size // 8, _token_embeddings, rows)


async def _predict(job: Job, request: Any) -> tei.PredictResponse:
    content = request.inputs
    if not isinstance(content, str):
        if not 1 <= len(content) <= 2:
            raise invalid(f"inputs has {len(content)} texts, and must have one or two")
        content = Pair(*content) if len(content) == 2 else content[0]
    (row,) = await operations.predict(job, _one(content), _reading(request), request.raw_scores)
    return tei.PredictResponse(predictions=row)


async def _rank(job: Job, pairs: list[Pair], options: Any) -> tei.RerankResponse:
    ranks = [
        tei.Rank(index=n, score=score, text=pairs[n].second if options.return_text else None)
        for n, score in await operations.rerank(job, pairs, _reading(options), options.raw_scores)
    ]
    return tei.RerankResponse(ranks=ranks)


async def _rerank(job: Job, request: tei.RerankRequest) -> tei.RerankResponse:
    operations.check_count("texts", request.texts)
    query = request.query
    return await _rank(job, [Pair(query, text) for text in request.texts], request)


async def _rerank_stream(job: Job, requests: list[tei.RerankStreamRequest]) -> tei.RerankResponse:
    operations.check_count("the stream", requests)
    for name in "truncate", "raw_scores", "return_text", "truncation_direction":
        # Clients often set these in the first message alone.
        if any(getattr(each, name) not in (0, getattr(requests[0], name)) for each in requests):
            raise invalid(f"{name} differs within the stream: set it in the first message")
    return await _rank(job, [Pair(each.query, each.text) for each in requests], requests[0])


async def _tokenize(job: Job, request: tei.EncodeRequest) -> tei.EncodeResponse:
    prompt_name = _optional(request, "prompt_name")
    (tokens,) = await operations.tokenize(
        job, [request.inputs], request.add_special_tokens, prompt_name
    )
    return await job.engine.compute(
        8 * len(tokens), lambda: tei.EncodeResponse(tokens=(token._asdict() for token in tokens))
    )


async def _decode(job: Job, request: tei.DecodeRequest) -> tei.DecodeResponse:
    (text,) = await operations.decode(job, [list(request.ids)], request.skip_special_tokens)
    return tei.DecodeResponse(text=text)


# By the method's name. One that ends in Stream does the same for each message.
_ANSWERS: dict[str, Answer] = {
    "Info": _info,
    "Embed": _embed,
    "EmbedAll": _embed_all,
    "Predict": _predict,
    "PredictPair": _predict,
    "Rerank": _rerank,
    "RerankStream": _rerank_stream,
    "Tokenize": _tokenize,
    "Decode": _decode,
}


def _metadata(usage: Usage, seconds: float) -> tei.Metadata:
    return tei.Metadata(
        compute_chars=usage.characters,
        compute_tokens=usage.tokens,
        total_time_ns=int(1e9 * seconds),
        tokenization_time_ns=int(1e9 * usage.tokenizing_seconds),
        queue_time_ns=int(1e9 * usage.queue_seconds),
        inference_time_ns=int(1e9 * usage.inference_seconds),
    )


async def _abort(context: Context, error: RequestError) -> NoReturn:
    seconds = error.retry_seconds
    trailers = () if seconds is None else ((PUSHBACK_TRAILER, str(math.ceil(1000 * seconds))),)
    await context.abort(error.fault.value.grpc, str(error), trailers)


def _refusing(code: grpc.StatusCode, message: str) -> Any:
    """A handler for any kind of method, which reads no request."""

    async def refuse(requests: object, context: Context) -> None:
        await context.abort(code, message)

    return grpc.stream_stream_rpc_method_handler(refuse)


class _Method:
    def __init__(self, engine: Engine, descriptor: Any) -> None:
        self._engine = engine
        self._route = f"/{descriptor.containing_service.full_name}/{descriptor.name}"
        self._answer = _ANSWERS.get(descriptor.name) or _ANSWERS[descriptor.name[: -len("Stream")]]
        takes, gives = (
            getattr(tei, m.name) for m in (descriptor.input_type, descriptor.output_type)
        )
        codecs = takes.FromString, gives.SerializeToString
        self.handler: Any
        if descriptor.server_streaming:
            self.handler = grpc.stream_stream_rpc_method_handler(self._each, *codecs)
        elif descriptor.client_streaming:
            self.handler = grpc.stream_unary_rpc_method_handler(self._all, *codecs)
        else:
            self.handler = grpc.unary_unary_rpc_method_handler(self._single, *codecs)

    async def _single(self, request: Any, context: Context) -> Any:
        try:
            with limits.Lease(self._engine.memory) as lease:
                return await self._run(request, request.ByteSize(), lease, context)
        except RequestError as error:
            await _abort(context, error)

    async def _all(self, requests: AsyncIterator[Any], context: Context) -> Any:
        try:
            with limits.Lease(self._engine.memory) as lease:
                messages, size = [], 0
                async with asyncio.timeout(limits.IDLE_SECONDS) as deadline:
                    async for message in requests:
                        lease.take("the stream", message.ByteSize(), beside=size)
                        size += message.ByteSize()
                        messages.append(message)
                        operations.check_count("the stream", messages)
                        deadline.reschedule(asyncio.get_running_loop().time() + limits.IDLE_SECONDS)
                return await self._run(messages, 0, lease, context)
        except TimeoutError:
            await _abort(context, _stalled("sent"))
        except RequestError as error:
            await _abort(context, error)

    async def _each(self, requests: AsyncIterator[Any], context: Context) -> None:
        """Requests run side by side. Replies keep their order, up to the first that fails."""
        places = asyncio.Semaphore(_STREAM_REQUESTS)

        async def answer(request: Any, previous: asyncio.Task[None] | None) -> None:
            with limits.Lease(self._engine.memory) as lease:
                try:
                    reply = await self._run(request, request.ByteSize(), lease, context)
                finally:
                    if previous is not None:
                        await previous
                try:
                    async with asyncio.timeout(limits.IDLE_SECONDS):
                        await context.write(reply)
                except TimeoutError:
                    raise _stalled("read") from None
            places.release()

        try:
            async with asyncio.TaskGroup() as group:
                last = None
                async for request in requests:
                    await places.acquire()
                    last = group.create_task(answer(request, last))
        except* RequestError as errors:
            first = errors.exceptions[0]
        else:
            return
        assert isinstance(first, RequestError)
        await _abort(context, first)

    async def _run(self, request: Any, size: int, lease: limits.Lease, context: Context) -> Any:
        start, status = time.perf_counter(), grpc.StatusCode.CANCELLED
        try:
            lease.take("the request", size)
            headers = dict(context.invocation_metadata() or ())
            caller = Caller(context.peer().partition(":")[2].rpartition(":")[0], headers)
            reply, usage = await self._engine.run(
                lambda job: self._answer(job, request), lease, caller
            )
            if usage.report is not None:
                reply.metadata.CopyFrom(_metadata(usage, time.perf_counter() - start))
            status = grpc.StatusCode.OK
            return reply
        except RequestError as error:
            status = error.fault.value.grpc
            raise
        except Exception:
            status = grpc.StatusCode.INTERNAL
            _log.warning("%s failed:", self._route, exc_info=True)
            raise RequestError(Fault.FAILED, "see the gateway's log") from None
        finally:
            metrics.count_request(self._route, status.name, time.perf_counter() - start)


def _stalled(verb: str) -> RequestError:
    return RequestError(Fault.STALLED, f"the client {verb} nothing for {limits.IDLE_SECONDS} s")


class _TokenCheck(grpc.aio.ServerInterceptor):
    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials

    async def intercept_service(self, continuation: Any, details: Any) -> Any:
        if not details.method.startswith(f"/{health.SERVICE_NAME}/"):
            try:
                self._credentials.check(dict(details.invocation_metadata).get("authorization", ""))
            except RequestError as error:
                return _refusing(error.fault.value.grpc, str(error))
        return await continuation(details)


def _tls(watched: Watched[Identity | None]) -> grpc.ServerCredentials:
    shown = watched.value

    def configure(identity: Identity | None) -> Any:
        assert identity is not None
        pair = identity.key, identity.certificate
        return grpc.ssl_server_certificate_configuration([pair], identity.client_authority)

    def fetch() -> Any:
        """gRPC asks at each new connection."""
        nonlocal shown
        return None if watched.value is shown else configure(shown := watched.value)

    mutual = shown is not None and shown.client_authority is not None
    return grpc.dynamic_ssl_server_credentials(configure(shown), fetch, mutual)


class GrpcServer:
    def __init__(self, address: str, engine: Engine, credentials: Credentials) -> None:
        self._address = address
        self._engine = engine
        self._identity = credentials.identity
        self._state: int | None = None
        self._health = health.aio.HealthServicer()
        self._server = grpc.aio.server(interceptors=[_TokenCheck(credentials)], options=_OPTIONS)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = [*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server)
        sparse = _refusing(grpc.StatusCode.UNIMPLEMENTED, operations.NO_SPARSE)
        for service in tei.DESCRIPTOR.services_by_name.values():
            handlers = {
                method.name: sparse if "Sparse" in method.name else _Method(engine, method).handler
                for method in service.methods
            }
            generic = grpc.method_handlers_generic_handler(service.full_name, handlers)
            self._server.add_generic_rpc_handlers([generic])

    async def listen(self) -> None:
        """Call it again to bring the health service up to date."""
        states = health_pb2.HealthCheckResponse
        state = states.NOT_SERVING if self._engine.trouble else states.SERVING
        if state == self._state:
            return
        for name in "", *_SERVICES:
            await self._health.set(name, state)
        first, self._state = self._state is None, state
        if not first:
            return
        try:
            if self._identity.value is None:
                self._server.add_insecure_port(self._address)
            else:
                self._server.add_secure_port(self._address, _tls(self._identity))
        except RuntimeError:
            raise Error(f"cannot listen on {self._address}") from None
        await self._server.start()

    async def drain(self) -> None:
        await self._health.enter_graceful_shutdown()
        await self._server.stop(limits.DRAIN_SECONDS)
