"""A resident context: one sequence's K and V, which stay on the service's ranks between calls."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Protocol, Self

from .._errors import ContextLostError, InvalidInputError, UnavailableError
from .._files.tensors import RawTensor
from .._types import AttendResult, AttentionOptions, Kernel, Priority, Report
from ..v1 import ringattn_pb2 as pb
from .attend import chunks, collect, to_info, to_options
from .messages import build, to_enum
from .retry import Retry
from .rpc import SERVICE, Channel

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


class _Client(Protocol):
    """What a context uses of its `Client`."""

    _channel: Channel


def _ignore(*progress: object) -> None:
    pass


class Context:
    """Comes from `Client.create_context`. With its `id`, another client can use it too.

    Leaving a `with` block drops it. Calls raise `ContextLostError` once it is gone.
    """

    def __init__(self, client: _Client, id: str) -> None:
        self._channel = client._channel
        self.id = id

    def append(
        self,
        k: ArrayLike,
        v: ArrayLike,
        *,
        position: int | None = None,
        priority: Priority = "normal",
        timeout: float | None = None,
    ) -> int:
        """Adds tokens, and returns how many the context has.

        With `position` they replace all from that one on, so the call may safely be repeated.
        Only then is it sent again after a fault.
        """
        requests = self._requests({"k": k, "v": v}, priority, position=position)

        def attempt(left: float | None) -> int:
            method = f"{SERVICE}/AppendContext"
            with self._channel.stream(method, requests(), pb.Context, left) as replies:
                (after,) = replies
            return after.tokens

        return attempt(timeout) if position is None else Retry(self._channel, timeout).run(attempt)

    def attend(
        self,
        tensors: Mapping[str, ArrayLike],
        options: AttentionOptions | None = None,
        *,
        kernel: Kernel = "auto",
        priority: Priority = "normal",
        timeout: float | None = None,
    ) -> AttendResult:
        """`Client.attend` of "q", and perhaps a bias, with all the context's K and V."""
        from .arrays import ArraySink
        from .non_finite import note_non_finite

        options = options or AttentionOptions()
        if options.plugin_config is not None:
            raise InvalidInputError("plugin_config is set, but a context takes none")
        message, sink = to_options(options), ArraySink()
        requests = self._requests(
            tensors, priority, options=message, kernel=to_enum(pb.Kernel, kernel)
        )

        def attempt(left: float | None) -> Report:
            method = f"{SERVICE}/AttendContext"
            with self._channel.stream(method, requests(), pb.AttendResponse, left) as replies:
                return collect(replies, sink, _ignore)

        report = Retry(self._channel, timeout).run(attempt)
        return sink.result(tensors.get("q"), note_non_finite(report, sink.tensors(), message))

    def drop(self, *, timeout: float | None = 30) -> None:
        request = pb.DropContextRequest(context=self.id)
        self._channel.call(f"{SERVICE}/DropContext", request, pb.DropContextResponse, timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(ContextLostError, UnavailableError):  # Then it expires.
            self.drop()

    def _requests(
        self, tensors: Mapping[str, ArrayLike], priority: Priority, **fields: object
    ) -> Callable[[], Iterator[pb.ContextRequest]]:
        """Checks its arguments, and gives what makes each attempt's messages."""
        from .arrays import to_raw

        raw = {name: to_raw(name, values) for name, values in tensors.items()}
        infos = [to_info(name, tensor.layout) for name, tensor in raw.items()]
        fields["priority"] = to_enum(pb.Priority, priority)
        header = build(pb.ContextHeader, context=self.id, tensors=infos, **fields)
        return lambda: _stream(header, raw)


def _stream(
    header: pb.ContextHeader, tensors: Mapping[str, RawTensor]
) -> Iterator[pb.ContextRequest]:
    yield pb.ContextRequest(header=header)
    yield from chunks(pb.ContextRequest, tensors, _ignore)
