"""When a call that is safe to repeat is made again. The C++ client follows the same rules."""

import logging
import math
import random
import re
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from .._errors import Error, ExhaustedError, RouteError, UnavailableError
from .rpc import Endpoint

T = TypeVar("T")

_log = logging.getLogger("ringattn")

_OUTAGE_SECONDS = 60  # For a call without a timeout.
_FIRST_DELAY_SECONDS = 0.1  # Enough for the coordinator to learn of a lost rank, too.
_MAX_DELAY_SECONDS = 0.5
# A job may be what kills the service. An attempt has run if it lasted this long, or had ranks.
_RUN_SECONDS = 1
_HAD_RANKS = re.compile(r"rank \d|a rank|its ranks")
_MAX_LOST_RUNS = 5


class Retry:
    """One call's deadline, and its failures so far."""

    def __init__(self, endpoint: Endpoint, timeout: float | None) -> None:
        self._endpoint = endpoint
        self._began = time.monotonic()
        self.deadline = math.inf if timeout is None else self._began + timeout
        self._has_advanced = False
        self._lost_runs = self._failures = 0
        self._outage_began = self._began

    def begin(self) -> float | None:
        """Starts an attempt, and gives its timeout."""
        self._began = time.monotonic()
        return None if self.deadline == math.inf else max(0, self.deadline - self._began)

    def advance(self) -> None:
        """Part of the result has come, and will not be asked for again."""
        self._has_advanced = True
        self._lost_runs = self._failures = 0

    def delay(self, error: Error) -> float:
        """How long to wait before the next attempt. It raises `error` if there is to be none."""
        now = time.monotonic()
        # A busy service's refusal is the caller's to handle, unless it would waste finished work.
        busy = error.retry_after if isinstance(error, ExhaustedError) else None
        if busy is not None and self._has_advanced and now + busy < self.deadline:
            return max(busy, _FIRST_DELAY_SECONDS)
        if not isinstance(error, UnavailableError) or not self._endpoint.was_reached:
            raise error
        was_long = now - self._began >= _RUN_SECONDS and not self._endpoint.is_unreachable
        self._lost_runs += (
            was_long or isinstance(error, RouteError) or bool(_HAD_RANKS.search(str(error)))
        )
        if was_long or not self._failures:
            self._failures, self._outage_began = 0, now
        limit = self._endpoint.retry_seconds
        if limit is None:
            limit = _OUTAGE_SECONDS if self.deadline == math.inf else math.inf
        delay = min(_FIRST_DELAY_SECONDS * 2 ** min(self._failures, 8), _MAX_DELAY_SECONDS)
        delay *= random.uniform(1, 1.25)  # Callers that failed together do not return together.
        end = min(self.deadline, self._outage_began + limit)
        if self._lost_runs >= _MAX_LOST_RUNS or now + delay >= end:
            raise error
        if not self._failures:
            _log.info("%s. Sending the job again.", error)
        self._failures += 1
        return delay

    def run(self, attempt: Callable[[float | None], T]) -> T:
        """`attempt` takes its timeout."""
        while True:
            try:
                return attempt(self.begin())
            except Error as error:
                time.sleep(self.delay(error))

    async def run_async(self, attempt: Callable[[float | None], Awaitable[T]]) -> T:
        import asyncio

        while True:
            try:
                return await attempt(self.begin())
            except Error as error:
                await asyncio.sleep(self.delay(error))
