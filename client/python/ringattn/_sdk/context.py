"""A resident context: one sequence's K and V, which stay on the service's ranks between calls."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Protocol, Self

from .._errors import ContextLostError, InvalidInputError
from .._files.tensors import RawTensor
from .._types import AttendResult, AttentionOptions, Kernel
from ..v1 import ringattn_pb2 as pb
from .attend import chunks, collect, to_info, to_options
from .messages import build, to_enum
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
        timeout: float | None = None,
    ) -> int:
        """Adds tokens, and returns how many the context has.

        With `position` they replace all from that one on, so the call may safely be repeated.
        """
        requests = self._requests({"k": k, "v": v}, position=position)
        method = f"{SERVICE}/AppendContext"
        with self._channel.stream(method, requests, pb.Context, timeout) as replies:
            (after,) = replies
        return after.tokens

    def attend(
        self,
        tensors: Mapping[str, ArrayLike],
        options: AttentionOptions | None = None,
        *,
        kernel: Kernel = "auto",
        timeout: float | None = None,
    ) -> AttendResult:
        """`Client.attend` of "q", and perhaps a bias, with all the context's K and V."""
        from .arrays import ArraySink

        options = options or AttentionOptions()
        if options.plugin_config is not None:
            raise InvalidInputError("plugin_config is set, but a context takes none")
        requests = self._requests(
            tensors, options=to_options(options), kernel=to_enum(pb.Kernel, kernel)
        )
        sink, method = ArraySink(), f"{SERVICE}/AttendContext"
        with self._channel.stream(method, requests, pb.AttendResponse, timeout) as replies:
            report = collect(replies, sink, _ignore)
        return sink.result(tensors.get("q"), report)

    def drop(self, *, timeout: float | None = 30) -> None:
        request = pb.DropContextRequest(context=self.id)
        self._channel.call(f"{SERVICE}/DropContext", request, pb.DropContextResponse, timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(ContextLostError):
            self.drop()

    def _requests(
        self, tensors: Mapping[str, ArrayLike], **fields: object
    ) -> Iterator[pb.ContextRequest]:
        """Checks its arguments before there is a call."""
        from .arrays import to_raw

        raw = {name: to_raw(name, values) for name, values in tensors.items()}
        infos = [to_info(name, tensor.layout) for name, tensor in raw.items()]
        return _stream(build(pb.ContextHeader, context=self.id, tensors=infos, **fields), raw)


def _stream(
    header: pb.ContextHeader, tensors: Mapping[str, RawTensor]
) -> Iterator[pb.ContextRequest]:
    yield pb.ContextRequest(header=header)
    yield from chunks(pb.ContextRequest, tensors, _ignore)
