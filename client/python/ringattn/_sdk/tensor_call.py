"""One attempt at a call whose tensors go up and come down, by any route."""

import contextlib
import queue
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from .._errors import Error
from .._files.tensors import RawTensor
from .._routes.choice import Router
from .._routes.link import Cargo, Sink, layouts_of
from .._types import OnProgress, Report, Route
from ..v1 import ringattn_pb2 as pb
from .callbacks import no_progress
from .messages import from_report
from .rpc import SERVICE, Channel

Request = pb.AttendRequest | pb.ContextRequest

_CHUNK_BYTES = 2 << 20


@dataclass
class TensorCall:
    channel: Channel
    router: Router
    first: Request
    """It holds the header."""
    tensors: Mapping[str, RawTensor]
    sink: Sink
    route: Route
    deadline: float
    on_progress: OnProgress = no_progress
    context_tokens: int = 0
    """After an append."""

    def attempt(self, method: str, planned: bool, timeout: float | None) -> Report:
        """A method that is `planned` answers the header with a plan."""
        choice: queue.SimpleQueue[pb.Route] = queue.SimpleQueue()
        requests = self.requests(choice if planned else None)
        with contextlib.ExitStack() as stack:
            stack.callback(choice.put, pb.ROUTE_UNSPECIFIED)  # gRPC's thread may still wait.
            replies = stack.enter_context(
                self.channel.stream(f"{SERVICE}/{method}", requests, pb.AttendResponse, timeout)
            )
            if not planned:
                return self._collect(replies, whole=True)
            plan = next(replies, pb.AttendResponse()).plan
            cargo = Cargo(plan, self.tensors, self.sink, self.deadline, self.on_progress)
            route, transfer = self.router.choose(self.route, cargo)
            if transfer is None:
                choice.put(route)
                return self._collect(replies, whole=True)
            stack.callback(transfer.close)
            transfer.start()
            choice.put(route)
            report = self._collect(replies, whole=False)
            transfer.finish()
            cargo.fill_padding()
            return report

    def requests(self, choice: "queue.SimpleQueue[pb.Route] | None" = None) -> Iterator[Request]:
        yield self.first
        route = pb.ROUTE_COORDINATOR if choice is None else choice.get()
        if choice is not None and route != pb.ROUTE_UNSPECIFIED:
            yield type(self.first)(route=route)
        if route != pb.ROUTE_COORDINATOR:
            return
        sent, total = 0, sum(len(tensor.data) for tensor in self.tensors.values())
        for name, tensor in self.tensors.items():
            for at in range(0, len(tensor.data), _CHUNK_BYTES):
                piece = tensor.data[at : at + _CHUNK_BYTES]
                request = type(self.first)()
                request.chunk.tensor, request.chunk.data = name, bytes(piece)
                yield request
                sent += len(piece)
                self.on_progress("upload", sent, total)

    def _collect(self, replies: Iterator[pb.AttendResponse], whole: bool) -> Report:
        """If `whole`, the results must be among the replies."""
        sizes: dict[str, int] = {}
        received: dict[str, int] = {}
        report = None
        for reply in replies:
            match reply.WhichOneof("kind"):
                case "header":
                    layouts = layouts_of(reply.header)
                    sizes = {name: layout.bytes for name, layout in layouts.items()}
                    received = dict.fromkeys(layouts, 0)
                    self.sink.begin(layouts)
                case "chunk":
                    name, data = reply.chunk.tensor, reply.chunk.data
                    if name not in sizes or received[name] + len(data) > sizes[name]:
                        raise Error(f"the service sent more of {name!r} than it described")
                    self.sink.write(name, received[name], data)
                    received[name] += len(data)
                    self.on_progress("download", sum(received.values()), sum(sizes.values()))
                case "progress":
                    self.on_progress("compute", reply.progress.done, reply.progress.total)
                case "context":
                    self.context_tokens = reply.context.tokens
                case "report":
                    report = from_report(reply.report)
        if report is None or (whole and not sizes) or received != sizes:
            raise Error("the service ended the call before the result was whole")
        return report
