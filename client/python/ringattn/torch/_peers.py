"""How the ranks of a process group agree, between their hosts and without their GPUs.

A rank cannot tell from its own arguments what the others were given. So before each collective
step they all say what they hold, or what went wrong, and then go on or raise together.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import socket
import struct
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
import torch.distributed as dist

from .._errors import Error, ExhaustedError, InvalidInputError, UnavailableError
from ._library import Rank

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_HEADER = struct.Struct("16sq")
_KINDS = {"invalid": InvalidInputError, "exhausted": ExhaustedError, "failed": Error}


class Message(NamedTuple):
    header: bytes  # A digest and a length, which stand for a message that all have seen before.
    body: bytes

    @classmethod
    def of(cls, step: str, alike: Mapping[str, object], own: object = None) -> Self:
        """Every rank must be at the same `step`, and give the same `alike`."""
        body = json.dumps([step, alike, own]).encode()
        return cls(_HEADER.pack(hashlib.blake2b(body, digest_size=16).digest(), len(body)), body)


def _address() -> str:
    """That of the interface which the user has chosen for PyTorch's Gloo, if any."""
    name = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    if not name:
        return ""
    siocgifaddr = 0x8915
    try:
        with socket.socket() as probe:
            reply = fcntl.ioctl(probe, siocgifaddr, struct.pack("40s", name.encode()))
    except OSError as error:
        raise Error(f"GLOO_SOCKET_IFNAME is {name}, which has no IPv4 address: {error}") from error
    return socket.inet_ntoa(reply[20:24])


def _timeout(group: "ProcessGroup") -> float:
    backends = (group._get_backend(device) for device in group._device_types)
    return float(min(backend.options._timeout for backend in backends).total_seconds())


def _known_to_all(error: BaseException) -> BaseException:
    error.__dict__["_known_to_all"] = True
    return error


class Peers:
    """Collective to make. Once a connection has failed, every step raises."""

    def __init__(self, group: "ProcessGroup") -> None:
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.timeout = _timeout(group)
        self.failure: str | None = None

        def meet(own: bytes) -> list[bytes]:
            everyone = [b""] * self.size
            try:
                dist.all_gather_object(everyone, own, group)
            except RuntimeError as error:
                raise UnavailableError(f"the group's ranks could not meet: {error}") from error
            return everyone

        self.host = Rank(torch.device("cpu"), self.rank, self.size, self.timeout, _address(), meet)

    def connect(self, gpu: torch.device) -> Rank:
        def meet(own: bytes) -> list[bytes]:
            return [bytes.fromhex(part) for part in self.share(Message.of("NCCL", {}, own.hex()))]

        with self.all_or_nothing():
            return Rank(gpu, self.rank, self.size, self.timeout, "", meet)

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """For a step that leaves the ranks out of step if one of them fails in it."""
        if self.failure is not None:
            raise _known_to_all(UnavailableError(f"this group has failed: {self.failure}"))
        try:
            yield
        except BaseException as error:
            self.failure = str(error) or type(error).__name__
            self.host.abort()
            with contextlib.suppress(Error):  # This closes the connections, which tells the others.
                self.host.all_gather(b"\0")
            _known_to_all(error)
            raise

    def _gather(self, own: bytes) -> bytes:
        with self.all_or_nothing():
            try:
                return self.host.all_gather(own)
            except UnavailableError as error:
                raise UnavailableError(
                    f"a rank was lost, or did not come within {self.timeout:g} s: {error}"
                ) from None

    def headers(self, message: Message) -> bytes:
        """All the ranks' headers. Unless all know them already, `bodies` comes next."""
        return self._gather(message.header)

    def _messages(self, message: Message, headers: bytes) -> list[Any]:
        most = max(length for _, length in _HEADER.iter_unpack(headers))
        bodies = self._gather(message.body.ljust(most))
        return [json.loads(bodies[at : at + most]) for at in range(0, len(bodies), most)]

    def bodies(self, message: Message, headers: bytes) -> list[Any]:
        """Each rank's `own`. It raises on every rank if one has failed, or if they differ."""
        messages = self._messages(message, headers)
        for rank, (step, _, own) in enumerate(messages):
            if step in _KINDS:
                raise _known_to_all(_KINDS[step](f"on rank {rank}, {own}"))
        first = {"the step": messages[0][0], **messages[0][1]}
        for rank, (step, alike, _) in enumerate(messages):
            other = {"the step": step, **alike}
            for name in {**first, **other}:
                if str(first.get(name)) != str(other.get(name)):
                    problem = f"{first.get(name)} on rank 0, but {other.get(name)} on rank {rank}"
                    raise _known_to_all(InvalidInputError(f"{name} is {problem}"))
        return [own for _, _, own in messages]

    def share(self, message: Message) -> list[Any]:
        return self.bodies(message, self.headers(message))

    def tell(self, error: Exception) -> None:
        """Takes the place of this rank's next step, and makes the others raise in theirs."""
        if getattr(error, "_known_to_all", False):
            return
        kind = "invalid" if isinstance(error, InvalidInputError) else "failed"
        if isinstance(error, ExhaustedError | torch.OutOfMemoryError):
            kind = "exhausted"
        text = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        message = Message.of(kind, {}, text)
        with contextlib.suppress(UnavailableError):
            self._messages(message, self.headers(message))
        _known_to_all(error)

    @contextlib.contextmanager
    def together(self, step: str) -> Iterator[None]:
        """For work of each rank's own. If it raises on one rank, it raises on all."""
        try:
            yield
        except Exception as error:
            self.tell(error)
            raise
        self.share(Message.of(step, {}))
