"""Where weights lie and what they are called: prefixes, the authors' own layouts, and adapters."""

import json

import checkpoints as tiny
import numpy as np
import pytest
from checkpoints import WIDTH, edit, save_adapter
from safetensors.numpy import load_file, save_file

import families

IDS = families.random_ids(100, 3)


def assert_states(folder, want):
    with tiny.serve(folder, 3) as client:
        got = families.hidden_states(client, IDS, 3)
    assert max(map(families.relative_error, got, want)) <= 1e-4


def store(folder, **models):
    """Each model's weights under its prefix."""
    joined = {f"{p}.{name}": w for p, weights in models.items() for name, w in weights.items()}
    save_file(joined, folder / "model.safetensors")


def test_the_familys_own_prefix_wins_and_two_others_are_refused(tmp_path):
    tiny.save_model(tmp_path, "bert")
    want = families.reference(tmp_path, IDS)
    weights = load_file(tmp_path / "model.safetensors")
    others = {name: 1.5 * weight for name, weight in weights.items()}
    store(tmp_path, aux=others, bert=weights)
    assert_states(tmp_path, want)
    store(tmp_path, aux=others, query=weights)
    tiny.assert_refused(tmp_path, 'prefix of "aux.", "query."')


def test_config_may_name_the_file_of_weights(tmp_path):
    tiny.save_model(tmp_path, "bert", hidden_act="relu")
    (tmp_path / "model.safetensors").rename(tmp_path / "chosen.safetensors")
    tiny.save_model(tmp_path, "bert", intermediate_size=8)
    edit(tmp_path / "config.json", transformers_weights="chosen.safetensors", intermediate_size=48)
    assert_states(tmp_path, families.reference(tmp_path, IDS))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("auto_map", {"AutoModel": "modeling.Own"}),
        ("dual_chunk_attention_config", {"chunk_size": 16}),
        ("tie_last_hidden_states", False),
    ],
)
def test_a_field_that_is_not_applied_gets_a_warning(field, value, tmp_path, caplog):
    tiny.save_model(tmp_path, "qwen2")
    edit(tmp_path / "config.json", **{field: value})
    with tiny.serve(tmp_path) as client:
        (warning,) = client.model().warnings
    assert field in warning
    assert warning in caplog.messages


@pytest.mark.parametrize(("family", "fused"), [("nomic_bert", "Wqkv"), ("gte", "up_gate_proj")])
@pytest.mark.parametrize("original", [True, False])
def test_both_the_authors_names_and_transformers(family, fused, original, tmp_path):
    model = tiny.save_model(tmp_path, family)
    want = families.reference(tmp_path, IDS)
    if original:
        from transformers.core_model_loading import revert_weight_conversion

        weights = revert_weight_conversion(model, model.state_dict())
    else:
        weights = model.state_dict()
    assert any(fused in name for name in weights) == original
    save_file(
        {k: w.contiguous().numpy() for k, w in weights.items()}, tmp_path / "model.safetensors"
    )
    assert_states(tmp_path, want)


def test_nomic_bert_with_its_authors_fields(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 500.0}
    fields = {"max_position_embeddings": 32, "layer_norm_eps": 1e-2, "rope_parameters": rope}
    tiny.save_model(tmp_path, "nomic_bert", hidden_act="gelu", **fields)
    want = families.reference(tmp_path, IDS)
    config = {"model_type": "nomic_bert", "vocab_size": 200, "n_embd": WIDTH, "n_inner": 48}
    config |= {"n_head": 2, "n_layer": 2, "n_positions": 128, "max_trained_positions": 32}
    config |= {"rotary_emb_base": 500, "rotary_scaling_factor": 2, "rotary_emb_fraction": 1.0}
    config |= {"activation_function": "geglu", "layer_norm_epsilon": 1e-2, "prenorm": False}
    tiny.write(tmp_path / "config.json", config)
    assert_states(tmp_path, want)
    refused = {"prenorm": True, "moe_every_n_layers": 2, "rotary_emb_interleaved": True}
    refused |= {"rotary_emb_fraction": 0.5, "activation_function": "gelu", "hidden_size": 64}
    for name, value in refused.items():
        tiny.write(tmp_path / "config.json", config | {name: value})
        tiny.assert_refused(tmp_path, name)


