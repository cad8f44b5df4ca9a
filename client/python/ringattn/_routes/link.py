"""What the direct and the shared-memory routes have in common. docs/routes.md has the protocol."""

import math
import socket
import struct
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol, runtime_checkable

from .._files.tensors import Layout, RawTensor
from .._sdk.messages import from_enum
from .._types import OnProgress, Stage
from ..v1 import ringattn_pb2 as pb

BLOCK_BYTES = 4 << 20
HANDSHAKE_SECONDS = 10

_LENGTH = struct.Struct("<I")
_MAX_ANSWER_BYTES = 4096


class Sink(Protocol):
    """Where the result goes. It begins again if the job does."""

    def begin(self, layouts: Mapping[str, Layout]) -> None: ...
    def write(self, name: str, offset: int, data: bytes | memoryview) -> None: ...


@runtime_checkable
class MemorySink(Sink, Protocol):
    """One that a route can fill without a copy."""

    def view(self, name: str) -> memoryview: ...
    def adopt(self, tensors: Mapping[str, RawTensor]) -> None:
        """In place of `begin` and `write`."""


class Transfer(Protocol):
    """Making one presents the plan's tickets. It raises OSError if that fails."""

    def start(self) -> None:
        """Before the service hears of the route."""

    def finish(self) -> None:
        """Once the service has sent its report. It leaves the padding alone."""

    def close(self) -> None:
        """Abandons whatever is left."""


def layouts_of(header: pb.ResultHeader) -> dict[str, Layout]:
    return {
        info.name: Layout(from_enum(pb.DType, info.dtype).upper(), tuple(info.shape))
        for info in header.tensors
    }


class Cargo:
    """The tensors of one attempt at a job, and how much of them has moved."""

    def __init__(
        self,
        plan: pb.TransferPlan,
        inputs: Mapping[str, RawTensor],
        sink: Sink,
        deadline: float,
        on_progress: OnProgress,
    ) -> None:
        self.plan = plan
        self.inputs = {name: tensor.data for name, tensor in inputs.items()}
        self.results = layouts_of(plan.results)
        self.sink = sink
        self.on_progress = on_progress
        self.lock = threading.Lock()
        """For the sink and the progress, which need not expect several threads."""
        self._deadline = deadline
        self._done: dict[Stage, int] = {"upload": 0, "download": 0}

    def seconds(self, limit: float) -> float:
        """`limit`, or what is left of the call's time."""
        return max(0.001, min(limit, self._deadline - time.monotonic()))

    @property
    def is_late(self) -> bool:
        return time.monotonic() >= self._deadline

    def count(self, stage: Stage, size: int, total: int) -> None:
        with self.lock:
            self._done[stage] += size
            self.on_progress(stage, self._done[stage], total)

    def fill_padding(self) -> None:
        for rows in self.plan.padding:
            word = struct.pack("<f", -math.inf if rows.tensor == "lse" else 0)
            for offset, size in pieces(rows):
                self.sink.write(rows.tensor, offset, (word * (size // 4 + 1))[:size])


def size_of(rows: pb.TensorRows) -> int:
    return sum(rows.runs[1::2]) * rows.row_bytes


def pieces(rows: pb.TensorRows) -> Iterator[tuple[int, int]]:
    """The offset and size of each stretch of bytes, in order. Long ones are cut into blocks."""
    spaced = rows.row_bytes < rows.stride
    step, size = (rows.stride, rows.row_bytes) if spaced else (BLOCK_BYTES, BLOCK_BYTES)
    for first, count in zip(rows.runs[::2], rows.runs[1::2], strict=True):
        begin = rows.offset + first * rows.stride
        end = begin + count * rows.stride
        for at in range(begin, end, step):
            yield at, min(size, end - at)


def receive_into(connection: socket.socket, view: memoryview) -> None:
    while view:
        if not (count := connection.recv_into(view)):
            raise ConnectionError("the rank ended the stream")
        view = view[count:]


def handshake(
    connection: socket.socket, hello: pb.RankHello, descriptors: Sequence[int] = ()
) -> None:
    """Presents a ticket, and raises ConnectionError if the rank refuses it."""
    message = _LENGTH.pack(hello.ByteSize()) + hello.SerializeToString()
    sent = socket.send_fds(connection, [message], descriptors) if descriptors else 0
    if sent < len(message):
        connection.sendall(message[sent:])
    prefix = memoryview(bytearray(_LENGTH.size))
    receive_into(connection, prefix)
    if (length := _LENGTH.unpack(prefix)[0]) > _MAX_ANSWER_BYTES:
        raise ConnectionError("the peer speaks another protocol")
    answer = bytearray(length)
    receive_into(connection, memoryview(answer))
    if answer != b"ok":
        raise ConnectionError(f"a rank refused the client: {answer.decode(errors='replace')}")
