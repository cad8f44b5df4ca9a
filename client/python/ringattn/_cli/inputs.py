"""The inputs of `ringattn encode` and `ringattn rerank`, on their way to the tokenizer."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Unpack, cast

from typer import Argument, Option

from .._errors import InvalidInputError
from .._files.corpus import Format, OnBad, corpus_format, format_of, read_corpus, read_id_array
from .._files.fasta import looks_like_fasta, starts_as_fasta
from .._files.text import check_encoding, read_text
from .._types import EncodeOptions, Item, OnProgress
from . import console

if TYPE_CHECKING:
    from .._sdk.corpus import CorpusJob


@dataclasses.dataclass
class Texts:
    files: Annotated[
        list[Path] | None,
        Argument(metavar="[FILE]...", help="Text files, one input each. - is standard input."),
    ] = None
    texts: Annotated[
        list[str] | None, Option("--text", metavar="TEXT", help="One input. May be repeated.")
    ] = None
    corpora: Annotated[
        list[Path] | None,
        Option(
            "--corpus",
            "--jsonl",
            metavar="FILE",
            help="JSON Lines, Parquet, CSV, TSV or FASTA: an input a record. May be repeated.",
        ),
    ] = None
    corpus_format: Annotated[
        Format, Option(help="auto goes by the suffix, and takes any other file for JSON Lines.")
    ] = "auto"
    field: Annotated[
        list[str],
        Option(metavar="NAME", help="The field or column with the text. Several are joined."),
    ] = ("text",)  # type: ignore[assignment]
    id_field: Annotated[
        str | None, Option(metavar="NAME", help="The field or column that names each record.")
    ] = None
    encoding: Annotated[
        str | None,
        Option(metavar="NAME", help="Of the files and corpora. By default it is detected."),
    ] = None

    def __post_init__(self) -> None:
        if self.encoding is not None:
            check_encoding(self.encoding)  # A bad flag is no input's fault.

    @property
    def paths(self) -> list[Path]:
        return [*(self.files or ()), *(self.corpora or ())]

    @property
    def has_names(self) -> bool:
        """Whether inputs are known by their names, and not by their places."""
        corpora = (corpus_format(path, self.corpus_format) for path in self.corpora or ())
        return (
            self.id_field is not None
            or "fasta" in corpora
            or any(map(self._is_fasta, self.files or ()))
        )

    def _is_fasta(self, path: Path) -> bool:
        """A text in Persian may have the suffix .fa too. A pipe cannot be read twice."""
        with contextlib.suppress(InvalidInputError):  # Reading it will say why.
            return (
                format_of(path) == "fasta"
                and path.is_file()
                and starts_as_fasta(path, self.encoding)
            )
        return False

    def _read_whole(self, path: Path) -> str:
        if kind := format_of(path):
            console.log.warning(
                "%s is read as one text. For a text a record, give --corpus (or --jsonl)", path
            )
        text = read_text(path, self.encoding)
        if not text and kind == "fasta":
            raise InvalidInputError(f"{path} is empty")
        if not text:
            console.log.warning("%s is empty", path)
        if looks_like_fasta(text):
            console.log.warning(
                "%s looks like FASTA, but is read as one text, with its headers. Save it as a "
                ".fa file, or give it as --corpus with --corpus-format fasta",
                path,
            )
        return text

    def read(self, spans_field: str | None = None, on_bad: OnBad | None = None) -> Iterator[Item]:
        """The files, each --text, and then the corpora's records."""
        given = {
            "--field": list(self.field) != ["text"],
            "--id-field": self.id_field is not None,
            "--spans-field": spans_field is not None,
            "--corpus-format": self.corpus_format != "auto",
        }
        for flag in given:
            if given[flag] and not self.corpora:
                raise InvalidInputError(f"{flag} needs --corpus or --jsonl")
        for path in self.files or ():
            if self._is_fasta(path):
                yield from read_corpus(path, "text", None, self.encoding, on_bad=on_bad)
                continue
            try:
                text = self._read_whole(path)
            except InvalidInputError as error:
                if on_bad is None:
                    raise
                on_bad(error)
                continue
            yield Item(str(path), text)
        for number, text in enumerate(self.texts or (), 1):
            yield Item(f"--text number {number}", text)
        details: dict[str, Any] = {
            "id_field": self.id_field,
            "kind": self.corpus_format,
            "on_bad": on_bad,
        }
        for path in self.corpora or ():
            yield from read_corpus(path, self.field, spans_field, self.encoding, **details)


@dataclasses.dataclass
class Prefix:
    prefix: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="A text that each input follows. It is computed only once."),
    ] = None
    prefix_ids: Annotated[
        list[Path] | None,
        Option(metavar="FILE.json", help="The same, as a JSON array of token ids."),
    ] = None

    @property
    def paths(self) -> list[Path]:
        return [*(self.prefix or ()), *(self.prefix_ids or ())]

    def read(self, encoding: str | None) -> str | list[int] | None:
        if len(self.paths) > 1:
            raise InvalidInputError("give --prefix or --prefix-ids, and only once")
        if not self.prefix:
            return read_id_array(self.prefix_ids[0]) if self.prefix_ids else None
        first, *others = itertools.islice(Texts(self.prefix, encoding=encoding).read(), 2)
        if others:
            raise InvalidInputError(f"{self.prefix[0]} has several records, and a prefix is one")
        return cast(str, first.content)


@dataclasses.dataclass
class Reading:
    truncate: Annotated[
        bool, Option("--truncate", help="Cut an input at the model's limit, and do not refuse it.")
    ] = False
    prompt: Annotated[str | None, Option(metavar="TEXT", help="Goes before each text.")] = None
    prompt_name: Annotated[
        str | None, Option(metavar="NAME", help="Use this one of the checkpoint's prompts.")
    ] = None

    def options(self, **more: Unpack[EncodeOptions]) -> EncodeOptions:
        return more | cast(EncodeOptions, vars(self))


class Skipped:
    """Lists the inputs that `--skip-bad` leaves out."""

    def __init__(self) -> None:
        self.causes: list[str] = []
        self.unread = 0

    def add(self, error: InvalidInputError) -> None:
        console.log.warning("skipped %s", error)
        self.causes.append(str(error))

    def add_unread(self, error: InvalidInputError) -> None:
        """For one that never became an item."""
        self.add(error)
        self.unread += 1


def with_ids(items: Iterable[Item], skipped: Skipped, by_name: bool) -> Iterator[Item]:
    """An input that has no id gets its name, or else its place among all the inputs."""
    for index, item in enumerate(items):
        if item.id is None:
            key = (
                item.label.encode(errors="replace").decode() if by_name else index + skipped.unread
            )
            item = Item(item.label, item.content, item.spans, key)
        yield item


def started(items: Iterator[Item]) -> Iterator[Item]:
    """Reads the first at once, so that most faults show before any rank starts."""
    return itertools.chain(list(itertools.islice(items, 1)), items)


def counting(items: Iterable[Item], on_progress: OnProgress) -> Iterator[Item]:
    for count, item in enumerate(items, 1):
        if count % 1000 == 0:
            on_progress("read", count, 0)
        yield item


def warn_of_cuts(job: "CorpusJob") -> None:
    if job.cuts:
        count = console.counted(job.cuts, "input")
        console.log.warning("cut %s at the model's limit. %s", count, job.first_cut)
