"""Turns text or token ids into sequences that a model takes, from GetModel's reply alone."""

import bisect
import contextlib
import copy
import dataclasses
import functools
import itertools
import operator
import threading
from collections.abc import Iterator, Mapping, Sequence, Set, Sized
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .._errors import InvalidInputError, unknown_name
from .._types import EncodeOptions, Item, Pair, Spans
from ..v1 import ringattn_pb2 as pb
from .text import SparseTextError, TextTokenizer, Tokens, as_array
from .tokenizer_files import has_vocabulary

_PROMPTS_OF_ANY_MODEL = {"query": "", "document": ""}

_TEXT_OR_PAIR = str, Pair
_NOT_IDS = bytes, bytearray, Set, Mapping  # Although they yield integers.

_NamedSpan = tuple[str, int, int]


class TooLongError(InvalidInputError):
    """Takes the fact and the remedy apart, so that the gateway can name a remedy of its own."""

    def __str__(self) -> str:
        return " ".join(self.args)


@dataclasses.dataclass
class Prepared:
    ids: NDArray[np.uint32]
    uncut: int
    """Its tokens before any truncation."""
    spans: Spans = ()
    """In tokens."""
    token_types: Sequence[int] = ()
    offsets: list[tuple[int, int]] | None = None
    """Of each token in its text, if they were asked for."""


def _checked_spans(item: Item) -> Iterator[_NamedSpan]:
    """Each span, after its name for errors."""
    if isinstance(item.content, Pair):
        raise InvalidInputError(f"{item.label} is a pair, which takes no spans")
    unit = "characters" if isinstance(item.content, str) else "tokens"
    if item.spans is not None and not isinstance(item.spans, Sized):
        raise InvalidInputError(f"{item.label}: spans is {item.spans!r:.40}, not a list of pairs")
    if item.spans is not None and len(item.spans) == 0:
        raise InvalidInputError(f"{item.label} has an empty list of spans")
    for span in () if item.spans is None else item.spans:
        try:
            begin, end = map(operator.index, span)
        except (TypeError, ValueError):
            raise InvalidInputError(
                f"{item.label}: span {span!r:.40} is not two integers"
            ) from None
        name = f"{item.label}: span [{begin}, {end})"
        if not 0 <= begin < end <= len(item.content):
            raise InvalidInputError(f"{name} is empty or outside its {len(item.content)} {unit}")
        yield name, begin, end


def _checked_text(text: str, label: str) -> str:
    if not isinstance(text, str):
        raise InvalidInputError(f"{label} is {text!r:.40}, not a text")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidInputError(f"{label}: character {error.start + 1} is not UTF-8") from None
    return text


def _texts(item: Item) -> list[str]:
    """None for token ids."""
    if isinstance(item.content, Pair):
        return [
            _checked_text(item.content.first, f"the first text of {item.label}"),
            _checked_text(item.content.second, item.label),
        ]
    return [_checked_text(item.content, item.label)] if isinstance(item.content, str) else []


def _is_pair(item: Item) -> bool:
    return isinstance(item.content, Pair)


def _not_ids(item: Item) -> InvalidInputError:
    what = "bytes" if isinstance(item.content, bytes) else f"{item.content!r:.40}"
    return InvalidInputError(f"{item.label} is {what}, not text or token ids")


def _is_integer(value: Any) -> bool:
    try:
        operator.index(value)
    except TypeError:
        return False
    return True


def _id_list(item: Item) -> list[int]:
    values: Any = item.content.tolist() if isinstance(item.content, np.ndarray) else item.content
    if isinstance(values, list):
        if values and isinstance(values[0], bool):  # A mask.
            raise _not_ids(item)
        return values
    with contextlib.suppress(TypeError):
        if not isinstance(values, _NOT_IDS):
            return list(map(operator.index, values))
    raise _not_ids(item)


def _start(item: Item, tokens: Tokens) -> int:
    if tokens.start is None:
        raise InvalidInputError(
            f"{item.label}: the model's template or a cut hides where its characters lie, "
            "so it has neither spans nor offsets"
        )
    return tokens.start


