"""The Encode call, without its transport: token ids go up, and rows come down in any order."""

import dataclasses
import functools
import inspect
import itertools
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from google.protobuf.wrappers_pb2 import UInt64Value
from numpy.typing import NDArray

from .._errors import Error, InvalidInputError, unknown_name
from .._types import EncodeOptions, EncodeResult, Input, Item, OnRows, Pair, Report, Timings
from ..v1 import ringattn_pb2 as pb
from .callbacks import wrap_errors
from .messages import build, from_report, to_enum, to_execution
from .retry import Retry
from .tokenizer import Prepared, Tokenizer

# Of one request. They are well within the service's limits, and keep its ranks busy for seconds.
_CALL_VECTORS = 1 << 18
_CALL_TOKENS = 1 << 23
# Of one turn of the tokenizer, which takes a hundred times its input's size in memory.
_GROUP_ITEMS = 1 << 12
_GROUP_SIZE = 1 << 20
# Of a varint of four bytes.
_HIGHER_BITS = [np.uint32(bits) for bits in (0x0FFFFF80, 0x1FFF8000, 0x3F800000)]
_CONTINUATION_BITS = np.uint32(0x00808080)

TOKEN_ROWS = (pb.POOLING_NONE, pb.POOLING_LOGPROBS)
"""The poolings that give a row for each token."""


def to_items(inputs: str | Pair | Iterable[Input], options: EncodeOptions) -> list[Item]:
    """Checks the arguments of `encode`."""
    for name in options.keys() - EncodeOptions.__optional_keys__:
        raise unknown_name("argument", name, sorted(EncodeOptions.__optional_keys__))
    if isinstance(truncate := options.get("truncate"), str):
        raise InvalidInputError(f"truncate is the text {truncate!r:.80}, not True or False")
    if isinstance(inputs, Mapping):
        raise InvalidInputError("inputs is a mapping, not a text or a list of texts or token ids")
    contents = [inputs] if isinstance(inputs, str | Pair) else list(inputs)
    if not contents:
        raise InvalidInputError("there are no sequences to encode")
    labels, spans = options.get("labels"), options.get("spans")
    for name, values in ("labels", labels), ("spans", spans):
        if values is not None and len(values) != len(contents):
            raise InvalidInputError(
                f"{name} has {len(values)} entries, but needs one for each input: {len(contents)}"
            )
    return [
        Item(
            f"input {index}" if labels is None else labels[index],
            content,
            None if spans is None else spans[index],
        )
        for index, content in enumerate(contents)
    ]


def _size(content: Input) -> int:
    if isinstance(content, Pair):
        return _size(content.first) + _size(content.second)
    return len(content) if isinstance(content, (str, list)) else 1


def groups(items: Iterable[Item], prompt: str | None) -> Iterator[list[Item]]:
    group, size, added = [], 0, _size(prompt or "")
    for item in items:
        group.append(item)
        size += _size(item.content) + added
        if len(group) == _GROUP_ITEMS or size >= _GROUP_SIZE:
            yield group
            group, size = [], 0
    if group:
        yield group


@functools.lru_cache(1 << 12)
def _field_header(size: int) -> bytes:
    """Of `ids` and of `sequences`, which are both field 1, for a `size` above 0."""
    return b"\n" + UInt64Value(value=size).SerializeToString()[1:]


def serialize_sequences(group: Sequence[Prepared]) -> Iterator[bytes]:
    """For each sequence, an EncodeRequest with that one alone.

    protobuf takes 4 ms over a full batch's ids, one by one. So NumPy spreads each into a varint of
    four bytes, which holds any id of a model.
    """
    varints = np.concatenate([prepared.ids for prepared in group], dtype="<u4")
    moved = np.empty_like(varints)
    for higher_bits in _HIGHER_BITS:
        varints += np.bitwise_and(varints, higher_bits, out=moved)
    varints |= _CONTINUATION_BITS
    data, end = varints.data.cast("B"), 0
    for prepared in group:
        ids = data[end : (end := end + prepared.ids.nbytes)]
        header, rest = _field_header(len(ids)), b""
        if prepared.spans or prepared.token_types:
            spans = [pb.Span(begin=begin, end=stop) for begin, stop in prepared.spans]
            rest = pb.Sequence(spans=spans, token_types=prepared.token_types).SerializeToString()
        yield b"".join((_field_header(len(header) + len(ids) + len(rest)), header, ids, rest))


def _width(model: pb.Model, pooling: str) -> int:
    if pooling == "logprobs":
        if obstacle := model.logprobs_obstacle:
            raise InvalidInputError(f"{model.name} gives no log-probabilities: {obstacle}")
        return 1
    if pooling not in ("logits", "scores"):
        return model.embedding_width if pooling == "auto" else model.width
    if not model.labels:
        raise InvalidInputError(f"{model.name} gives no scores: it is no reranker or classifier")
    return len(model.labels)


