"""`rerank`, which is an Encode of pairs that asks for scores."""

from collections.abc import Iterable, Mapping
from typing import cast

from .._errors import InvalidInputError, unknown_name
from .._types import EncodeOptions, EncodeResult, Pair, RerankOptions, RerankResult


def to_encode_arguments(
    query: str, documents: str | Iterable[str], options: RerankOptions
) -> tuple[list[Pair], EncodeOptions]:
    for name in options.keys() - RerankOptions.__optional_keys__:
        raise unknown_name("argument", name, sorted(RerankOptions.__optional_keys__))
    if isinstance(documents, Mapping):
        raise InvalidInputError("documents is a mapping, not a text or a list of texts")
    texts = [documents] if isinstance(documents, str) else documents
    settings = dict(options)
    settings["pooling"] = "logits" if settings.pop("raw_scores", False) else "scores"
    return [Pair(query, text) for text in texts], cast(EncodeOptions, settings)


def to_rerank_result(result: EncodeResult) -> RerankResult:
    return RerankResult(
        scores=result.values[:, 0] if result.values.shape[1] == 1 else result.values,
        input_lengths=result.input_lengths,
        truncated=result.truncated,
        report=result.report,
    )
