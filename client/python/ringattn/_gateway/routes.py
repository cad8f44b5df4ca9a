"""How an HTTP route is declared. One declaration checks its requests and describes it."""

import json
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import orjson

from .._errors import unknown_name
from .engine import Job
from .errors import RequestError, invalid
from .operations import check_count

Json = dict[str, Any]

_PIECE_VALUES = 1 << 15  # About a millisecond's work.


@dataclass(frozen=True)
class Type:
    wanted: str
    fits: Callable[[Any], bool]
    schema: Json


@dataclass(frozen=True)
class Field:
    """Null stands for a field that is left out."""

    type: Type
    meaning: str
    required: bool = False


@dataclass(frozen=True)
class Api:
    name: str
    render_error: Callable[[RequestError], tuple[int, Json]]
    error_schema: Json


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    api: Api
    summary: str
    answer: Callable[[Job, Json], Awaitable[Iterable[bytes]]]
    """Gives the reply's JSON in pieces, which may be made as they are sent."""
    reply: Json
    fields: Mapping[str, Field] = field(default_factory=dict)


def array(items: Json) -> Json:
    return {"type": "array", "items": items}


def record(**properties: Json) -> Json:
    return {"type": "object", "properties": properties}


def one_of(*words: str) -> Type:
    return Type(" or ".join(map(json.dumps, words)), lambda v: v in words, {"enum": list(words)})


def is_ids(value: Any) -> bool:
    return type(value) is list and set(map(type, value)) <= {int}


STRING, INTEGER, NUMBER, BOOLEAN = ({"type": t} for t in ("string", "integer", "number", "boolean"))
TEXT = Type("a string", lambda value: type(value) is str, STRING)
FLAG = Type("true or false", lambda value: type(value) is bool, BOOLEAN)
COUNT = Type("a positive integer", lambda v: type(v) is int and v > 0, INTEGER | {"minimum": 1})
TEXTS = Type(
    "an array of strings", lambda v: type(v) is list and set(map(type, v)) <= {str}, array(STRING)
)
INPUTS = Type(
    "a string or an array",
    lambda value: type(value) in (str, list),
    {"anyOf": [STRING, array(INTEGER), array({"anyOf": [STRING, array(INTEGER)]})]},
)


def group(fields: Mapping[str, Field]) -> Type:
    """An object within a request, which its route checks with `check_fields`."""
    return Type("an object", lambda value: type(value) is dict, schema_of(fields))


def schema_of(fields: Mapping[str, Field]) -> Json:
    properties = {name: f.type.schema | {"description": f.meaning} for name, f in fields.items()}
    required = [name for name, each in fields.items() if each.required]
    return record(**properties) | {"required": required, "additionalProperties": False}


def show(value: Any) -> str:
    """Its start, without writing out the whole of a large one."""
    text = ""
    for piece in json.JSONEncoder().iterencode(value[:40] if type(value) is str else value):
        if len(text := text + piece) >= 40:
            break
    return text[:40]


def check_fields(given: Json, fields: Mapping[str, Field]) -> Json:
    """Returns those that are not null."""
    for name, value in given.items():
        if name not in fields:
            raise invalid(str(unknown_name("field", name, fields)), name[:40])
        if value is not None and not (kind := fields[name].type).fits(value):
            raise invalid(f"{name} is {show(value)}, and must be {kind.wanted}", name)
    for name, each in fields.items():
        if each.required and given.get(name) is None:
            raise invalid(f"{name} is missing or empty", name)
    return {name: value for name, value in given.items() if value is not None}


def to_inputs(name: str, value: str | list[Any]) -> list[Any]:
    """From a text, token ids, or an array of either."""
    inputs = [value] if isinstance(value, str) or (value and type(value[0]) is int) else value
    check_count(name, inputs)
    for index, item in enumerate(inputs):
        if type(item) is not str and not is_ids(item):
            raise invalid(f"input {index} is {show(item)}, not a string or token ids", name)
    return inputs


def to_json(value: object) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def json_array(count: int, width: int, items: Callable[[slice], object]) -> Iterator[bytes]:
    """An array of `count` items of `width` values, in pieces. `items` gives a slice of it."""
    step = max(_PIECE_VALUES // width, 1)
    if count <= step:
        yield to_json(items(slice(0, count)))
        return
    for first in range(0, count, step):
        yield b"," if first else b"["
        yield to_json(items(slice(first, min(first + step, count))))[1:-1]
    yield b"]"


def json_arrays(arrays: Iterable[Iterable[bytes]]) -> Iterator[bytes]:
    """An array of at least one value, each of which comes in pieces."""
    for index, pieces in enumerate(arrays):
        yield b"," if index else b"["
        yield from pieces
    yield b"]"
