"""Weights that do not fit the memory budget, and are streamed from host memory."""

import contextlib
import functools
import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import checkpoints as tiny
import numpy as np
import pytest

import families
import harness
import language
import ringattn

# 51 MiB in fp32, of which 8 are the embeddings and the head.
DEEP = language.MODELS["mixtral"] | {
    "num_hidden_layers": 14,
    "intermediate_size": 280,
    "num_local_experts": 7,
}
BUDGET = 46 << 20
IDS = families.random_ids(600, 1, 37, vocabulary=language.VOCABULARY)


@pytest.fixture(scope="module")
def deep_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("deep")


@pytest.fixture(scope="module")
def deep(deep_folder):
    return language.save(DEEP, deep_folder)


@pytest.fixture(scope="module")
def streaming(deep, deep_folder, tmp_path_factory):
    flags = ["--model", deep_folder, "--ranks", 3, "--memory-budget", "46MiB"]
    with harness.serve(tmp_path_factory.mktemp("streaming"), *flags) as service:
        yield service


@pytest.fixture(scope="module")
def streamed(streaming):
    with ringattn.Client(streaming.address) as client:
        yield client


@contextlib.contextmanager
def connect(folder, **options):
    with (
        ringattn.LocalService(model=folder, **{"device": "cpu", "ranks": 1} | options) as service,
        service.client() as client,
    ):
        yield client


def host_blocks(pid):
    """The inodes of the weights that a rank has mapped."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "memfd:ringattn-weights" in line}


def assert_one_host_copy(client):
    first, *others = (host_blocks(rank.pid) for rank in client.status().ranks)
    assert len(first) > 2
    assert others == [first, first]


def kill_a_rank_during(client, call):
    """Gives the call's result, once a new rank has taken the place."""
    victim = client.status().ranks[1].pid
    victims = [victim]

    def kill(stage, done, total):
        if victims and done:
            os.kill(victims.pop(), signal.SIGKILL)

    result = call(on_progress=kill)
    assert not victims
    harness.wait_for(
        lambda: len({rank.pid for rank in client.status().ranks} - {victim}) == 3, "a new rank"
    )
    return result


@pytest.mark.parametrize("ranks", [1, 3])
def test_experts_layers_and_an_untied_head_match_transformers(streamed, deep, ranks):
    scores = streamed.score(IDS, **tiny.on(ranks)).logprobs
    assert families.relative_error(scores, language.logprobs(deep, IDS)) <= 1e-4
    want = np.concatenate(language.states(deep, IDS), axis=1)
    for layers in [0], [5, 2], [-1]:
        got = streamed.encode(IDS, pooling="none", layers=layers, **tiny.on(ranks)).layers
        assert max(families.relative_error(got[layer], want[layer]) for layer in layers) <= 1e-4


def test_a_shared_prefix_is_computed_and_found(streamed, deep):
    prefix, question = IDS[0][:200], IDS[2]
    want = language.logprobs(deep, [prefix + question])[len(prefix) :]
    for _ in range(2):
        got = streamed.score([question], prefix=prefix, **tiny.on(3)).logprobs
        assert families.relative_error(got, want) <= 1e-4


def test_a_tied_head_and_a_sequence_of_several_chunks(tmp_path):
    sizes = {"num_hidden_layers": 5, "max_position_embeddings": 4096, "vocab_size": 100_000}
    model = language.save(language.MODELS["llama"] | sizes, tmp_path)
    long, short = families.random_ids(2300, 530, vocabulary=100_000)
    with connect(tmp_path, memory_budget="42MB") as client:
        assert client.status().ranks[0].streamed_weight_bytes > 51e6
        scores, states = client.score([short]).logprobs, client.encode([long], pooling="none")
    assert families.relative_error(scores, language.logprobs(model, [short])) <= 1e-4
    assert (
        families.relative_error(states.values, language.states(model.model, [long])[0][-1]) <= 1e-4
    )


