"""A TCP relay on loopback, which stands for a link that can be cut."""

import contextlib
import socket
import threading
import time


class Relay:
    def __init__(self, target: str) -> None:
        host, _, port = target.rpartition(":")
        self._target = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._ends: set[socket.socket] = set()
        self._cut_until = 0.0
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self, seconds: float) -> None:
        """Breaks every connection, and each new one for this long."""
        self._cut_until = time.monotonic() + seconds
        self._break(*self._ends.copy())

    def close(self) -> None:
        self._break(self._listener, *self._ends.copy())
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[near], daemon=True).start()

    def _serve(self, near: socket.socket) -> None:
        if time.monotonic() < self._cut_until:
            near.close()
            return
        with near, contextlib.suppress(OSError), socket.create_connection(self._target) as far:
            self._ends.add(near)
            (back := threading.Thread(target=self._copy, args=[far, near], daemon=True)).start()
            self._copy(near, far)
            back.join()
            self._ends.discard(near)

    def _copy(self, source: socket.socket, target: socket.socket) -> None:
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 18):
                target.sendall(data)
        self._break(source, target)

    def _break(self, *ends: socket.socket) -> None:
        for end in ends:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
