"""Which tensors give a language model its logits, with tied tables and adapters."""

import checkpoints as tiny
import numpy as np
import pytest
from checkpoints import save_adapter
from safetensors.numpy import load_file, save_file

import families
import language

IDS = families.random_ids(100, 3)


def assert_logprobs(folder, model):
    with tiny.serve(folder) as client:
        got = client.score(IDS).logprobs
    np.testing.assert_allclose(got, language.logprobs(model.eval(), IDS), atol=1e-4)


@pytest.mark.parametrize("stays_tied", [False, True])
def test_a_trained_copy_of_tied_embeddings_leaves_the_head_alone(stays_tied, tmp_path):
    model = tiny.save_model(tmp_path, "llama", "CausalLM", tie_word_embeddings=True)
    settings = {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": stays_tied}
    assert_logprobs(tmp_path, save_adapter(model, tmp_path, **settings))


def test_either_tied_table_may_be_the_stored_one(tmp_path):
    model = tiny.save_model(tmp_path, "llama", "CausalLM", tie_word_embeddings=True)
    weights = load_file(tmp_path / "model.safetensors")
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    save_file(weights, tmp_path / "model.safetensors")
    assert_logprobs(tmp_path, model)


def test_a_language_head_of_another_shape_stops_only_scoring(tmp_path):
    tiny.save_model(tmp_path, "qwen3", "CausalLM", tie_word_embeddings=False)
    want, weights = families.reference(tmp_path, IDS), load_file(tmp_path / "model.safetensors")
    weights["lm_head.weight"] = weights["lm_head.weight"][:1]
    save_file(weights, tmp_path / "model.safetensors")
    with tiny.serve(tmp_path) as client:
        assert (
            max(map(families.relative_error, families.hidden_states(client, IDS, 1), want)) <= 1e-4
        )
        assert "lm_head.weight has shape [1, 32]" in client.model().logprobs_obstacle


def test_an_adapters_router_wins_under_its_older_name(tmp_path):
    model = tiny.save_model(tmp_path, "mixtral", "CausalLM")
    model.save_pretrained(tmp_path, save_original_format=False)
    router = model.model.layers[0].mlp.gate.weight.data.neg_().numpy()
    name, file = "base_model.model.model.layers.0.block_sparse_moe.", "adapter_model.safetensors"
    tiny.write(tmp_path / "adapter_config.json", {"peft_type": "LORA"})
    save_file({name + "gate.weight": router}, tmp_path / file)
    assert_logprobs(tmp_path, model)
    save_file({name + "experts.0.w1.weight": router}, tmp_path / file)
    tiny.assert_refused(tmp_path, "experts are laid out otherwise")