def _token_spans(item: Item, tokens: Tokens) -> Iterator[_NamedSpan]:
    """A token belongs to the span with its last character, so adjoining spans share none."""
    own = [index for index, added in enumerate(tokens.encoding.special_tokens_mask) if not added]
    offsets = tokens.encoding.offsets

    def tokens_up_to(character: int) -> int:
        end = _start(item, tokens) + character
        return bisect.bisect_right(own, end, key=lambda token: offsets[token][1])

    for name, begin, end in _checked_spans(item):
        first, last = tokens_up_to(begin), tokens_up_to(end) - 1
        if last < first:
            raise InvalidInputError(f"{name} holds no token: {_texts(item)[0][begin:end]!r:.40}")
        yield name, own[first], own[last] + 1


def _offsets(item: Item, tokens: Tokens) -> list[tuple[int, int]]:
    """A token that holds no character of the input gets (0, 0)."""
    starts, sizes = [_start(item, tokens), 0], [len(text) for text in _texts(item)]
    offsets = []
    for text, span in zip(tokens.encoding.sequence_ids, tokens.encoding.offsets, strict=True):
        begin, end = (0, 0) if text is None else (edge - starts[text] for edge in span)
        size = sizes[text or 0]
        offsets.append((max(begin, 0), min(end, size)) if end > 0 and begin < size else (0, 0))
    return offsets


