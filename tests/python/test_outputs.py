"""Encode's shortened vectors, spans and streamed rows, from both clients."""

import asyncio
import re

import numpy as np
import pytest

from ringattn import AsyncClient, Execution, InvalidInputError, UnavailableError

TEXT = "Berlin is a city. It has 3.8 million people. İt is unbelievably old."
CLS, SEP, HELLO = 101, 102, 7592


def normalised(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def test_dimensions_shorten_a_vector_before_it_is_normalised(client):
    whole = np.asarray(client.encode([TEXT, "b"]))
    short = client.encode([TEXT, "b"], dimensions=20).values
    np.testing.assert_allclose(short, normalised(whole[:, :20]), atol=1e-6)


@pytest.mark.parametrize("cp_size", [None, 3])
def test_spans_pool_their_own_tokens_of_the_whole_text(client, cp_size):
    hidden = client.encode([TEXT, [CLS, HELLO, SEP]], pooling="none").values
    text, ids = hidden[:-3], hidden[-3:]
    second, third = TEXT.index("It"), TEXT.index("İt")
    result = client.encode(
        [TEXT, [CLS, HELLO, SEP], [CLS, HELLO, SEP]],
        spans=[[(second, third), (0, second), (third, len(TEXT))], None, [(1, 3)]],
        execution=Execution(cp_size=cp_size),
    )
    parts = [text[6:14], text[1:6], text[14:-1], ids, ids[1:]]
    expected = normalised(np.stack([part.mean(0) for part in parts]))
    np.testing.assert_allclose(result.values, expected, atol=1e-5)


def test_spans_keep_their_places_across_batches(client):
    inputs = [[CLS, 1000 + n, *[HELLO] * 30, SEP] for n in range(60)]
    spans = [[(at, at + 1) for at in range(1 + n % 3)] for n in range(60)]
    values = client.encode(inputs, spans=spans).values
    assert len(values) == 120
    last = client.encode(inputs[-1:], spans=spans[-1:]).values
    np.testing.assert_allclose(values[-3:], last, atol=1e-5)


def test_rows_may_be_streamed_in_place_of_being_kept(client):
    texts = ["word " * 200] * 6
    blocks = {}
    result = client.encode(texts, pooling="none", on_rows=blocks.__setitem__)
    assert (len(result.values), len(blocks) > 1) == (0, True)
    rows = np.concatenate([blocks[first] for first in sorted(blocks)])
    expected = client.encode(texts[0], pooling="none").values
    np.testing.assert_allclose(rows, np.tile(expected, (6, 1)), atol=1e-4)


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("a", {"dimensions": 0}, "dimensions is 0"),
        ("a", {"dimensions": 385}, "from 1 to 384"),
        ("a", {"dimensions": 2, "pooling": "none"}, "pooling none"),
        ("a", {"spans": [[(0, 1)]], "pooling": "none"}, "pooling none"),
        ("a", {"spans": [[(0, 2)]]}, "span [0, 2) is empty or outside its 1 characters"),
        ("a  b", {"spans": [[(1, 2)]]}, "holds no token"),
        ("a", {"spans": [(0, 1)]}, "span 0 is not two integers"),
        ("a", {"spans": [[]]}, "empty list of spans"),
        ("a", {"spans": []}, "spans has 0 entries"),
        ("a " * 300, {"spans": [[(0, 600)]], "truncate": True}, "passes the cut"),
        ("a", {"prompt_name": "question"}, "'question'"),
        ([CLS], {"prompt": "query: "}, "take no prompt"),
        ("a", {"dimension": 3}, "Did you mean 'dimensions'?"),
    ],
)
def test_a_bad_option_is_named(client, text, options, cause):
    with pytest.raises(InvalidInputError, match=re.escape(cause)):
        client.encode([text], **options)


def test_the_asyncio_client_agrees_with_the_blocking_one(service, client):
    texts = [f"text number {n}" for n in range(20)]

    async def main():
        async with AsyncClient(service.address) as other:
            assert await other.model() == client.model()
            assert (await other.status()).ready
            with pytest.raises(InvalidInputError, match="cp_size is 4"):
                await other.encode("a", execution=Execution(cp_size=4))
            return await asyncio.gather(*map(other.encode, texts))

    np.testing.assert_allclose(np.concatenate(asyncio.run(main())), client.encode(texts), atol=1e-5)


def test_the_asyncio_client_says_when_no_service_answers(tmp_path):
    async def main():
        async with AsyncClient(f"unix:{tmp_path}/absent") as lost:
            await lost.encode("a")

    with pytest.raises(UnavailableError, match="no service answers"):
        asyncio.run(main())
