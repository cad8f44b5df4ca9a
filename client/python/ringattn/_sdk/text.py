"""A checkpoint's way from a text, or a pair of texts, to tokens."""

import array
import contextlib
import copy
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import tokenizers
from numpy.typing import NDArray

from .._errors import Error, InvalidInputError
from ..v1 import ringattn_pb2 as pb
from .chat import MARKER, Chat
from .continuation import Continuation
from .tokenizer_files import load_rules
from .word_cache import LONGEST_TEXT, WordCache, goes_word_by_word

# Tokenising takes a hundred times a text's size in memory, so a longer one is tried in part.
_WHOLE_CHARACTERS = 1 << 18
# No part is longer than the greater of these. Only a text of spaces or of huge words needs more.
_MOST_CHARACTERS = 1 << 20
_MOST_CHARACTERS_A_TOKEN = 32
_NO_ID = 2**32 - 1
_UNSETTLED_TOKENS = 256  # At the edge of such a part, which the rest might have changed.


class SparseTextError(InvalidInputError):
    """A huge text has too few tokens for a part of it to stand for the whole."""

    def __init__(self, text: str, limit: int) -> None:
        super().__init__(
            f"the text has {len(text):,} characters, and the limit is {limit:,} for one with so "
            "few tokens. Is it mostly spaces, or one word?"
        )
        self.text = text


@dataclasses.dataclass(frozen=True)
class Tokens:
    ids: NDArray[np.uint32]
    encoding: Any
    """The library's. It may be None for a single text whose offsets were not asked for."""
    texts: Sequence[str]
    """As they were tokenised: in part if they are long, and with their prompt or template."""
    whole: bool
    start: int | None
    """Where the first text's first character lies in `texts[0]`, if that is known."""


def as_array(*lists: list[int]) -> NDArray[np.uint32]:
    """All end to end. Unlike NumPy's own conversion, it takes nothing but whole numbers from 0."""
    ids = array.array("I")
    for values in lists:
        ids.fromlist(values)
    return np.frombuffer(ids, np.uint32)


