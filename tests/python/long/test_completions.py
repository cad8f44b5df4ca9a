"""/v1/completions, through OpenAI's client and as evaluation harnesses call it."""

import re

import numpy as np
import pytest

import language

openai = pytest.importorskip("openai", reason="needs the openai package")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI calls the route so.


def connect(service):
    url = re.search(r"^serving HTTP on (\S+)$", service.log.read_text(), re.MULTILINE)[1]
    transport = openai.DefaultHttpxClient(trust_env=False)  # Never through a proxy.
    return openai.OpenAI(base_url=url, api_key="unused", max_retries=0, http_client=transport)


@pytest.fixture(scope="module")
def complete(lm_service):
    with connect(lm_service) as api:
        yield lambda prompt, **fields: api.completions.create(model="any", prompt=prompt, **fields)


def test_an_echo_has_the_prompts_scores(complete, lm):
    texts = ["Keys travel round.", "A ring", " Un thé 😀 </s>\n"]
    reply, want = complete(texts, echo=True, logprobs=0, max_tokens=0), lm.score(texts)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(want.logprobs), 0)
    for index, (choice, own) in enumerate(zip(reply.choices, want.by_input(), strict=True)):
        assert (choice.index, choice.finish_reason) == (index, "length")
        assert choice.text == "".join(choice.logprobs.tokens) == texts[index]
        lists = choice.logprobs
        assert (lists.token_logprobs[0], lists.top_logprobs) == (None, None)
        np.testing.assert_allclose(lists.token_logprobs[1:], own[1:], atol=1e-5)
        for token, offset in zip(lists.tokens, lists.text_offset, strict=True):
            assert choice.text.startswith(token, offset)


def test_a_harness_can_tell_which_tokens_are_the_likeliest(complete, mixtral):
    ids = [1, 20, 30, 40]
    for _ in range(2):
        ids.append(int(language.distributions(mixtral, ids)[-1].argmax()))
    best = language.distributions(mixtral, ids).max(-1)
    reply = complete([ids], echo=True, logprobs=1, max_tokens=1, temperature=0, seed=1234)
    own, tops = reply.choices[0].logprobs.token_logprobs, reply.choices[0].logprobs.top_logprobs
    assert (own[0], tops[0], reply.usage.completion_tokens) == (None, None, 1)
    np.testing.assert_allclose(own[1:-1], language.logprobs(mixtral, [ids])[1:], atol=1e-4)
    np.testing.assert_allclose([max(top.values()) for top in tops[1:]], best, atol=1e-4)
    greedy = [value == max(top.values()) for value, top in zip(own[1:], tops[1:], strict=True)]
    assert greedy == [False, False, False, True, True, True]

    alone = complete(ids, logprobs=1, max_tokens=1, temperature=0).choices[0].logprobs
    assert (alone.token_logprobs, alone.top_logprobs) == (own[-1:], tops[-1:])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"max_tokens": 16}, "max_tokens is 16, and must be 0 or 1, as ringattn does not generate"),
        ({}, "max_tokens is missing"),
        ({"max_tokens": 0}, "echo is not true"),
        ({"max_tokens": 1}, "needs temperature 0"),
        ({"max_tokens": 0, "echo": True, "logprobs": 5}, "logprobs is 5, and must be 0 or 1"),
        ({"max_tokens": 0, "echo": True, "n": 2}, "n is 2, and must be 1"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(complete, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        complete("A ring", **fields)


def test_an_encoder_is_refused(service):
    with connect(service) as api, pytest.raises(openai.BadRequestError, match="no language head"):
        api.completions.create(model="any", prompt="A ring", echo=True, max_tokens=0)
