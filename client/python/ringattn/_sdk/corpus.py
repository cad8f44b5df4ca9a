"""An Encode of any number of inputs, whose token ids and sizes wait in temporary files."""

import contextlib
import hashlib
import json
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from typing import Self

import numpy as np
from numpy.typing import NDArray

from .._errors import Error, InvalidInputError
from .._files.corpus import OnBad
from .._files.progress import Sizes, read_sizes
from .._types import EncodeOptions, EncodeResult, Item, OnProgress, OnRows, Report, Stage
from .callbacks import UnwrapErrors
from .client import Client
from .encode import EncodeJob, groups, merge_reports
from .retry import Retry

# Of the part of a corpus that is in memory at one time.
_PART_INPUTS = 1 << 16
_PART_TOKENS = 1 << 22


class CorpusJob:
    """Every input is tokenised and checked first, so that no bad one is found after hours."""

    def __init__(self, client: Client, options: EncodeOptions, on_bad: OnBad | None = None) -> None:
        self._client, self._on_bad = client, on_bad
        self._tokenizer = client._current_tokenizer(Retry(client._channel, options.get("timeout")))
        self._options = self._tokenizer.tokenize_prefix(options)
        self._part = self._new_part()
        if on_bad is not None:  # A bad option is no input's fault.
            self._tokenizer.check_prompt(self._options, paired=False)
        self.model, self.width = self._tokenizer.model, self._part.width
        self.inputs = self.sequences = self.tokens = self.rows = self.cuts = 0
        """`inputs` counts the skipped ones too."""
        self.first_cut = ""
        self.has_integer_ids = True
        self.token_ids: list[list[int]] = []
        self.token_offsets: list[list[tuple[int, int]] | None] = []
        self._digest = hashlib.sha256()
        self._part_count = 0
        with contextlib.ExitStack() as stack:
            self._parts, self._sizes, self._ids = (
                stack.enter_context(tempfile.TemporaryFile()) for _ in range(3)
            )
            self._files = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._files.close()

    @property
    def digest(self) -> str:
        """Of the inputs' ids, contents and spans."""
        return self._digest.hexdigest()

    def prepare(self, items: Iterator[Item], finished: Iterable[Sizes] = ()) -> None:
        """The leading inputs that are `finished` are counted, but not tokenised or sent."""
        for sizes, item in zip(finished, items, strict=False):
            if sizes.tokens:
                self._count(item, sizes)
            else:
                self._add([item])  # To tell again why it is skipped.
        self._first_row, self._first_token = self.rows, self.tokens
        for group in groups(items, self._options.get("prompt")):
            self._add(group)
            if len(self._part.lengths) >= _PART_INPUTS or self._part.tokens >= _PART_TOKENS:
                self._put_part_aside()
        self._put_part_aside()

    def run(self, on_rows: OnRows, on_progress: OnProgress) -> Report:
        retry, reports = Retry(self._client._channel, self._options.get("timeout")), []
        first_row, first_token = self._first_row, self._first_token

        def place(first: int, rows: NDArray[np.float32]) -> None:
            on_rows(first_row + first, rows)

        def show(stage: Stage, done: int, total: int) -> None:
            on_progress(stage, first_token + done, self.tokens)

        self._parts.seek(0)
        for _ in range(self._part_count):
            part: EncodeJob = pickle.load(self._parts)
            part.on_progress = show
            try:
                with UnwrapErrors():
                    reports.append(self._client._run(part, place, retry).report)
            except InvalidInputError:
                if self._tokenizer.serves(self._client._get_model(retry)):
                    raise
                raise Error(
                    "the service changed its model during the run, and one result cannot hold "
                    "rows of two. Start again, or bring back the model that the run began with."
                ) from None
            first_row, first_token = first_row + part.rows, first_token + part.tokens
        return merge_reports(reports)

    def sizes(self) -> Iterator[Sizes]:
        self._sizes.seek(0)
        return read_sizes(self._sizes)

    def lengths(self) -> Iterator[int]:
        return (sizes.tokens for sizes in self.sizes() if sizes.tokens)

    def row_ids(self) -> Iterator[int | str]:
        """The id of each row's input, or for log-probabilities each input's once."""
        self._ids.seek(0)
        while lines := self._ids.readlines(1 << 16):
            yield from json.loads(b"[%b]" % b",".join(lines))

    def result(self, report: Report) -> EncodeResult:
        """Without values. Its size grows with the corpus."""
        encoded = enumerate(sizes for sizes in self.sizes() if sizes.tokens)
        return EncodeResult(
            values=np.empty((0, self.width), np.float32),
            truncated={index: each.uncut for index, each in encoded if each.uncut > each.tokens},
            input_lengths=list(self.lengths()),
            report=report,
            token_ids=self.token_ids or None,
            token_offsets=self.token_offsets or None,
        )

    def _new_part(self) -> EncodeJob:
        return EncodeJob(self._tokenizer, (), self._options)

    def _put_part_aside(self) -> None:
        part, self._part = self._part, self._new_part()
        if part.lengths:
            self.token_ids += part.token_ids
            self.token_offsets += part.token_offsets
            pickle.dump(part, self._parts)
            self._part_count += 1

    def _add(self, group: list[Item]) -> None:
        part, first = self._part, len(self._part.lengths)
        try:
            part.add(self._tokenizer, group)
        except InvalidInputError as error:
            if self._on_bad is None:
                raise
            if len(group) == 1:
                self._on_bad(error)
                self._count(group[0], Sizes())
            else:
                for item in group:
                    self._add([item])
            return
        for index, item in enumerate(group, first):
            tokens = part.lengths[index]
            uncut = part.truncated.get(index, tokens)
            self._count(item, Sizes(tokens, uncut, part.row_counts[index]))

    def _count(self, item: Item, sizes: Sizes) -> None:
        self._digest.update(ascii((item.id, item.content, item.spans)).encode())
        self._sizes.write(sizes.pack())
        self.inputs += 1
        if not sizes.tokens:
            return
        copies = 1 if self._options.get("pooling") == "logprobs" else sizes.rows
        self._ids.write(f"{json.dumps(item.id)}\n".encode() * copies)
        self.sequences += 1
        self.tokens += sizes.tokens
        self.rows += sizes.rows
        self.has_integer_ids &= isinstance(item.id, int) and -(2**63) <= item.id < 2**63
        if sizes.uncut > sizes.tokens:
            self.cuts += 1
            self.first_cut = self.first_cut or (
                f"The first is {item.label}: {sizes.uncut} tokens to {sizes.tokens}."
            )
