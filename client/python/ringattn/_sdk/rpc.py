"""A gRPC channel whose failures are the package's own errors."""

import contextlib
import re
import secrets
import threading
from collections.abc import Iterator
from typing import Any, TypeVar, cast

import grpc
import grpc.experimental
from google.protobuf.message import Message

from .._access import Tls, read_tls
from .._errors import (
    ContextLostError,
    Error,
    ExhaustedError,
    InvalidInputError,
    RouteError,
    UnavailableError,
)
from ..internal import bench_pb2
from ..v1 import ringattn_pb2 as pb
from .messages import build

M = TypeVar("M", bound=Message)

SERVICE = "/ringattn.v1.RingAttention"
BENCH = "/ringattn.internal.Bench"

OPTIONS = [
    ("grpc.max_receive_message_length", -1),  # A tokenizer can pass the default of 4 MiB.
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # Each channel has a connection of its own.
    # Find a service soon after it listens, perhaps on another host of the same name.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # Notice within 20 s of a call that the coordinator's host, or the link to it, is gone.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    # A blocking call's replies are read on its own thread, and no other is started for it.
    (grpc.experimental.ChannelOptions.SingleThreadedUnaryStream, 1),
]
_UNREACHABLE = re.compile(r"failed to connect|errors resolving|DNS resolution failed")
# What gRPC says, with other codes than UNAVAILABLE, of a call that a stopping server drops.
DROPPED = re.compile(r"Stream removed|Received RST_STREAM|CANCELLED$")


def check_address(address: str, lowest_port: int = 1) -> None:
    match = re.fullmatch(r"(?:[\w.-]+|\[[\w:.%]+\]):([0-9]{1,5})", address)
    if not match or not lowest_port <= int(match[1]) <= 65535:
        raise InvalidInputError(f"the address {address!r} is not HOST:PORT, like 127.0.0.1:50051")


def connect(api: Any, address: str, tls: tuple[bytes | None, ...] | None) -> Any:
    """A channel of `grpc` or of `grpc.aio`. `tls` is from `read_tls`."""
    if tls is None:
        return api.insecure_channel(address, OPTIONS)
    return api.secure_channel(address, grpc.ssl_channel_credentials(*tls), OPTIONS)


class Endpoint:
    """What the blocking channel shares with asyncio's."""

    _api: Any
    """`grpc` or `grpc.aio`."""

    def __init__(
        self,
        address: str,
        token: str | None = None,
        tls: Tls | None = None,
        retry_seconds: float | None = None,
    ) -> None:
        if not address.startswith("unix:/"):
            check_address(address)
        if token is not None and not re.fullmatch(r"[!-~]+", token):
            raise InvalidInputError("the token must be one word of printable ASCII characters")
        if retry_seconds is not None and not retry_seconds >= 0:
            raise InvalidInputError(f"retry_seconds is {retry_seconds}, and must be at least 0")
        self._metadata: tuple[tuple[str, str], ...] = (("ringattn-client", secrets.token_hex(16)),)
        if token is not None:
            self._metadata += (("authorization", f"Bearer {token}"),)
        self._has_token = token is not None
        self._tls = tls
        self.address = address
        self.retry_seconds = retry_seconds
        self.was_reached = False
        """Whether any call has found a working service. If not, the address may be wrong."""
        self.is_unreachable = False
        """Whether the call that ended last found none."""
        self._channel = connect(self._api, address, None if tls is None else read_tls(tls))
        self._is_closed = False

    def _open_channel(self) -> Any:
        if self._is_closed:
            raise InvalidInputError(f"the client for {self.address} has been closed")
        return self._channel

    @contextlib.contextmanager
    def encode(self, request: bytes, timeout: float | None) -> Iterator[Any]:
        """Gives the replies, to iterate or to await. Leaving the block early cancels the job."""
        method = f"{SERVICE}/Encode"
        stub = self._open_channel().unary_stream(method, None, pb.EncodeResponse.FromString)
        with self._translate_errors():
            call = stub(request, timeout=deadline(timeout), metadata=self._metadata)
            try:
                yield call
            finally:
                call.cancel()

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            call = cast(Any, error)
            code, details = call.code(), call.details() or ""
            unreachable = code == grpc.StatusCode.UNAVAILABLE and bool(_UNREACHABLE.match(details))
            self.is_unreachable = unreachable
            if unreachable:
                raise UnavailableError(self._why_unreachable(details)) from None
            if code != grpc.StatusCode.DEADLINE_EXCEEDED and "shutting down" not in details:
                self.was_reached = True
            if code != grpc.StatusCode.DEADLINE_EXCEEDED and DROPPED.match(details):
                code = grpc.StatusCode.UNAVAILABLE
            failure = self._error(code, details)
            if isinstance(failure, ExhaustedError):
                failure.retry_after = _retry_after(call)
            raise failure from None
        except RouteError:
            self.was_reached, self.is_unreachable = True, False
            raise
        self.was_reached, self.is_unreachable = True, False

    def _error(self, code: grpc.StatusCode, details: str) -> Error:
        match code:
            case grpc.StatusCode.INVALID_ARGUMENT | grpc.StatusCode.FAILED_PRECONDITION:
                return InvalidInputError(details)
            case grpc.StatusCode.UNAVAILABLE:
                return UnavailableError(f"the service at {self.address} is unavailable: {details}")
            case grpc.StatusCode.UNAUTHENTICATED:
                fault = "refused the token" if self._has_token else "needs a token (--token-file)"
                return InvalidInputError(f"the service at {self.address} {fault}")
            case grpc.StatusCode.DEADLINE_EXCEEDED:
                return Error(f"the call to {self.address} timed out: {details}")
            case grpc.StatusCode.RESOURCE_EXHAUSTED:
                return ExhaustedError(f"{details} ({code.name})")
            case grpc.StatusCode.NOT_FOUND | grpc.StatusCode.DATA_LOSS:
                return ContextLostError(f"{details} ({code.name})")
            case _:
                return Error(f"{details} ({code.name})")

    def _why_unreachable(self, details: str) -> str:
        cause = details.rpartition(": ")[2]
        if not re.search(r"(?i)socket closed|reset by peer|broken pipe|handshake|verif", details):
            return f"no service answers at {self.address}: {cause}"
        if self._tls is None:
            hint = "If it uses TLS, give --tls-ca"
        elif re.search(r"(?i)verif", details):
            hint = "Its certificate must name that host, and come from the authority in --tls-ca"
        else:
            hint = "It must use TLS, and may need a certificate that it trusts in --tls-cert"
        return f"cannot connect to the service at {self.address}: {cause.rstrip('.')}. {hint}."


