"""Chooses how an Attend's tensors travel."""

import logging
import time
from collections.abc import Iterable
from typing import get_args

from .._errors import InvalidInputError, RouteError, unknown_name
from .._files.tensors import RawTensor
from .._types import Route
from ..v1 import ringattn_pb2 as pb
from .direct import DirectTransfer
from .link import Cargo, MemorySink, Transfer
from .regions import RegionPool, locate
from .shared import SharedTransfer

_log = logging.getLogger("ringattn")

# A smaller call gains less than a plan and its connections cost.
_MIN_PLANNED_BYTES = 4 << 20
# Unless it is asked to, a client makes no second copy of more than this.
_MAX_STAGED_BYTES = 4 << 30
# After a silent port, as behind a firewall.
_SHUN_SECONDS = 60


def wants_plan(asked: Route, inputs: Iterable[RawTensor]) -> bool:
    if asked not in get_args(Route):
        raise unknown_name("route", str(asked), get_args(Route))
    if asked == "auto":
        return sum(len(tensor.data) for tensor in inputs) >= _MIN_PLANNED_BYTES
    return asked != "coordinator"


class Router:
    """For the calls to the coordinator at `address`. Threads may share one."""

    def __init__(self, address: str) -> None:
        local = address.startswith("unix:")
        self._host = "localhost" if local else address.rpartition(":")[0].strip("[]")
        self._pool = RegionPool()
        self._shun_direct_until = 0.0

    def close(self) -> None:
        self._pool.close()

    def choose(self, asked: Route, cargo: Cargo) -> "tuple[pb.Route, Transfer | None]":
        if not cargo.plan.ranks and asked != "auto":
            raise InvalidInputError(f"this job has too many sequences for the route {asked!r}")
        for route in self._candidates(cargo) if asked == "auto" else [asked]:
            try:
                if route == "direct":
                    return pb.ROUTE_DIRECT, DirectTransfer(cargo, self._host)
                return pb.ROUTE_SHARED_MEMORY, SharedTransfer(cargo, self._pool)
            except OSError as error:
                cause = f"the route {route!r} is closed: {error}"
                if asked != "auto":
                    raise RouteError(cause) from None
                _log.debug("%s", cause)
                if route == "direct" and isinstance(error, TimeoutError) and not cargo.is_late:
                    self._shun_direct_until = time.monotonic() + _SHUN_SECONDS
        return pb.ROUTE_COORDINATOR, None

    def _candidates(self, cargo: Cargo) -> list[Route]:
        routes: list[Route] = []
        staged = sum(len(data) for data in cargo.inputs.values() if not locate(data))
        # A file is not staged, since it need not fit in memory.
        if isinstance(cargo.sink, MemorySink) and staged <= _MAX_STAGED_BYTES:
            routes.append("shared-memory")
        if time.monotonic() >= self._shun_direct_until:
            routes.append("direct")
        return routes if cargo.plan.ranks else []