def _check_layers(model: pb.Model, layers: Sequence[int], pooling: str) -> None:
    if layers and pooling in ("logits", "scores", "logprobs"):
        raise InvalidInputError(f"pooling {pooling} takes no layers: a head reads only the last")
    for index, layer in enumerate(layers):
        if not -model.layers - 1 <= layer <= model.layers:
            raise InvalidInputError(
                f"there is no layer {layer}: the hidden states of {model.name} are from 0 to "
                f"{model.layers}, or from {-model.layers - 1} to -1"
            )
        if layer in layers[:index]:
            raise InvalidInputError(f"layer {layer} is given twice")


def merge_reports(reports: Sequence[Report]) -> Report:
    """The widest call speaks for all, as the widest batch does within a call."""
    if len(reports) == 1:
        return reports[0]
    timings = [dataclasses.asdict(report.timings) for report in reports]
    notes = [note for report in reports for note in report.notes]
    mixed = len({report.precision for report in reports}) > 1  # The ranks changed between them.
    if mixed:
        notes.append("precision: some batches were exact")
    return dataclasses.replace(
        max(reports, key=lambda report: report.cp_size),
        ranks=list(dict.fromkeys(rank for report in reports for rank in report.ranks)),
        precision="sage" if mixed else reports[0].precision,
        notes=list(dict.fromkeys(notes)),
        prefix="computed" if any(r.prefix == "computed" for r in reports) else reports[0].prefix,
        timings=Timings(**{name: sum(each[name] for each in timings) for name in timings[0]}),
    )


