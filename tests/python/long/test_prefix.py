"""A shared prefix, against transformers on the prefix and each input together.

`pytest -s` prints what the docs quote.
"""

import asyncio
import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import checkpoints as tiny
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file
from tokenizers import normalizers, pre_tokenizers, processors

import families
import harness
import language
import ringattn
from ringattn import Execution, InvalidInputError
from ringattn._sdk.tokenizer import Tokenizer
from ringattn._types import Item
from ringattn.v1 import ringattn_pb2 as pb
from test_access import by_name, identity, scrape

PREFIX, *IDS = families.random_ids(301, 37, 800, 1, 2, 90)
LAYERS = [0, 2, -1]
# Beside the language models: every kind of position and of window.
CAUSAL = {name: families.VARIANTS[name] for name in ("qwen2-sliding", "rope-yarn", "rope-llama3")}
CAUSAL |= {"mistral": families.FAMILIES["mistral"]}
CAUSAL |= {"roberta": families.FAMILIES["roberta"] | {"is_decoder": True}}


def fresh(seed, length=50):
    """A prefix that no other test has left on the ranks."""
    return np.random.default_rng(seed).integers(families.VOCABULARY, size=length).tolist()


def assert_matches(name, client, model, prefix=PREFIX, sequences=IDS, head=True):
    want = language.after_prefix(model, prefix, sequences, LAYERS, head)
    for ranks in 1, 3:
        got = language.ours_after_prefix(client, prefix, sequences, LAYERS, head, **tiny.on(ranks))
        errors = {what: families.relative_error(got[what], want[what]) for what in want}
        print(f"\n{name} after a prefix of {len(prefix)} on {ranks} ranks: {errors}")
        assert max(errors.values()) <= 1e-4
        if head:
            assert np.abs(got["log-probabilities"] - want["log-probabilities"]).max() <= 1e-4


@pytest.mark.parametrize("length", [1, 2, 301, 1100])
def test_a_prefix_of_any_length(lm, mixtral, length):
    assert_matches("mixtral", lm, mixtral, fresh(length, length))


@pytest.mark.parametrize("name", ["qwen3_moe", "llama", "gemma3"])
def test_language_models(name, tmp_path):
    model = language.save(language.MODELS[name], tmp_path)
    with tiny.serve(tmp_path, 3) as client:
        assert_matches(name, client, model)
        assert_matches(name, client, model, PREFIX[:5], [IDS[2], IDS[3]])


@pytest.mark.parametrize("name", CAUSAL)
def test_positions_and_windows(name, tmp_path):
    model = families.build(CAUSAL[name], tmp_path)
    model.save_pretrained(tmp_path)
    with tiny.serve(tmp_path, 3) as client:
        assert_matches(name, client, model, [1, *PREFIX], head=False)  # 1 is RoBERTa's padding.


@pytest.mark.parametrize(
    "execution", [Execution(), Execution(cp_size=2, strategy="ulysses")], ids=["auto", "ulysses"]
)
def test_a_call_of_many_batches(lm, mixtral, execution):
    want = language.after_prefix(mixtral, PREFIX, IDS, LAYERS)["log-probabilities"]
    for outcome in "computed", "found":
        result = lm.score(IDS * 7, prefix=PREFIX, execution=execution)
        np.testing.assert_allclose(result.logprobs, np.tile(want, 7), atol=1e-4)
        assert result.report.prefix == outcome
    assert len(result.report.ranks) > 1


def test_pooling_and_spans_count_the_inputs_own_tokens(lm, mixtral):
    (rows,) = language.states(mixtral, [PREFIX + IDS[0]])
    rows = rows[-1, len(PREFIX) :]
    want = {"cls": rows[0], "last": rows[-1], "max": rows.max(0)}
    want["weighted_mean"] = np.average(rows, 0, range(1, len(rows) + 1))
    for pooling, vector in want.items():
        tiny.assert_close(lm.encode(IDS[:1], prefix=PREFIX, pooling=pooling).values, [vector])
    spanned = lm.encode(
        IDS[:1], prefix=PREFIX, pooling="mean", spans=[[(0, 3), (30, 37)]], dimensions=8
    )
    tiny.assert_close(spanned.values, [rows[:3, :8].mean(0), rows[30:, :8].mean(0)])


