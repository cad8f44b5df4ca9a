"""Reads the wanted columns of a CSV, TSV or Parquet table, a row at a time."""

import csv
import itertools
import logging
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import InvalidInputError
from .text import read_lines

Record = tuple[str, object]
"""A place, for messages, and then a record or the InvalidInputError that says why there is none."""

_log = logging.getLogger("ringattn")

_HEADER_LINES = 20  # Titles and comments may stand above the header.
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_BATCH_ROWS = 1024
_RAW_TSV = "If quotes are ordinary characters in this file, give --corpus-format raw-tsv."


def _find(names: Sequence[str], wanted: str) -> list[int]:
    """Case and outer spaces count only where they tell two columns apart."""
    exact = [index for index, name in enumerate(names) if name == wanted]
    plain = wanted.strip().casefold()
    return exact or [index for index, name in enumerate(names) if name.strip().casefold() == plain]


def _columns(path: Path, names: Sequence[str], wanted: Sequence[str]) -> dict[str, int]:
    columns = {}
    for name in wanted:
        found = _find(names, name)
        if len(found) != 1:
            raise InvalidInputError(
                f"{path} has {'several' if found else 'no'} {name!r} columns among "
                f"{list(names)!r:.200}. A table needs a header, and --field, --id-field and "
                "--spans-field choose from its names."
            )
        columns[name] = found[0]
    return columns


class _Header(NamedTuple):
    line: int
    names: list[str]
    dialect: dict[str, Any]


def _header(number: int, line: str, kind: str) -> _Header:
    """The line, as split by the separator that gives it the most names."""
    quoting = csv.QUOTE_NONE if kind == "raw-tsv" else csv.QUOTE_MINIMAL
    headers = []
    for separator in {"csv": _SEPARATORS, "tsv": "\t" + _SEPARATORS, "raw-tsv": "\t"}[kind]:
        padded = f"{separator} " in line
        dialect: dict[str, Any] = {
            "delimiter": separator,
            "quoting": quoting,
            "skipinitialspace": padded,
        }
        headers.append(_Header(number, next(csv.reader([line], **dialect)), dialect))
    if kind != "csv" and len(headers[0].names) > 1:
        return headers[0]
    best = max(headers, key=lambda header: len(header.names))
    if len(best.names) == 1:  # A single column's commas need no quotes.
        best.dialect["delimiter"] = _NO_SEPARATOR
    return best


def _find_header(path: Path, head: Sequence[str], kind: str, wanted: Sequence[str]) -> _Header:
    candidates = [
        _header(number, line, kind)
        for number, line in enumerate(head, 1)
        if line.strip(_SEPARATORS + " ") and not re.fullmatch(r'"?sep=."?', line)
    ]
    if not candidates:
        raise InvalidInputError(f"{path} is empty")
    fitting = (each for each in candidates if all(_find(each.names, name) for name in wanted))
    header = next(fitting, candidates[0])
    if header is not candidates[0]:
        _log.warning(
            "%s: line %d is taken for the header, and those above it are left out",
            path,
            header.line,
        )
    return header


def read_delimited(
    path: Path, kind: str, wanted: Sequence[str], encoding: str | None
) -> Iterator[Record]:
    """`kind` is "csv", "tsv" or "raw-tsv". Rows without any value are passed over."""
    csv.field_size_limit(sys.maxsize)
    lines = read_lines(path, encoding)
    head = list(itertools.islice(lines, _HEADER_LINES))
    header = _find_header(path, head, kind, wanted)
    columns = _columns(path, header.names, wanted)
    width = max(index for index, name in enumerate(header.names, 1) if name.strip())
    body = (f"{line}\n" for line in itertools.chain(head[header.line :], lines))
    reader = csv.reader(body, strict=True, **header.dialect)
    tabbed = header.dialect["delimiter"] == "\t"
    while True:
        place = f"{path}, line {header.line + reader.line_num + 1}"
        # A stray quote swallows the rows after it, so it is more than one bad record.
        try:
            if (cells := next(reader, None)) is None:
                return
            if tabbed and any("\n" in cell and "\t" in cell.partition("\n")[2] for cell in cells):
                raise csv.Error("a quoted cell holds what look like more rows")
        except csv.Error as error:
            remedy = _RAW_TSV if kind == "tsv" else "A quote within a quoted cell must be doubled."
            raise InvalidInputError(
                f"{place}: a quote is out of place ({error}). {remedy}"
            ) from None
        is_blank = not any(map(str.strip, cells)) and (cells != [""] or width > 1)  # "" is a text.
        if is_blank or (width > 1 and cells == header.names):  # As in files joined with `cat`.
            continue
        if len(cells) < width or any(map(str.strip, cells[width:])):
            fault = f"{place}: the header has {width} cells, and this row {len(cells)}"
            yield (
                place,
                InvalidInputError(f"{fault}. Is a separator or a line break not in quotes?"),
            )
        else:
            yield place, {name: cells[index] for name, index in columns.items()}


def read_parquet(path: Path, wanted: Sequence[str]) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if str(path) == "-":
        raise InvalidInputError("Parquet cannot be read from standard input: give a file")
    try:
        # These settings keep it from loading a whole row group.
        with (
            path.open("rb") as source,
            pq.ParquetFile(source, pre_buffer=False, buffer_size=1 << 20) as file,
        ):
            names = file.schema_arrow.names
            columns = {name: names[index] for name, index in _columns(path, names, wanted).items()}
            numbers = itertools.count(1)
            chosen = list(dict.fromkeys(columns.values()))
            for batch in file.iter_batches(_BATCH_ROWS, columns=chosen, use_threads=False):
                for row in batch.to_pylist():
                    record = {name: row[column] for name, column in columns.items()}
                    yield f"{path}, row {next(numbers)}", record
    except InvalidInputError:
        raise
    except (OSError, ValueError, OverflowError, pa.ArrowException) as error:  # Or a date too fine.
        cause = getattr(error, "strerror", None) or error
        raise InvalidInputError(f"cannot read {path} as Parquet: {cause}") from None
