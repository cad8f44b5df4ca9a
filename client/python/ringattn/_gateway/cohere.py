"""Cohere's rerank API, which vLLM and Jina speak too."""

from collections.abc import Iterable
from typing import Any

from .._types import Pair
from . import operations
from .engine import Job, Reading
from .errors import RequestError, invalid
from .routes import (
    COUNT,
    FLAG,
    INTEGER,
    NUMBER,
    STRING,
    TEXT,
    Api,
    Field,
    Json,
    Route,
    Type,
    array,
    record,
    show,
    to_json,
)


def _text(index: int, document: Any) -> str:
    text = document.get("text") if type(document) is dict else document
    if type(text) is not str:
        raise invalid(f'document {index} is {show(document)}, not a string or {{"text": string}}')
    return text


async def _rerank(job: Job, asked: Json) -> Iterable[bytes]:
    operations.check_count("documents", asked["documents"])
    texts = shortened = [_text(*each) for each in enumerate(asked["documents"])]
    if (most := asked.get("max_tokens_per_doc", job.model.max_tokens)) < job.model.max_tokens:
        operations.check_texts(texts)
        size = sum(map(len, texts))
        shortened = [await job.engine.compute(size, job.model.shorten, t, most) for t in texts]
    pairs = [Pair(asked["query"], text) for text in shortened]
    ranked = await operations.rerank(
        job, pairs, Reading(truncate=asked.get("truncate", True)), False
    )
    results: list[Json] = [
        {"index": index, "relevance_score": score} for index, score in ranked[: asked.get("top_n")]
    ]
    if asked.get("return_documents"):
        for result in results:
            result["document"] = {"text": texts[result["index"]]}
    assert job.usage.report is not None
    reply = {
        "id": job.usage.report.job_id,
        "model": job.model.name,
        "results": results,
        "usage": {"total_tokens": job.usage.tokens},
    }
    return [to_json(reply)]


def _render_error(error: RequestError) -> tuple[int, Json]:
    return error.fault.value.status, {"message": str(error)}


_API = Api("Cohere", _render_error, record(message=STRING))
_DOCUMENT = record(text=STRING)
_FIELDS = {
    "query": Field(TEXT, "What the documents are ranked for.", required=True),
    "documents": Field(
        Type("an array", lambda value: type(value) is list, array({"anyOf": [STRING, _DOCUMENT]})),
        "Texts, or objects with a text.",
        required=True,
    ),
    "model": Field(TEXT, "Any name. The reply names the one model that is served."),
    "top_n": Field(COUNT, "Gives only this many of the best."),
    "return_documents": Field(FLAG, "Gives each result its text."),
    "max_tokens_per_doc": Field(COUNT, "Cuts each document to this many tokens first."),
    "rank_fields": Field(
        Type('["text"]', lambda value: value == ["text"], {"const": ["text"]}),
        "Only a document's text can be ranked.",
    ),
    "truncate": Field(FLAG, "Cuts a pair that passes the model's limit. True by default."),
}
_REPLY = record(
    id=STRING,
    model=STRING,
    results=array(record(index=INTEGER, relevance_score=NUMBER, document=_DOCUMENT)),
    usage=record(total_tokens=INTEGER),
)
ROUTES = [
    Route("POST", path, _API, "Rank documents for a query, best first", _rerank, _REPLY, _FIELDS)
    for path in ("/v1/rerank", "/v2/rerank")
]