@pytest.mark.parametrize("name", ["bert", "t5", "gemma3"])
def test_every_kind_of_tensor_is_streamed(name, tmp_path):
    depth = {"num_layers" if name == "t5" else "num_hidden_layers": 12}
    families.build(families.FAMILIES[name] | depth, tmp_path).save_pretrained(tmp_path)
    ids = families.random_ids(37, 2)
    with connect(tmp_path) as client:
        want, model = client.encode(ids, pooling="none").values, client.model()
        weights = client.status().ranks[0].resident_weight_bytes
    with connect(tmp_path, memory_budget=weights - 1) as client:
        assert client.status().ranks[0].streamed_bytes_per_pass > weights / 2
        np.testing.assert_array_equal(client.encode(ids, pooling="none").values, want)
        assert client.model() == model


def test_calls_at_once_and_abandoned_ones_leave_each_other_alone(streamed):
    calls = [
        lambda: streamed.score(IDS, **tiny.on(3)).logprobs,
        lambda: streamed.score(IDS[:1], **tiny.on(1)).logprobs,
        lambda: streamed.encode(IDS[2:], layers=[6], pooling="none").values,
    ]
    want = [call() for call in calls]

    def stop(stage, done, total):
        if done:
            raise InterruptedError

    def abandon():
        with pytest.raises(InterruptedError):
            streamed.score(IDS * 50, on_progress=stop)

    with ThreadPoolExecutor(8) as pool:
        abandoned = [pool.submit(abandon) for _ in range(2)]
        got = list(pool.map(lambda call: call(), calls * 3))
    for each in abandoned:
        each.result()
    assert max(map(families.relative_error, got, want * 3)) <= 1e-5


def test_a_killed_rank_costs_only_time_and_its_heir_shares_the_host_copy(streamed):
    def score(**options):
        return streamed.score(IDS * 6, **options, **tiny.on(3)).logprobs

    assert_one_host_copy(streamed)
    want = score()
    np.testing.assert_array_equal(kill_a_rank_during(streamed, score), want)
    assert_one_host_copy(streamed)


def test_status_says_how_much_is_streamed(streaming, deep):
    weights = 4 * sum(weight.numel() for weight in deep.parameters())
    tables = 2 * 4 * language.VOCABULARY * DEEP["hidden_size"]
    for rank in streaming.run_json("status")["ranks"]:
        assert rank["memory_budget_bytes"] == BUDGET < weights
        assert rank["resident_weight_bytes"] + rank["streamed_weight_bytes"] == weights
        assert rank["streamed_weight_bytes"] - rank["streamed_bytes_per_pass"] == tables
    line = r"rank 2 streams [\d.]+ MiB of its ([\d.]+) MiB of weights, and copies .* GB/s"
    assert re.search(line, streaming.run("status").stdout)[1] == f"{weights / 2**20:.1f}"


def test_plan_says_what_streaming_costs(streaming, lm_service):
    def plan(tokens):
        shape = ["--heads", 4, "--head-size", 32, "--dtype", "f32", "--tflops", 1, "--cp-size", 1]
        return ["plan", "--tokens", tokens, *shape]

    short = streaming.run_json(*plan(1))["streaming"]
    assert short["bytes"] == streaming.run_json("status")["ranks"][0]["streamed_bytes_per_pass"]
    assert short["copy_ms"] == pytest.approx(1e3 * short["bytes"] / short["bytes_per_second"])
    assert short["added_ms"] == pytest.approx(short["copy_ms"] - short["compute_ms"])
    enough = short["hidden_from_tokens"]
    assert streaming.run_json(*plan(enough - 1))["streaming"]["added_ms"] > 0
    assert streaming.run_json(*plan(enough))["streaming"]["added_ms"] == 0
    assert f"adds nothing from {enough:,} tokens on" in streaming.run(*plan(1)).stdout
    assert "streaming" not in lm_service.run_json(*plan(1))
    assert "streams" not in lm_service.run("status").stdout


