"""Reads text and JSON, however an editor or a shell saved them."""

import codecs
import contextlib
import gzip
import io
import json
import logging
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import cast

from .._errors import InvalidInputError

_log = logging.getLogger("ringattn")

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
]

# As "surrogateescape", but for any byte: UTF-16's faults can lie in bytes below 0x80.
_ESCAPE = "ringattn.escape"
_ESCAPED = re.compile("[\udc00-\udcff]")


def _escape(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return "".join(chr(0xDC00 + byte) for byte in error.object[error.start : error.end]), error.end


codecs.register_error(_ESCAPE, _escape)


def _detect(data: bytes) -> str | None:
    """The encoding that a byte-order mark, or UTF-16's pattern of zero bytes, gives away."""
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    head = data[:4096]
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 20, 8 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _bad_byte(path: Path, line: int, byte: int, encoding: str) -> InvalidInputError:
    return InvalidInputError(
        f"{path}, line {line}: byte 0x{byte:02x} is not valid {encoding.upper()}. "
        "Save the file as UTF-8 text."
    )


def _repair(path: Path, lines: Iterable[str], encoding: str | None) -> Iterator[str]:
    """Reads escaped bytes as Windows-1252, if no encoding is known and nothing suggests UTF-8."""
    windows: tuple[int, int] | None = None  # The first line and byte that were read so.
    may_guess = encoding is None
    for number, line in enumerate(lines, 1):
        if not line.isascii():
            plain, escapes = _ESCAPED.subn("", line)
            # A file with some valid UTF-8 beyond ASCII is damaged UTF-8, not a Windows file.
            may_guess &= plain.isascii()
            if escapes:
                here = number, ord(_ESCAPED.findall(line)[0]) & 0xFF
                if may_guess:
                    line = line.encode(errors="surrogateescape").decode("cp1252", "replace")
                    may_guess = "\ufffd" not in line
                if may_guess and windows is None:
                    _log.warning("%s is not UTF-8, so it was read as Windows-1252", path)
                windows = windows or here
            if windows and not may_guess:
                raise _bad_byte(path, *windows, encoding or "utf-8")
        yield line


@contextlib.contextmanager
def _open(path: Path) -> Iterator[io.BufferedReader]:
    """Unpacks gzip. "-" is standard input."""
    try:
        with open(0 if str(path) == "-" else path, "rb", closefd=str(path) != "-") as file:
            if file.peek(2).startswith(b"\x1f\x8b"):
                with gzip.open(file) as unpacked:
                    yield io.BufferedReader(cast(io.RawIOBase, unpacked))
            else:
                yield file
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidInputError(f"cannot read {path}: {cause}") from None


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Each line without its end, one at a time."""
    with _open(path) as file:
        head = file.peek(4096)
        if head.startswith((b"%PDF-", b"PK\x03\x04", b"{\\rtf", b"PAR1\x15", b"\x28\xb5\x2f\xfd")):
            raise InvalidInputError(f"{path} is a document or an archive, not plain text")
        encoding = encoding or _detect(head)
        try:
            text = io.TextIOWrapper(file, encoding or "utf-8", _ESCAPE, newline="")
        except LookupError:
            raise InvalidInputError(f"unknown encoding {encoding!r}") from None
        for line in _repair(path, _split(text), encoding):
            if "\0" in line:
                raise InvalidInputError(f"{path} holds zero bytes, so it is not plain text")
            # Files joined with `cat` keep a mark at each seam. DOS tools end a file with Ctrl-Z.
            yield line.lstrip("\ufeff").rstrip("\x1a")


def _split(text: Iterable[str]) -> Iterator[str]:
    """Takes CR CR LF, which a text-mode write of CR LF leaves on Windows, for one line's end."""
    blank = 0  # Lines that are a bare CR, and may yet turn out to be part of such an end.
    after_return = False
    for line in text:
        if after_return and line == "\r":
            blank += 1
            continue
        if not (after_return and line == "\r\n"):
            yield from [""] * blank
            yield line.rstrip("\r\n")
        blank, after_return = 0, line.endswith("\r")


def read_text(path: Path, encoding: str | None = None) -> str:
    """The text, with "\\n" between lines and none after the last."""
    return "\n".join(read_lines(path, encoding)).rstrip("\n")


def _unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields: dict[str, object] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"{name!r} appears twice")
        fields[name] = value
    return fields


def parse_json(text: str, source: object, first_line: int = 1) -> object:
    try:
        return json.loads(text, object_pairs_hook=_unique_keys)
    except json.JSONDecodeError as error:
        place = f"line {first_line + error.lineno - 1}, column {error.colno}"
        rest = text[error.pos :].partition("\n")[0]
        found = f"found {rest[:20]!r}" if rest else "found nothing"
        raise InvalidInputError(
            f"{source}, {place}: not valid JSON: {error.msg}, {found}"
        ) from None
    except (ValueError, RecursionError) as error:
        place = "" if "\n" in text else f", line {first_line}"
        raise InvalidInputError(f"{source}{place}: not valid JSON: {error}") from None


def read_json(path: Path) -> object:
    text = read_text(path)
    if not text.strip():
        raise InvalidInputError(f"{path} is empty")
    return parse_json(text, path)


def is_whole(value: object) -> bool:
    """Whether a JSON value is an integer. Some tools write 101 as 101.0."""
    return type(value) is int or (type(value) is float and value.is_integer())
