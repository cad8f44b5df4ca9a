"""`layers` and `--layer`, against transformers' hidden_states."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import checkpoints as tiny
import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file

import families
import harness
import language
import ringattn
from ringattn._sdk.rpc import SERVICE
from ringattn.v1 import ringattn_pb2 as pb

IDS = families.random_ids(37, 120, 1, 2)


def assert_layers_match(client, model, layers, ranks):
    want = language.states(model, IDS)
    hidden = client.encode(IDS, layers=layers, pooling="none", **tiny.on(ranks))
    means = client.encode(IDS, layers=layers, pooling="mean", **tiny.on(ranks))
    assert list(hidden.layers) == list(means.layers) == layers
    for layer in layers:
        rows = np.concatenate([each[layer] for each in want])
        assert families.relative_error(hidden.layers[layer], rows) <= 1e-4
        tiny.assert_close(means.layers[layer], [each[layer].mean(0) for each in want])


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("layers", [[0], [2], [1, 0], [3, -4, 1, -1, -2]], ids=str)
def test_any_layers_in_any_order(lm, mixtral, layers, ranks):
    assert_layers_match(lm, mixtral, layers, ranks)


# Between them, these have every order of norms and sums.
@pytest.mark.parametrize("name", ["bert", "modernbert", "t5", "gemma3", "gte"])
def test_every_state_of_a_family(name, tmp_path):
    model = families.build(families.FAMILIES[name], tmp_path)
    model.save_pretrained(tmp_path)
    with tiny.serve(tmp_path, 3) as client:
        assert_layers_match(client, model, list(range(client.model().layers + 1)), 3)


def test_the_checkpoints_own_pooling_spans_and_dimensions_apply_to_each_layer(client):
    options = {"spans": [[(0, 4), (5, 15)], None], "dimensions": 10}
    texts = ["Keys and values", "travel round."]
    got = client.encode(texts, layers=[-1, 2], **options).layers
    np.testing.assert_allclose(got[-1], client.encode(texts, **options), atol=1e-6)
    means = client.encode(texts, layers=[2], pooling="mean", **options).values
    tiny.assert_close(got[2], means / np.linalg.norm(means, axis=1, keepdims=True))


def test_short_calls_for_other_layers_keep_their_own(lm):
    def encode(number):
        return lm.encode(IDS[:1], layers=[number % 4]).values[0]

    alone = list(map(encode, range(4)))
    with ThreadPoolExecutor(16) as pool:
        tiny.assert_close(list(pool.map(encode, range(48))), alone * 12)


def test_the_pass_stops_at_the_deepest(mixtral, tmp_path):
    broken = language.save(language.MODELS["mixtral"], tmp_path)
    broken.model.layers[1].mlp.gate.weight.data[2] = np.nan
    broken.save_pretrained(tmp_path)
    with tiny.serve(tmp_path, 3) as client:
        for pooling in "mean", "none":
            with pytest.raises(ringattn.Error, match="not finite"):
                client.encode(IDS, layers=[2, 3], pooling=pooling, **tiny.on(3))
        with pytest.raises(ringattn.Error, match="not finite"):
            client.score(IDS, **tiny.on(3))
        assert_layers_match(client, mixtral, [0, 1], 3)


@pytest.fixture
def encode(lm_service, tmp_path):
    (tmp_path / "ids.jsonl").write_text("\n".join(map(json.dumps, IDS)))
    return lambda *flags: lm_service.run("encode", "--ids", tmp_path / "ids.jsonl", *flags)


def test_each_output_names_its_layers(encode, lm, tmp_path):
    want, flags = lm.encode(IDS, layers=[1, -1]).layers, ["--layer", 1, "--layer", -1]
    for name in "a.safetensors", "a.parquet", "a.jsonl":
        assert encode(*flags, "-o", tmp_path / name).returncode == 0
    tensors = load_file(tmp_path / "a.safetensors")
    assert sorted(tensors) == ["embeddings.-1", "embeddings.1"]
    table = pq.read_table(tmp_path / "a.parquet").to_pydict()
    lines = list(map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines()))
    printed = list(map(json.loads, encode(*flags).stdout.splitlines()))
    reply = json.loads(encode(*flags, "--json").stdout)
    for layer, vectors in want.items():
        tiny.assert_close(tensors[f"embeddings.{layer}"], vectors)
        tiny.assert_close(table[f"embedding.{layer}"], vectors)
        tiny.assert_close([line[f"embedding.{layer}"] for line in lines], vectors)
        tiny.assert_close([line[f"embeddings.{layer}"] for line in printed], vectors)
        tiny.assert_close(reply[f"embeddings.{layer}"], vectors)
    harness.assert_refused(encode(*flags, "-o", tmp_path / "a.npy"), "with several layers")


def test_one_layers_hidden_states_in_a_file(encode, lm, tmp_path):
    assert encode("--layer", 2, "--pooling", "none", "-o", tmp_path / "a").returncode == 0
    tensors = load_file(tmp_path / "a")
    assert tensors.pop("input_lengths").tolist() == list(map(len, IDS))
    assert list(tensors) == ["hidden.2"]
    tiny.assert_close(tensors["hidden.2"], lm.encode(IDS, layers=[2], pooling="none").values)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"layers": [4]}, "there is no layer 4: the hidden states of .* are from 0 to 3"),
        ({"layers": [0, -5]}, "there is no layer -5: .* or from -4 to -1"),
        ({"layers": [1, 1]}, "layer 1 is given twice"),
        ({"layers": ["1"]}, "layers cannot be"),
        ({"layers": 2}, "layers cannot be 2"),
        ({"layers": [1], "pooling": "logprobs"}, "pooling logprobs takes no layers"),
    ],
)
def test_bad_layers_are_named(lm, options, cause):
    with pytest.raises(ringattn.InvalidInputError, match=cause):
        lm.encode(IDS, **options)


def test_a_classifiers_logits_take_no_layers(tmp_path):
    tiny.save_model(tmp_path, "bert", "SequenceClassification")
    refused = pytest.raises(ringattn.InvalidInputError, match="pooling logits takes no layers")
    with tiny.serve(tmp_path) as client, refused:
        client.encode([[5, 6]], layers=[1], pooling="logits")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"layers": [4]}, "layers has 4, but the model's hidden states are from 0 to 3"),
        ({"layers": [-(2**31)]}, "or from -4 to -1"),
        ({"layers": [2, 2]}, "layers has 2 twice"),
        ({"layers": [1], "pooling": pb.POOLING_LOGPROBS}, "a head reads only the last"),
        ({"dimensions": 1, "pooling": pb.POOLING_LOGPROBS}, "pooling logprobs gives whole rows"),
        ({"predict_next": True}, "predict_next needs pooling logprobs"),
    ],
)
def test_the_service_checks_for_itself(lm, fields, cause):
    request = pb.EncodeRequest(sequences=[{"ids": [1, 2]}], **fields)
    with pytest.raises(ringattn.InvalidInputError, match=re.escape(cause)):
        lm._channel.call(f"{SERVICE}/Encode", request, pb.EncodeResponse, 60)
