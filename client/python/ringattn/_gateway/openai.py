"""OpenAI's embeddings API."""

import base64
import itertools
from collections.abc import Iterable

from .._errors import InvalidInputError
from .._sage import parse_sage
from .._sdk.messages import to_execution
from .._types import Execution
from ..v1 import ringattn_pb2 as pb
from . import operations
from .engine import Job, Reading
from .errors import Fault, RequestError, invalid
from .routes import (
    COUNT,
    FLAG,
    INPUTS,
    INTEGER,
    NUMBER,
    STRING,
    TEXT,
    Api,
    Field,
    Json,
    Route,
    array,
    json_array,
    one_of,
    record,
    to_inputs,
    to_json,
)

_REMEDY = 'Send "truncate": true to cut it, or start the gateway or `serve` with --auto-truncate.'
_FOREIGN_IDS = (
    "The token ids do not seem to come from this model's tokenizer, and another's give a wrong "
    "vector. Send text instead: with LangChain's OpenAIEmbeddings, set "
    "check_embedding_ctx_length=False."
)


def _render_error(error: RequestError) -> tuple[int, Json]:
    status = error.fault.value.status
    kind = "rate_limit_error" if status == 429 else "invalid_request_error"
    fields = {
        "message": str(error),
        "type": "server_error" if status >= 500 else kind,
        "param": error.field,
        "code": {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(status),
    }
    return status, {"error": fields}


def _execution(sage: str | None) -> pb.Execution | None:
    try:
        return None if sage is None else to_execution(Execution(sage=parse_sage("sage", sage)))
    except InvalidInputError as error:
        raise invalid(str(error), "sage") from None


async def _embeddings(job: Job, asked: Json) -> Iterable[bytes]:
    inputs, execution = to_inputs("input", asked["input"]), _execution(asked.get("sage"))
    reading = Reading(
        truncate=asked.get("truncate", job.engine.auto_truncate),
        prompt=asked.get("prompt"),
        prompt_name=asked.get("prompt_name"),
        remedy=_REMEDY,
    )
    ids = [item for item in inputs if type(item) is list]
    foreign = await job.engine.compute(sum(map(len, ids)), any, map(job.model.seems_foreign, ids))
    try:
        values = await operations.embed(
            job, inputs, reading, dimensions=asked.get("dimensions"), execution=execution
        )
    except (RequestError, InvalidInputError) as error:
        if foreign and getattr(error, "fault", Fault.INVALID) == Fault.INVALID:
            raise invalid(f"{str(error).rstrip('.')}. {_FOREIGN_IDS}") from None
        raise

    usage, as_base64 = job.usage, asked.get("encoding_format") == "base64"
    assert usage.report is not None
    rest: Json = {
        "model": job.model.name,
        "usage": {"prompt_tokens": usage.tokens, "total_tokens": usage.tokens},
    }
    if execution is not None:
        rest |= {"precision": usage.report.precision, "notes": list(usage.report.notes)}
    if foreign:
        rest.setdefault("notes", []).append(_FOREIGN_IDS)
        job.engine.warn_once("foreign-ids", f"/v1/embeddings: {_FOREIGN_IDS}")

    def item(index: int) -> Json:
        row = values[index]
        vector = base64.b64encode(row.astype("<f4", copy=False).data).decode() if as_base64 else row
        fields = {"object": "embedding", "index": index, "embedding": vector}
        if index in usage.truncated:
            fields["truncated_from"] = usage.truncated[index]
        return fields

    count, width = values.shape
    data = json_array(count, width, lambda part: list(map(item, range(count)[part])))
    return itertools.chain([b'{"object":"list","data":'], data, [b",", to_json(rest)[1:]])


def _describe(job: Job) -> Json:
    return {"id": job.model.name, "object": "model", "created": 0, "owned_by": "ringattn"}


async def _models(job: Job, asked: Json) -> Iterable[bytes]:
    return [to_json({"object": "list", "data": [_describe(job)]})]


async def _model(job: Job, asked: Json) -> Iterable[bytes]:
    if asked["name"] != job.model.name:
        message = f"there is no model {asked['name']!r:.80}, but {job.model.name!r}"
        raise RequestError(Fault.NOT_FOUND, message, "model")
    return [to_json(_describe(job))]


_OR_NULL = {"type": ["string", "null"]}
API = Api(
    "OpenAI",
    _render_error,
    record(error=record(message=STRING, type=STRING, param=_OR_NULL, code=_OR_NULL)),
)
_MODEL = record(id=STRING, object=STRING, created=INTEGER, owned_by=STRING)
_ITEM = record(
    object=STRING,
    index=INTEGER,
    embedding={"anyOf": [array(NUMBER), STRING]},
    truncated_from=INTEGER,
)
MODEL_ROUTE = Route("GET", "/v1/models/{name}", API, "Describe the served model", _model, _MODEL)
ROUTES = [
    Route(
        "POST",
        "/v1/embeddings",
        API,
        "Embed texts or token ids",
        _embeddings,
        record(
            object=STRING,
            data=array(_ITEM),
            model=STRING,
            usage=record(prompt_tokens=INTEGER, total_tokens=INTEGER),
            precision=STRING,
            notes=array(STRING),
        ),
        {
            "input": Field(INPUTS, "A text, token ids, or an array of either.", required=True),
            "model": Field(TEXT, "Any name. The reply names the one model that is served."),
            "user": Field(TEXT, "Has no effect."),
            "encoding_format": Field(one_of("float", "base64"), "base64 is little-endian fp32."),
            "dimensions": Field(COUNT, "Keeps this many leading values, before normalisation."),
            "prompt": Field(TEXT, "Goes before each text."),
            "prompt_name": Field(TEXT, "Uses this one of the checkpoint's prompts."),
            "truncate": Field(FLAG, "Cuts a long input. By default only under --auto-truncate."),
            "sage": Field(TEXT, '"auto" or "Q,K,V" turns on 8-bit attention.'),
        },
    ),
    Route(
        "GET",
        "/v1/models",
        API,
        "List the served model",
        _models,
        record(object=STRING, data=array(_MODEL)),
    ),
    MODEL_ROUTE,
]
