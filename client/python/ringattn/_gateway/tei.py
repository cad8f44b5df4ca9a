"""The HTTP routes of Hugging Face's text-embeddings-inference."""

from collections.abc import Iterable, Iterator
from typing import Any

from .._types import Input, Pair
from . import operations
from .engine import Job, Reading
from .errors import Fault, RequestError, invalid
from .model import Token
from .operations import Floats
from .routes import (
    BOOLEAN,
    COUNT,
    FLAG,
    INPUTS,
    INTEGER,
    NUMBER,
    STRING,
    TEXT,
    TEXTS,
    Api,
    Field,
    Json,
    Route,
    Type,
    array,
    check_fields,
    group,
    is_ids,
    json_array,
    json_arrays,
    one_of,
    record,
    show,
    to_inputs,
    to_json,
)


def _reading(asked: Json) -> Reading:
    side = asked.get("truncation_direction")
    return Reading(
        truncate=asked.get("truncate", True),
        side=side and side.lower(),
        prompt_name=asked.get("prompt_name"),
    )


def _inputs(asked: Json) -> list[Input]:
    inputs = to_inputs("inputs", asked["inputs"])
    operations.check_filled(inputs)
    return inputs


def _rows(values: Floats) -> Iterator[bytes]:
    return json_array(len(values), values.shape[1], values.__getitem__)


async def _embed(job: Job, asked: Json) -> Iterable[bytes]:
    operations.check_embeds(job.model)
    # Some releases of huggingface_hub's client put the options there.
    for name, value in check_fields(asked.get("parameters", {}), _EMBEDDING).items():
        if asked.setdefault(name, value) != value:
            raise invalid(f"{name} has one value in parameters, and another beside it", name)
    values = await operations.embed(
        job,
        _inputs(asked),
        _reading(asked),
        dimensions=asked.get("dimensions"),
        normalize=asked.get("normalize", True),
    )
    return _rows(values)


async def _embed_all(job: Job, asked: Json) -> Iterable[bytes]:
    operations.check_embeds(job.model)
    return json_arrays(map(_rows, await operations.embed_all(job, _inputs(asked), _reading(asked))))


async def _embed_sparse(job: Job, asked: Json) -> Iterable[bytes]:
    raise RequestError(Fault.WRONG_MODEL, operations.NO_SPARSE)


async def _similarity(job: Job, asked: Json) -> Iterable[bytes]:
    operations.check_embeds(job.model)
    given = check_fields(asked["inputs"], _SENTENCES)
    reading = _reading(check_fields(asked.get("parameters", {}), _READING))
    operations.check_count("sentences", given["sentences"])
    if not given["source_sentence"]:
        raise RequestError(Fault.EMPTY, "source_sentence is empty")
    inputs = [*given["sentences"], given["source_sentence"]]  # So that errors count as users do.
    operations.check_filled(inputs)
    values = await operations.embed(job, inputs, reading, normalize=True)
    return [to_json((values[:-1] * values[-1]).sum(axis=1))]


async def _rerank(job: Job, asked: Json) -> Iterable[bytes]:
    operations.check_count("texts", texts := asked["texts"])
    pairs = [Pair(asked["query"], text) for text in texts]
    ranked = await operations.rerank(job, pairs, _reading(asked), asked.get("raw_scores", False))
    if asked.get("return_text"):
        return [to_json([{"index": n, "text": texts[n], "score": score} for n, score in ranked])]
    return [to_json([{"index": index, "score": score} for index, score in ranked])]


def _text_or_pair(value: Any, name: str) -> Input:
    if type(value) is str:
        return value
    if not (TEXTS.fits(value) and 1 <= len(value) <= 2):
        raise invalid(
            f"{name} is {show(value)}, and must be one string or a pair. "
            'Send several inputs as [["one"], ["another"]].',
            "inputs",
        )
    return Pair(*value) if len(value) == 2 else str(value[0])


