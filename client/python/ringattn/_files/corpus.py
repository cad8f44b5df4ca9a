"""Reads JSON Lines of texts or of token ids, a record at a time."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from .._errors import InvalidInputError
from .._types import Item, Spans
from .text import is_whole, parse_json, read_lines

# How one array of all the records starts, as json.dump writes it. A line of ids never does.
_WHOLE_ARRAY = re.compile(r'\s*\[\s*([\[{"]|$)')


def _records(path: Path, encoding: str | None) -> Iterator[tuple[str, object]]:
    """Each record after its place, for messages. Blank lines are skipped."""
    lines = enumerate(read_lines(path, encoding), 1)
    number, first = next(((n, line) for n, line in lines if line.strip()), (0, ""))
    if not first:
        raise InvalidInputError(f"{path} is empty")
    if _WHOLE_ARRAY.match(first):
        records = parse_json("\n".join([first, *(line for _, line in lines)]), path, number)
        assert isinstance(records, list)
        if not records:
            raise InvalidInputError(f"{path} is empty")
        yield from ((f"{path}, record {n}", record) for n, record in enumerate(records, 1))
        return
    for n, line in itertools.chain([(number, first)], lines):
        if line.strip():
            yield f"{path}, line {n}", parse_json(line, path, n)


def _shown(value: object) -> str:
    return f"{json.dumps(value, ensure_ascii=False):.40}"


def _ids(place: str, values: object) -> list[int]:
    if not isinstance(values, list):
        raise InvalidInputError(f"{place}: {_shown(values)} is not an array of token ids")
    for value in values:
        if not is_whole(value):
            raise InvalidInputError(f"{place}: {_shown(value)} is not a token id")
    return [int(value) for value in values]


def _field(place: str, record: object, name: str) -> object:
    if not isinstance(record, dict):
        raise InvalidInputError(f"{place}: {_shown(record)} is not an object with a {name!r} field")
    if name not in record:
        raise InvalidInputError(
            f"{place}: there is no {name!r} field among {list(record)!r:.200}. "
            "--field and --spans-field choose the fields."
        )
    return record[name]


def read_ids(path: Path) -> Iterator[Item]:
    return (Item(place, _ids(place, record)) for place, record in _records(path, None))


def read_corpus(
    path: Path, field: str, spans_field: str | None, encoding: str | None
) -> Iterator[Item]:
    """A record is a text, or an object whose `field` is a text or token ids."""
    for place, record in _records(path, encoding):
        value = record if isinstance(record, str) else _field(place, record, field)
        if not isinstance(value, str | list):
            raise InvalidInputError(f"{place}: {field!r} is {_shown(value)}, and not a text")
        spans = None if spans_field is None else _field(place, record, spans_field)
        if not isinstance(spans, list | None):
            raise InvalidInputError(f"{place}: {_shown(spans)} is not an array of spans")
        content = value if isinstance(value, str) else _ids(place, value)
        yield Item(place, content, cast(Spans | None, spans))
