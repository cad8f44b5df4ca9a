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

_BLOCK_BYTES = 1 << 15
# With more code pages to choose from, short Windows-1252 files are taken for those.
_ENCODINGS = [
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    "cp1252",
]
# Windows-1251 is a candidate only with a word of four letters. "Çà" and "äöü" would pass for fewer.
_CYRILLIC_WORD = re.compile(rb"(?<![A-Za-z\xc0-\xff])[\xc0-\xff]{4,}(?![A-Za-z\xc0-\xff])")
_REMEDY = "Save it as UTF-8, or name its encoding with `ringattn encode --encoding`."

_LINE_END = re.compile(r"\r{0,3}\n|\r")  # On Windows, each text-mode write of CR LF adds a CR.
_DOCUMENT = re.compile(r"%PDF-\d\.\d$|\{\\rtf1\\")


@contextlib.contextmanager
def _open(path: Path) -> Iterator[io.BufferedReader]:
    """Unpacks gzip. "-" is standard input."""
    try:
        with open(0 if str(path) == "-" else path, "rb", closefd=str(path) != "-") as file:
            if file.peek(2).startswith(b"\x1f\x8b"):
                with gzip.open(file) as unpacked:
                    yield io.BufferedReader(cast(io.RawIOBase, unpacked))
            elif file.peek(5).startswith(b"PAR1\x15"):
                remedy = "Give it as --corpus FILE, with --corpus-format parquet."
                raise InvalidInputError(f"{path} is Parquet, not plain text. {remedy}")
            else:
                yield file
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidInputError(f"cannot read {path}: {cause}") from None


def _detect(path: Path, sample: bytes) -> str:
    import chardet

    candidates = _ENCODINGS + ["cp1251"] * bool(_CYRILLIC_WORD.search(sample))
    encoding = chardet.detect(
        sample, include_encodings=candidates, no_match_encoding=None, compat_names=False
    )["encoding"]
    if encoding is None:
        raise InvalidInputError(f"{path} is not plain text in a known encoding. {_REMEDY}")
    if not encoding.startswith("utf"):
        if not sample.decode(errors="ignore").isascii():  # A code page would garble that part.
            raise InvalidInputError(f"{path} is only in part valid UTF-8. {_REMEDY}")
        _log.warning("%s is not UTF-8, so it was read as %s. See --encoding.", path, encoding)
    return encoding


def check_encoding(name: str) -> None:
    try:
        "".encode(name)  # Refuses "hex" and the like too.
    except LookupError:
        raise InvalidInputError(f"unknown encoding {name!r}") from None


def _decode(path: Path, file: io.BufferedReader, encoding: str | None) -> Iterator[str]:
    """The text, a block at a time. The first block that is more than ASCII tells its encoding."""
    line, block = 1, file.read(_BLOCK_BYTES)
    while not encoding and block and block.isascii() and 0 not in block:
        yield block.decode()
        line, block = line + block.count(b"\n"), file.read(_BLOCK_BYTES)
    if not block:
        return
    block += file.read(_BLOCK_BYTES)  # Its only telling character may lie across its end.
    encoding = encoding or _detect(path, block)
    check_encoding(encoding)
    try:
        decoder = codecs.getincrementaldecoder(encoding)()
        while block:
            yield (text := decoder.decode(block))
            line, block = line + text.count("\n"), file.read(_BLOCK_BYTES)
        yield decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        line += error.object[: error.start].decode(error.encoding, "ignore").count("\n")
        fault = f"byte 0x{error.object[error.start]:02x} is not valid {encoding.upper()}"
        raise InvalidInputError(f"{path}, line {line}: {fault}. {_REMEDY}") from None


def _split(blocks: Iterable[str]) -> Iterator[str]:
    pieces: list[str] = []  # Of a line, which may go on in the next block.
    returns = ""  # So may its end.
    for block in blocks:
        text = returns + block
        whole = text.rstrip("\r")
        returns = text[len(whole) :]
        *ended, rest = _LINE_END.split(whole) if "\r" in whole else whole.split("\n")
        if ended:
            ended[0], pieces = "".join([*pieces, ended[0]]), []
            yield from ended
        pieces.append(rest)
    yield "".join(pieces)


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Each line without its end, one at a time."""
    with _open(path) as file:
        for number, line in enumerate(_split(_decode(path, file, encoding))):
            if number == 0 and _DOCUMENT.match(line):
                raise InvalidInputError(f"{path} is a PDF or RTF document, not plain text")
            if "\0" in line:
                raise InvalidInputError(f"{path} holds zero bytes, so it is not plain text")
            # Files joined with `cat` keep a mark at each seam. DOS tools end a file with Ctrl-Z.
            yield line.lstrip("\ufeff").rstrip("\x1a")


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


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)


def parse_json(text: str, source: object, first_line: int = 1) -> object:
    try:
        return _DECODER.decode(text)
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
