"""Reads a corpus of texts or of token ids, a record at a time."""

import contextlib
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, cast

from .._errors import InvalidInputError
from .._types import Item, Spans
from .fasta import read_fasta
from .tables import Record, read_delimited, read_parquet
from .text import is_whole, parse_json, read_json, read_lines

Format = Literal["auto", "jsonl", "parquet", "csv", "tsv", "raw-tsv", "fasta"]
OnBad = Callable[[InvalidInputError], None]
"""Gets the fault of each record that is left out. Without one, such a fault is raised."""

_log = logging.getLogger("ringattn")

_FORMATS: dict[str, Format] = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".tsv", ".tab"], "tsv"),
    **dict.fromkeys([".fasta", ".fa", ".fas", ".fsa", ".mfa"], "fasta"),
    **dict.fromkeys([".fna", ".faa", ".ffn", ".frn"], "fasta"),
    ".csv": "csv",
}
# How one array of all the records starts, as json.dump writes it.
_ARRAY_OF_RECORDS = re.compile(r'\s*\[\s*([\[{"]|$)')
_ARRAY_OF_ARRAYS = re.compile(r"\s*\[\s*(\[|$)")
_NOT_IDS = (bool, float, list, dict, bytes, type(None))
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def format_of(path: Path) -> Format | None:
    """What the file's name says that it holds."""
    return _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def corpus_format(path: Path, asked: Format) -> Format:
    return (format_of(path) or "jsonl") if asked == "auto" else asked


def _parse_line(line: str, path: object, number: int) -> object:
    try:
        return parse_json(line, path, number)
    except InvalidInputError as error:
        return error


def _read_json(path: Path, encoding: str | None, whole_array: re.Pattern[str]) -> Iterator[Record]:
    """Blank lines are skipped."""
    lines = enumerate(read_lines(path, encoding), 1)
    number, first = next(((n, line) for n, line in lines if line.strip()), (0, ""))
    if first.startswith(">"):
        raise InvalidInputError(f"{path} is not JSON. For FASTA, add --corpus-format fasta")
    rest: Iterable[tuple[int, str]] = lines
    if whole_array.match(first):
        rest = list(lines)
        has_more = any(line.strip() for _, line in rest)
        if not (has_more and isinstance(_parse_line(first, path, number), list)):
            records = parse_json("\n".join([first, *(line for _, line in rest)]), path, number)
            assert isinstance(records, list)
            yield from ((f"{path}, record {n}", record) for n, record in enumerate(records, 1))
            return
    name = str(path)
    for n, line in itertools.chain([(number, first)], rest):
        if line.strip():
            yield f"{name}, line {n}", _parse_line(line, name, n)


def _shown(value: object) -> str:
    return f"{json.dumps(value, ensure_ascii=False, default=str):.40}"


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
            "--field, --id-field and --spans-field choose the fields."
        )
    return record[name]


def _content(place: str, record: object, fields: Sequence[str]) -> str | list[int]:
    """Several fields are joined with spaces, without those that are null or empty."""
    if len(fields) == 1:
        value = record if isinstance(record, str) else _field(place, record, fields[0])
        if isinstance(value, str):
            return value
        if isinstance(value, list):
            return _ids(place, value)
    values = [_field(place, record, name) for name in fields]
    texts = [value for value in values if isinstance(value, str)]
    for name, value in zip(fields, values, strict=True):
        if not isinstance(value, str) and (value is not None or not texts):
            raise InvalidInputError(f"{place}: {name!r} is {_shown(value)}, and not a text")
    return " ".join(filter(None, texts))


def _spans(place: str, value: object) -> Spans | None:
    if isinstance(value, str):  # As in a table's cell.
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value or "null")
    if not isinstance(value, list | None):
        raise InvalidInputError(f"{place}: {_shown(value)} is not an array of spans")
    return cast(Spans | None, value)


def _id(place: str, value: object) -> int | str:
    # pandas turns a column of integers into floats, which are exact only so far.
    if type(value) is int or (type(value) is float and value.is_integer() and abs(value) < 2**53):
        return int(value)
    text = str(value)  # Parquet also has UUIDs, decimals and dates.
    if text and not isinstance(value, _NOT_IDS) and not _SURROGATE.search(text):
        return text
    raise InvalidInputError(f"{place}: {_shown(value)} is not an id: a text or a whole number")


def _items(
    path: Path,
    records: Iterable[Record],
    convert: Callable[[str, object], Item],
    on_bad: OnBad | None,
) -> Iterator[Item]:
    place = None
    for place, record in records:
        try:
            if isinstance(record, InvalidInputError):
                raise record
            item = convert(place, record)
        except InvalidInputError as error:
            if on_bad is None:
                raise
            on_bad(error)
        else:
            yield item
    if place is None:
        raise InvalidInputError(f"{path} is empty")


def read_ids(path: Path, on_bad: OnBad | None = None) -> Iterator[Item]:
    records = _read_json(path, None, _ARRAY_OF_ARRAYS)
    return _items(path, records, lambda place, record: Item(place, _ids(place, record)), on_bad)


def read_id_array(path: Path) -> list[int]:
    """One array, which may stand inside another, as a tokenizer's batch of one does."""
    values = read_json(path)
    if isinstance(values, list) and len(values) == 1 and isinstance(values[0], list):
        values = values[0]
    return _ids(str(path), values)


def read_corpus(
    path: Path,
    field: str | Sequence[str],
    spans_field: str | None,
    encoding: str | None,
    *,
    id_field: str | None = None,
    kind: Format = "auto",
    on_bad: OnBad | None = None,
) -> Iterator[Item]:
    """A record is a text, or an object or a row whose `field` is a text or token ids."""
    fields = [field] if isinstance(field, str) else field
    kind = corpus_format(path, kind)
    if kind == "fasta" and id_field is None:
        id_field = "name"

    def convert(place: str, record: object) -> Item:
        return Item(
            place,
            _content(place, record, fields),
            None if spans_field is None else _spans(place, _field(place, record, spans_field)),
            None if id_field is None else _id(place, _field(place, record, id_field)),
        )

    wanted = [name for name in (*fields, spans_field, id_field) if name is not None]
    match kind:
        case "fasta":
            records = read_fasta(path, encoding)
        case "jsonl":
            records = _read_json(path, encoding, _ARRAY_OF_RECORDS)
        case "parquet":
            records = read_parquet(path, wanted, encoding)
        case table:
            records = read_delimited(path, table, wanted, encoding)
            if spans_field is not None:
                return _warning_of_line_breaks(_items(path, records, convert, on_bad))
    return _items(path, records, convert, on_bad)


def _warning_of_line_breaks(items: Iterator[Item]) -> Iterator[Item]:
    """A cell's CR LF is read as LF, and nothing tells which of the two its spans were made for."""
    for item in items:
        yield item
        if item.spans and isinstance(item.content, str) and "\n" in item.content:
            _log.warning(
                "%s: spans count each line break in a cell as one character, even a CR LF. "
                "JSON Lines and Parquet keep a text as it is.",
                item.label,
            )
            break
    yield from items