def test_a_classifier_reads_the_prefix(tmp_path):
    sequences = families.save_head("qwen3", tmp_path, longest=40)[:4]
    want = families.reference_logits(tmp_path, [PREFIX + ids for ids in sequences])
    with tiny.serve(tmp_path, 3) as client:
        got = client.encode(sequences, prefix=PREFIX, pooling="logits", **tiny.on(3))
    tiny.assert_close(got.values, want)


def test_the_likeliest_tokens_are_the_inputs_own(lm, mixtral):
    sequences = [{"ids": ids} for ids in (IDS[0], IDS[2])]
    request = pb.EncodeRequest(
        sequences=sequences, prefix_ids=PREFIX, pooling=pb.POOLING_LOGPROBS, predict_next=True
    )
    with lm._channel.encode(request.SerializeToString(), 120) as replies:
        got = np.frombuffer(b"".join(reply.hidden.data for reply in replies), "<f4").reshape(-1, 3)
    tables = [language.distributions(mixtral, PREFIX + each["ids"]) for each in sequences]
    want = np.concatenate([table[len(PREFIX) :].max(1) for table in tables])
    np.testing.assert_allclose(got[:, 1], want, atol=1e-4)


def test_a_prefix_is_found_by_any_call_that_it_is_deep_enough_for(lm):
    prefix = fresh(10)

    def outcome(**options):
        return lm.encode(IDS[:1], **{"prefix": prefix, **options}).report.prefix

    assert [outcome(layers=[layer]) for layer in (0, 1, 2, 1)] == ["computed", "found"] * 2
    assert [outcome(), outcome(pooling="logprobs"), outcome(layers=[2])][1:] == ["found"] * 2
    assert outcome(execution=Execution(priority="high")) == "found"
    assert outcome(execution=Execution(cp_size=2)) == "computed"
    assert outcome(prefix=[*prefix[:-1], (prefix[-1] + 1) % 90]) == "computed"
    assert outcome(prefix=None) == ""


def test_short_prefixes_spread_over_the_ranks(mixtral, mixtral_folder):
    with tiny.serve(mixtral_folder, 2) as client:
        reports = [client.score(IDS[:1], prefix=fresh(seed)).report for seed in (0, 1, 1, 0)]
    assert [report.ranks for report in reports] == [[0], [1], [1], [0]]


def test_a_found_prefix_gives_the_same_bits(lm):
    first, second = (lm.score(IDS, prefix=fresh(11, 400), **tiny.on(3)) for _ in range(2))
    assert (first.report.prefix, second.report.prefix) == ("computed", "found")
    assert second.report.exchanged_bytes < first.report.exchanged_bytes
    np.testing.assert_array_equal(first.logprobs, second.logprobs)


def test_calls_at_the_same_time_compute_it_once(lm):
    prefix = fresh(12, 1500)
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda _: lm.score(IDS[:1], prefix=prefix), range(6)))
    assert sorted(each.report.prefix for each in results) == ["computed", *["found"] * 5]


def test_sage_is_obeyed_or_noted(lm):
    result = lm.score(IDS[:1], prefix=PREFIX, execution=Execution(sage="auto"))
    assert result.report.precision == "exact"
    assert any(note.startswith("sage: ") for note in result.report.notes)


def test_texts_get_the_tokens_that_they_would_get_together(lm, lm_service):
    """The tokenizer puts <s> first, and the template closes the text with <|im_end|>."""
    for pooling in "logprobs", "none":
        options = {"pooling": pooling, "return_tokens": True}
        whole = lm.encode("Keys travel. Why so", **options)
        own = lm.encode(" Why so", prefix="Keys travel.", **options)
        (count,) = own.input_lengths
        assert count == len(" Why so") + (pooling == "none")
        assert own.token_ids[0] == whole.token_ids[0][-count:]
        assert own.token_offsets[0][:2] == [(0, 1), (1, 2)]
        np.testing.assert_allclose(own.values, whole.values[-count:], atol=1e-4)

    async def score():
        async with ringattn.AsyncClient(lm_service.address) as client:
            return await client.score("so", prompt=" Why ", prefix="Keys travel.")

    want = lm.score("Keys travel. Why so").logprobs[-7:]
    np.testing.assert_allclose(asyncio.run(score()).logprobs, want, atol=1e-4)