class TextTokenizer:
    def __init__(self, model: pb.Model, files: Mapping[str, bytes]) -> None:
        self._model = model
        self.rules = load_rules(files, model.name)
        try:
            self.backend = self.rules.parse(model.lowercase)
        except Exception as error:  # The library raises nothing narrower.
            raise Error(f"the tokenizer.json of {model.name} is broken: {error}") from None
        self._pair_chat = chat = Chat.of(model, files, self.rules)
        self._chat = chat if chat is not None and chat.wraps_single_texts else None
        self._by_words = self._chat is None and goes_word_by_word(self.backend)
        make = functools.partial(Continuation.of, self.backend, self.rules, model.lowercase)
        self._make_continuation = functools.cache(make)  # Copies share it.
        self._continuation: Continuation | None = None
        self._left_out = 0  # How many of the special tokens that open a text.
        self._last_prefix: dict[str, NDArray[np.uint32]] = {}  # Copies share it.

    def reversed(self) -> Self:
        """The same, but it cuts a long input at its other end."""
        other = copy.copy(self)
        other.rules = dataclasses.replace(self.rules, cuts_left=not self.rules.cuts_left)
        vars(other).pop("_cutting_backend", None)
        return other

    def without_template(self) -> Self:
        other = copy.copy(self)
        other._chat = other._pair_chat = None
        return other

    def for_pairs(self) -> Self:
        if self._chat is self._pair_chat:
            return self
        other = copy.copy(self)
        other._chat, other._by_words = self._pair_chat, False
        return other

    def after_prefix(self) -> Self:
        """The same for single texts that follow a prefix, which has all that opens a sequence."""
        other = copy.copy(self)
        other._continuation = self._make_continuation()
        if self._chat is not None:
            other._chat = self._chat.split()[1]
            return other
        opening, closing = self._special_ends
        other._left_out, other._by_words = len(opening), False
        vars(other)["_special_ends"] = [], closing
        return other

    def tokenize_prefix(self, text: str) -> NDArray[np.uint32]:
        """With all that opens a sequence. One that is far past the limit comes only in part."""
        text = self._part(text) if self._chat is None else self._chat.split()[0] + self._part(text)
        key = f"{self.has_template} {text}"
        if (ids := self._last_prefix.get(key)) is None:
            ids = as_array(self._encode([[text]], False)[0].ids)
            if self._chat is None:
                ids = ids[: len(ids) - len(self._special_ends[1])]
            self._last_prefix.clear()
            self._last_prefix[key] = ids
        return ids

    def tokenize(self, inputs: Sequence[Sequence[str]], prompt: str, offsets: bool) -> list[Tokens]:
        """Each input is one text or two. Nothing is cut at the limit yet."""
        framed = [self._frame(texts, prompt, offsets) for texts in inputs]
        batch = [texts for texts, _, _ in framed]
        if not offsets and self._suits_word_cache(batch):
            with self._naming_faults():
                found = self._words.encode([text for (text,) in batch])
            return [Tokens(ids, None, *frame) for ids, frame in zip(found, framed, strict=True)]
        encoded = zip(self._encode(batch, offsets), framed, strict=True)
        return [Tokens(as_array(each.ids), each, *frame) for each, frame in encoded]

    @property
    def has_template(self) -> bool:
        return self._chat is not None

    def render(self, text: str, prompt: str) -> str:
        """With its prompt, and in the chat template if there is one."""
        return prompt + text if self._chat is None else self._chat.render([text], prompt)

    def cut_pair(self, tokens: Tokens) -> tokenizers.Encoding:
        """As transformers does, it takes tokens from whichever text is the longer."""
        limit = self._model.max_tokens
        if min(map(tokens.encoding.sequence_ids.count, (0, 1))) <= limit:
            return self._cutting_backend.encode(tokens.texts[0], tokens.texts[1])
        # The library pairs each piece that it cuts off one text with each of the other's, which
        # takes gigabytes. A cut forgets the pieces of the one before, so both are cut twice.
        first, second = self._bare_backend.encode_batch(list(tokens.texts))
        first_is_longer, side = len(first) > len(second), self._side
        first.truncate(limit + first_is_longer, direction=side)
        second.truncate(limit, direction=side)
        return self._cutting_backend.post_process(first, second)

    def kept_ends(self, texts: int, prompt: str) -> tuple[list[int], list[int]]:
        """The tokens that a cut leaves before and after a text, such as [CLS] and [SEP]."""
        if self._chat is None:
            return self._special_ends
        inputs = [[self._chat.render([filler] * texts, prompt)] for filler in ("0", "1 2 3 4")]
        one, other = (reversed(encoding.ids) for encoding in self._encode(inputs, False))
        shared = itertools.takewhile(lambda ids: ids[0] == ids[1], zip(one, other, strict=False))
        return [], [token for token, _ in shared][::-1]

    def leaves_room(self, prompt: str, tokens: int, paired: bool, cutting: bool) -> bool:
        """Whether a sequence of so many tokens holds any of the text after this prompt."""
        if len(self._part(prompt)) < len(prompt):
            return False
        if cutting and (self.rules.cuts_left or (paired and self._chat is None)):
            return True  # The cut shortens the prompt.
        texts, _, _ = self._frame([""] * (1 + paired), prompt, False)
        return len(self._encode([texts], False)[0]) < tokens

    def count_prompt(self, prompt: str) -> int:
        """The leading tokens that sentence-transformers leaves out of pooling, if it is to."""
        if self._chat is not None or not prompt:
            return 0
        ids = self._encode([[prompt]], False)[0].ids
        return len(ids) - (bool(ids) and ids[-1] in self.rules.special_ids + self._special_ends[1])

    def _suits_word_cache(self, batch: Sequence[Sequence[str]]) -> bool:
        return self._by_words and all(len(t) == 1 and len(t[0]) <= LONGEST_TEXT for t in batch)

    @functools.cached_property
    def _words(self) -> WordCache:
        return WordCache(self.backend, *self._special_ends)

    @functools.cached_property
    def _special_ends(self) -> tuple[list[int], list[int]]:
        """No letter is in every vocabulary, so they are put round an id that is in none."""
        probe = tokenizers.Encoding.merge([])
        probe.pad(1, pad_id=_NO_ID)
        ids = self.backend.post_process(probe).ids
        return ids[: ids.index(_NO_ID)], ids[ids.index(_NO_ID) + 1 :]

    @functools.cached_property
    def _cutting_backend(self) -> tokenizers.Tokenizer:
        backend = self.rules.parse(self._model.lowercase)
        backend.enable_truncation(self._model.max_tokens, direction=self._side)
        return backend

    @functools.cached_property
    def _bare_backend(self) -> tokenizers.Tokenizer:
        backend = self.rules.parse(self._model.lowercase)
        backend.post_processor = None
        return backend

    @property
    def _side(self) -> Literal["left", "right"]:
        return "left" if self.rules.cuts_left else "right"

    def _frame(
        self, texts: Sequence[str], prompt: str, offsets: bool
    ) -> tuple[list[str], bool, int | None]:
        parts = [self._part(text) for text in texts]
        whole = sum(map(len, parts)) == sum(map(len, texts))
        skipped = len(texts[0]) - len(parts[0]) if self.rules.cuts_left else 0
        if self._chat is None:
            known = len(texts) == 1 or whole or not self.rules.cuts_left
            return [prompt + parts[0], *parts[1:]], whole, len(prompt) - skipped if known else None
        rendered, start = self._chat.render(parts, prompt), None
        if offsets and len(texts) == 1:
            before = self._chat.render([MARKER], prompt).find(MARKER)
            if before >= 0 and rendered.startswith(parts[0], before):
                start = before - skipped
        return [rendered], whole, start

    def _part(self, text: str) -> str:
        """All of `text`, or the end that a cut keeps, if that is already past the model's limit."""
        size = max(_WHOLE_CHARACTERS, 8 * self._model.max_tokens)
        while size < len(text):
            part = text[-size:] if self.rules.cuts_left else text[:size]
            if len(self._encode([[part]], False)[0]) >= self._model.max_tokens + _UNSETTLED_TOKENS:
                return part
            if size >= max(_MOST_CHARACTERS, _MOST_CHARACTERS_A_TOKEN * self._model.max_tokens):
                raise SparseTextError(text, size)
            size *= 2
        return text

    def _encode(self, inputs: Sequence[Sequence[str]], offsets: bool) -> list[tokenizers.Encoding]:
        encode: Any = self.backend.encode_batch if offsets else self.backend.encode_batch_fast
        if self._continuation is not None:
            encode = self._continuation.encode_batch
        batch = [texts[0] if len(texts) == 1 else tuple(texts) for texts in inputs]
        with self._naming_faults():
            encodings = list(encode(batch, add_special_tokens=self._chat is None))
        for encoding in encodings if self._left_out else ():
            encoding.truncate(len(encoding) - self._left_out, direction="left")
        return encodings

    @contextlib.contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # As from a vocabulary without its unknown token.
            raise Error(f"the tokenizer of {self._model.name} is broken: {error}") from None
