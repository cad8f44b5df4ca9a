"""Converts between the package's types and the messages of ringattn.v1."""

import functools
from collections.abc import Mapping, Sized
from typing import Any, TypeVar

from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper
from google.protobuf.message import Message

from .._errors import InvalidInputError, unknown_name
from .._types import Execution, Model, Rank, Report, Sage, Status, Timings
from ..v1 import ringattn_pb2 as pb

M = TypeVar("M", bound=Message)
T = TypeVar("T")

_NO_LIMIT = 2**31 - 1  # Of a window. No sequence is longer.


def build(kind: type[M], /, **fields: Any) -> M:
    """Like `kind(**fields)`, but a value that does not fit its field is named."""
    try:
        return kind(**fields)
    except (TypeError, ValueError, OverflowError) as error:
        if len(fields) > 1:
            for name, value in fields.items():
                build(kind, **{name: value})
        name, value = fields.popitem()
        raise InvalidInputError(f"{name} cannot be {value!r:.80}: {error}") from None


@functools.cache
def _spellings(enum: Any) -> dict[str, int]:
    assert isinstance(enum, EnumTypeWrapper)
    return {name.partition("_")[2].lower(): number for name, number in enum.items()}


def to_enum(enum: Any, name: str) -> int:
    """The number of a value such as KERNEL_HOPPER, from "hopper"."""
    numbers = _spellings(enum)
    if name not in numbers:
        raise unknown_name(enum.DESCRIPTOR.name.lower(), str(name), numbers)
    return numbers[name]


def from_enum(enum: Any, number: int) -> str:
    return next((name for name, n in _spellings(enum).items() if n == number), str(number))


def _to_sage(sage: Sage | None) -> pb.Sage | None:
    if sage is None:
        return None
    if isinstance(sage, str) and sage == "auto":
        return pb.Sage()
    if not isinstance(sage, tuple | list) or len(sage) != 3:
        raise InvalidInputError(
            f'sage is {sage!r:.80}, and must be "auto" or three block sizes, like (64, 64, 256)'
        )
    return build(pb.Sage, q_block=sage[0], k_block=sage[1], v_block=sage[2])


def to_execution(execution: Execution | None) -> pb.Execution:
    execution = execution or Execution()
    if isinstance(execution, Mapping):
        raise InvalidInputError("execution is a mapping, not a ringattn.Execution")
    if execution.cp_size == 0:  # On the wire, 0 would mean "choose".
        raise InvalidInputError("cp_size is 0, and must be at least 1")
    return build(
        pb.Execution,
        cp_size=execution.cp_size,
        strategy=to_enum(pb.Strategy, execution.strategy),
        kernel=to_enum(pb.Kernel, execution.kernel),
        sage=_to_sage(execution.sage),
        priority=to_enum(pb.Priority, execution.priority),
    )


def to_window(window: tuple[int | None, int | None] | None) -> pb.Window | None:
    """A side that is None has no limit, as in ringattn.torch. protobuf would read it as 0."""
    if window is None:
        return None
    if not isinstance(window, Sized) or len(window) != 2:
        raise InvalidInputError(f"window is {window!r}, and must be (left, right)")
    left, right = (_NO_LIMIT if side is None else side for side in window)
    return build(pb.Window, left=left, right=right)


def _copy(kind: type[T], message: Message, **converted: object) -> T:
    """Fills a dataclass from the message's fields of the same names."""
    for name in kind.__annotations__:
        if name not in converted:
            value = getattr(message, name)
            converted[name] = value if isinstance(value, (str, int, float)) else list(value)
    return kind(**converted)


def from_report(report: pb.Report) -> Report:
    density = report.density if report.HasField("density") else None
    return _copy(Report, report, timings=_copy(Timings, report.timings), density=density)


def from_status(status: pb.ServiceStatus) -> Status:
    return _copy(Status, status, ranks=[_copy(Rank, rank) for rank in status.ranks])


def from_model(model: pb.Model) -> Model:
    dtype, pooling = from_enum(pb.DType, model.dtype), from_enum(pb.Pooling, model.pooling)
    return _copy(Model, model, dtype=dtype, pooling=pooling, prompts=dict(model.prompts))
