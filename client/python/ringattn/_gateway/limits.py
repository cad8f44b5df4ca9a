"""The stated limits of one process, and the account of its memory. docs/http.md lists them."""

import gc
from typing import Self

from .errors import Fault, RequestError

MAX_REQUESTS = 1024  # Of one client. All clients together may have twice as many.
MAX_INPUTS = 2048  # OpenAI's own limit.
MAX_BODY_BYTES = 128 << 20
MAX_GRPC_MESSAGE_BYTES = 4 << 20
MAX_TOKENIZE_SIZE = 1 << 20  # Characters for /tokenize, and ids for /decode.
MEMORY_BYTES = 2 * MAX_BODY_BYTES
IDLE_SECONDS = 60
DRAIN_SECONDS = 15


# These grow for a model whose one input may pass them.
def max_text_bytes(model_tokens: int) -> int:
    return max(16 << 20, 16 * model_tokens)


def max_json_values(model_tokens: int) -> int:
    return max(1 << 21, model_tokens + MAX_INPUTS)


def max_request_tokens(model_tokens: int) -> int:
    return max(1 << 24, model_tokens)


class Memory:
    """What requests may still take, for their bodies, ids and results."""

    def __init__(self, size: int = MEMORY_BYTES) -> None:
        self.size = self.free = size
        self.abandoned = 0
        """What failed requests have held since the last collection."""


class Lease:
    """One request's part of the memory.

    Nothing may grow beyond what it leaves free. So however many large requests come, or stall,
    there is room for a smaller one.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._held = 0

    def take(self, what: str, size: int, beside: int = 0) -> None:
        """`beside` is how much of the same thing it has taken before."""
        memory = self._memory
        if beside + size > memory.size // 2:
            raise RequestError(
                Fault.TOO_LARGE,
                f"{what} would take {(beside + size) / 2**20:.0f} MiB, and the limit is "
                f"{memory.size >> 21} MiB. Send fewer inputs in each request.",
            )
        if beside + size > memory.free - size:
            raise RequestError(
                Fault.OVERLOADED,
                f"other large requests leave no memory for {what}. Call again.",
                retry_seconds=1,
            )
        memory.free -= size
        self._held += size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        memory = self._memory
        memory.free += self._held
        # An exception keeps its request alive in a cycle, and Python's collector counts objects,
        # not bytes.
        memory.abandoned += 0 if kind is None else self._held
        if memory.abandoned > memory.size // 8:
            memory.abandoned = 0
            gc.collect()
