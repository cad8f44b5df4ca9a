"""Experts, layers, log-probabilities and prefixes on ranks that share a GPU, against transformers.

`-m slow` runs the same on the CPU.
"""

import contextlib
import os
import signal

import checkpoints as tiny
import numpy as np
import pytest

import families
import harness
import language
import ringattn
from ringattn.v1 import ringattn_pb2 as pb

# No row of the last has a whole number of 16 bytes.
MODELS = language.MODELS | {
    "odd": language.MODELS["qwen3_moe"] | {"hidden_size": 126, "moe_intermediate_size": 37}
}
LAYERS = [0, 2, -1]

pytestmark = pytest.mark.parametrize(
    "device",
    [pytest.param("cuda", marks=harness.ON_GPU), pytest.param("cpu", marks=pytest.mark.slow)],
)


@contextlib.contextmanager
def connect(folder, device, dtype, ranks, **more):
    more.setdefault("restart", False)
    with (
        ringattn.LocalService(
            model=folder, device=device, dtype=dtype, ranks=ranks, **more
        ) as service,
        service.client() as client,
    ):
        yield client


def prepare(name, folder):
    language.save(MODELS[name], folder)
    return families.random_ids(1500, 1, 333, 37, vocabulary=MODELS[name]["vocab_size"])


def load(folder, dtype):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, experts_implementation="eager")


def theirs(model, sequences):
    states = [np.hstack(each[LAYERS]) for each in language.states(model, sequences)]
    return {
        "log-probabilities": language.logprobs(model, sequences),
        "hidden states": np.concatenate(states),
        "means": np.stack([each.mean(0) for each in states]),
    }


def ours(client, sequences, ranks):
    options = {"layers": LAYERS, **tiny.on(ranks)}
    return {
        "log-probabilities": client.score(sequences, **tiny.on(ranks)).logprobs,
        "hidden states": client.encode(sequences, pooling="none", **options).values,
        "means": client.encode(sequences, pooling="mean", **options).values,
    }


def likeliest(client, ids):
    request = pb.EncodeRequest(
        sequences=[{"ids": ids}], pooling=pb.POOLING_LOGPROBS, predict_next=True
    )
    with client._channel.encode(request.SerializeToString(), 120) as replies:
        return np.frombuffer(b"".join(reply.hidden.data for reply in replies), "<f4").reshape(-1, 3)


@pytest.mark.parametrize("name", MODELS)
def test_fp32_on_one_rank(name, device, tmp_path):
    sequences = prepare(name, tmp_path)
    model = load(tmp_path, "float32")
    want, table = theirs(model, sequences), language.distributions(model, sequences[2])
    with connect(tmp_path, device, "f32", 1) as client:
        got, top = ours(client, sequences, 1), likeliest(client, sequences[2])
        # These take the largest and the smallest tiles of experts, and several tiles of logits.
        many, few = client.score(sequences * 20).logprobs, client.score(sequences[3:]).logprobs
    got |= {"many": many, "few": few, "likeliest": top[:, 1]}
    scores = want["log-probabilities"]
    want |= {"many": np.tile(scores, 20), "few": scores[-37:], "likeliest": table.max(1)}
    errors = {what: families.relative_error(got[what], want[what]) for what in want}
    print(f"\n{name} in f32 on {device}: {errors}", flush=True)
    assert max(errors.values()) <= 1e-4
    chosen = table[range(len(top)), top[:, 2].astype(int)]
    np.testing.assert_allclose(chosen, table.max(1), atol=1e-4)


@pytest.mark.parametrize("name", ["mixtral", "odd", "gemma3"])
@pytest.mark.parametrize("ranks", [1, 3])
def test_bf16_is_within_twice_their_error(name, ranks, device, tmp_path):
    sequences = prepare(name, tmp_path)
    exact, rounded = (theirs(load(tmp_path, each), sequences) for each in ("float32", "bfloat16"))
    with connect(tmp_path, device, "bf16", ranks) as client:
        got = ours(client, sequences, ranks)
        np.testing.assert_equal(ours(client, sequences, ranks), got)
    errors = {
        what: [families.relative_error(each[what], exact[what]) for each in (got, rounded)]
        for what in exact
    }
    print(f"\n{name} in bf16 on {ranks} ranks, ours and transformers': {errors}", flush=True)
    assert all(own <= 2 * other for own, other in errors.values())


def prepare_prefix(name, folder):
    """The prefix is long enough for its keys to be split."""
    language.save(MODELS[name], folder)
    return families.random_ids(1200, 800, 1, 64, 37, vocabulary=MODELS[name]["vocab_size"])


