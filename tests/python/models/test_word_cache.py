"""Remembered words give the tokens that the library gives a whole text."""

import random

import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, processors

from ringattn._sdk import word_cache
from ringattn._sdk.text import TextTokenizer
from ringattn.v1 import ringattn_pb2 as pb

LETTERS = "abeAB\u03c3ςΣéİß中文\u0301\u0323,.[]"
PARTS = [*LETTERS, *" " * 6, *"\t\n\0\u00a0\u200b\u3000\ufffd😀", "[MASK]", "<x>", "ab", "a" * 60]


def wordpiece(lowercase=True):
    vocabulary = ["[UNK]", "[CLS]", "[SEP]", "ab", *LETTERS, *(f"##{x}" for x in LETTERS)]
    ids = {token: number for number, token in enumerate(vocabulary)}
    backend = tokenizers.Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    backend.add_special_tokens([tokenizers.AddedToken("[MASK]", lstrip=True, rstrip=True)])
    backend.add_tokens([tokenizers.AddedToken("<x>", single_word=True), "ba"])
    return backend


def compare(backend, prompt=""):
    """Returns each result's encoding."""
    ours = TextTokenizer(pb.Model(max_tokens=512), {"tokenizer.json": backend.to_str().encode()})
    chance, encodings = random.Random(0), []
    for _ in range(100):
        texts = ["".join(chance.choices(PARTS, k=chance.randrange(30))) for _ in range(20)]
        results = ours.tokenize([[text] for text in texts], prompt, False)
        for text, tokens in zip(texts, results, strict=True):
            assert tokens.ids.tolist() == backend.encode(prompt + text).ids, ascii(text)
            encodings.append(tokens.encoding)
    return encodings


@pytest.mark.parametrize(("lowercase", "prompt"), [(True, ""), (False, "ab: a")])
def test_any_text_gets_the_librarys_ids(lowercase, prompt, monkeypatch):
    monkeypatch.setattr(word_cache, "_WORDS_AT_ONCE", 7)
    assert set(compare(wordpiece(lowercase), prompt)) == {None}


def test_a_tokenizer_that_looks_across_spaces_is_left_alone():
    phrases, replacing = wordpiece(), wordpiece()
    phrases.add_tokens(["a b"])
    replacing.normalizer = normalizers.Replace("a ", "b")
    assert None not in compare(phrases) + compare(replacing)


def test_it_starts_afresh_when_it_is_full(monkeypatch):
    monkeypatch.setattr(word_cache, "_MOST_BYTES", 10_000)
    cache = word_cache.WordCache(wordpiece(), [1], [2])
    for number in range(1000):
        assert cache.encode([f"ab {number}"])[0].tolist() == [1, 3, 0, 2]
        assert len(cache._known) < 100