SPACE_FIRST = {
    "metaspace": {"pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme="first", split=False)},
    "always": {"pre_tokenizer": pre_tokenizers.Sequence([pre_tokenizers.Metaspace()])},
    "bytes": {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)},
    "prepend": {
        "normalizer": normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    },
    "none": {},
}


@pytest.mark.parametrize("kind", SPACE_FIRST)
def test_nothing_comes_between_a_prefix_and_an_input(kind):
    """The vocabulary is a genome model's, with no lower case and no unknown token."""
    words = ["<s>", "</s>", *"ACGT▁Ġ\nĊ "]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({w: i for i, w in enumerate(words)}, []))
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    for stage, steps in SPACE_FIRST[kind].items():
        setattr(backend, stage, steps)
    backend.add_special_tokens(["<s>", "</s>"])
    tokenizer = Tokenizer(pb.Model(vocab_size=99, max_tokens=12, tokenizer_json=backend.to_str()))
    options = tokenizer.tokenize_prefix({"prefix": "ACG", "truncate": True, "return_tokens": True})
    for text in "TT", " TT A", "\nT", "T" * 20, "T</s>A", "<s>A C":
        (own,) = tokenizer.prepare([Item("it", text)], options)
        whole = backend.encode("ACG" + text).ids
        assert options["prefix"] + own.ids.tolist() == [*whole[:-1][:11], 1]
    (own,) = tokenizer.prepare([Item("it", "T</s>AC")], options)
    assert [*own.offsets[:2], *own.offsets[-2:]] == [(0, 1), (1, 5), (6, 7), (0, 0)]


