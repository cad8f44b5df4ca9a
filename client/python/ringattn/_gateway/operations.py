"""What the routes compute, whichever API asks for it."""

from collections.abc import Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import __version__
from .._sdk.messages import from_enum
from .._types import Input, Pair
from ..v1 import ringattn_pb2 as pb
from . import limits
from .engine import TOKENIZING_THREADS, Job, Reading, size_of
from .errors import Fault, RequestError, invalid
from .model import Sequences, ServedModel, Token

Floats = NDArray[np.float32]

NO_SPARSE = "sparse embeddings are not supported: ringattn gives dense ones, from /embed"
_DTYPES = {pb.DTYPE_F32: "float32", pb.DTYPE_F16: "float16", pb.DTYPE_BF16: "bfloat16"}


def check_count(name: str, inputs: Sized) -> None:
    if not inputs:
        raise RequestError(Fault.EMPTY, f"{name} is missing or empty", name)
    if len(inputs) > limits.MAX_INPUTS:
        raise invalid(f"{name} has {len(inputs)} items, and the limit is {limits.MAX_INPUTS}", name)


def check_filled(inputs: list[Input]) -> None:
    """text-embeddings-inference refuses an empty text, which the other APIs take."""
    for index, content in enumerate(inputs):
        if not size_of(content):
            raise RequestError(Fault.EMPTY, f"input {index} is empty")


def _wrong_model(model: ServedModel, wanted: str) -> RequestError:
    kind, route = {
        "embedding": ("an embedding model", "/embed"),
        "reranker": ("a reranker", "/rerank"),
        "classifier": (f"a classifier with {len(model.labels)} labels", "/predict"),
    }[model.kind]
    return RequestError(Fault.WRONG_MODEL, f"{model.name} is {kind}, not {wanted}. Try {route}.")


def check_embeds(model: ServedModel) -> None:
    if model.kind != "embedding":
        raise _wrong_model(model, "an embedding model")


def _unit(rows: Floats) -> Floats:
    scaled: Floats = rows / np.sqrt(np.vecdot(rows, rows) + 1e-24)[:, None]
    return scaled


async def _unscaled_pooling(job: Job) -> "pb.Pooling":
    """The service normalises only its own pooling. Naming that pooling gives the same direction,
    unless the checkpoint has dense layers too, and one sample shows whether it has."""
    model, about = job.model, job.model.description
    if model.unscaled_pooling is None and about.pooling and about.width == about.embedding_width:
        sample = Sequences([pb.EncodeRequest(sequences=[{"ids": [0]}]).SerializeToString()], [1])
        own = await job.encode(sample, pb.EncodeRequest(), about.width)
        named = await job.encode(sample, pb.EncodeRequest(pooling=about.pooling), about.width)
        same = own[0] @ _unit(named)[0] > 0.999
        model.unscaled_pooling = about.pooling if same else pb.POOLING_AUTO
    if not model.unscaled_pooling:
        raise invalid(
            f"normalize is false, but {model.name} has layers between its pooling and its "
            "normalisation, so it gives only normalised embeddings",
            "normalize",
        )
    return model.unscaled_pooling


async def embed(
    job: Job,
    inputs: list[Input],
    reading: Reading,
    *,
    dimensions: int | None = None,
    normalize: bool | None = None,
    execution: pb.Execution | None = None,
) -> Floats:
    """Unless `normalize` is set, the checkpoint decides."""
    about = job.model.description
    width = about.embedding_width
    if dimensions is not None and not 1 <= dimensions <= width:
        raise invalid(f"dimensions is {dimensions}, and must be from 1 to {width}")
    settings = pb.EncodeRequest(dimensions=dimensions, execution=execution)
    if normalize is False and about.normalize:
        settings.pooling = await _unscaled_pooling(job)
    sequences = await job.tokenize(inputs, reading, "auto")
    values = await job.encode(sequences, settings, dimensions or width)
    return _unit(values) if normalize else values


