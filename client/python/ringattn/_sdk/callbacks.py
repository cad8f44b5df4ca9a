"""Carries what a caller's function raises past the code that handles the service's own errors."""

from collections.abc import Callable
from typing import ParamSpec

P = ParamSpec("P")


class _CarrierError(Exception):
    pass


def no_progress(*progress: object) -> None:
    pass


def wrap_errors(callback: Callable[P, object]) -> Callable[P, None]:
    """For use within `UnwrapErrors`."""

    def wrapped(*arguments: P.args, **options: P.kwargs) -> None:
        try:
            callback(*arguments, **options)
        except Exception as error:
            raise _CarrierError(error) from None

    return wrapped


class UnwrapErrors:
    """A block from which a wrapped callback's exception comes out as itself."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, carrier: BaseException | None, traceback: object) -> None:
        if isinstance(carrier, _CarrierError):
            (error,) = carrier.args
            context = error.__context__
            try:
                raise error
            finally:
                error.__context__ = context
