"""Turns text or token ids into sequences that a model takes, from GetModel's reply alone."""

import bisect
import functools
import operator
import threading
from collections.abc import Iterator, Sequence, Sized

import tokenizers

from .._errors import Error, InvalidInputError, unknown_name
from .._types import EncodeOptions, Item
from ..v1 import ringattn_pb2 as pb

# Tokenising takes a hundred times a text's size in memory, so a longer one is tried in part.
_WHOLE_CHARACTERS = 1 << 18
_UNSETTLED_TOKENS = 256  # At the end of such a part, which the rest might have changed.


def _checked_spans(item: Item) -> Iterator[tuple[str, int, int]]:
    """Each span, after its name for errors."""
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


class Tokenizer:
    def __init__(self, model: pb.Model) -> None:
        self.model = pb.Model()
        self.model.CopyFrom(model)
        self.model.ClearField("tokenizer_json")
        self._json = model.tokenizer_json
        self._lock = threading.Lock()

    def serves(self, model: pb.Model) -> bool:
        """`model` is without its tokenizer."""
        return model == self.model

    def prepare(
        self, items: Sequence[Item], options: EncodeOptions
    ) -> Iterator[tuple[pb.Sequence, int]]:
        """Each item's sequence, and its length before any truncation."""
        prompt = self._prompt(options)
        texts = [
            self._text(i.content, prompt, i.label) for i in items if isinstance(i.content, str)
        ]
        heads = [self._head(text) for text in texts]
        whole = (len(head) == len(text) for head, text in zip(heads, texts, strict=True))
        encodings = iter(self._encode(heads, any(item.spans is not None for item in items)))
        unpooled = 0  # The leading tokens that the checkpoint's pooling leaves out.
        if (
            texts
            and prompt
            and self.model.exclude_prompt
            and options.get("pooling") in (None, "auto")
        ):
            alone = self._tokenizer.encode(self._text("", prompt, "the prompt"))
            unpooled = len(alone.ids) - len(self._closing)

        for item in items:
            exact = True
            if isinstance(item.content, str):
                encoding, exact = next(encodings), next(whole)
                ids, spans = encoding.ids, self._token_spans(item, prompt, encoding)
            elif options.get("prompt") or options.get("prompt_name"):
                raise InvalidInputError(f"{item.label} is token ids, which take no prompt")
            else:
                ids, spans = self._ids(item.content, item.label), _checked_spans(item)
            kept, closing = self._fit(ids, item.label, options.get("truncate", False), exact)
            sequence = pb.Sequence(ids=ids[:kept] + closing)
            for name, begin, end in spans:
                if options.get("pooling") == "none":
                    raise InvalidInputError(f"{name} cannot be pooled under pooling none")
                if end > kept:
                    raise InvalidInputError(f"{name} passes the cut, after {kept} tokens")
                sequence.spans.add(begin=begin, end=end)
            if unpooled and isinstance(item.content, str) and not sequence.spans:
                length = len(sequence.ids)
                sequence.spans.add(begin=min(unpooled, length - 1), end=length)
            yield sequence, len(ids)

    @property
    def _tokenizer(self) -> tokenizers.Tokenizer:
        with self._lock:  # Parsing can take a second, so only one thread should.
            return self._parsed

    @functools.cached_property
    def _parsed(self) -> tokenizers.Tokenizer:
        if not self._json:
            raise InvalidInputError(
                f"{self.model.name} has no tokenizer.json, so it takes token ids and not text"
            )
        try:
            tokenizer = tokenizers.Tokenizer.from_str(self._json)
        except Exception as error:  # The library raises nothing narrower.
            raise Error(f"the tokenizer.json of {self.model.name} is broken: {error}") from None
        # The file keeps whatever its author's last script set. MiniLM's pads and cuts to 128.
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    @functools.cached_property
    def _closing(self) -> list[int]:
        """The special tokens that the tokenizer puts after every text, such as [SEP]."""
        if not self._json:
            return []
        probe = self._tokenizer.encode("a")
        count = next((n for n, mask in enumerate(probe.special_tokens_mask[::-1]) if not mask), 0)
        return list(probe.ids[len(probe.ids) - count :])

    def _prompt(self, options: EncodeOptions) -> str:
        prompt, name = options.get("prompt"), options.get("prompt_name")
        prompts = self.model.prompts
        if not isinstance(prompt, str | None):
            raise InvalidInputError(f"prompt is {prompt!r:.40}, not a text")
        if name is None:
            if prompt is None:
                return prompts.get(self.model.default_prompt_name, "")
            return self._text(prompt, "", "the prompt")
        if prompt is not None:
            raise InvalidInputError("give a prompt or a prompt's name, and not both")
        if not prompts:
            raise InvalidInputError(f"{self.model.name} has no prompts, so none is named {name!r}")
        if name not in prompts:
            raise unknown_name("prompt", name, sorted(prompts))
        return prompts[name]

    def _head(self, text: str) -> str:
        """All of `text`, or a start of it that is already past the model's limit."""
        size = max(_WHOLE_CHARACTERS, 8 * self.model.max_tokens)
        enough = self.model.max_tokens + _UNSETTLED_TOKENS
        while size < len(text) and len(self._encode([text[:size]], False)[0]) < enough:
            size *= 2
        return text[:size]

    def _encode(self, texts: list[str], offsets: bool) -> list[tokenizers.Encoding]:
        if not texts:
            return []
        encode = self._tokenizer.encode_batch if offsets else self._tokenizer.encode_batch_fast
        return list(encode(texts))

    def _token_spans(
        self, item: Item, prompt: str, encoding: tokenizers.Encoding
    ) -> Iterator[tuple[str, int, int]]:
        """A token belongs to the span with its last character, so adjoining spans share none."""
        if item.spans is None:
            return
        assert isinstance(item.content, str)
        tokens = [index for index, added in enumerate(encoding.special_tokens_mask) if not added]
        offsets = encoding.offsets
        text = prompt + item.content
        stretched = self.model.lowercase and len(text.lower()) != len(text)  # As by a dotted I.

        def tokens_up_to(character: int) -> int:
            end = len(prompt) + character
            end = len(text[:end].lower()) if stretched else end
            return bisect.bisect_right(tokens, end, key=lambda token: offsets[token][1])

        for name, begin, end in _checked_spans(item):
            first, last = tokens_up_to(begin), tokens_up_to(end) - 1
            if last < first:
                raise InvalidInputError(f"{name} holds no token: {item.content[begin:end]!r:.40}")
            yield name, tokens[first], tokens[last] + 1

    def _text(self, text: str, prompt: str, label: str) -> str:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidInputError(f"{label}: character {error.start + 1} is not UTF-8") from None
        return (prompt + text).lower() if self.model.lowercase else prompt + text

    def _ids(self, item: Sequence[int], label: str) -> list[int]:
        if isinstance(item, bytes):  # Its bytes would pass for ids.
            raise InvalidInputError(f"{label} is bytes, not text or token ids")
        try:
            ids = list(map(operator.index, item))
        except TypeError:
            raise InvalidInputError(f"{label} is {item!r:.40}, not text or token ids") from None
        size = self.model.vocab_size
        if ids and not 0 <= min(ids) <= max(ids) < size:
            position, bad = next((i, n) for i, n in enumerate(ids) if not 0 <= n < size)
            raise InvalidInputError(
                f"{label}: token id {bad} at position {position} is outside the vocabulary, "
                f"which has {size} ids"
            )
        return ids

    def _fit(
        self, ids: list[int], label: str, truncate: bool, exact: bool
    ) -> tuple[int, list[int]]:
        """How many of `ids` to keep, and what follows those."""
        limit = self.model.max_tokens
        if not ids:
            raise InvalidInputError(f"{label} has no tokens")
        if len(ids) <= limit:
            return len(ids), []
        if not truncate:
            raise InvalidInputError(
                f"{label} has {'' if exact else 'at least '}{len(ids)} tokens, "
                f"and the model's limit is {limit}. "
                "Cut it with --truncate (in code, truncate), or raise the service's --max-tokens."
            )
        closing = self._closing
        if len(closing) >= limit or ids[len(ids) - len(closing) :] != closing:
            closing = []
        return limit - len(closing), closing