def test_the_least_budget_is_named_and_is_enough(deep, deep_folder):
    reply = harness.run(
        "serve", "--model", deep_folder, "--device", "cpu", "--memory-budget", "5MB"
    )
    harness.assert_refused(reply, "the memory budget is 5000000 bytes", "streamed from host memory")
    least = int(re.search(r"needs at least (\d+)", reply.stderr)[1])
    with pytest.raises(ringattn.InvalidInputError, match=f"needs at least {least}"):
        ringattn.LocalService(model=deep_folder, device="cpu", memory_budget=least - 1)
    with connect(deep_folder, memory_budget=least) as client:
        got = client.encode([[5]], pooling="none").values
        with pytest.raises(ringattn.Error, match=r"the job needs \d+ bytes"):
            client.score(IDS)
    assert families.relative_error(got, language.states(deep, [[5]])[0][-1]) <= 1e-4


@pytest.mark.parametrize(("given", "size"), [("1.5 gib", 3 << 29), ("010000000", 10**7)])
def test_a_budget_may_have_a_unit(given, size):
    with connect(None, memory_budget=given) as client:
        assert client.status().ranks[0].memory_budget_bytes == size


@pytest.mark.parametrize("given", ["0", "-1", "0.9", "8G", "GiB", "1e9", "9999TiB"])
def test_a_bad_budget_is_named(given):
    with pytest.raises(ringattn.InvalidInputError, match=f"--memory-budget is '{given}'"):
        ringattn.LocalService(device="cpu", memory_budget=given)


@pytest.mark.parametrize(
    "device",
    [pytest.param("cuda", marks=harness.ON_GPU), pytest.param("cpu", marks=pytest.mark.slow)],
)
def test_three_ranks_of_one_device_give_the_resident_bits(device, tmp_path):
    # 640 MB in bf16, so that the budget also holds a GPU's workspaces and its transport's inbox.
    config = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}
    config |= {"vocab_size": 20_000, "hidden_size": 1024, "intermediate_size": 3072}
    config |= {"num_hidden_layers": 22, "num_attention_heads": 8, "num_key_value_heads": 4}
    config |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 768}
    (tmp_path / "config.json").write_text(json.dumps(config | {"decoder_sparse_step": 2}))
    ids = families.random_ids(1500 if device == "cuda" else 20, 1, 37, vocabulary=20_000)
    options = {"device": device, "dtype": "bf16", "ranks": 3, "random_weights": True}
    calls = [
        lambda client: client.encode(ids, pooling="none", layers=[9, 0], **tiny.on(3)).values,
        lambda client: client.score(ids, **tiny.on(1)).logprobs,
        lambda client: client.score(ids, **tiny.on(3)).logprobs,
    ]

    with connect(tmp_path, **options) as client:
        want = [call(client) for call in calls]
    with connect(tmp_path, **options, memory_budget="600MB", max_tokens=2048) as client:
        assert all(rank.streamed_bytes_per_pass > 3e8 for rank in client.status().ranks)
        with ThreadPoolExecutor(3) as pool:
            for _ in range(3):
                np.testing.assert_equal(list(pool.map(lambda call: call(client), calls)), want)
        if device == "cuda":  # Other tests do this on a CPU, with a smaller model.
            score = functools.partial(client.score, ids * 60, **tiny.on(3))
            want = score().logprobs
            np.testing.assert_array_equal(kill_a_rank_during(client, score).logprobs, want)
        assert_one_host_copy(client)


@pytest.mark.parametrize(
    "device",
    [pytest.param("cuda", marks=harness.ON_GPU), pytest.param("cpu", marks=pytest.mark.slow)],
)
def test_a_ring_forms_beside_weights_that_nearly_fill_the_budget(device, tmp_path):
    config = {"model_type": "qwen3", "vocab_size": 200_000, "hidden_size": 1024}
    config |= {"intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_key_value_heads": 4}))
    options = {"device": device, "dtype": "bf16", "ranks": 2, "random_weights": True}
    ids = families.random_ids(100)
    with connect(tmp_path, **options, memory_budget="560MB", max_tokens=128) as client:
        assert all(rank.resident_weight_bytes > 0.75 * 560e6 for rank in client.status().ranks)
        alone, ring = (client.encode(ids, pooling="mean", **tiny.on(n)).values for n in (1, 2))
    assert families.relative_error(ring, alone) <= 2**-6