def test_offsets_and_an_unpooled_prompt_hold_behind_a_prefix():
    words = {word: index for index, word in enumerate([*"ACGĠ", "ĠG"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(words, [("Ġ", "G")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    backend.post_processor = processors.ByteLevel(trim_offsets=True)
    model = pb.Model(vocab_size=9, max_tokens=99, tokenizer_json=backend.to_str())
    model.exclude_prompt = True
    options = {"prefix": [0], "prompt": "CC", "return_tokens": True}
    (own,) = Tokenizer(model).prepare([Item("it", "A GA")], options)
    assert (own.offsets[2:], own.spans) == ([(0, 1), (2, 3), (3, 4)], [(2, 5)])


def test_a_closing_token_ends_the_input_and_not_the_prefix(tmp_path):
    tiny.save_model(tmp_path, "llama")
    tiny.save_wordpiece(tmp_path)
    with tiny.serve(tmp_path) as client:
        options = {"pooling": "none", "return_tokens": True}
        whole = client.encode("a b c d", **options)
        own = client.encode("c d", prefix="a b", **options)
        assert own.token_ids == [whole.token_ids[0][-3:]]
        tiny.assert_close(own.values, whole.values[-3:])
        spanned = client.encode("c d", prefix="a b", pooling="mean", spans=[[(2, 3)]])
        tiny.assert_close(spanned.values, whole.values[-2:-1])

        cut = client.encode("c d " * 200, prefix="a b", truncate=True, **options)
        assert (cut.input_lengths, cut.truncated) == ([256 - 3], {0: 401})
        assert cut.token_ids[0][-1] == whole.token_ids[0][-1]


def test_the_commands_take_a_text_a_genome_or_ids(lm, lm_service, tmp_path):
    want = lm.score("TTGA", prefix="ACGTACGT").logprobs
    ids = lm.score("ACGTACGT", return_tokens=True).token_ids
    files = {
        "a.txt": "ACGTACGT\r\n".encode("utf-16"),
        "a.fa": b">region\nacgt\nACGT\n",
        "a.json": json.dumps(ids[0], indent=2).encode("utf-8-sig"),
        "batch.json": json.dumps(ids).encode(),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        flag = "--prefix-ids" if name.endswith(".json") else "--prefix"
        got = lm_service.run_json("score", "--text", "TTGA", flag, tmp_path / name)
        assert (got["prefix"], got["input_lengths"]) == ("found", [len(want)])
        np.testing.assert_allclose(got["logprobs"], want, atol=1e-6)

    flags = ["--text", "TTGA", "--prefix", tmp_path / "a.txt", "--pooling", "mean", "--layer", 1]
    reply = lm_service.run("encode", *flags, "-o", tmp_path / "a.safetensors")
    assert "prefix computed" in reply.stderr
    vectors = lm.encode("TTGA", prefix="ACGTACGT", pooling="mean", layers=[1]).values
    tiny.assert_close(load_file(tmp_path / "a.safetensors")["embeddings.1"], vectors)


@pytest.mark.parametrize(
    ("flag", "name", "content", "cause"),
    [
        ("--prefix", "a.txt", "\n", "the prefix is empty"),
        ("--prefix", "a.fa", ">a\nAC\n>b\nGT\n", "has several records"),
        ("--prefix", "a.txt", "a" * 3000, "the prefix has at least 3002 tokens"),
        ("--prefix-ids", "a.json", "[1, 2.5]", "2.5 is not a token id"),
        ("--prefix-ids", "a.json", '{"ids": [1]}', "is not an array of token ids"),
        ("--prefix-ids", "a.json", "[1, 9000]", "the prefix: token id 9000 at position 1"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_prefix_file_is_named(lm_service, tmp_path, flag, name, content, cause):
    (tmp_path / name).write_text(content)
    reply = lm_service.run("score", "--text", "a", "--skip-bad", flag, tmp_path / name)
    harness.assert_refused(reply, cause)


def test_flags_that_clash_with_a_prefix_are_refused(lm_service, tmp_path):
    file = tmp_path / "a.jsonl"
    file.write_text("[1]")
    for flags, cause in [
        (["--prefix", file, "--prefix-ids", file], "and only once"),
        (["--prefix", file, "--prefix", file], "and only once"),
        (["--prefix", "-", "-"], "standard input cannot hold both"),
        (["--prefix-ids", file, "-o", file], file.name),
    ]:
        harness.assert_refused(lm_service.run("encode", "--text", "a", *flags), cause)
    assert file.read_text() == "[1]"


def test_the_limit_counts_the_prefix_and_the_input(lm):
    assert lm.score([[1, 2]], prefix=[3] * 2046).input_lengths == [2]
    with pytest.raises(InvalidInputError, match=r"input 1 has 3 tokens after the 2046 .* is 2048"):
        lm.score([[1], [1, 2, 3]], prefix=[3] * 2046)
    with pytest.raises(InvalidInputError, match="the prefix has at least 2048 tokens"):
        lm.score([[1]], prefix=[3] * 2048, truncate=True)
    with pytest.raises(InvalidInputError, match="is a pair, which cannot follow a prefix"):
        lm.encode(ringattn.Pair("a", "b"), prefix="c")
    for ids, cause in [
        ([3] * 2048, "the prefix has 2048 tokens, and 2049 with sequences[0], but the model's"),
        ([3, -1], "prefix_ids[1] is -1"),
    ]:
        request = pb.EncodeRequest(sequences=[{"ids": [1]}], prefix_ids=ids).SerializeToString()
        with (
            pytest.raises(InvalidInputError, match=re.escape(cause)),
            lm._channel.encode(request, 60) as replies,
        ):
            list(replies)


def test_a_model_that_attends_both_ways_takes_no_prefix(service):
    reply = service.run("encode", "--text", "a", "--prefix", "-", stdin="b")
    harness.assert_refused(reply, "a prefix needs a causal model")


def test_dynamic_rotary_scaling_takes_a_prefix_until_it_sets_in(tmp_path):
    families.save_small("rope-dynamic", tmp_path)
    (want,) = families.reference(tmp_path, [PREFIX[:64]])
    with tiny.serve(tmp_path, max_tokens=128) as client:
        got = client.encode([PREFIX[60:64]], prefix=PREFIX[:60], pooling="none")
        tiny.assert_close(got.values, want[60:])
        with pytest.raises(InvalidInputError, match="beyond 64 the model's dynamic rotary scaling"):
            client.encode([PREFIX[60:65]], prefix=PREFIX[:60])


def test_batch_invariance_refuses_a_prefix(mixtral, mixtral_folder):
    with (
        tiny.serve(mixtral_folder, batch_invariant=True) as client,
        pytest.raises(
            InvalidInputError, match="--batch-invariant cannot be combined with a prefix"
        ),
    ):
        client.encode([[1]], prefix=[2])


def test_a_killed_rank_costs_only_time(lm, lm_service):
    options = {"prefix": fresh(13, 1200), **tiny.on(3)}

    def score(kills):
        victims = [before := lm_service.pids()[1]] * kills

        def kill(stage, done, total):
            if victims and done:
                os.kill(victims.pop(), signal.SIGKILL)

        result = lm.score(IDS * 6, on_progress=kill, **options)
        if kills:
            harness.wait_for(lambda: lm_service.pids().get(1, before) != before, "a new rank")
        return result

    # The first dies while it computes the prefix, and the second after it has found it.
    results = [score(kills) for kills in (1, 0, 1)]
    assert [each.report.prefix for each in results] == ["computed", "found", "computed"]
    for each in results:
        np.testing.assert_array_equal(each.logprobs, results[1].logprobs)

    os.kill(before := lm_service.pids()[2], signal.SIGKILL)  # And one between two calls.
    np.testing.assert_array_equal(lm.score(IDS * 6, **options).logprobs, results[1].logprobs)
    assert lm_service.pids()[2] != before


@pytest.mark.parametrize("ranks", [1, 2])
def test_prefixes_give_way_to_each_other_and_to_jobs(ranks, tmp_path, monkeypatch):
    """A token's K and V take 64 KiB, so a rank has room for three of these prefixes."""
    sizes = {"num_hidden_layers": 32, "num_key_value_heads": 2, "head_dim": 128}
    tiny.save_model(tmp_path, "llama", max_position_embeddings=4096, **sizes)
    monkeypatch.setenv("RINGATTN_MEMORY_BUDGET", str(56 << 20))
    with tiny.serve(tmp_path, ranks) as client:

        def call(seed, length=192 * ranks):
            return client.encode(IDS[2:4], prefix=fresh(seed, length), **tiny.on(ranks))

        def outcomes(*seeds):
            return "".join(call(seed).report.prefix[0] for seed in seeds)

        want = call(0).values
        assert outcomes(1, 0, 1) == "cff"
        assert outcomes(2, 0, 3, 0, 4, 0, 1) == "cfcfcfc"

        with pytest.raises(ringattn.Error, match=r"the job needs \d+ bytes"):
            call(5, 1000 * ranks)
        assert outcomes(0) == "f"

        shape = {"kv_heads": 1, "head_size": 128, "dtype": "f32"}  # 1 KiB a token.
        client.create_context(max_tokens=ranks * (42 << 10), **shape).drop()
        again = call(0)
        assert again.report.prefix == "computed"
        np.testing.assert_array_equal(again.values, want)


def test_a_job_fits_in_the_memory_that_it_is_said_to_need(tmp_path):
    language.save(language.MODELS["gemma3"], tmp_path)
    budget = 40 << 20  # It holds all the weights, so any more goes to jobs.

    def encode(size):
        with tiny.serve(tmp_path, 2, memory_budget=size) as client:
            options = {"pooling": "none", "layers": LAYERS, **tiny.on(2)}
            return client.encode(IDS[1:2], prefix=fresh(14, 1200), **options)

    with pytest.raises(ringattn.Error, match="the job needs") as refusal:
        encode(budget)
    need, limit = map(int, re.findall(r"(\d+) bytes", str(refusal.value)))
    assert encode(budget + need - limit).report.prefix == "computed"


def test_credentials_stay_apart(mixtral, mixtral_folder, keys, tmp_path):
    authorities = tmp_path / "clients.pem"
    authorities.write_text((keys / "client.pem").read_text() + (keys / "stranger.pem").read_text())
    flags = ["--model", mixtral_folder, "--tls-client-ca", authorities, "--metrics", "127.0.0.1:0"]
    with harness.serve(tmp_path, *identity(keys, "server"), *flags) as service:

        def outcome(name):
            tls = ringattn.Tls(keys / "server.pem", keys / f"{name}.pem", keys / f"{name}.key")
            with ringattn.Client(by_name(service.address), tls=tls) as client:
                return client.score(IDS[:1], prefix=PREFIX).report.prefix

        names = ["client", "client", "stranger", "stranger", "client"]
        assert list(map(outcome, names)) == ["computed", "found", "computed", "found", "found"]
        counts = scrape(re.search(r"metrics at http://(\S+)/metrics", service.log.read_text())[1])
        assert counts['ringattn_prefixes_total{outcome="found"}'] == 3
        assert counts['ringattn_prefixes_total{outcome="computed"}'] == 2