async def _predict(job: Job, asked: Json) -> Iterable[bytes]:
    given = asked["inputs"]
    if several := type(given) is list and not (given and type(given[0]) is str):
        operations.check_count("inputs", given)
        inputs = [_text_or_pair(each, f"input {index}") for index, each in enumerate(given)]
    else:
        inputs = [_text_or_pair(given, "inputs")]
    operations.check_filled(inputs)
    options = check_fields(asked.get("parameters", {}), _CLASSIFYING)
    raw = asked.get("raw_scores", "function_to_apply" in options)
    if "function_to_apply" in options and not raw:
        raise invalid("raw_scores is false, but function_to_apply asks for logits", "raw_scores")
    rows = await operations.predict(job, inputs, _reading(asked), raw)
    rows = [row[: options.get("top_k")] for row in rows]
    # huggingface_hub's client always sends parameters, and expects a list for each input.
    return [to_json(rows if several or "parameters" in asked else rows[0])]


def _tokens(tokens: list[Token]) -> Iterator[bytes]:
    return json_array(len(tokens), 32, lambda part: [token._asdict() for token in tokens[part]])


async def _tokenize(job: Job, asked: Json) -> Iterable[bytes]:
    texts = [asked["inputs"]] if type(asked["inputs"]) is str else asked["inputs"]
    operations.check_count("inputs", texts)
    adds = asked.get("add_special_tokens", True)
    results = await operations.tokenize(job, texts, adds, asked.get("prompt_name"))
    return json_arrays(map(_tokens, results))


async def _decode(job: Job, asked: Json) -> Iterable[bytes]:
    inputs = [asked["ids"]] if asked["ids"] and is_ids(asked["ids"]) else asked["ids"]
    operations.check_count("ids", inputs)
    return [to_json(await operations.decode(job, inputs, asked.get("skip_special_tokens", True)))]


async def _info(job: Job, asked: Json) -> Iterable[bytes]:
    model = job.model
    more = {"model_type": operations.describe_kind(model), "served_model_name": model.name}
    return [to_json(operations.describe(model) | more | {"auto_truncate": True})]


async def _whatever_fits(job: Job, asked: Json) -> Iterable[bytes]:
    if "query" in asked or "texts" in asked:
        return await _rerank(job, check_fields(asked, _RERANK))
    if type(asked.get("inputs")) is dict:
        return await _similarity(job, check_fields(asked, _SIMILARITY))
    if job.model.kind == "embedding":
        return await _embed(job, check_fields(asked, _EMBED))
    return await _predict(job, check_fields(asked, _PREDICT))


def _render_error(error: RequestError) -> tuple[int, Json]:
    codes = error.fault.value
    return codes.tei_status, {"error": str(error), "error_type": codes.tei_type}


API = Api("text-embeddings-inference", _render_error, record(error=STRING, error_type=STRING))

