"""`score`, which is an Encode that asks for log-probabilities."""

from typing import cast

from .._errors import unknown_name
from .._types import EncodeOptions, EncodeResult, ScoreOptions, ScoreResult


def to_score_settings(options: ScoreOptions) -> EncodeOptions:
    for name in options.keys() - ScoreOptions.__optional_keys__:
        raise unknown_name("argument", name, sorted(ScoreOptions.__optional_keys__))
    return cast(EncodeOptions, {**options, "pooling": "logprobs"})


def to_score_result(result: EncodeResult) -> ScoreResult:
    return ScoreResult(
        logprobs=result.values[:, 0],
        input_lengths=result.input_lengths,
        truncated=result.truncated,
        report=result.report,
        token_ids=result.token_ids,
        token_offsets=result.token_offsets,
    )
