"""The served model as the gateway knows it, with the work that its tokenizer does."""

import contextlib
import functools
import itertools
import logging
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tokenizers.decoders import DecodeStream

from .._errors import Error, InvalidInputError
from .._sdk.encode import serialize_sequences
from .._sdk.text import TextTokenizer
from .._sdk.tokenizer import Tokenizer
from .._types import EncodeOptions, Item, Pair
from ..v1 import ringattn_pb2 as pb
from .errors import Fault, RequestError, invalid
from .limits import MAX_TOKENIZE_SIZE

_log = logging.getLogger("ringattn")

Side = Literal["left", "right"]

_RELOAD_SECONDS = 60
_MOST_HELD_TOKENS = 32


class Token(NamedTuple):
    id: int
    text: str
    special: bool
    start: int | None
    stop: int | None


@dataclass
class Sequences:
    """A request's inputs, ready for the service."""

    messages: list[bytes] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    truncated: dict[int, int] = field(default_factory=dict)
    """The index of each input that was cut, and the tokens that it had."""

    def split(self, most_tokens: int) -> Iterator["Sequences"]:
        """In order, each with at least one sequence."""
        part, tokens = Sequences(), 0
        for message, length in zip(self.messages, self.lengths, strict=True):
            if tokens and tokens + length > most_tokens:
                yield part
                part, tokens = Sequences(), 0
            part.messages.append(message)
            part.lengths.append(length)
            tokens += length
        yield part


def _public_name(name: str) -> str:
    """An operator may have named the model by its path."""
    return os.path.basename(name.rstrip("/")) if name.startswith(("/", "~", ".")) else name


