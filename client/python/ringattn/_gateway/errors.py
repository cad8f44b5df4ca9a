"""Why a request fails, and what each API calls that."""

import enum
from typing import NamedTuple

from grpc import StatusCode

from .._errors import Error


class _Codes(NamedTuple):
    status: int
    """On OpenAI's and Cohere's routes."""
    tei_status: int
    tei_type: str
    grpc: StatusCode


class Fault(enum.Enum):
    EMPTY = _Codes(400, 400, "Empty", StatusCode.INVALID_ARGUMENT)
    INVALID = _Codes(400, 422, "Validation", StatusCode.INVALID_ARGUMENT)
    WRONG_MODEL = _Codes(400, 424, "Backend", StatusCode.FAILED_PRECONDITION)
    UNAUTHORIZED = _Codes(401, 401, "Unauthorized", StatusCode.UNAUTHENTICATED)
    NOT_FOUND = _Codes(404, 404, "Validation", StatusCode.NOT_FOUND)
    WRONG_METHOD = _Codes(405, 405, "Validation", StatusCode.UNIMPLEMENTED)
    STALLED = _Codes(408, 408, "Validation", StatusCode.DEADLINE_EXCEEDED)
    TOO_LARGE = _Codes(413, 413, "Validation", StatusCode.INVALID_ARGUMENT)
    OVERLOADED = _Codes(429, 429, "Overloaded", StatusCode.RESOURCE_EXHAUSTED)
    TOKENIZER = _Codes(500, 422, "Tokenizer", StatusCode.INVALID_ARGUMENT)
    FAILED = _Codes(500, 424, "Backend", StatusCode.INTERNAL)
    UNAVAILABLE = _Codes(503, 503, "Unhealthy", StatusCode.UNAVAILABLE)


class RequestError(Error):
    """`retry_seconds` is set if time will cure it, and so no input is at fault."""

    def __init__(
        self,
        fault: Fault,
        message: str,
        field: str | None = None,
        retry_seconds: float | None = None,
    ) -> None:
        super().__init__(message)
        self.fault = fault
        self.field = field
        self.retry_seconds = retry_seconds


class ModelChangedError(RequestError):
    def __init__(self) -> None:
        super().__init__(Fault.UNAVAILABLE, "the service is changing its model", retry_seconds=1)


def invalid(message: str, field: str | None = None) -> RequestError:
    return RequestError(Fault.INVALID, message, field)
