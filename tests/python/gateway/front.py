"""Starts gateways, and calls them without any client library."""

import contextlib
import http.client
import json
import re
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen
from typing import NamedTuple

from harness import COMMAND, background, children_of, wait_for

BOTH_PORTS = ["--http", "127.0.0.1:0", "--tei-grpc", "127.0.0.1:0"]


class Reply(NamedTuple):
    status: int
    body: object
    headers: http.client.HTTPMessage


@dataclass
class Front:
    """The gateway of a `ringattn gateway` or a `ringattn serve`."""

    process: Popen
    log: Path

    def _announced(self, pattern: str) -> str:
        def find():
            assert self.process.poll() is None, self.log.read_text()
            return re.search(f"^serving {pattern}\n", self.log.read_text(), re.MULTILINE)

        return wait_for(find, "the gateway")[1]

    def __post_init__(self) -> None:
        self.url = self._announced(r"HTTP on (\S+)/v1")
        self.address = urllib.parse.urlsplit(self.url).netloc

    @property
    def grpc(self) -> str:
        return self._announced(r"tei\.v1 on (\S+)")

    def connect(self) -> contextlib.closing[http.client.HTTPConnection]:
        return contextlib.closing(http.client.HTTPConnection(self.address, timeout=120))

    def call(self, path: str, body: object = None, **headers: str) -> Reply:
        """A GET without a body, and else a POST. `_` in a header's name stands for `-`."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        with self.connect() as connection:
            connection.request("GET" if body is None else "POST", path, data, headers)
            return read(connection)

    def result(self, path: str, body: object = None, **headers: str):
        reply = self.call(path, body, **headers)
        assert reply.status == 200, reply.body
        return reply.body

    def metric(self, name: str) -> float:
        pattern = rf"^ringattn_gateway_{re.escape(name)} (\S+)$"
        match = re.search(pattern, self.result("/metrics"), re.MULTILINE)
        return float(match[1]) if match else 0

    def pids(self) -> list[int]:
        return children_of(self.process.pid)


def read(connection: http.client.HTTPConnection) -> Reply:
    reply = connection.getresponse()
    text = reply.read().decode()
    is_json = reply.headers.get_content_type() == "application/json"
    return Reply(reply.status, json.loads(text) if is_json else text, reply.headers)


@contextlib.contextmanager
def gateway(folder: Path, server: str, *flags: object, **env: str) -> Iterator[Front]:
    command = [*COMMAND, "gateway", "--server", server, *BOTH_PORTS, "--processes", 1, *flags]
    with background(command, folder / "gateway.log", **env) as process:
        yield Front(process, folder / "gateway.log")
    assert "Traceback" not in (folder / "gateway.log").read_text()