@pytest.mark.parametrize(
    ("name", "ranks", "transport"),
    [("mixtral", 1, "auto"), ("mixtral", 3, "auto"), ("gemma3", 3, "nccl")],
)
def test_a_prefix_in_bf16_is_within_twice_their_error(name, ranks, transport, device, tmp_path):
    prefix, *sequences = prepare_prefix(name, tmp_path)
    exact, rounded = (
        language.after_prefix(load(tmp_path, each), prefix, sequences, LAYERS)
        for each in ("float32", "bfloat16")
    )
    transport = transport if device == "cuda" else "auto"
    with connect(tmp_path, device, "bf16", ranks, transport=transport) as client:
        for kernel in ["auto", "portable", "unfused", "cudnn"] if ranks == 1 else ["auto"]:
            execution = ringattn.Execution(cp_size=ranks, strategy="ring", kernel=kernel)
            got, again = (
                language.ours_after_prefix(client, prefix, sequences, LAYERS, execution=execution)
                for _ in range(2)
            )
            np.testing.assert_equal(again, got)
            errors = {
                what: [families.relative_error(each[what], exact[what]) for each in (got, rounded)]
                for what in exact
            }
            print(f"\n{name} after a prefix, {ranks} ranks, {kernel}: {errors}", flush=True)
            assert all(own <= 2 * other for own, other in errors.values())


def test_a_prefix_in_fp32(device, tmp_path):
    prefix, *sequences = prepare_prefix("gemma3", tmp_path)
    want = language.after_prefix(load(tmp_path, "float32"), prefix, sequences, LAYERS)
    with connect(tmp_path, device, "f32", 1) as client:
        got = language.ours_after_prefix(client, prefix, sequences, LAYERS)
    errors = {what: families.relative_error(got[what], want[what]) for what in want}
    print(f"\ngemma3 after a prefix in f32 on {device}: {errors}", flush=True)
    assert max(errors.values()) <= 1e-4


def test_a_prefix_adds_nothing_to_the_error_of_8_bits(device, tmp_path):
    language.save(families.FAMILIES["qwen3"] | {"intermediate_size": 256}, tmp_path)
    prefix, ids = families.random_ids(1200, 200)
    want = language.states(load(tmp_path, "float32"), [prefix + ids])[0][-1, len(prefix) :]
    options = {"pooling": "none", "execution": ringattn.Execution(sage="auto")}
    with connect(tmp_path, device, "bf16", 1, quantize="fp8") as client:
        whole = client.encode([prefix + ids], **options)
        own = client.encode([ids], prefix=prefix, **options)
    errors = [families.relative_error(each.values[-len(ids) :], want) for each in (own, whole)]
    print(f"\nafter a prefix, and whole: {errors} in {own.report}", flush=True)
    assert (own.report.precision, own.report.weights) == (
        whole.report.precision,
        whole.report.weights,
    )
    assert errors[0] <= 1.1 * errors[1]


def test_a_prefix_that_is_lost_with_a_rank_is_computed_again(device, tmp_path):
    prefix, *sequences = prepare_prefix("gemma3", tmp_path)
    with connect(tmp_path, device, "bf16", 2, restart=True) as client:
        want = client.score(sequences, prefix=prefix, **tiny.on(2))
        victims = [client.status().ranks[1].pid]

        def kill(stage, done, total):
            if victims and done:
                os.kill(victims.pop(), signal.SIGKILL)

        got = client.score(sequences * 100, prefix=prefix, on_progress=kill, **tiny.on(2))
        again = client.score(sequences, prefix=prefix, **tiny.on(2))
        assert "computed" in (got.report.prefix, again.report.prefix)
        np.testing.assert_array_equal(again.logprobs, want.logprobs)
        assert families.relative_error(got.logprobs, np.tile(want.logprobs, 100)) <= 1e-2


def test_prefixes_give_way_within_the_budget(device, tmp_path):
    """Each takes 32 MiB, and twelve do not fit."""
    sizes = {"num_hidden_layers": 128, "num_key_value_heads": 2, "head_dim": 128}
    tiny.write(tmp_path / "config.json", tiny.config_of("llama", **sizes))
    prefixes = families.random_ids(*[256] * 12)
    options = {"random_weights": True, "max_tokens": 2048, "memory_budget": "400MB"}
    with connect(tmp_path, device, "bf16", 1, **options) as client:
        results = [client.encode([[1, 2]], prefix=ids) for ids in [*prefixes, *prefixes[::-11]]]
    assert [each.report.prefix for each in results] == ["computed"] * 12 + ["found", "computed"]
    np.testing.assert_array_equal(results[-1].values, results[0].values)
    np.testing.assert_array_equal(results[-2].values, results[11].values)
