"""Remembers the tokens of words, for BERT's kind of tokenizer.

That takes a text apart at every space before it looks at anything else, so a text's tokens are
those of its words. The library caches words for BPE and Unigram, but not for WordPiece.
"""

import array
import itertools
import re
from collections.abc import Sequence

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import models, normalizers, pre_tokenizers

# With more of either, a single step would hold Python's lock for over a millisecond.
LONGEST_TEXT = 1 << 15
_WORDS_AT_ONCE = 1 << 10

_MOST_BYTES = 32 << 20
_BYTES_A_WORD, _BYTES_A_CHARACTER = 160, 8


def goes_word_by_word(backend: tokenizers.Tokenizer) -> bool:
    added = backend.get_added_tokens_decoder().values()
    return (
        isinstance(backend.model, models.WordPiece)
        and isinstance(backend.normalizer, normalizers.BertNormalizer)
        and isinstance(backend.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
        and all(re.fullmatch(r"[!-~]+", token.content) for token in added)  # None spans a space.
    )


def _pack(ids: list[int]) -> bytes:
    return array.array("I", ids).tobytes()


class WordCache:
    """`opening` and `closing` go around each text. Threads may share one."""

    def __init__(
        self, backend: tokenizers.Tokenizer, opening: list[int], closing: list[int]
    ) -> None:
        self._backend = backend
        self._opening, self._closing = _pack(opening), _pack(closing)
        self._known: dict[str, bytes] = {}
        self._bytes = 0

    def encode(self, texts: Sequence[str]) -> list[NDArray[np.uint32]]:
        if self._bytes > _MOST_BYTES:
            self._known, self._bytes = {}, 0  # Another thread may still be using the old one.
        known, split, new = self._known, [text.split(" ") for text in texts], set[str]()
        for words in split:
            new.update(itertools.filterfalse(known.__contains__, words))
        unread = iter(new)
        while words := list(itertools.islice(unread, _WORDS_AT_ONCE)):
            encodings = self._backend.encode_batch_fast(words, add_special_tokens=False)
            known.update(zip(words, [_pack(each.ids) for each in encodings], strict=True))
            self._bytes += _BYTES_A_WORD * len(words) + _BYTES_A_CHARACTER * sum(map(len, words))
        packed = (b"".join(map(known.__getitem__, words)) for words in split)
        return [np.frombuffer(self._opening + ids + self._closing, np.uint32) for ids in packed]
