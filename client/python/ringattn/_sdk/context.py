"""A resident context: one sequence's K and V, which stay on the service's ranks between calls."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Protocol, Self, TypeVar

from .._errors import ContextLostError, Error, InvalidInputError, UnavailableError
from .._routes.choice import Router, wants_plan
from .._routes.link import Sink
from .._types import AttendResult, AttentionOptions, Kernel, Priority, Report, Route
from ..v1 import ringattn_pb2 as pb
from .attend import to_info, to_options
from .messages import build, to_enum
from .retry import Retry
from .rpc import SERVICE, Channel
from .tensor_call import TensorCall

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


T = TypeVar("T")


class _Client(Protocol):
    """What a context uses of its `Client`."""

    _channel: Channel
    _router: Router


def _planned_or_not(call: TensorCall, attempt: Callable[[bool], T]) -> T:
    """`attempt` takes whether to ask for a plan."""
    if wants_plan(call.route, call.tensors.values()):
        try:
            return attempt(True)
        except Error as error:  # A service of an earlier release has no plans for contexts.
            if call.route != "auto" or not str(error).endswith("(UNIMPLEMENTED)"):
                raise
    return attempt(False)


class Context:
    """Comes from `Client.create_context`. With its `id`, another client can use it too.

    Leaving a `with` block drops it. Calls raise `ContextLostError` once it is gone.
    """

    def __init__(self, client: _Client, id: str) -> None:
        self._channel = client._channel
        self._router = client._router
        self.id = id

    def append(
        self,
        k: ArrayLike,
        v: ArrayLike,
        *,
        position: int | None = None,
        priority: Priority = "normal",
        route: Route = "auto",
        timeout: float | None = None,
    ) -> int:
        """Adds tokens, and returns how many the context has.

        With `position` they replace all from that one on, so the call may safely be repeated.
        Only then is it sent again after a fault.
        """
        from .arrays import ArraySink

        retry = Retry(self._channel, timeout)
        call = self._call({"k": k, "v": v}, ArraySink(), priority, route, retry, position=position)

        def send(left: float | None, planned: bool) -> int:
            if planned:
                call.attempt("AppendContextDirect", True, left)
                return call.context_tokens
            method = f"{SERVICE}/AppendContext"
            with self._channel.stream(method, call.requests(), pb.Context, left) as replies:
                (after,) = replies
            return after.tokens

        def attempt(left: float | None) -> int:
            return _planned_or_not(call, lambda planned: send(left, planned))

        return attempt(timeout) if position is None else retry.run(attempt)

    def attend(
        self,
        tensors: Mapping[str, ArrayLike],
        options: AttentionOptions | None = None,
        *,
        kernel: Kernel = "auto",
        priority: Priority = "normal",
        route: Route = "auto",
        timeout: float | None = None,
    ) -> AttendResult:
        """`Client.attend` of "q", and perhaps a bias, with all the context's K and V."""
        from .arrays import ArraySink

        options = options or AttentionOptions()
        if options.plugin_config is not None:
            raise InvalidInputError("plugin_config is set, but a context takes none")
        if "block_mask" in tensors or options.block_size is not None:
            name = "block_mask" if "block_mask" in tensors else "block_size"
            raise InvalidInputError(f"{name} is set, but a context takes no block mask")
        message, sink = to_options(options), ArraySink()
        retry, chosen = Retry(self._channel, timeout), to_enum(pb.Kernel, kernel)
        call = self._call(tensors, sink, priority, route, retry, options=message, kernel=chosen)

        def send(planned: bool) -> Report:
            method = "AttendContextDirect" if planned else "AttendContext"
            return retry.run(lambda left: call.attempt(method, planned, left))

        return sink.result(tensors.get("q"), _planned_or_not(call, send))

    def drop(self, *, timeout: float | None = 30) -> None:
        request = pb.DropContextRequest(context=self.id)
        self._channel.call(f"{SERVICE}/DropContext", request, pb.DropContextResponse, timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(ContextLostError, UnavailableError):  # Then it expires.
            self.drop()

    def _call(
        self,
        tensors: Mapping[str, ArrayLike],
        sink: Sink,
        priority: Priority,
        route: Route,
        retry: Retry,
        **fields: object,
    ) -> TensorCall:
        from .arrays import to_raw

        raw = {name: to_raw(name, values) for name, values in tensors.items()}
        infos = [to_info(name, tensor.layout) for name, tensor in raw.items()]
        fields["priority"] = to_enum(pb.Priority, priority)
        header = build(pb.ContextHeader, context=self.id, tensors=infos, **fields)
        first = pb.ContextRequest(header=header)
        return TensorCall(self._channel, self._router, first, raw, sink, route, retry.deadline)