class ServedModel:
    """Making one loads the tokenizer, which can take seconds."""

    def __init__(self, description: pb.Model) -> None:
        self._version = description.fingerprint, description.name
        self.name = description.name = _public_name(description.name)
        self._tokenizer = Tokenizer(description)
        self.description = self._tokenizer.model
        self.max_tokens = description.max_tokens
        self.labels = list(description.labels)
        self.unscaled_pooling: pb.Pooling | None = None
        """What gives the embeddings before they are normalised, once that is known."""
        self._text_fault: tuple[Fault, str] | None = None
        self._expires = float("inf")
        self._special_ends: tuple[list[int], list[int]] = [], []
        try:
            self._special_ends = self._tokenizer.text.kept_ends(1, "")
        except InvalidInputError as error:
            self._text_fault = Fault.INVALID, str(error)
        except Error as error:  # Its words may hold a path.
            _log.warning("%s", error)
            message = f"the tokenizer of {self.name} cannot be loaded: the gateway's log says why"
            self._text_fault = Fault.TOKENIZER, message
            self._expires = time.monotonic() + _RELOAD_SECONDS

    def is_current(self, status: pb.ServiceStatus) -> bool:
        same = (status.model_fingerprint, status.model) == self._version
        return same and time.monotonic() < self._expires

    @property
    def takes_text(self) -> bool:
        return self._text_fault is None

    @property
    def kind(self) -> Literal["embedding", "reranker", "classifier"]:
        if not self.description.classifier:
            return "embedding"
        return "reranker" if len(self.labels) == 1 else "classifier"

    def seems_foreign(self, ids: Sequence[int]) -> bool:
        """Whether this model's tokenizer cannot have made them."""
        opening, closing = self._special_ends
        return bool(ids) and not (
            ids[: len(opening)] == opening
            and ids[len(ids) - len(closing) :] == closing
            and 0 <= min(ids) <= max(ids) < self.description.vocab_size
        )

    def prepare(
        self, items: list[Item], options: EncodeOptions, side: Side | None, into: Sequences
    ) -> None:
        """A long input is cut on `side`, or else where the checkpoint says."""
        tokenizer = self._tokenizer
        if side == "left" or any(isinstance(item.content, str | Pair) for item in items):
            self._text()
        if side and self.takes_text and (side == "left") != tokenizer.text.rules.cuts_left:
            tokenizer = self._reversed
        ready = list(tokenizer.prepare(items, options))
        into.messages += serialize_sequences(ready)
        for prepared in ready:
            if prepared.uncut > len(prepared.ids):
                into.truncated[len(into.lengths)] = prepared.uncut
            into.lengths.append(len(prepared.ids))

    def shorten(self, text: str, tokens: int) -> str:
        """The start of `text` that holds at most so many."""
        backend, size = self._text().backend, 16 * tokens + 256
        while True:
            offsets = backend.encode_batch([text[:size]], add_special_tokens=False)[0].offsets
            if len(offsets) > tokens:
                return text[: offsets[tokens - 1][1]]
            if size >= min(len(text), MAX_TOKENIZE_SIZE):
                return text[:size]
            size *= 4

    def tokenize(
        self, texts: list[str], add_special_tokens: bool, prompt_name: str | None
    ) -> list[list[Token]]:
        """As in text-embeddings-inference, offsets count UTF-8 bytes, from the prompt's start."""
        tokenizer, prompt = self._text(), self._tokenizer.prompt({"prompt_name": prompt_name})
        if add_special_tokens:
            texts = [tokenizer.render(text, prompt) for text in texts]
        else:
            texts = [prompt + text for text in texts]
        adds = add_special_tokens and not tokenizer.has_template
        results = []
        for text, encoding in zip(
            texts, tokenizer.backend.encode_batch(texts, add_special_tokens=adds), strict=True
        ):
            places = _byte_offsets(text)
            own = zip(encoding.ids, encoding.special_tokens_mask, encoding.offsets, strict=True)
            results.append(
                [
                    Token(id_, tokenizer.backend.id_to_token(id_) or "", True, None, None)
                    if added
                    else Token(id_, text[begin:end], False, places[begin], places[end])
                    for id_, added, (begin, end) in own
                ]
            )
        return results

    def decode(self, inputs: list[list[int]], skip_special_tokens: bool) -> list[str]:
        size = self.description.vocab_size
        for index, ids in enumerate(inputs):
            if (bad := next((id_ for id_ in ids if not 0 <= id_ < size), None)) is not None:
                raise invalid(
                    f"input {index}: token id {bad} is outside the vocabulary, which has {size} ids"
                )
        return list(self._text().backend.decode_batch(inputs, skip_special_tokens))

    def spell(self, ids: list[int]) -> list[str]:
        """Each token's part of the decoded text. A character goes with the token that ends it."""
        if not self.takes_text:
            return [f"token_id:{id_}" for id_ in ids]
        backend, stream = self._text().backend, DecodeStream(skip_special_tokens=False)
        pieces, held = list[str](), list[int]()
        for id_ in ids:
            held.append(id_)
            piece = None
            with contextlib.suppress(Exception):  # The library raises nothing narrower.
                piece = stream.step(backend, id_)
            if piece is None and len(held) == _MOST_HELD_TOKENS:  # They will never be a character.
                piece = backend.decode(held, skip_special_tokens=False)
                stream = DecodeStream(skip_special_tokens=False)
            if piece is not None:
                held.clear()
            pieces.append(piece or "")
        return pieces

    def split(self, text: str) -> list[str]:
        """As `spell`, for the text's own tokens. One that the tokenizer adds has no part of it."""
        (encoding,) = self._text().backend.encode_batch([text])  # encode() keeps Python's lock.
        own = [index for index, added in enumerate(encoding.special_tokens_mask) if not added]
        offsets, pieces, begin = encoding.offsets, [""] * len(encoding), 0
        for index, after in itertools.zip_longest(own, own[1:]):
            end = len(text) if after is None else min(offsets[index][1], offsets[after][0])
            pieces[index], begin = text[begin:end], max(begin, end)
        return pieces

    def spell_next(self, ids: list[int], pieces: list[str], others: list[int]) -> list[str]:
        """How each of `others` would read after the token at its place. `pieces` spell `ids`."""
        if not self.takes_text:
            return self.spell(others)
        decode = functools.partial(self._text().backend.decode, skip_special_tokens=False)
        spellings = []
        for place, other in enumerate(others):
            if ids[place + 1 : place + 2] == [other]:
                spellings.append(pieces[place + 1])
            else:  # Alone, it might lose its leading space.
                spellings.append(decode([ids[place], other]).removeprefix(decode([ids[place]])))
        return spellings

    def _text(self) -> TextTokenizer:
        if self._text_fault is not None:
            raise RequestError(*self._text_fault)
        return self._tokenizer.text

    @functools.cached_property
    def _reversed(self) -> Tokenizer:
        return self._tokenizer.reversed()


def _byte_offsets(text: str) -> Sequence[int]:
    """Of each character, and of the end."""
    if text.isascii():
        return range(len(text) + 1)
    return list(itertools.accumulate((len(character.encode()) for character in text), initial=0))