class EncodeJob:
    """Tokenises and checks every input first, so that no bad one is found after hours of work.

    Inputs that are too many for one request take several.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        items: Iterable[Item],
        options: EncodeOptions,
    ) -> None:
        start = time.monotonic()
        options = tokenizer.tokenize_prefix(options)
        pooling, dimensions = options.get("pooling", "auto"), options.get("dimensions")
        execution = options.get("execution")
        self._settings = build(
            pb.EncodeRequest,
            pooling=to_enum(pb.Pooling, pooling),
            dimensions=dimensions,
            layers=options.get("layers"),
            prefix_ids=options.get("prefix"),
            execution=execution and to_execution(execution),
            model_fingerprint=tokenizer.model.fingerprint,
        )
        newer = {"layers": self._settings.layers, "prefix": self._settings.prefix_ids}
        self._newer_settings = {name for name, values in newer.items() if values}
        if not tokenizer.model.fingerprint:
            self._refuse_newer_settings()
        self.width = _width(tokenizer.model, pooling)
        if dimensions is not None:
            if not 1 <= dimensions <= self.width:
                raise InvalidInputError(
                    f"dimensions is {dimensions}, and must be from 1 to {self.width}"
                )
            self.width = dimensions
        self._layers = list(self._settings.layers)
        _check_layers(tokenizer.model, self._layers, pooling)
        self._states = len(self._layers) or 1
        self.width *= self._states
        self.lengths: list[int] = []
        self.truncated: dict[int, int] = {}
        self.has_given_rows = False  # From then on, another model's must not follow.
        self.token_ids: list[list[int]] = []
        self.token_offsets: list[list[tuple[int, int]] | None] = []
        self.on_progress = options.get("on_progress")
        self._options = options
        self.row_counts: list[int] = []
        self._requests: list[bytes] = []  # For each sequence. End to end, they are read as one.
        self._call_starts = [0]
        self._call_tokens = self._call_vectors = 0  # Of the last call.
        self.rows = self.tokens = 0
        self._values = np.empty((0, self.width), np.float32)
        self._reports: list[Report] = []
        for group in groups(items, options.get("prompt")):
            self.add(tokenizer, group)
        self.tokenizing_seconds = time.monotonic() - start

    def add(self, tokenizer: Tokenizer, group: Sequence[Item]) -> None:
        """Takes all of the group, or none."""
        ready = list(tokenizer.prepare(group, self._options))
        self._requests += serialize_sequences(ready)
        if any(isinstance(item.content, Pair) for item in group):
            self._newer_settings.add("pairs of texts")
        by_token = self._settings.pooling in TOKEN_ROWS
        for prepared in ready:
            tokens, vectors = len(prepared.ids), max(len(prepared.spans), 1)
            if self._options.get("return_tokens"):
                self.token_ids.append(prepared.ids.tolist())
                self.token_offsets.append(prepared.offsets)
            if prepared.uncut > tokens:
                self.truncated[len(self.lengths)] = prepared.uncut
            self._call_tokens += tokens
            self._call_vectors += vectors
            is_full = (
                self._call_tokens > _CALL_TOKENS
                or self._call_vectors * self._states > _CALL_VECTORS
            )
            if is_full and self.lengths:
                self._call_starts.append(len(self.lengths))
                self._call_tokens, self._call_vectors = tokens, vectors
            self.lengths.append(tokens)
            self.row_counts.append(tokens if by_token else vectors)
            self.rows += self.row_counts[-1]
            self.tokens += tokens

    def calls(
        self, on_rows: OnRows | None, retry: Retry | None = None
    ) -> Iterator[tuple[bytes, float | None]]:
        """Each request's bytes and timeout.

        Before the next, `accept` must get all its replies, or `recover` the error that ended them.
        """
        if inspect.iscoroutinefunction(on_rows):
            raise InvalidInputError("on_rows is an async function, but is called without await")
        if on_rows is None:
            self._values = np.empty((self.rows, self.width), np.float32)
        self._on_rows, self._retry = on_rows and wrap_errors(on_rows), retry
        self._first_row = self._first_token = self._tokens_shown = 0
        calls = itertools.pairwise([*self._call_starts, len(self.lengths)])
        for number, (first, end) in enumerate(calls, 1):
            self._filled = bytearray(sum(self.row_counts[first:end]))  # 1 for each row that came.
            while True:
                self._is_interrupted = False
                request = b"".join([*self._requests[first:end], self._settings.SerializeToString()])
                yield request, retry.begin() if retry else self._options.get("timeout")
                if not self._is_interrupted or len(self._reports) == number:
                    break
                first = self._drop_finished(first, end - 1)  # One stays, to bring a report.
            if len(self._reports) != number or 0 in self._filled:
                raise Error("the service ended the call before the result was whole")
            self._first_row += len(self._filled)
            self._first_token += sum(self.lengths[first:end])
            self._show_progress(0)

    def recover(self, error: Error) -> float:
        """How long to wait before the next request. It raises `error` if there is to be none."""
        if self._retry is None:
            raise error
        self._is_interrupted = True
        return self._retry.delay(error)

    def _drop_finished(self, first: int, last: int) -> int:
        """Passes the leading sequences that have all their rows, and returns the next."""
        while first < last and 0 not in self._filled[: (rows := self.row_counts[first])]:
            del self._filled[:rows]
            self._first_row += rows
            self._first_token += self.lengths[first]
            first += 1
        return first

    def accept(self, reply: pb.EncodeResponse) -> None:
        match reply.WhichOneof("kind"):
            case "embeddings":
                block = reply.embeddings
                self._place(block.first_vector, block.width, np.asarray(block.values, np.float32))
            case "hidden":
                hidden = reply.hidden
                self._place(hidden.first_token, hidden.width, np.frombuffer(hidden.data, "<f4"))
            case "progress":
                self._show_progress(reply.progress.done)
            case "report":
                if not reply.report.weights:
                    self._refuse_newer_settings()
                self._reports.append(from_report(reply.report))

    def result(self) -> EncodeResult:
        return EncodeResult(
            values=self._values,
            input_lengths=self.lengths,
            truncated=self.truncated,
            report=merge_reports(self._reports),
            token_ids=self.token_ids or None,
            token_offsets=self.token_offsets or None,
            layers=dict(zip(self._layers, np.hsplit(self._values, self._states), strict=True))
            if self._layers
            else {},
        )

    def _refuse_newer_settings(self) -> None:
        """For a service of release 0.1.0, which would ignore them."""
        if names := " or ".join(sorted(self._newer_settings)):
            raise Error(f"the service is of a release that takes no {names}")

    def _show_progress(self, tokens: int) -> None:
        if on_progress := self.on_progress:
            self._tokens_shown = max(self._tokens_shown, self._first_token + tokens)
            wrap_errors(on_progress)("compute", self._tokens_shown, self.tokens)

    def _place(self, first: int, width: int, flat: NDArray[np.float32]) -> None:
        count, rest = divmod(len(flat), self.width)
        if width != self.width or rest or not 0 <= first <= len(self._filled) - count:
            raise Error(f"the service sent rows outside the result, from row {first}")
        # A part of a job that is run again sends its rows again.
        filled = self._filled[first : first + count] + b"\1"
        self._filled[first : first + count] = b"\1" * count
        rows, end = flat.reshape(count, width), 0
        first += self._first_row
        while (begin := filled.find(0, end)) >= 0:
            end = filled.index(1, begin)
            if self._retry:
                self._retry.advance()
            if self._on_rows is None:
                self._values[first + begin : first + end] = rows[begin:end]
            else:
                self.has_given_rows = True
                self._on_rows(first + begin, rows[begin:end])