def test_gte_as_its_authors_saved_it(tmp_path):
    """Their fixed NTK scaling is a larger base, with every frequency then divided alike."""
    rope = {"rope_type": "linear", "factor": 8.0 ** (2 / 16), "rope_theta": 8 * 2e4}
    tiny.save_model(tmp_path, "gte", type_vocab_size=0, rope_parameters=rope)
    want = families.reference(tmp_path, IDS)
    weights = load_file(tmp_path / "model.safetensors")
    store(tmp_path, new={name.removeprefix("new."): weight for name, weight in weights.items()})
    config = tiny.config_of("new", type_vocab_size=0, rope_theta=2e4, pack_qkv=True)
    config |= {"rope_scaling": {"type": "ntk", "factor": 8.0}, "position_embedding_type": "rope"}
    tiny.write(tmp_path / "config.json", config)
    assert_states(tmp_path, want)
    refused = {"logn_attention_scale": True, "layer_norm_type": "rms_norm"}
    for name, value in (refused | {"position_embedding_type": "absolute"}).items():
        tiny.write(tmp_path / "config.json", config | {name: value})
        tiny.assert_refused(tmp_path, name)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bert", {"target_modules": ["value", "dense", "word_embeddings"], "bias": "all"}),
        ("qwen3", {"target_modules": "all-linear", "use_rslora": True}),
        ("llama", {"target_modules": ["q_proj"], "init_lora_weights": "mica"}),
        ("llama", {"target_modules": ["q_proj"], "init_lora_weights": "nora"}),
        ("nomic_bert", {"target_modules": ["k_proj", "up_proj"], "rank_pattern": {"k_proj": 2}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_adapter_beside_the_weights_is_merged(family, settings, tmp_path):
    model = tiny.save_model(tmp_path / "both", family)
    save_adapter(model, tmp_path / "both", **settings).save_pretrained(tmp_path / "merged")
    assert_states(tmp_path / "both", families.reference(tmp_path / "merged", IDS))


@pytest.mark.parametrize(("family", "kind"), [("llama", "CausalLM"), ("bert", None)])
def test_an_adapter_may_bring_a_classifiers_head(family, kind, tmp_path):
    from transformers import AutoModelForSequenceClassification

    both, merged = tmp_path / "both", tmp_path / "merged"
    tiny.save_model(both, family, kind, pad_token_id=0)
    model = AutoModelForSequenceClassification.from_pretrained(both, num_labels=3)
    save_adapter(model, both, task_type="SEQ_CLS").save_pretrained(merged)
    with tiny.serve(both) as client:
        got = client.encode(IDS, pooling="logits").values
    tiny.assert_close(got, families.reference_logits(merged, IDS))


def test_an_adapter_of_a_fused_tensor_is_shared_out(tmp_path):
    both, merged = tmp_path / "both", tmp_path / "merged"
    for folder in (both, merged):
        tiny.save_model(folder, "nomic_bert")
    random, name = np.random.default_rng(0), "encoder.layers.1.attn.Wqkv"
    a, b = (random.normal(0, 0.2, shape).astype("f") for shape in [(8, WIDTH), (3 * WIDTH, 8)])
    adapter = {f"base_model.model.{name}.lora_{k}.weight": w for k, w in {"A": a, "B": b}.items()}
    save_file(adapter, both / "adapter_model.safetensors")
    tiny.write(both / "adapter_config.json", {"peft_type": "LORA"})
    weights = load_file(merged / "model.safetensors")
    weights[f"{name}.weight"] = weights[f"{name}.weight"] + b @ a
    save_file(weights, merged / "model.safetensors")
    assert_states(both, families.reference(merged, IDS))

    astray = {key.replace("layers.1", "layers.7"): weight for key, weight in adapter.items()}
    save_file(astray, both / "adapter_model.safetensors")
    tiny.assert_refused(both, "the adapter has .*layers.7")


def test_an_adapter_alone_finds_its_model_and_other_kinds_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "assets")
    model, alone = tiny.save_model(tmp_path / "base", "bert"), tmp_path / "alone"
    save_adapter(model, alone, target_modules=["query"]).save_pretrained(tmp_path / "merged")
    edit(alone / "adapter_config.json", base_model_name_or_path=str(tmp_path / "base"))
    assert_states(alone, families.reference(tmp_path / "merged", IDS))
    config = json.loads((alone / "adapter_config.json").read_text())
    for name, value in {"use_dora": True, "peft_type": "IA3", "init_lora_weights": "pissa"}.items():
        tiny.write(alone / "adapter_config.json", config | {name: value})
        tiny.assert_refused(alone, name)
