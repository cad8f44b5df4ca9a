"""The inputs of `ringattn encode` and `ringattn rerank`, on their way to the tokenizer."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from .._files.text import read_text
from .._types import Item, OnProgress
from . import console

if TYPE_CHECKING:
    from .._sdk.encode import EncodeJob


def read_texts(files: list[Path], texts: list[str], encoding: str | None) -> Iterator[Item]:
    for path in files:
        if {".jsonl", ".ndjson"} & set(path.suffixes):
            console.log.warning("%s is read as one text. For a text a line, give --jsonl", path)
        if not (text := read_text(path, encoding)):
            console.log.warning("%s is empty", path)
        yield Item(str(path), text)
    for number, text in enumerate(texts, 1):
        yield Item(f"--text number {number}", text)


def counting(items: Iterable[Item], on_progress: OnProgress) -> Iterator[Item]:
    for count, item in enumerate(items, 1):
        if count % 1000 == 0:
            on_progress("read", count, 0)
        yield item


def warn_of_cuts(job: "EncodeJob") -> None:
    if job.truncated:
        count = console.counted(len(job.truncated), "input")
        console.log.warning("cut %s at the model's limit. %s", count, job.first_cut)
