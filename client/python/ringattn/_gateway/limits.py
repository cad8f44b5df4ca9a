"""The stated limits of one process, and the account of its memory. docs/http.md lists them."""

import gc
from typing import Self

from .errors import Fault, RequestError

MAX_REQUESTS = 1024  # Of one client. All clients together may have twice as many.
MAX_INPUTS = 2048  # OpenAI's own limit.
MAX_BODY_BYTES = 128 << 20
MAX_GRPC_MESSAGE_BYTES = 4 << 20
MAX_TOKENIZE_SIZE = 1 << 20  # Characters for /tokenize, and ids for /decode.
MAX_CALL_TOKENS = 1 << 24  # The service's own limit.
MEMORY_BYTES = 2 * MAX_BODY_BYTES
IDLE_SECONDS = 60
DRAIN_SECONDS = 15
_OTHER_VALUES = 2 * MAX_INPUTS  # A body's fields, and the arrays that hold its ids.


def max_array_values(model_tokens: int) -> int:
    """An input that will be cut may pass the model's limit, but not by any amount."""
    return max(1 << 21, model_tokens + _OTHER_VALUES)


def max_json_values(model_tokens: int) -> int:
    """A full request of the model's longest inputs fits, up to as many ids as one call takes."""
    ids = min(MAX_INPUTS * model_tokens, MAX_CALL_TOKENS)
    return max(ids + _OTHER_VALUES, max_array_values(model_tokens))


class Memory:
    """What requests may still take, for their bodies, ids and results."""

    def __init__(self, size: int = MEMORY_BYTES) -> None:
        self.size = self.free = size
        self.abandoned = 0
        """What failed requests have held since the last collection."""


class Lease:
    """One request's part of the memory.

    No request may hold more than it leaves free. So however many large requests come, or stall,
    there is room for a smaller one. What a request holds beyond 3/8 of the memory is not charged,
    or the largest could never run. Only one at a time can get that far.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._charged = 0

    def take(self, what: str, size: int, beside: int = 0) -> None:
        """`beside` is how much of the same thing it has taken before."""
        memory = self._memory
        if beside + size > memory.size // 2:
            raise RequestError(
                Fault.TOO_LARGE,
                f"{what} would take {(beside + size) / 2**20:.0f} MiB, and the limit is "
                f"{memory.size >> 21} MiB. Send fewer inputs in each request.",
            )
        charge = min(size, memory.size * 3 // 8 - self._charged)
        if charge and self._charged + charge > memory.free - charge:
            raise RequestError(
                Fault.OVERLOADED,
                f"other large requests leave no memory for {what}. Call again.",
                retry_seconds=1,
            )
        memory.free -= charge
        self._charged += charge

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        memory = self._memory
        memory.free += self._charged
        # An exception keeps its request alive in a cycle, and Python's collector counts objects,
        # not bytes.
        memory.abandoned += 0 if kind is None else self._charged
        if memory.abandoned > memory.size // 8:
            memory.abandoned = 0
            gc.collect()
