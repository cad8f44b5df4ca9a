"""Reads the wanted columns of a CSV, TSV or Parquet table, a row at a time."""

import contextlib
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


def _stray_quote(place: str, detail: object, kind: str) -> InvalidInputError:
    remedy = _RAW_TSV if kind == "tsv" else "A quote within a quoted cell must be doubled."
    return InvalidInputError(f"{place}: a quote is out of place ({detail}). {remedy}")


class _Header(NamedTuple):
    line: int
    last_line: int
    names: list[str]
    dialect: dict[str, Any]


def _header(head: Sequence[str], number: int, kind: str) -> _Header | None:
    """The row that starts at that line, as split by the separator that gives it the most names."""
    line = head[number - 1]
    unquoted = re.sub(r'"[^"]*"?', '""', line)
    goes_on = line.count('"') % 2 == 1  # A name may hold a line break.
    lines = [f"{each}\n" for each in head[number - 1 :]] if goes_on else [line]
    quoting = csv.QUOTE_NONE if kind == "raw-tsv" else csv.QUOTE_MINIMAL
    headers = []
    separators = {"csv": _SEPARATORS, "tsv": "\t" + _SEPARATORS, "raw-tsv": "\t"}[kind]
    for separator in separators:
        dialect: dict[str, Any] = {
            "delimiter": separator,
            "quoting": quoting,
            "skipinitialspace": f"{separator} " in unquoted,
        }
        reader = csv.reader(lines, strict=goes_on, **dialect)
        with contextlib.suppress(csv.Error):
            names = next(reader)
            headers.append(_Header(number, number + reader.line_num - 1, names, dialect))
    if len(headers) < len(separators) and all(len(header.names) == 1 for header in headers):
        return None  # A quote is out of place.
    if kind != "csv" and headers[0].dialect["delimiter"] == "\t" and len(headers[0].names) > 1:
        return headers[0]
    best = max(headers, key=lambda header: len(header.names))
    if len(best.names) == 1:  # A single column's commas need no quotes.
        best.dialect["delimiter"] = _NO_SEPARATOR
    return best


def _is_title(above: _Header, row: _Header) -> bool:
    """Otherwise both are rows of one table. A header's first cell may be empty, as in pandas."""
    filled, needed = (sum(bool(name.strip()) for name in each.names[1:]) for each in (above, row))
    is_comment = re.match(r"#.", above.names[0]) is not None
    is_alike = above.dialect == row.dialect and len(above.names) == len(row.names)
    return is_comment or not is_alike or not 0 < needed <= filled


def _find_header(path: Path, head: Sequence[str], kind: str, wanted: Sequence[str]) -> _Header:
    numbers = [
        number
        for number, line in enumerate(head, 1)
        if line.strip(_SEPARATORS + " ") and not re.fullmatch(r'"?sep=."?', line)
    ]
    if not numbers:
        raise InvalidInputError(f"{path} is empty")
    rows = [row for number in numbers if (row := _header(head, number, kind))]
    fitting = next((row for row in rows if all(_find(row.names, name) for name in wanted)), None)
    if fitting is None:
        if rows and rows[0].line == numbers[0]:
            return rows[0]
        raise _stray_quote(f"{path}, line {numbers[0]}", "in the header", kind)
    gap = max(set(range(fitting.line)) - set(numbers))  # All above an empty row are titles.
    below = (row for row in rows if row.line > gap)
    header = next(row for row in below if row is fitting or not _is_title(row, fitting))
    if header.line != numbers[0]:
        _log.warning(
            "%s: line %d is taken for the header, and those above it are left out",
            path,
            header.line,
        )
    return header


def _holds_rows(cells: Sequence[str]) -> bool:
    """Whether a TSV cell has a line break, and a tab where the rows around it would have one."""
    if not cells:
        return False
    *others, last = cells
    return "\t" in last.partition("\n")[2] or any("\n" in cell and "\t" in cell for cell in others)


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
    body = (f"{line}\n" for line in itertools.chain(head[header.last_line :], lines))
    reader = csv.reader(body, strict=True, **header.dialect)
    tabbed = header.dialect["delimiter"] == "\t"
    while True:
        place = f"{path}, line {header.last_line + reader.line_num + 1}"
        # A stray quote swallows the rows after it, so it is more than one bad record.
        try:
            if (cells := next(reader, None)) is None:
                return
            if tabbed and _holds_rows(cells):
                raise csv.Error("a quoted cell holds what look like more rows")
        except csv.Error as error:
            raise _stray_quote(place, error, kind) from None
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


def _decoded(value: object, encoding: str | None) -> object:
    """Older Parquet writers do not mark their strings."""
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeError):
            return value.decode(encoding or "utf-8")
    return value


def read_parquet(path: Path, wanted: Sequence[str], encoding: str | None) -> Iterator[Record]:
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
                    record = {
                        name: _decoded(row[column], encoding) for name, column in columns.items()
                    }
                    yield f"{path}, row {next(numbers)}", record
    except InvalidInputError:
        raise
    except (OSError, ValueError, OverflowError, pa.ArrowException) as error:  # Or a date too fine.
        cause = getattr(error, "strerror", None) or error
        raise InvalidInputError(f"cannot read {path} as Parquet: {cause}") from None
