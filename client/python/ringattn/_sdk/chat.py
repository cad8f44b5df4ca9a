"""Wraps texts in a checkpoint's chat template, as sentence-transformers does."""

import functools
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from .._errors import InvalidInputError
from ..v1 import ringattn_pb2 as pb
from .tokenizer_files import Rules

# A template that has one of these takes a message's content as a list of typed parts.
_SIGNS_OF_PARTS = ("content[0]", ".type", "'type'", '"type"', "message.content[")
MARKER = "\ue000"  # Of private use, so no template holds it.
_OF_TOKENISING = ("padding", "restore_suffix", "return_tensors")

# What Qwen3-Reranker was trained on. Its first release has this only in its model card.
_QWEN3_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_QWEN3_QUESTION = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {}\n<Query>: {}\n<Document>: {}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


class Chat:
    @staticmethod
    def of(model: pb.Model, files: Mapping[str, bytes], rules: Rules) -> "Chat | None":
        """A saved module says whether it takes messages. A plain model takes pairs as such."""
        saved = files.get("sentence_bert_config.json")
        module = {} if saved is None else json.loads(saved)
        if saved is None and rules.chat_template is None:
            return None
        if saved is not None and "message" not in (module.get("modality_config") or {}):
            return None
        return Chat(model, module, rules)

    def __init__(self, model: pb.Model, module: dict[str, Any], rules: Rules) -> None:
        self._name = model.name
        if rules.chat_template is None:
            raise InvalidInputError(f"{model.name} takes messages, but has no chat_template")
        self.wraps_single_texts = bool(module)
        self._sanitizes = rules.sanitizes_chats
        self._template = rules.chat_template
        form = module.get("modality_config", {}).get("message", {}).get("format", "auto")
        signs = any(sign in self._template for sign in _SIGNS_OF_PARTS)
        self._takes_parts = form == "structured" or (form == "auto" and signs)
        given = (module.get("processing_kwargs") or {}).get("chat_template") or {}
        self._variables = rules.special_tokens | {
            name: value for name, value in given.items() if name not in _OF_TOKENISING
        }
        answers = not model.classifier or module.get("transformer_task") == "text-generation"
        self._may_be_qwen3_reranker = model.architecture == "qwen3" and answers

    def render(self, texts: Sequence[str], prompt: str) -> str:
        """Of one text, or of a query and a document. The prompt is the system's message."""
        if self._sanitizes:
            raise InvalidInputError(f"{self._name} sets sanitize_control_tokens: not supported")
        if len(texts) == 1 or self._takes_pairs:
            return self._apply(texts, prompt)
        if self._may_be_qwen3_reranker:
            return _QWEN3_QUESTION.format(prompt or _QWEN3_INSTRUCTION, *texts)
        raise InvalidInputError(
            f"the chat_template of {self._name} leaves out the roles query and document, "
            "so it cannot take a pair"
        )

    def split(self) -> tuple[str, "Chat"]:
        """What goes before a text, and a template with only what comes after it."""
        parts = self.render([MARKER], "").split(MARKER)
        if len(parts) != 2:
            raise InvalidInputError(
                f"the chat_template of {self._name} does not hold a text just once, "
                "so it cannot take a prefix"
            )
        return parts[0], _Ending(parts[1])

    @functools.cached_property
    def _takes_pairs(self) -> bool:
        try:
            return len({self._apply(pair, "") for pair in ("ab", "cb", "ad")}) == 3
        except InvalidInputError:
            return False

    def _apply(self, texts: Sequence[str], prompt: str) -> str:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Of PyTorch's absence.
        from transformers.utils.chat_template_utils import render_jinja_template

        roles = ["user"] if len(texts) == 1 else ["query", "document"]
        turns = [("system", prompt)] * bool(prompt) + list(zip(roles, texts, strict=True))
        messages = [
            {
                "role": role,
                "content": [{"type": "text", "text": text}] if self._takes_parts else text,
            }
            for role, text in turns
        ]
        try:
            rendered, _ = render_jinja_template(
                [messages], **{"chat_template": self._template} | self._variables
            )
        except Exception as error:  # A template may raise anything.
            raise InvalidInputError(f"the chat_template of {self._name} fails: {error}") from None
        return str(rendered[0])


class _Ending(Chat):
    def __init__(self, ending: str) -> None:
        self._ending = ending

    def render(self, texts: Sequence[str], prompt: str) -> str:
        return prompt + texts[0] + self._ending
