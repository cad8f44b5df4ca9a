"""The shared-memory route: ranks on this host read and write the client's own memory."""

import contextlib
import mmap
import socket

from .._errors import Error
from .._files.tensors import RawTensor
from ..v1 import ringattn_pb2 as pb
from .link import BLOCK_BYTES, HANDSHAKE_SECONDS, Cargo, MemorySink, handshake
from .regions import RegionPool, locate


class SharedTransfer:
    """Inputs that are in shared memory stay there. One region takes the others, and the results."""

    def __init__(self, cargo: Cargo, pool: RegionPool) -> None:
        self._cargo = cargo
        self._pool = pool
        if not hasattr(socket, "AF_UNIX"):
            raise OSError("shared memory needs Linux")
        with contextlib.ExitStack() as stack:
            connections = []
            for rank in cargo.plan.ranks:
                connections.append(stack.enter_context(socket.socket(socket.AF_UNIX)))
                connections[-1].settimeout(cargo.seconds(HANDSHAKE_SECONDS))
                if connections[-1].connect_ex(f"\0{rank.socket}"):
                    raise ConnectionError("a rank is on another host, or in another container")
            hello, descriptors = self._place_tensors()
            for rank, connection in zip(cargo.plan.ranks, connections, strict=True):
                hello.ticket = rank.ticket
                handshake(connection, hello, descriptors)

    def _place_tensors(self) -> tuple[pb.RankHello, list[int]]:
        inputs, results = self._cargo.inputs, self._cargo.results
        places = {name: place for name, data in inputs.items() if (place := locate(data))}
        self._lends = bool(places)  # Who uses shared memory gets the results in it, uncopied.
        self._staged = {name: data for name, data in inputs.items() if name not in places}
        sizes = {name: len(data) for name, data in self._staged.items()}
        sizes |= {name: layout.bytes for name, layout in results.items()}
        self._spans, end = {}, 0
        for name, size in sizes.items():
            self._spans[name] = slice(end, end + size)
            end += size + -size % mmap.PAGESIZE
        self._region = self._pool.take(end)
        places |= {name: (self._region, span.start) for name, span in self._spans.items()}
        hello = pb.RankHello()
        for name, (region, offset) in places.items():
            hello.tensors.add(name=name, region=region.key, offset=offset)
        return hello, [number for region, _ in places.values() for number in region.descriptors]

    def start(self) -> None:
        total = sum(map(len, self._staged.values()))
        for name, data in self._staged.items():
            target = memoryview(self._region)[self._spans[name]]
            for at in range(0, len(data), BLOCK_BYTES):
                if self._cargo.is_late:
                    raise Error("the call timed out while its tensors were copied")
                block = data[at : at + BLOCK_BYTES]
                target[at : at + len(block)] = block
                self._cargo.count("upload", len(block), total)

    def finish(self) -> None:
        sink, results = self._cargo.sink, self._cargo.results
        if self._lends and isinstance(sink, MemorySink):
            loan = self._pool.lend(self._region)
            sink.adopt(
                {name: RawTensor(results[name], loan[self._spans[name]]) for name in results}
            )
        else:
            sink.begin(results)
            for name in results:
                sink.write(name, 0, memoryview(self._region)[self._spans[name]])
            self._pool.give(self._region)
        total = sum(layout.bytes for layout in results.values())
        self._cargo.count("download", total, total)

    def close(self) -> None:
        """A region that `finish` has not given back goes with this object."""
