"""Sends one gRPC request over and over, as ready-made HTTP/2 frames.

grpcio takes more CPU time to make a call than the coordinator does to refuse it, so a flood from it
would measure the generator, on a host that they share. This speaks just enough of RFC 9113.
"""

import collections
import selectors
import socket
import struct
from collections.abc import Callable, Iterator

_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _GOAWAY, _WINDOW = 0, 1, 3, 4, 6, 7, 8
_END_STREAM, _ACK, _END_HEADERS = 1, 1, 4
_TABLE_SIZE, _STREAM_WINDOW = 1, 4
_FRAME = struct.Struct(">IBI")  # The length and type, the flags, and the stream.
_FRAME_BYTES = 16384
_FIRST_WINDOW = 65535
_WIDE_WINDOW = 1 << 30
_DEADLINE_EXCEEDED = 4
_STATUS = b"\x0bgrpc-status"

OnEnd = Callable[[int, float], None]
"""Takes a call's gRPC code, and the time that it was started with."""


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return _FRAME.pack(len(payload) << 8 | kind, flags, stream) + payload


def _headers(path: str, address: str, timeout: float | None) -> bytes:
    fields = {":method": "POST", ":scheme": "http", ":path": path, ":authority": address}
    fields |= {"content-type": "application/grpc", "te": "trailers"}
    if timeout is not None:
        fields["grpc-timeout"] = f"{round(1000 * timeout)}m"
    return b"".join(
        b"\0%c%s%c%s" % (len(name), name.encode(), len(value), value.encode())
        for name, value in fields.items()
    )


class _Connection:
    def __init__(
        self, address: str, path: str, request: bytes, on_end: OnEnd, timeout: float | None
    ) -> None:
        host, _, port = address.rpartition(":")
        self.socket = socket.create_connection((host, int(port)))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._headers = _headers(path, address, timeout)
        self._timeout = timeout
        message = struct.pack(">BI", 0, len(request)) + request
        self._size = len(message)
        self._pieces = [
            message[at : at + _FRAME_BYTES] for at in range(0, self._size, _FRAME_BYTES)
        ]
        self._on_end = on_end
        self._unsent: collections.deque[float] = collections.deque()
        self._open: dict[int, float] = {}
        self._next_stream = 1
        self._credit = _FIRST_WINDOW
        self._unacknowledged = 0
        self._buffer = memoryview(bytearray(1 << 20))
        self._inbox = b""
        # With no table of headers, a status always comes spelt out.
        settings = struct.pack(">HIHI", _TABLE_SIZE, 0, _STREAM_WINDOW, _WIDE_WINDOW)
        self._outbox = [
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
            _frame(_SETTINGS, 0, 0, settings),
            _frame(_WINDOW, 0, 0, struct.pack(">I", _WIDE_WINDOW)),
        ]
        self._check_window(_FIRST_WINDOW)

    def start(self, when: float) -> None:
        self._unsent.append(when)

    def flush(self) -> None:
        while self._unsent and self._credit >= self._size:
            stream = self._next_stream
            self._next_stream += 2
            self._credit -= self._size
            self._open[stream] = self._unsent.popleft()
            self._outbox.append(_frame(_HEADERS, _END_HEADERS, stream, self._headers))
            self._outbox += [_frame(_DATA, 0, stream, piece) for piece in self._pieces[:-1]]
            self._outbox.append(_frame(_DATA, _END_STREAM, stream, self._pieces[-1]))
        if self._outbox:
            self.socket.sendall(b"".join(self._outbox))
            self._outbox.clear()

    def receive(self) -> None:
        for kind, flags, stream, payload in self._frames():
            if kind == _HEADERS and flags & _END_STREAM and stream in self._open:
                at = payload.index(_STATUS) + len(_STATUS)
                self._on_end(int(payload[at + 1 : at + 1 + payload[at]]), self._open.pop(stream))
            elif kind == _DATA:
                self._acknowledge(len(payload))
            elif kind == _WINDOW and stream == 0:
                self._credit += int.from_bytes(payload)
            elif kind == _PING and not flags & _ACK:
                self._outbox.append(_frame(_PING, _ACK, 0, payload))
            elif kind == _SETTINGS and not flags & _ACK:
                settings = dict(struct.iter_unpack(">HI", payload))
                self._check_window(settings.get(_STREAM_WINDOW, _FIRST_WINDOW))
                self._outbox.append(_frame(_SETTINGS, _ACK, 0, b""))
            elif kind == _RESET and stream in self._open and self._timeout is not None:
                self._on_end(
                    _DEADLINE_EXCEEDED, self._open.pop(stream)
                )  # gRPC's way to expire one.
            elif kind == _GOAWAY or (kind == _RESET and stream in self._open):
                raise ConnectionError(f"the service dropped a call without a status: {payload!r}")

    def _frames(self) -> Iterator[tuple[int, int, int, bytes]]:
        if not (count := self.socket.recv_into(self._buffer)):
            raise ConnectionError("the service closed the connection")
        data, at = self._inbox + self._buffer[:count], 0
        while at + _FRAME.size <= len(data):
            head, flags, stream = _FRAME.unpack_from(data, at)
            if (end := at + _FRAME.size + (head >> 8)) > len(data):
                break
            yield head & 0xFF, flags, stream, data[at + _FRAME.size : end]
            at = end
        self._inbox = data[at:]

    def _acknowledge(self, size: int) -> None:
        self._unacknowledged += size
        if self._unacknowledged > _WIDE_WINDOW // 2:
            self._outbox.append(_frame(_WINDOW, 0, 0, struct.pack(">I", self._unacknowledged)))
            self._unacknowledged = 0

    def _check_window(self, window: int) -> None:
        if self._size > window:
            raise ValueError(f"the request has {self._size} bytes, but a stream takes {window}")


class Flood:
    """Spreads calls over several connections, as many clients would. Closing it cancels them."""

    def __init__(
        self, address: str, path: str, request: bytes, on_end: OnEnd, timeout: float | None = None
    ) -> None:
        self._connections = collections.deque(
            _Connection(address, path, request, on_end, timeout) for _ in range(8)
        )
        self._selector = selectors.DefaultSelector()
        for connection in self._connections:
            self._selector.register(connection.socket, selectors.EVENT_READ, connection)

    def start(self, when: float) -> None:
        """The call leaves with the next `flush`."""
        self._connections[0].start(when)
        self._connections.rotate()

    def flush(self) -> None:
        for connection in self._connections:
            connection.flush()

    def receive(self, timeout: float) -> None:
        for key, _ in self._selector.select(timeout):
            key.data.receive()

    def close(self) -> None:
        self._selector.close()
        for connection in self._connections:
            connection.socket.close()
