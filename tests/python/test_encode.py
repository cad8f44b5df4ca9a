"""Encode's inputs and outputs. test_encode_parity.py checks the numbers against the references."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from harness import assert_refused, run, run_json
from ringattn import InvalidInputError
from ringattn._sdk import encode
from ringattn._sdk.tokenizer import Tokenizer
from ringattn.v1 import ringattn_pb2 as pb

CLS, SEP, HELLO, WORLD = 101, 102, 7592, 2088
LIMIT = 256  # MiniLM's own, from its sentence-transformers files.


def test_the_model_is_described(client):
    model = client.model()
    assert (model.width, model.max_tokens, model.vocab_size) == (384, LIMIT, 30522)
    assert (model.dtype, model.pooling, model.normalize) == ("f32", "mean", True)


def test_text_and_its_ids_give_the_same_vector(client):
    ids = [CLS, HELLO, WORLD, SEP]
    values = client.encode(["Hello world", ids, np.array(ids), "Something else"]).values
    np.testing.assert_allclose(values[1:3], values[[0, 0]], atol=1e-6)
    assert values[0] @ values[3] < 0.9


def test_the_padding_and_truncation_stored_in_the_tokenizer_are_ignored(client):
    assert client.encode(["", "hello", "hello " * 200]).input_lengths == [2, 3, 202]


def test_truncation_keeps_the_closing_token_only_where_there_is_one(client):
    long = [HELLO] * 300
    cut = client.encode(["hello " * 300, [CLS, *long, SEP], [CLS, *long]], truncate=True)
    closed, unclosed = [CLS, *long[: LIMIT - 2], SEP], [CLS, *long[: LIMIT - 1]]
    np.testing.assert_allclose(
        cut.values, client.encode([closed, closed, unclosed]).values, atol=1e-6
    )
    assert cut.input_lengths == [LIMIT] * 3
    assert cut.truncated == {0: 302, 1: 302, 2: 301}


def test_a_large_batch_keeps_its_order(client):
    texts = [f"number {n} " * (1 + n % 7) for n in range(600)]
    values = client.encode(texts).values
    for index in (0, 299, 599):
        np.testing.assert_allclose(values[index], client.encode(texts[index]).values[0], atol=1e-5)


@pytest.mark.parametrize("pooling", ["auto", "none"])
def test_a_corpus_too_large_for_one_request_takes_several(client, monkeypatch, pooling):
    texts = ["a", "b", "c", "d", "e " * 30, "f " * 10, "g " * 10]
    whole = client.encode(texts, pooling=pooling)
    monkeypatch.setattr(encode, "_CALL_VECTORS", 3)
    monkeypatch.setattr(encode, "_CALL_TOKENS", 24)
    monkeypatch.setattr(encode, "_GROUP_ITEMS", 2)
    done = []
    split = client.encode(texts, pooling=pooling, on_progress=lambda _, n, total: done.append(n))
    np.testing.assert_allclose(split.values, whole.values, atol=1e-4)
    assert done == sorted(done)
    assert {9, 12, 44, 68} <= set(done)  # Where each request ends.


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ([], "no sequences"),
        (["fine", []], "input 1 has no tokens"),
        ([[CLS, -1]], "token id -1 at position 1"),
        ([[2**40]], f"token id {2**40}"),
        ([CLS, SEP], "input 0 is 101, not text or token ids"),
        ([b"bytes"], "not text or token ids"),
        (["\udcff"], "not UTF-8"),
    ],
)
def test_bad_input_is_named(client, inputs, cause):
    with pytest.raises(InvalidInputError, match=cause):
        client.encode(inputs)


def test_files_texts_and_ids_come_out_in_that_order(service, client, tmp_path):
    text, ids, out = tmp_path / "a.txt", tmp_path / "ids.jsonl", tmp_path / "out.safetensors"
    text.write_text("Un café.\r\n", encoding="utf-16")
    ids.write_text(f"{[CLS, WORLD, SEP]}\n")
    reply = service.run("encode", "--ids", ids, "--text", "hi", text, "-", "-o", out, stdin="piped")
    assert (reply.returncode, reply.stdout) == (0, ""), reply.stderr
    expected = client.encode(["Un café.", "piped", "hi", "world"]).values
    np.testing.assert_allclose(load_file(out)["embeddings"], expected, atol=1e-6)


def test_a_corpus_takes_a_field_spans_and_dimensions(service, client, tmp_path):
    corpus, out = tmp_path / "corpus.jsonl", tmp_path / "out.safetensors"
    texts, spans = ["One. Two.", "hello " * 300], [[[0, 4], [4, 9]], None]
    records = [{"body": text, "parts": parts} for text, parts in zip(texts, spans, strict=True)]
    corpus.write_text("\n\n".join(map(json.dumps, records)))
    flags = ["--jsonl", corpus, "--field", "body", "--spans-field", "parts", "--dimensions", 16]
    assert_refused(service.run("encode", *flags, "-o", out), "line 3 has 302 tokens")
    assert not out.exists()
    reply = service.run("encode", *flags, "-o", out, "--truncate", "--json")
    assert "cut 1 input" in reply.stderr
    assert f"line 3: 302 tokens to {LIMIT}" in reply.stderr
    assert json.loads(reply.stdout)["truncated"] == {"1": 302}
    expected = client.encode(texts, spans=spans, dimensions=16, truncate=True).values
    assert expected.shape == (3, 16)
    np.testing.assert_allclose(load_file(out)["embeddings"], expected, atol=1e-6)


def test_pooling_none_gives_hidden_states_and_lengths(service, client, tmp_path):
    out = tmp_path / "out.safetensors"
    texts = ["--text", "hello", "--text", "hello world"]
    report = service.run_json("encode", *texts, "--pooling", "none", "--cp-size", 3, "-o", out)
    result = load_file(out)
    assert (report["cp_size"], result["input_lengths"].tolist()) == (3, [3, 4])
    first_rows = client.encode(["hello", "hello world"], pooling="cls").values
    np.testing.assert_allclose(result["hidden"][[0, 3]], first_rows, atol=1e-4)


def test_without_an_output_file_the_vectors_are_printed(service, client):
    reply = service.run("encode", "--text", "one", "--text", "two")
    printed = [json.loads(line) for line in reply.stdout.splitlines()]
    np.testing.assert_allclose(printed, client.encode(["one", "two"]).values, atol=1e-6)


def test_the_main_job_needs_no_server(minilm, client):
    flags = ["--model", minilm, "--device", "cpu", "--ranks", 4, "--cp-size", 4]
    report = run_json("encode", *flags, "--text", "A ring of four ranks.")
    assert (report["cp_size"], report["transport"], report["kernel"]) == (4, "gloo", "cpu")
    expected = client.encode("A ring of four ranks.").values
    np.testing.assert_allclose(report["embeddings"], expected, atol=1e-5)


def test_an_input_past_the_limit_is_refused_with_both_numbers(service, tmp_path):
    text = tmp_path / "long.txt"
    text.write_text("hello " * 300)
    reply = service.run("encode", text, "-o", tmp_path / "out.safetensors")
    assert_refused(reply, "long.txt has 302 tokens", f"limit is {LIMIT}", "--truncate")
    assert list(tmp_path.iterdir()) == [text]


def test_an_id_outside_the_vocabulary_is_named_by_its_line(service):
    reply = service.run("encode", "--ids", "-", stdin="[101]\n\n[101, 30522]\n")
    assert_refused(reply, "line 3: token id 30522")


def test_usage_errors_say_what_to_give(service, tmp_path):
    assert_refused(service.run("encode"), "FILE, --text, --jsonl or --ids")
    assert_refused(service.run("encode", tmp_path / "absent.txt"), "cannot read", "absent.txt")
    assert_refused(run("encode", "--text", "a"), "--model", "--server")
    assert_refused(run("encode", "--text", "a", "--model", tmp_path / "absent"), "does not exist")


def test_a_workers_refusal_of_a_checkpoint_is_relayed(tmp_path):
    config = {"model_type": "mamba", "architectures": ["MambaModel"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    reply = run("encode", "--text", "a", "--model", tmp_path, "--device", "cpu", "--ranks", 2)
    assert_refused(reply, "amba")
    assert len(reply.stderr.splitlines()) == 1


def test_a_huge_text_is_tokenised_only_as_far_as_is_needed(client):
    phrase = "the quick brown fox. "
    huge = client.encode(phrase * 1_000_000, truncate=True, timeout=float("inf"))
    np.testing.assert_array_equal(huge.values, client.encode(phrase * 99, truncate=True).values)
    assert huge.truncated[0] < 100_000
    with pytest.raises(InvalidInputError, match=r"has at least \d+ tokens"):
        client.encode(phrase * 20_000)


def test_a_mapping_is_not_taken_for_its_keys(client):
    with pytest.raises(InvalidInputError, match="mapping"):
        client.encode({"text": "hello"})


def test_every_file_of_ids_counts(service, tmp_path):
    (tmp_path / "a").write_text("[101, 102]")
    (tmp_path / "b").write_text("[101, 7, 102]")
    report = service.run_json("encode", "--ids", tmp_path / "a", "--ids", tmp_path / "b")
    assert report["input_lengths"] == [2, 3]


def test_ids_of_every_size_are_sent_as_they_are():
    ids = [0, 1, 127, 128, 2**14 - 1, 2**14, 2**21 - 1, 2**21, 2**28 - 1]
    tokenizer = Tokenizer(pb.Model(vocab_size=2**28, max_tokens=16, embedding_width=1))
    items = encode.to_items([ids, np.array(ids[::-1])], {"spans": [[(1, 3)], None]})
    request, _ = next(encode.EncodeJob(tokenizer, items, {}).calls(None))
    assert list(pb.EncodeRequest.FromString(request).sequences) == [
        pb.Sequence(ids=ids, spans=[pb.Span(begin=1, end=3)]),
        pb.Sequence(ids=ids[::-1]),
    ]


def test_rows_are_not_lost_to_a_function_that_nobody_awaits(client):
    async def on_rows(first, rows):
        pass

    with pytest.raises(InvalidInputError, match="on_rows is an async function"):
        client.encode("a", on_rows=on_rows)


@pytest.mark.parametrize(
    "content", [bytearray(b"hello"), {101, 102}, {101: 1}, [True, False], np.ones(3, bool)]
)
def test_other_collections_of_integers_are_not_taken_for_ids(client, content):
    with pytest.raises(InvalidInputError, match="not text or token ids"):
        client.encode([content])


def test_a_prompt_must_leave_room_for_the_text(client):
    words = client.model().max_tokens - 3  # With [CLS] and [SEP], that leaves one token.
    cats, law = client.encode(["cats a", "law a"], prompt="word " * words, truncate=True).values
    assert not np.allclose(cats, law, atol=1e-4)
    for count in words + 1, 10**6:
        with pytest.raises(InvalidInputError, match="the prompt leaves no room"):
            client.encode(["cats"], prompt="word " * count, truncate=True)
    with pytest.raises(InvalidInputError, match="the prompt leaves no room"):
        client.encode(["cats"], prompt="word " * words, prefix="word", truncate=True)


def test_an_execution_that_is_a_mapping_is_named(client):
    with pytest.raises(InvalidInputError, match="execution is a mapping"):
        client.encode("a", execution={"cp_size": 2})


def test_the_text_false_does_not_turn_truncation_on(client):
    with pytest.raises(InvalidInputError, match="truncate is the text 'false'"):
        client.encode("a", truncate="false")


def test_a_second_query_is_not_dropped(service):
    reply = service.run("rerank", "--query", "a", "--query", "b", "--text", "c")
    assert_refused(reply, "--query only once")
