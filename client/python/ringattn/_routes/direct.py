"""The direct route: a thread streams each rank's shard to it, and its results back."""

import contextlib
import socket
import ssl
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from .._errors import RouteError
from ..v1 import ringattn_pb2 as pb
from .link import (
    BLOCK_BYTES,
    HANDSHAKE_SECONDS,
    Cargo,
    MemorySink,
    handshake,
    pieces,
    receive_into,
    size_of,
)

_DIAL_SECONDS = 2
_SMALL_BYTES = 64 << 10


def _blocks(tensor: memoryview, rows: pb.TensorRows) -> Iterator[memoryview | bytearray]:
    """The rows' bytes, with small pieces packed together."""
    packed = bytearray()
    for offset, size in pieces(rows):
        if size >= _SMALL_BYTES and not packed:
            yield tensor[offset : offset + size]
            continue
        packed += tensor[offset : offset + size]
        if len(packed) >= BLOCK_BYTES:
            yield packed
            packed = bytearray()
    if packed:
        yield packed


@contextlib.contextmanager
def _on_the_wire() -> Iterator[None]:
    """Tells a stream's failure from the sink's, or a callback's."""
    try:
        yield
    except OSError as error:
        raise RouteError(f"the stream to a rank broke: {error}") from None


class DirectTransfer:
    """A rank with no host of its own is on `host`."""

    def __init__(self, cargo: Cargo, host: str) -> None:
        ranks = cargo.plan.ranks
        self._cargo = cargo
        self._upload_bytes = sum(size_of(rows) for rank in ranks for rows in rank.inputs)
        self._download_bytes = sum(size_of(rows) for rank in ranks for rows in rank.outputs)
        self._threads = ThreadPoolExecutor(len(ranks), "ringattn-direct")
        self._closing = threading.Lock()
        self._streams: list[Future[None]] = []
        dials = [self._threads.submit(self._connect, rank, host) for rank in ranks]
        self._connections = [dial.result() for dial in dials if not dial.exception()]
        for error in filter(None, (dial.exception() for dial in dials)):
            self.close()
            raise error

    def start(self) -> None:
        self._cargo.sink.begin(self._cargo.results)
        for rank, connection in zip(self._cargo.plan.ranks, self._connections, strict=True):
            self._streams.append(self._threads.submit(self._exchange, rank, connection))

    def finish(self) -> None:
        for stream in self._streams:
            stream.result()

    def close(self) -> None:
        for connection in self._connections:
            with self._closing, contextlib.suppress(OSError):
                # A TLS socket's own method would have its thread go on in the clear.
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
        self._threads.shutdown()
        for connection in self._connections:
            connection.close()
        # A fault on this side is the cause of whatever the service has made of it.
        for stream in self._streams:
            if not isinstance(stream.exception(), RouteError):
                stream.result()

    def _connect(self, rank: pb.RankPlan, host: str) -> socket.socket:
        if not rank.port:
            raise ConnectionError(f"a rank has no data port. {rank.port_error}")
        address = (rank.host or host, rank.port)
        connection = socket.create_connection(address, self._cargo.seconds(_DIAL_SECONDS))
        try:
            connection.settimeout(self._cargo.seconds(HANDSHAKE_SECONDS))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            if hasattr(socket, "TCP_KEEPIDLE"):  # A host that vanishes is found within a minute.
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 15)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)
            if rank.certificate:
                tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                tls.check_hostname = False  # It trusts this one certificate alone.
                tls.load_verify_locations(cadata=rank.certificate)
                connection = tls.wrap_socket(connection)
            handshake(connection, pb.RankHello(ticket=rank.ticket))
            connection.settimeout(None)
        except BaseException:
            connection.close()
            raise
        return connection

    def _exchange(self, rank: pb.RankPlan, connection: socket.socket) -> None:
        try:
            for rows in rank.inputs:
                for block in _blocks(self._cargo.inputs[rows.tensor], rows):
                    with _on_the_wire():
                        connection.sendall(block)
                    self._cargo.count("upload", len(block), self._upload_bytes)
            for rows in rank.outputs:
                self._download(rows, connection)
        finally:
            with self._closing:  # After a failure, this has the service end the call.
                connection.close()

    def _download(self, rows: pb.TensorRows, connection: socket.socket) -> None:
        sink = self._cargo.sink
        target = sink.view(rows.tensor) if isinstance(sink, MemorySink) else None
        for offset, size in pieces(rows):
            view = memoryview(bytearray(size)) if target is None else target[offset : offset + size]
            with _on_the_wire():
                receive_into(connection, view)
            if target is None:
                with self._cargo.lock:
                    sink.write(rows.tensor, offset, view)
            self._cargo.count("download", size, self._download_bytes)