_SIDE = Type(
    '"Left" or "Right"',
    lambda value: type(value) is str and value.lower() in ("left", "right"),
    {"enum": ["Left", "Right", "left", "right"]},
)
_CUTTING = {
    "truncate": Field(FLAG, "Cuts an input that passes the model's limit. True by default."),
    "truncation_direction": Field(_SIDE, "The end that is cut off. By default the checkpoint's."),
}
_PROMPT = {"prompt_name": Field(TEXT, "Uses this one of the checkpoint's prompts.")}
_READING = _CUTTING | _PROMPT
_RAW = {"raw_scores": Field(FLAG, "Gives the logits.")}
_EMBED_ALL = {"inputs": Field(INPUTS, "A text, token ids, or an array of either.", True)} | _READING
_EMBEDDING = _READING | {
    "normalize": Field(FLAG, "Scales each vector to length 1. True by default."),
    "dimensions": Field(COUNT, "Keeps this many leading values, before normalisation."),
    "encoding_format": Field(one_of("float"), "For base64, use /v1/embeddings."),
}
_EMBED = _EMBED_ALL | _EMBEDDING
_EMBED["parameters"] = Field(group(_EMBEDDING), "Another place for the fields other than inputs.")
_SENTENCES = {
    "source_sentence": Field(TEXT, "What the others are compared with.", required=True),
    "sentences": Field(TEXTS, "The others.", required=True),
}
_SIMILARITY = {
    "inputs": Field(group(_SENTENCES), "The texts.", required=True),
    "parameters": Field(group(_READING), "How they are read."),
}
_RERANK = {
    "query": Field(TEXT, "What the texts are ranked for.", required=True),
    "texts": Field(TEXTS, "The texts.", required=True),
    "return_text": Field(FLAG, "Gives each result its text."),
    **_RAW,
    **_CUTTING,
}
_CLASSIFYING = {
    "top_k": Field(COUNT, "Gives only this many of the best labels."),
    "function_to_apply": Field(one_of("none"), "Gives the logits."),
}
_PAIRS = Type(INPUTS.wanted, INPUTS.fits, {"anyOf": [STRING, array(STRING), array(array(STRING))]})
_PREDICT = {
    "inputs": Field(_PAIRS, "A text, a pair, or an array of arrays of one or two texts.", True),
    "parameters": Field(group(_CLASSIFYING), "With it, even one input gets a list of its own."),
    **_RAW,
    **_CUTTING,
}
_TEXT_OR_TEXTS = Type(
    "a string or an array of strings",
    lambda value: type(value) is str or TEXTS.fits(value),
    {"anyOf": [STRING, array(STRING)]},
)
_TOKENIZE = {
    "inputs": Field(_TEXT_OR_TEXTS, "The texts.", required=True),
    "add_special_tokens": Field(FLAG, "True by default."),
    **_PROMPT,
}
_IDS = Type(
    "token ids, or an array of them",
    lambda value: is_ids(value) or (type(value) is list and all(map(is_ids, value))),
    {"anyOf": [array(INTEGER), array(array(INTEGER))]},
)
_DECODE = {
    "ids": Field(_IDS, "The tokens of each text.", required=True),
    "skip_special_tokens": Field(FLAG, "True by default."),
}
_ANYTHING = Type("anything", lambda value: True, {})
_ROOT = {
    name: Field(_ANYTHING, "As for /embed, /similarity, /rerank or /predict.")
    for name in _EMBED | _RERANK | _PREDICT
}

_VECTORS = array(array(NUMBER))
_RANKS = array(record(index=INTEGER, score=NUMBER, text=STRING))
_LABELS = array(record(score=NUMBER, label=STRING))
_PREDICTIONS = {"anyOf": [_LABELS, array(_LABELS)]}
_PLACE = {"type": ["integer", "null"]}
_TOKENS = array(array(record(id=INTEGER, text=STRING, special=BOOLEAN, start=_PLACE, stop=_PLACE)))
_INFO = record(
    model_id=STRING,
    model_dtype=STRING,
    model_type={"type": "object"},
    max_input_length=INTEGER,
    max_batch_tokens=INTEGER,
    max_client_batch_size=INTEGER,
    max_concurrent_requests=INTEGER,
    version=STRING,
)
_ANY_REPLY = {"anyOf": [_VECTORS, array(NUMBER), _RANKS, _PREDICTIONS]}

ROUTES = [
    Route("POST", "/embed", API, "Embed texts or token ids", _embed, _VECTORS, _EMBED),
    Route("POST", "/embed_all", API, "Embed every token", _embed_all, array(_VECTORS), _EMBED_ALL),
    Route("POST", "/embed_sparse", API, "Always refused", _embed_sparse, {}, _EMBED_ALL),
    Route("POST", "/similarity", API, "Give cosines", _similarity, array(NUMBER), _SIMILARITY),
    Route("POST", "/rerank", API, "Rank texts for a query, best first", _rerank, _RANKS, _RERANK),
    Route("POST", "/predict", API, "Score labels, best first", _predict, _PREDICTIONS, _PREDICT),
    Route("POST", "/tokenize", API, "Turn texts into tokens", _tokenize, _TOKENS, _TOKENIZE),
    Route("POST", "/decode", API, "Turn token ids into texts", _decode, array(STRING), _DECODE),
    Route("POST", "/", API, "Do what suits the model", _whatever_fits, _ANY_REPLY, _ROOT),
    Route("GET", "/info", API, "Describe the model and the limits", _info, _INFO),
]
