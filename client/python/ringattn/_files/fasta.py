"""Reads the sequences of a FASTA file, a record at a time."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._errors import InvalidInputError
from .tables import Record
from .text import read_lines

_NOT_A_RESIDUE = re.compile(r"[^A-Za-z*.-]")  # Beside the letters, a stop and the two gaps.
_HEADER_AND_RESIDUES = re.compile(r"(\s*+[;#].*+)*+\s*>.*\n\s*[A-Za-z*.-]+ *(\n|$)")


def _lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Without blank lines and comments."""
    lines = (line.strip() for line in read_lines(path, encoding))
    return (line for line in lines if line and not line.startswith((";", "#")))


def starts_as_fasta(path: Path, encoding: str | None) -> bool:
    return next(_lines(path, encoding), "").startswith(">")


def looks_like_fasta(text: str) -> bool:
    """A quoted mail may too, so this is only a cause to warn."""
    return _HEADER_AND_RESIDUES.match(text) is not None


def _record(place: str, title: str, sequence: str) -> object:
    if not title:
        return InvalidInputError(f"{place} has no name after its '>'")
    if not sequence:
        return InvalidInputError(f"{place} has no sequence")
    if stray := _NOT_A_RESIDUE.search(sequence):
        return InvalidInputError(
            f"{place}: position {stray.start() + 1} is {stray[0]!r}, and not a base or a residue"
        )
    # Lower case only marks repeats, and models' vocabularies are in upper case.
    return {"text": sequence.upper(), "name": title.split()[0], "description": title}


def read_fasta(path: Path, encoding: str | None) -> Iterator[Record]:
    from Bio.SeqIO import FastaIO

    lines = _lines(path, encoding)
    if (first := next(lines, None)) is None:
        return
    if not first.startswith(">"):  # The parser would pass over it.
        raise InvalidInputError(f"{path} is not FASTA: it starts with {first[:20]!r}, and not '>'")
    parse: Any = FastaIO.SimpleFastaParser
    for number, (title, sequence) in enumerate(parse(itertools.chain([first], lines)), 1):
        place = f"{path}, record {number}"
        yield place, _record(place, title.strip(), sequence.replace("\t", ""))
