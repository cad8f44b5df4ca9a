"""The Attend call, on raw bytes: a header and chunks go up, and the same come down."""

import contextlib
import queue
import struct
from collections.abc import Iterator, Mapping
from typing import TypeVar, get_args

from .._errors import Error, InvalidInputError, unknown_name
from .._files.tensors import Layout, RawTensor
from .._routes.choice import Router, wants_plan
from .._routes.link import Cargo, Sink, layouts_of
from .._types import AttentionOptions, Execution, OnProgress, Report, Route
from ..v1 import ringattn_pb2 as pb
from .callbacks import UnwrapErrors, wrap_errors
from .messages import build, from_report, to_enum, to_execution, to_window
from .plugin import to_plugin_config
from .retry import Retry
from .rpc import SERVICE, Channel

R = TypeVar("R", pb.AttendRequest, pb.ContextRequest)

_CHUNK_BYTES = 2 << 20
_STREAMED = ("q", "k", "v", "qkv", "relative_attention_bias", "alibi_slopes")
_LENGTHS = ("input_lengths", "kv_lengths")


def _lengths(name: str, tensor: RawTensor) -> pb.Lengths:
    dtype, shape = tensor.layout.dtype, tensor.layout.shape
    if dtype not in ("I32", "I64") or len(shape) != 1:
        raise InvalidInputError(f"{name} is {dtype} {list(shape)}, and must be I32 or I64 [batch]")
    code = "i" if dtype == "I32" else "q"
    return pb.Lengths(values=struct.unpack(f"<{shape[0]}{code}", tensor.data))


def to_info(name: str, layout: Layout) -> pb.TensorInfo:
    if name not in _STREAMED:
        raise unknown_name("tensor", name, _STREAMED + _LENGTHS)
    if layout.dtype not in ("F32", "F16", "BF16"):
        raise InvalidInputError(f"{name} is {layout.dtype}, and must be F32, F16 or BF16")
    dtype = to_enum(pb.DType, layout.dtype.lower())
    return build(pb.TensorInfo, name=name, dtype=dtype, shape=layout.shape)


def to_options(options: AttentionOptions) -> pb.AttentionOptions:
    return build(
        pb.AttentionOptions,
        num_heads=options.num_heads,
        q_scaling=options.q_scaling,
        softcap=options.softcap,
        causal=options.causal,
        window=to_window(options.window),
        max_distance=options.max_distance,
    )


