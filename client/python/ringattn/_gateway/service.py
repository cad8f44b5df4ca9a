"""The gateway's connection to the service."""

import asyncio
import math
import time
from typing import Any, NamedTuple

import grpc
import numpy as np
from grpc import StatusCode
from numpy.typing import NDArray

from .._sdk.rpc import DROPPED, SERVICE, connect
from ..v1 import ringattn_pb2 as pb
from . import metrics
from .credentials import Credentials
from .errors import Fault, ModelChangedError, RequestError

CLIENT_HEADER = "ringattn-client"
PRIORITY_HEADER = "ringattn-priority"
PUSHBACK_TRAILER = "grpc-retry-pushback-ms"

_STATUS_SECONDS = 5
_MODEL_SECONDS = 60
# Calls wait this long for a service that has gone, as it may be starting again.
_OUTAGE_SECONDS = 10
_RETRY_SECONDS = 0.1


class Rows(NamedTuple):
    values: NDArray[np.float32]
    report: pb.Report


def _translate(error: grpc.aio.AioRpcError) -> RequestError:
    """gRPC's own words may hold the path of a socket, so they go only to the log."""
    details = error.details() or ""
    pushback = dict(list(error.trailing_metadata() or ())).get(PUSHBACK_TRAILER, "")
    seconds = int(pushback) / 1000 if pushback.isdigit() else None
    match error.code():
        case StatusCode.INVALID_ARGUMENT:
            return RequestError(Fault.INVALID, details)
        case StatusCode.FAILED_PRECONDITION:
            return ModelChangedError()
        case StatusCode.RESOURCE_EXHAUSTED:
            return RequestError(Fault.OVERLOADED, details, retry_seconds=seconds)
        case StatusCode.UNAUTHENTICATED:
            return unavailable("it refuses the gateway's token")
        case StatusCode.UNAVAILABLE | StatusCode.CANCELLED | StatusCode.DEADLINE_EXCEEDED:
            return unavailable("it cannot be reached, or has no rank")
        case _ if DROPPED.match(details):
            return unavailable("it dropped the call")
        case code:
            return RequestError(Fault.FAILED, f"{details} ({code.name})")


def unavailable(cause: str) -> RequestError:
    return RequestError(Fault.UNAVAILABLE, f"the service is unavailable: {cause}", retry_seconds=1)


class Service:
    def __init__(self, address: str, credentials: Credentials) -> None:
        self.address = address
        self._credentials = credentials
        self._refused_token: str | None = None
        self._last_ready = -math.inf
        self._ending: set[object] = set()
        self._connect()

    async def status(self) -> pb.ServiceStatus:
        """Also looks after the connection, so it must be called every few seconds."""
        try:
            status: pb.ServiceStatus = await self._ask(
                "GetStatus", pb.GetStatusRequest(), pb.ServiceStatus, _STATUS_SECONDS
            )
        except RequestError:
            # A connection outlives its TLS files, so only the next one needs the new files.
            if self._tls != self._credentials.server_tls.value:
                old = self._channel
                self._connect()
                await old.close(None)
            raise
        if status.ready:
            self._last_ready = time.monotonic()
        return status

    async def model(self) -> pb.Model:
        model: pb.Model = await self._ask(
            "GetModel", pb.GetModelRequest(), pb.Model, _MODEL_SECONDS
        )
        return model

    async def encode(self, request: bytes, shape: tuple[int, int], client: str | None) -> Rows:
        """An Encode changes nothing, so it is repeated through a short outage."""
        first_failure = math.inf
        while True:
            try:
                return await self._encode(request, shape, client)
            except RequestError as error:
                if error.fault != Fault.UNAVAILABLE or isinstance(error, ModelChangedError):
                    raise
                first_failure = min(first_failure, now := time.monotonic())
                if now > min(first_failure, self._last_ready) + _OUTAGE_SECONDS:
                    raise
            await asyncio.sleep(_RETRY_SECONDS)

    def _connect(self) -> None:
        self._tls = self._credentials.server_tls.value
        self._channel: grpc.aio.Channel = connect(grpc.aio, self.address, self._tls)
        self._encode_method: Any = self._channel.unary_stream(
            f"{SERVICE}/Encode", None, pb.EncodeResponse.FromString
        )

    def _token(self) -> str | None:
        """The service may take a replaced token later than the gateway, so both are tried."""
        token = self._credentials.server_token
        return token.previous if token.value == self._refused_token else token.value

    def _failure(self, error: grpc.aio.AioRpcError, token: str | None) -> RequestError:
        if error.code() == StatusCode.UNAUTHENTICATED:
            self._refused_token = token
            self._credentials.server_token.refresh()
        return _translate(error)

    async def _ask(self, method: str, request: Any, reply: Any, seconds: float) -> Any:
        stub: Any = self._channel.unary_unary(f"{SERVICE}/{method}", None, reply.FromString)
        tried = set()
        while True:
            tried.add(token := self._token())
            try:
                metadata = _metadata(token, None)
                return await stub(request.SerializeToString(), timeout=seconds, metadata=metadata)
            except grpc.aio.AioRpcError as error:
                failure = self._failure(error, token)
                if self._token() in tried:
                    raise failure from error

    async def _encode(self, request: bytes, shape: tuple[int, int], client: str | None) -> Rows:
        metrics.calls.inc()
        values, filled = np.empty(shape, np.float32), np.zeros(shape[0], bool)
        token = self._token()
        call = self._encode_method(request, metadata=_metadata(token, client))
        try:
            while (reply := await call.read()) and not reply.HasField("report"):
                if reply.HasField("embeddings"):
                    first = reply.embeddings.first_vector
                    block = np.asarray(reply.embeddings.values, np.float32)
                elif reply.HasField("hidden"):
                    first, block = reply.hidden.first_token, np.frombuffer(reply.hidden.data, "<f4")
                else:
                    continue
                rows = slice(first, first + len(block) // shape[1])
                values[rows], filled[rows] = block.reshape(-1, shape[1]), True
        except grpc.aio.AioRpcError as error:
            raise self._failure(error, token) from error
        except asyncio.CancelledError:
            call.cancel()
            if (task := asyncio.current_task()) and not task.cancelling():  # The channel's doing.
                raise unavailable("it dropped the call") from None
            raise
        # The report is the last message. The call ends by itself, unless it is collected first.
        self._ending.add(call)
        call.add_done_callback(self._ending.discard)
        if not (reply and filled.all()):
            raise RequestError(Fault.FAILED, "the service ended the call with rows missing")
        return Rows(values, reply.report)


def _metadata(token: str | None, client: str | None) -> tuple[tuple[str, str], ...]:
    bearer = () if token is None else (("authorization", f"Bearer {token}"),)
    return bearer if client is None else (*bearer, (CLIENT_HEADER, client))
