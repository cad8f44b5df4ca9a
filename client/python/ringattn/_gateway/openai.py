"""The bodies of OpenAI's embeddings API: its request, its reply and its errors."""

import base64
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._errors import InvalidInputError, unknown_name
from .._files.text import parse_json
from .._sage import parse_sage
from .._types import EncodeOptions, EncodeResult, Execution, Input

# OpenAI's own limit. It also bounds a reply, which is built in memory.
_MAX_INPUTS = 2048

# What each field must be, unless it is null. The last three are not OpenAI's.
_FIELDS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "input": ("a string or an array", lambda value: type(value) in (str, list)),
    "model": ("a string", lambda value: type(value) is str),
    "user": ("a string", lambda value: type(value) is str),
    "encoding_format": ('"float" or "base64"', lambda value: value in ("float", "base64")),
    "dimensions": ("a positive integer", lambda value: type(value) is int and value > 0),
    "prompt_name": ("a string", lambda value: type(value) is str),
    "truncate": ("true or false", lambda value: type(value) is bool),
    "sage": ('"auto" or "Q,K,V"', lambda value: type(value) is str),
}


class FieldError(InvalidInputError):
    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


@dataclass(frozen=True)
class Request:
    inputs: list[Input]
    options: EncodeOptions
    as_base64: bool


def _inputs(value: str | list[Any] | None) -> list[Input]:
    if value is None or value == []:
        raise FieldError("input", "input is missing or empty")
    inputs = [value] if isinstance(value, str) or type(value[0]) is int else value
    if len(inputs) > _MAX_INPUTS:
        raise FieldError("input", f"input has {len(inputs)} items, and the limit is {_MAX_INPUTS}")
    for index, item in enumerate(inputs):
        if not (type(item) is str or (type(item) is list and all(type(n) is int for n in item))):
            raise FieldError(
                "input", f"input {index} is {json.dumps(item):.40}, not a string or token ids"
            )
    return inputs


def _execution(sage: str | None) -> Execution | None:
    try:
        return None if sage is None else Execution(sage=parse_sage("sage", sage))
    except InvalidInputError as error:
        raise FieldError("sage", str(error)) from None


def parse_request(body: bytes) -> Request:
    try:
        fields = parse_json(body.decode("utf-8-sig"), "the body")
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"the body is not UTF-8, at byte {error.start}") from None
    if not isinstance(fields, dict):
        raise InvalidInputError("the body must be a JSON object")
    for name, value in fields.items():
        if name not in _FIELDS:
            raise FieldError(name[:40], str(unknown_name("field", name[:40], _FIELDS)))
        wanted, fits = _FIELDS[name]
        if value is not None and not fits(value):
            raise FieldError(name, f"{name} is {json.dumps(value):.40}, and must be {wanted}")
    options = EncodeOptions(
        dimensions=fields.get("dimensions"),
        prompt_name=fields.get("prompt_name"),
        truncate=bool(fields.get("truncate")),
        execution=_execution(fields.get("sage")),
    )
    return Request(_inputs(fields.get("input")), options, fields.get("encoding_format") == "base64")


def render_reply(result: EncodeResult, model: str, asked: Request) -> str:
    items, as_base64 = [], asked.as_base64
    for index, row in enumerate(result.values):
        vector = base64.b64encode(row.astype("<f4").data).decode() if as_base64 else row.tolist()
        item = {"object": "embedding", "index": index, "embedding": vector}
        if index in result.truncated:
            item["truncated_from"] = result.truncated[index]
        items.append(json.dumps(item))  # One at a time, which lets other threads run between.
    tokens = sum(result.input_lengths)
    rest: dict[str, object] = {
        "model": model,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
    if asked.options.get("execution"):
        rest |= {"precision": result.report.precision, "notes": result.report.notes}
    return f'{{"object": "list", "data": [{", ".join(items)}], {json.dumps(rest)[1:]}'


def render_error(status: int, message: str, field: str | None) -> str:
    kind = "rate_limit_error" if status == 429 else "invalid_request_error"
    error = {
        "message": message,
        "type": "server_error" if status >= 500 else kind,
        "param": field,
        "code": {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(status),
    }
    return json.dumps({"error": error})