class AttendJob:
    """Making one checks all that can be checked without a service."""

    def __init__(
        self,
        tensors: Mapping[str, RawTensor],
        options: AttentionOptions | None,
        execution: Execution | None,
        route: Route = "auto",
    ) -> None:
        if route not in get_args(Route):
            raise unknown_name("route", str(route), get_args(Route))
        self._route = route
        options = options or AttentionOptions()
        plugin = options.plugin_config
        self._streamed = {name: x for name, x in tensors.items() if name not in _LENGTHS}
        self._header = pb.AttendHeader(
            tensors=[to_info(name, tensor.layout) for name, tensor in self._streamed.items()],
            options=to_options(options),
            execution=to_execution(execution),
            plugin_config=None if plugin is None else to_plugin_config(plugin),
            want_plan=wants_plan(route, self._streamed.values()),
            **{name: _lengths(name, tensors[name]) for name in _LENGTHS if name in tensors},
        )

    @property
    def ranks_needed(self) -> int:
        """The fewest ranks that a service must have, or 0 if the job does not say."""
        plugin = self._header.plugin_config
        named = (rank + 1 for rank in plugin.cp_group)
        return max(0, self._header.execution.cp_size, plugin.cp_size, *named)

    def run(
        self,
        channel: Channel,
        sink: Sink,
        timeout: float | None,
        on_progress: OnProgress,
        router: Router | None = None,
    ) -> Report:
        """The service keeps no copy of the input, so a job that it loses is sent again."""
        from .non_finite import note_non_finite

        retry, tell = Retry(channel, timeout), wrap_errors(on_progress)
        routes = router or Router(channel.address)
        with UnwrapErrors():
            report = retry.run(
                lambda left: self._attempt(channel, routes, sink, left, retry.deadline, tell)
            )
        header = self._header
        return note_non_finite(report, sink.tensors(), header.options, header.input_lengths.values)

    def _attempt(
        self,
        channel: Channel,
        router: Router,
        sink: Sink,
        timeout: float | None,
        deadline: float,
        on_progress: OnProgress,
    ) -> Report:
        choice: queue.SimpleQueue[pb.Route] = queue.SimpleQueue()
        requests = self._requests(choice, on_progress)
        with contextlib.ExitStack() as stack:
            stack.callback(choice.put, pb.ROUTE_UNSPECIFIED)  # gRPC's thread may still wait.
            replies = stack.enter_context(
                channel.stream(f"{SERVICE}/Attend", requests, pb.AttendResponse, timeout)
            )
            if not self._header.want_plan:
                return collect(replies, sink, on_progress)
            plan = next(replies, pb.AttendResponse()).plan
            cargo = Cargo(plan, self._streamed, sink, deadline, on_progress)
            route, transfer = router.choose(self._route, cargo)
            if transfer is None:
                choice.put(route)
                return collect(replies, sink, on_progress)
            stack.callback(transfer.close)
            transfer.start()
            choice.put(route)
            reports = [reply.report for reply in replies if reply.HasField("report")]
            if not reports:
                raise Error("the service ended the call without a report")
            transfer.finish()
            cargo.fill_padding()
            return from_report(reports[0])

    def _requests(
        self, choice: "queue.SimpleQueue[pb.Route]", on_progress: OnProgress
    ) -> Iterator[pb.AttendRequest]:
        yield pb.AttendRequest(header=self._header)
        route = choice.get() if self._header.want_plan else pb.ROUTE_COORDINATOR
        if self._header.want_plan and route != pb.ROUTE_UNSPECIFIED:
            yield pb.AttendRequest(route=route)
        if route == pb.ROUTE_COORDINATOR:
            yield from chunks(pb.AttendRequest, self._streamed, on_progress)


def chunks(kind: type[R], tensors: Mapping[str, RawTensor], on_progress: OnProgress) -> Iterator[R]:
    sent, total = 0, sum(len(tensor.data) for tensor in tensors.values())
    for name, tensor in tensors.items():
        for at in range(0, len(tensor.data), _CHUNK_BYTES):
            piece = tensor.data[at : at + _CHUNK_BYTES]
            request = kind()
            request.chunk.tensor, request.chunk.data = name, bytes(piece)
            yield request
            sent += len(piece)
            on_progress("upload", sent, total)


def collect(replies: Iterator[pb.AttendResponse], sink: Sink, on_progress: OnProgress) -> Report:
    sizes: dict[str, int] = {}
    received: dict[str, int] = {}
    report = None
    for reply in replies:
        match reply.WhichOneof("kind"):
            case "header":
                layouts = layouts_of(reply.header)
                sizes = {name: layout.bytes for name, layout in layouts.items()}
                received = dict.fromkeys(layouts, 0)
                sink.begin(layouts)
            case "chunk":
                name, data = reply.chunk.tensor, reply.chunk.data
                if name not in sizes or received[name] + len(data) > sizes[name]:
                    raise Error(f"the service sent more of {name!r} than it described")
                sink.write(name, received[name], data)
                received[name] += len(data)
                on_progress("download", sum(received.values()), sum(sizes.values()))
            case "progress":
                on_progress("compute", reply.progress.done, reply.progress.total)
            case "report":
                report = from_report(reply.report)
    if report is None or not sizes or received != sizes:
        raise Error("the service ended the call before the result was whole")
    return report
