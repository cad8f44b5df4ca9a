"""The exceptions that the package raises."""

import difflib
from collections.abc import Collection

_NAME_CHARACTERS = 40  # Of an unknown name. Matching a huge one would take seconds.


class Error(Exception):
    """A job or the service failed. Every other error here derives from this one."""


class InvalidInputError(Error, ValueError):
    """The input or an option is at fault, so the same call would fail again."""


class UnavailableError(Error):
    """The service cannot be reached, or is not ready. The same call may be made again."""


class RouteError(UnavailableError):
    """A client's own connection to a rank failed, while the coordinator may be well."""


class ExhaustedError(Error):
    """The service is too busy, or the job does not fit its memory."""

    retry_after: float | None = None
    """In how many seconds the same call may succeed. None if waiting will not help."""


class ContextLostError(Error):
    """The context has expired, was dropped, or lost a rank. It must be made and filled again."""


def unknown_name(kind: str, name: str, known: Collection[str]) -> InvalidInputError:
    name = name[:_NAME_CHARACTERS]
    close = difflib.get_close_matches(name.lower(), known, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else f"The known ones are {', '.join(known)}."
    return InvalidInputError(f"unknown {kind} {name!r}. {hint}")