async def embed_all(job: Job, inputs: list[Input], reading: Reading) -> list[Floats]:
    sequences = await job.tokenize(inputs, reading, "none")
    settings = pb.EncodeRequest(pooling=pb.POOLING_NONE)
    values = await job.encode(sequences, settings, job.model.description.width)
    return np.split(values, np.cumsum(sequences.lengths[:-1], dtype=int))


async def _score(job: Job, inputs: list[Input], reading: Reading, raw: bool) -> Floats:
    """Unless they are `raw`, a sigmoid of one logit, or a softmax of several."""
    sequences = await job.tokenize(inputs, reading, "none")
    settings = pb.EncodeRequest(pooling=pb.POOLING_LOGITS)
    logits = await job.encode(sequences, settings, len(job.model.labels))
    if raw:
        return logits
    total = np.logaddexp.reduce(logits, axis=1, keepdims=True)
    scores: Floats = np.exp(logits - (np.logaddexp(total, 0) if logits.shape[1] == 1 else total))
    return scores


def _best_first(scores: Floats) -> list[tuple[int, float]]:
    order = np.argsort(-scores, kind="stable")
    return list(zip(order.tolist(), scores[order].tolist(), strict=True))


async def rerank(
    job: Job, pairs: list[Pair], reading: Reading, raw: bool
) -> list[tuple[int, float]]:
    """Each pair's index and score, best first."""
    if len(job.model.labels) != 1:
        raise _wrong_model(job.model, "a reranker")
    return _best_first((await _score(job, [*pairs], reading, raw))[:, 0])


async def predict(
    job: Job, inputs: list[Input], reading: Reading, raw: bool
) -> list[list[dict[str, Any]]]:
    """For each input, every label with its score, best first."""
    if not (labels := job.model.labels):
        raise _wrong_model(job.model, "a classifier")
    return [
        [{"score": score, "label": labels[index]} for index, score in _best_first(row)]
        for row in await _score(job, inputs, reading, raw)
    ]


def _check_size(job: Job, inputs: list[str] | list[list[int]], unit: str) -> int:
    if (size := sum(map(len, inputs))) > limits.MAX_TOKENIZE_SIZE:
        message = f"the inputs have {size:,} {unit}, and the limit is {limits.MAX_TOKENIZE_SIZE:,}"
        raise RequestError(Fault.TOO_LARGE, message)
    job.lease.take("the tokens", 96 * size)
    return size + 16 * len(inputs)


def check_texts(texts: list[str]) -> None:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    for index, text in enumerate(texts):
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise invalid(f"input {index}: character {error.start + 1} is not UTF-8") from None


async def tokenize(
    job: Job, texts: list[str], add_special_tokens: bool, prompt_name: str | None
) -> list[list[Token]]:
    size = _check_size(job, texts, "characters")
    check_texts(texts)
    return await job.engine.compute(
        size, job.model.tokenize, texts, add_special_tokens, prompt_name
    )


async def decode(job: Job, inputs: list[list[int]], skip_special_tokens: bool) -> list[str]:
    size = _check_size(job, inputs, "ids")
    return await job.engine.compute(size, job.model.decode, inputs, skip_special_tokens)


def describe(model: ServedModel) -> dict[str, Any]:
    """What /info shares with tei.v1's Info."""
    return {
        "version": __version__,
        "sha": None,
        "docker_label": None,
        "model_id": model.name,
        "model_sha": model.description.revision or None,
        "model_dtype": _DTYPES[model.description.dtype],
        "max_concurrent_requests": limits.MAX_REQUESTS,
        "max_input_length": model.max_tokens,
        "max_batch_tokens": limits.MAX_CALL_TOKENS,
        "max_batch_requests": None,
        "max_client_batch_size": limits.MAX_INPUTS,
        "tokenization_workers": TOKENIZING_THREADS,
    }


def describe_kind(model: ServedModel) -> dict[str, Any]:
    if model.kind == "embedding":
        pooling = from_enum(pb.Pooling, model.description.pooling)
        return {"embedding": {"pooling": "last_token" if pooling == "last" else pooling}}
    labels = list(enumerate(model.labels))
    names = {
        "id2label": {str(n): name for n, name in labels},
        "label2id": {v: n for n, v in labels},
    }
    return {model.kind: names}
