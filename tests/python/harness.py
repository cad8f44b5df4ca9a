"""Runs the command and the daemons as a user would, on loopback."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import pytest

import ringattn
from ringattn._local.hub import find_checkpoint

COMMAND = [sys.executable, "-P", "-m", "ringattn"]
T = TypeVar("T")
# An offline host names its own copy.
MINILM = os.environ.get("RINGATTN_TEST_MINILM", "sentence-transformers/all-MiniLM-L6-v2")


def find_minilm() -> Path:
    return find_checkpoint(MINILM).resolve()


def _has_gpu() -> bool:
    program = shutil.which("nvidia-smi")
    return bool(program) and subprocess.run([program, "-L"], capture_output=True).returncode == 0


ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not _has_gpu(), reason="needs an NVIDIA GPU")]


def run(*arguments: object, stdin: str = "", **env: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        text=True,
        timeout=300,
        env=os.environ | {name: str(value) for name, value in env.items()},
    )


def run_json(*arguments: object, **env: object) -> dict:
    reply = run(*arguments, "--json", **env)
    assert reply.returncode == 0, reply.stderr
    return json.loads(reply.stdout)


def assert_refused(reply: subprocess.CompletedProcess[str], *causes: str) -> None:
    assert (reply.returncode, reply.stdout) == (2, ""), reply.stderr
    assert "Traceback" not in reply.stderr
    for cause in causes:
        assert cause in reply.stderr


def wait_for(condition: Callable[[], T], what: str, seconds: float = 120) -> T:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.05)
    return result


def is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def children_of(pid: int) -> list[int]:
    children = []
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(file.read_text().rpartition(") ")[2].split()[1]) == pid:
                children.append(int(file.parent.name))
    return children


@contextlib.contextmanager
def background(command: list[object], log: Path, **env: str) -> Iterator[subprocess.Popen]:
    with log.open("w") as file:
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            env=os.environ | env,
        )
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()
            raise


@dataclass
class Service:
    process: subprocess.Popen
    address: str
    log: Path

    def run(self, *arguments: object, stdin: str = "") -> subprocess.CompletedProcess[str]:
        return run(*arguments, "--server", self.address, stdin=stdin)

    def run_json(self, *arguments: object) -> dict:
        return run_json(*arguments, "--server", self.address)

    def pids(self) -> dict[int, int]:
        """Of the live ranks."""
        with ringattn.Client(self.address) as client:
            return {rank.rank: rank.pid for rank in client.status().ranks}


@contextlib.contextmanager
def serve(folder: Path, *flags: object) -> Iterator[Service]:
    log = folder / "serve.log"
    command = [*COMMAND, "serve", "--listen", "127.0.0.1:0", "--device", "cpu", *flags]
    with background(command, log) as process:

        def announcement() -> re.Match | None:
            assert process.poll() is None, log.read_text()
            return re.search(r"^serving on (\S+)\n", log.read_text(), re.MULTILINE)

        yield Service(process, wait_for(announcement, "the service")[1], log)