class Channel(Endpoint):
    _api = grpc
    _channel: grpc.Channel

    def close(self) -> None:
        self._is_closed = True
        self._channel.close()

    def call(self, method: str, request: Message, reply: type[M], timeout: float | None) -> M:
        stub = self._open_channel().unary_unary(method, serialize, reply.FromString)
        with self._translate_errors():
            return cast(M, stub(request, timeout=deadline(timeout), metadata=self._metadata))

    def bench(self, timeout: float | None = None, **fields: Any) -> bench_pb2.BenchResult:
        """`fields` are those of a BenchRequest."""
        request = build(bench_pb2.BenchRequest, **fields)
        return self.call(f"{BENCH}/Run", request, bench_pb2.BenchResult, timeout)

    @contextlib.contextmanager
    def stream(
        self,
        method: str,
        requests: Iterator[Message | bytes],
        reply: type[M],
        timeout: float | None,
    ) -> Iterator[Iterator[M]]:
        """Gives the replies. Leaving the block early cancels the job.

        What `requests` raises on gRPC's thread cancels it too, and is raised here.
        """
        raised: list[BaseException] = []
        begun = threading.Event()

        def guarded() -> Iterator[Message | bytes]:
            try:
                yield from requests
            except GeneratorExit:
                raise
            except BaseException as error:
                raised.append(error)
                begun.wait()
                call.cancel()

        stub = self._open_channel().stream_stream(method, serialize, reply.FromString)
        try:
            with self._translate_errors():
                call = stub(guarded(), timeout=deadline(timeout), metadata=self._metadata)
                try:
                    begun.set()
                    yield call
                finally:
                    call.cancel()
        except Error:
            if not raised:
                raise
        if raised:
            raise raised[0]


def _retry_after(call: Any) -> float | None:
    for key, value in call.trailing_metadata() or ():
        if key == "grpc-retry-pushback-ms" and value.isdecimal():  # A negative one means never.
            return int(value) / 1000
    return None


def deadline(timeout: float | None) -> float | None:
    """gRPC takes a timeout that overflows its clock for one that has passed."""
    return None if timeout is None or timeout > 1e8 else timeout


def serialize(message: Message | bytes) -> bytes:
    return message if isinstance(message, bytes) else message.SerializeToString()
