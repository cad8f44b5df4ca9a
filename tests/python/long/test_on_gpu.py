"""Experts, inner layers and log-probabilities on ranks that share a GPU, against transformers.

`-m slow` runs the same on the CPU.
"""

import contextlib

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
def connect(folder, device, dtype, ranks):
    with (
        ringattn.LocalService(
            model=folder, device=device, dtype=dtype, ranks=ranks, restart=False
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
