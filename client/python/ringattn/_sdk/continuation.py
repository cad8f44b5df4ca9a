"""Tokenises a text that goes on from another, for tokenizers that put a space before a text."""

import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Any

import tokenizers

from .tokenizer_files import Rules


def _steps(stage: dict[str, Any] | None, parts: str) -> list[dict[str, Any]]:
    """Those of a stage in tokenizer.json, where a sequence has its steps under the name `parts`."""
    if stage is None or parts not in stage:
        return [stage] if stage else []
    return [step for part in stage[parts] for step in _steps(part, parts)]


def _drop_first_space(backend: dict[str, Any]) -> bool:
    """Edits a tokenizer.json, and says whether it had to."""
    changes: list[tuple[dict[str, Any], dict[str, Any]]] = [
        (step, {"type": "Sequence", "normalizers": []})
        for step in _steps(backend["normalizer"], "normalizers")
        if step["type"] == "Prepend"
    ]
    # A later step gets words, not the text, and what it puts before each of those must stay.
    for index, step in enumerate(_steps(backend["pre_tokenizer"], "pretokenizers")):
        scheme = step.get("prepend_scheme")
        if scheme == "first" or (index == 0 and scheme == "always"):
            changes.append((step, {"prepend_scheme": "never"}))
        elif index == 0 and step["type"] == "ByteLevel" and step["add_prefix_space"]:
            changes.append((step, {"add_prefix_space": False}))
    for step, change in changes:
        step.update(change)
    return bool(changes)


class Continuation:
    """Some put that space after each added token too, so the usual rules resume at the first."""

    @staticmethod
    def of(usual: tokenizers.Tokenizer, rules: Rules, lowercase: bool) -> "Continuation | None":
        """None if it would make no difference."""
        backend = json.loads(rules.backend)
        if not _drop_first_space(backend):
            return None
        head = dataclasses.replace(rules, backend=json.dumps(backend)).parse(lowercase)
        return Continuation(usual, head, rules.parse(lowercase))

    def __init__(
        self, usual: tokenizers.Tokenizer, head: tokenizers.Tokenizer, tail: tokenizers.Tokenizer
    ) -> None:
        head.post_processor = tail.post_processor = None  # A second run would trim offsets again.
        self._usual, self._head, self._tail = usual, head, tail
        added = [
            r"(?<!\s)\s*" * token.lstrip + re.escape(token.content)
            for token in usual.get_added_tokens_decoder().values()
            if not (token.single_word or (token.special and usual.encode_special_tokens))
        ]
        self._resumption = re.compile("|".join([*added, r"\Z"]))

    def encode_batch(
        self, texts: Sequence[str], *, add_special_tokens: bool
    ) -> list[tokenizers.Encoding]:
        cuts = [(text, next(self._resumption.finditer(text)).start()) for text in texts]
        heads = self._head.encode_batch([text[:cut] for text, cut in cuts])
        tails = self._tail.encode_batch([text[cut:] for text, cut in cuts])
        joined = map(tokenizers.Encoding.merge, map(list, zip(heads, tails, strict=True)))
        return [self._usual.post_process(each, None, add_special_tokens) for each in joined]