class Tokenizer:
    def __init__(self, model: pb.Model) -> None:
        self._files = dict(model.tokenizer_files)
        if model.tokenizer_json:
            self._files["tokenizer.json"] = model.tokenizer_json.encode()
        self.model = pb.Model()
        self.model.CopyFrom(model)
        self.model.ClearField("tokenizer_json")
        self.model.ClearField("tokenizer_files")
        self._lock = threading.Lock()
        self._prefix_tokens = 0  # That each input follows.

    def serves(self, model: pb.Model) -> bool:
        """`model` is without its tokenizer."""
        return model == self.model

    def reversed(self) -> Self:
        """The same, but it cuts a long input at its other end."""
        other = copy.copy(self)
        vars(other)["_loaded"] = self.text.reversed()
        return other

    def tokenize_prefix(self, options: EncodeOptions) -> EncodeOptions:
        """The same options, with any prefix as checked ids."""
        prefix, limit = options.get("prefix"), self.model.max_tokens
        if prefix is None:
            return options
        if isinstance(prefix, Pair):
            raise InvalidInputError("the prefix is a pair, not a text or token ids")
        if isinstance(prefix, Sized) and not len(prefix):
            raise InvalidInputError("the prefix is empty")
        if isinstance(prefix, str):
            text = self._text_for(options)
            try:
                prefix = text.tokenize_prefix(_checked_text(prefix, "the prefix")).tolist()
            except SparseTextError as error:
                raise InvalidInputError(f"the prefix: {error}") from None
        if isinstance(prefix, Sized) and len(prefix) >= limit:
            raise InvalidInputError(
                f"the prefix has at least {len(prefix)} tokens, and the model's limit is {limit} "
                "for it and an input together. Shorten it, or raise the service's --max-tokens."
            )
        (prepared,) = self._prepare([Item("the prefix", prefix)], {})
        return {**options, "prefix": prepared.ids.tolist()}

    def prepare(self, items: Sequence[Item], options: EncodeOptions) -> Iterator[Prepared]:
        """Any prefix has been through `tokenize_prefix`."""
        for paired, group in itertools.groupby(items, _is_pair):
            self.check_prompt(options, paired)
            run = list(group)
            yield from self._suited_to(run, options)._prepare(run, options)

    def _suited_to(self, items: Sequence[Item], options: EncodeOptions) -> Self:
        """The items are all pairs, or none is."""
        prefix, paired = options.get("prefix"), _is_pair(items[0])
        if options.get("pooling") != "logprobs" and not prefix and not paired:
            return self
        if prefix and paired:
            raise InvalidInputError(f"{items[0].label} is a pair, which cannot follow a prefix")
        other = copy.copy(self)
        other._prefix_tokens = len(prefix or ())
        if has_vocabulary(self._files) and (options.get("truncate") or any(map(_texts, items))):
            text = self._text_for(options)
            text = text.for_pairs() if paired else text
            vars(other)["_loaded"] = text.after_prefix() if prefix else text
        return other

    def _text_for(self, options: EncodeOptions) -> TextTokenizer:
        """A language model scores a text as it is, without a template or a default prompt."""
        return self.text.without_template() if options.get("pooling") == "logprobs" else self.text

    def _prepare(self, items: Sequence[Item], options: EncodeOptions) -> Iterator[Prepared]:
        prompt = self.prompt(options)
        inputs = [texts for texts in map(_texts, items) if texts]
        offsets = options.get("return_tokens") or any(item.spans is not None for item in items)
        try:
            tokenized = iter(self.text.tokenize(inputs, prompt, offsets) if inputs else ())
        except SparseTextError as error:
            label = next(item.label for item in items if error.text in _texts(item))
            raise InvalidInputError(f"{label}: {error}") from None
        unpooled = 0  # The leading tokens that the checkpoint's pooling leaves out.
        if inputs and self.model.exclude_prompt and options.get("pooling") in (None, "auto"):
            unpooled = self.text.count_prompt(prompt)

        ids = self._ids([item for item in items if not isinstance(item.content, _TEXT_OR_PAIR)])
        for item in items:
            if not isinstance(item.content, _TEXT_OR_PAIR):
                yield self._from_ids(item, next(ids), options)
                continue
            prepared = self._from_text(item, next(tokenized), prompt, options)
            if unpooled and not prepared.spans:
                length = len(prepared.ids)
                prepared.spans = [(min(unpooled, length - 1), length)]
            yield prepared

    @property
    def text(self) -> TextTokenizer:
        with self._lock:  # Loading takes a while, so only one thread should.
            return self._loaded

    @functools.cached_property
    def _loaded(self) -> TextTokenizer:
        if not has_vocabulary(self._files):
            raise InvalidInputError(
                f"{self.model.name} has no tokenizer.json or other vocabulary, "
                "so it takes token ids and not text"
            )
        return TextTokenizer(self.model, self._files)

    def check_prompt(self, options: EncodeOptions, paired: bool) -> None:
        """One that fills the limit would have all inputs cut to the same tokens."""
        prompt, prefix = self.prompt(options), options.get("prefix") or ()
        is_asked_for = options.get("prompt") or options.get("prompt_name")
        if not (prompt and is_asked_for and has_vocabulary(self._files)):
            return
        text = self._text_for(options)
        text = text.for_pairs() if paired else text.after_prefix() if prefix else text
        room = self.model.max_tokens - len(prefix)
        if not text.leaves_room(prompt, room, paired, bool(options.get("truncate"))):
            raise InvalidInputError(
                f"the prompt leaves no room for an input, within the {room} tokens that the two "
                "may have. Shorten it, or raise the service's --max-tokens."
            )

    def prompt(self, options: EncodeOptions) -> str:
        prompt, name = options.get("prompt"), options.get("prompt_name")
        if name is None:
            if prompt is None and options.get("pooling") != "logprobs":
                return self.model.prompts.get(self.model.default_prompt_name, "")
            return "" if prompt is None else _checked_text(prompt, "the prompt")
        if prompt is not None:
            raise InvalidInputError("give a prompt or a prompt's name, and not both")
        prompts = _PROMPTS_OF_ANY_MODEL | dict(self.model.prompts)
        if name not in prompts:
            raise unknown_name("prompt", name, sorted(prompts))
        return prompts[name]

    def _from_ids(self, item: Item, ids: NDArray[np.uint32], options: EncodeOptions) -> Prepared:
        if options.get("prompt") or options.get("prompt_name"):
            raise InvalidInputError(f"{item.label} is token ids, which take no prompt")
        cut = range(len(ids), len(ids))
        if self._is_too_long(item, len(ids), True, options):
            cut = self._cut(ids.tolist(), 1, "")
        spans = () if item.spans is None else self._cut_spans(_checked_spans(item), cut, options)
        return Prepared(np.delete(ids, cut) if cut else ids, len(ids), spans)

    def _from_text(
        self, item: Item, tokens: Tokens, prompt: str, options: EncodeOptions
    ) -> Prepared:
        ids, uncut = tokens.ids, len(tokens.ids)
        cut = range(uncut, uncut)
        paired = len(tokens.texts) == 2
        if self._is_too_long(item, uncut, tokens.whole, options):
            if paired:
                tokens = dataclasses.replace(tokens, encoding=self.text.cut_pair(tokens))
                ids = as_array(tokens.encoding.ids)
            else:
                cut = self._cut(ids.tolist(), len(_texts(item)), prompt)
        prepared = Prepared(np.delete(ids, cut) if cut else ids, uncut)
        if paired and self.text.rules.gives_token_types and self.model.token_types > 1:
            prepared.token_types = tokens.encoding.type_ids
        if item.spans is not None:
            prepared.spans = self._cut_spans(_token_spans(item, tokens), cut, options)
        if options.get("return_tokens"):
            offsets = _offsets(item, tokens)
            prepared.offsets = offsets[: cut.start] + offsets[cut.stop :]
        return prepared

    def _cut_spans(self, spans: Iterator[_NamedSpan], cut: range, options: EncodeOptions) -> Spans:
        kept = []
        for name, begin, end in spans:
            if (pooling := options.get("pooling")) in ("none", "logits", "scores", "logprobs"):
                raise InvalidInputError(f"{name} cannot be pooled under pooling {pooling}")
            if begin < cut.stop and end > cut.start:
                raise InvalidInputError(f"{name} passes the cut, after {cut.start} tokens")
            moved = len(cut) if begin >= cut.stop else 0
            kept.append((begin - moved, end - moved))
        return kept

    def _ids(self, items: Sequence[Item]) -> Iterator[NDArray[np.uint32]]:
        """Each item's. They are converted and checked together, as NumPy's calls are slow."""
        lists, size = [_id_list(item) for item in items], self.model.vocab_size
        with contextlib.suppress(TypeError, OverflowError):
            # On a few values, max() takes several times as long as argmax().
            if not (ids := as_array(*lists)).size or ids[ids.argmax()] < size:
                edges = itertools.accumulate(map(len, lists), initial=0)
                return (ids[begin:end] for begin, end in itertools.pairwise(edges))
        item, position, bad = next(
            (item, position, value)
            for item, values in zip(items, lists, strict=True)
            for position, value in enumerate(values)
            if not (_is_integer(value) and 0 <= operator.index(value) < size)
        )
        if not _is_integer(bad):
            raise _not_ids(item)
        raise InvalidInputError(
            f"{item.label}: token id {bad} at position {position} is outside the vocabulary, "
            f"which has {size} ids"
        )

    def _is_too_long(self, item: Item, tokens: int, exact: bool, options: EncodeOptions) -> bool:
        """Refuses an input that is, unless it may be cut."""
        limit, before = self.model.max_tokens, self._prefix_tokens
        if not tokens:
            raise InvalidInputError(f"{item.label} has no tokens")
        if before + tokens > limit and not options.get("truncate"):
            raise TooLongError(
                f"{item.label} has {'' if exact else 'at least '}{tokens} tokens"
                f"{f' after the {before} of the prefix' if before else ''}, "
                f"and the model's limit is {limit}.",
                "Cut it with --truncate (in code, truncate), or raise the service's --max-tokens.",
            )
        return before + tokens > limit

    def _cut(self, ids: list[int], texts: int, prompt: str) -> range:
        """The tokens to leave out, on the side that the checkpoint names."""
        limit = self.model.max_tokens - self._prefix_tokens
        if not has_vocabulary(self._files):
            return range(limit, len(ids))
        opening, closing = self.text.kept_ends(texts, prompt)
        if self.text.rules.cuts_left:
            first = len(opening) if ids[: len(opening)] == opening and len(opening) < limit else 0
        else:
            closed = ids[len(ids) - len(closing) :] == closing and len(closing) < limit
            first = limit - len(closing) if closed else limit
        return range(first, first + len(ids) - limit)
