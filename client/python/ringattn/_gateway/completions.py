"""OpenAI's completions API, as far as evaluation harnesses use it: to score a prompt."""

import itertools
import time
import uuid
from collections.abc import Iterable, Iterator

import numpy as np

from .._types import Input
from ..v1 import ringattn_pb2 as pb
from .engine import Job, Reading
from .errors import Fault, RequestError, invalid
from .model import ServedModel
from .openai import API
from .operations import Floats
from .routes import (
    FLAG,
    INPUTS,
    INTEGER,
    STRING,
    TEXT,
    Field,
    Json,
    Route,
    Type,
    array,
    json_arrays,
    record,
    to_inputs,
    to_json,
)

_BYTES_A_TOKEN = 96  # Of its part of the reply.
_READING = Reading(truncate=False, remedy="Send a shorter prompt.")


def _only(*values: object, why: str = "") -> Type:
    """For a field of which ringattn can obey only some values."""
    wanted = " or ".join(to_json(value).decode() for value in values)
    return Type(
        f"{wanted}, as ringattn {why}" if why else wanted,
        lambda given: any(
            given == v and (type(given) is bool) == (type(v) is bool) for v in values
        ),
        {"enum": list(values)},
    )


def _logprobs(pieces: list[str], values: Floats, likeliest: list[str], top: Floats) -> Json:
    """`likeliest` and `top` are about the token after each, and may be empty."""
    own: list[float | None] = [None, *values[1:].tolist()]
    tops: list[dict[str, float | None] | None] = [None]
    for piece, value, best, best_value in zip(
        pieces[1:], own[1:], likeliest, top.tolist(), strict=False
    ):
        tops.append({piece: value} | {best: best_value})  # Two tokens may be spelt alike.
    return {
        "tokens": pieces,
        "token_logprobs": own,
        "top_logprobs": tops if likeliest else None,
        "text_offset": list(itertools.accumulate(map(len, pieces[:-1]), initial=0)),
    }


def _choice(model: ServedModel, asked: Json, prompt: Input, ids: list[int], rows: Floats) -> Json:
    """A row is a token's log-probability, and then that and the id of the likeliest next one."""
    values, top, best = rows[:, 0], rows[:, 1], rows[:, 2].astype(int).tolist()
    first = 0 if asked.get("echo") else len(ids)
    pieces = model.split(prompt) if isinstance(prompt, str) and not first else []
    if asked["max_tokens"]:
        ids, values = [*ids, best[-1]], np.append(values, top[-1])
    if len(pieces) < len(ids):
        pieces += model.spell(ids)[len(pieces) :]
    choice: Json = {
        "text": "".join(pieces[first:]),
        "logprobs": None,
        "finish_reason": "length",
    }
    if "logprobs" in asked:
        likeliest = model.spell_next(ids, pieces, best) if asked["logprobs"] else []
        lists = _logprobs(pieces, values, likeliest, top)
        choice["logprobs"] = {name: each and each[first:] for name, each in lists.items()}
    return choice


def _ids_of(message: bytes) -> list[int]:
    return list(pb.EncodeRequest.FromString(message).sequences[0].ids)


async def _completions(job: Job, asked: Json) -> Iterable[bytes]:
    model = job.model
    if obstacle := model.description.logprobs_obstacle:
        message = f"{model.name} gives no log-probabilities: {obstacle}"
        raise RequestError(Fault.WRONG_MODEL, message)
    if not (asked["max_tokens"] or asked.get("echo")):
        raise invalid("max_tokens is 0 and echo is not true, which leaves no result", "echo")
    if asked["max_tokens"] and asked.get("temperature") != 0:
        raise invalid(
            "max_tokens 1 needs temperature 0, as ringattn does not sample", "temperature"
        )

    inputs = to_inputs("prompt", asked["prompt"])
    sequences = await job.tokenize(inputs, _READING, "logprobs")
    job.lease.take("the tokens", _BYTES_A_TOKEN * job.usage.tokens)
    settings = pb.EncodeRequest(pooling=pb.POOLING_LOGPROBS, predict_next=True)
    rows = np.split(
        await job.encode(sequences, settings, 3), np.cumsum(sequences.lengths[:-1], dtype=int)
    )

    def choices() -> Iterator[list[bytes]]:
        for index, (message, own) in enumerate(zip(sequences.messages, rows, strict=True)):
            choice = _choice(model, asked, inputs[index], _ids_of(message), own)
            yield [to_json({"index": index} | choice)]

    pieces: list[bytes] = await job.engine.compute(
        16 * job.usage.tokens, list, json_arrays(choices())
    )
    prompt, added = job.usage.tokens, int(asked["max_tokens"]) * len(inputs)
    rest = {
        "id": f"cmpl-{uuid.uuid4().hex}",
        "object": "text_completion",
        "created": int(time.time()),
        "model": model.name,
        "usage": {
            "prompt_tokens": prompt,
            "completion_tokens": added,
            "total_tokens": prompt + added,
        },
    }
    return [b'{"choices":', *pieces, b",", to_json(rest)[1:]]


_WHOLE = Type("an integer", lambda value: type(value) is int, INTEGER)
_CHOICE = record(
    index=INTEGER,
    text=STRING,
    finish_reason=STRING,
    logprobs=record(
        tokens=array(STRING),
        token_logprobs=array({"type": ["number", "null"]}),
        top_logprobs=array({"type": ["object", "null"]}),
        text_offset=array(INTEGER),
    ),
)
ROUTES = [
    Route(
        "POST",
        "/v1/completions",
        API,
        "Score the tokens of prompts",
        _completions,
        record(
            id=STRING,
            object=STRING,
            created=INTEGER,
            model=STRING,
            choices=array(_CHOICE),
            usage=record(prompt_tokens=INTEGER, completion_tokens=INTEGER, total_tokens=INTEGER),
        ),
        {
            "prompt": Field(INPUTS, "A text, token ids, or an array of either.", required=True),
            "max_tokens": Field(
                _only(0, 1, why="does not generate text"),
                "1 adds the likeliest next token.",
                required=True,
            ),
            "echo": Field(FLAG, "Includes the prompt's tokens."),
            "logprobs": Field(_only(0, 1), "1 also gives the likeliest token at each place."),
            "temperature": Field(_only(0, 1), "Must be 0 if max_tokens is 1."),
            "top_p": Field(_only(1), "Nothing is sampled."),
            "seed": Field(_WHOLE, "Has no effect, as nothing is sampled."),
            "model": Field(TEXT, "Any name. The reply names the one model that is served."),
            "user": Field(TEXT, "Has no effect."),
            "n": Field(_only(1), "Choices for each prompt."),
            "best_of": Field(_only(1), "Candidates for each prompt."),
            "stream": Field(_only(False), "The reply comes whole."),
            "frequency_penalty": Field(_only(0), "There is no penalty."),
            "presence_penalty": Field(_only(0), "There is no penalty."),
        },
    )
]
