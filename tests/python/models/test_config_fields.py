"""Changes each field of config.json in turn. transformers' result or a named refusal must follow.

Which of a field's values is tried depends on the seed. `-m slow` tries them all.
"""

import dataclasses
import random

import checkpoints as tiny
import pytest

import families
import ringattn

SEED = 14
IDS = families.random_ids(70)

_SLIDING, _FULL = "sliding_attention", "full_attention"
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
_LINEAR = {"rope_type": "linear", "factor": 3.0}
_ACTIVATIONS = ["relu", "gelu_new", "silu", "gelu_accurate", "quick_gelu"]
_SIZES = {"vocab_size": [150], "max_position_embeddings": [100], "is_causal": [True, False]}
_USUAL = _SIZES | {"hidden_size": [48], "intermediate_size": [40], "num_hidden_layers": [1, 3]}
_USUAL |= {"num_attention_heads": [4], "per_layer_config": [{"0": {"intermediate_size": 8}}]}
_POST_NORM = _USUAL | {"hidden_act": _ACTIVATIONS, "layer_norm_eps": [0.1], "pad_token_id": [3]}
_BERT = _POST_NORM | {"type_vocab_size": [1, 3], "is_decoder": [True]}
_ROTARY = {
    "rope_theta": [50.0],
    "rope_parameters": [_YARN | {"rope_theta": 50.0}, {"rope_type": "default", "rope_theta": 9.0}],
    "rope_scaling": [{}, _YARN, _YARN | {"truncate": None}, {"type": "linear", "factor": 2.0}],
    "partial_rotary_factor": [1.0, 0.5],
}
_DECODER = _USUAL | _ROTARY | {"hidden_act": _ACTIVATIONS, "rms_norm_eps": [0.1], "head_dim": [8]}
_DECODER |= {"num_key_value_heads": [2, None], "attention_bias": [True], "mlp_bias": [True]}
_DECODER |= {"sliding_window": [9, None], "layer_types": [[_SLIDING, _FULL]]}
_DECODER |= {"original_max_position_embeddings": [24]}
_QWEN = _DECODER | {"use_sliding_window": [False], "max_window_layers": [0, 2]}
_EXPERTS = _DECODER | {"num_experts_per_tok": [1, 3, 20], "router_jitter_noise": [0.5]}
_EXPERTS |= {"num_key_value_heads": [2]}
_BY_LAYER = _ROTARY | {
    "rope_parameters": [{_FULL: _YARN, _SLIDING: _LINEAR | {"rope_theta": 9.0}}],
    "layer_types": [[_SLIDING, _SLIDING], [_FULL, _FULL]],
    "hidden_activation": _ACTIVATIONS,
    "attention_bias": [True],
    "sliding_window": [5, 6],
}
_ROTARY_BERT = _POST_NORM | _ROTARY | {"type_vocab_size": [3], "head_dim": [8]}

FIELDS = {
    "bert": _BERT,
    "roberta": _BERT,
    "xlm-roberta": _BERT,
    "mpnet": _POST_NORM | {"relative_attention_num_buckets": [32, 64]},
    "distilbert": _SIZES
    | {"dim": [48], "hidden_dim": [40], "n_layers": [3], "n_heads": [4], "activation": _ACTIVATIONS}
    | {"sinusoidal_pos_embds": [True], "num_attention_heads": [4], "layer_norm_eps": [0.1]},
    "nomic_bert": _ROTARY_BERT,
    "gte": _ROTARY_BERT,
    "modernbert": _USUAL
    | _BY_LAYER
    | {"norm_eps": [0.1], "norm_bias": [True], "mlp_bias": [True], "local_attention": [7]}
    | {"global_rope_theta": [50.0], "local_rope_theta": [9.0], "global_attn_every_n_layers": [1]},
    "t5": _SIZES
    | {"d_model": [48], "d_kv": [8], "d_ff": [40], "num_layers": [3], "num_heads": [3]}
    | {"relative_attention_num_buckets": [8], "relative_attention_max_distance": [20]}
    | {"feed_forward_proj": ["gated-gelu", "gated-silu", "gelu"], "dense_act_fn": ["silu"]}
    | {"is_gated_act": [True], "layer_norm_epsilon": [0.1], "is_decoder": [True]}
    | {"num_hidden_layers": [1]},
    "llama": _DECODER,
    "mistral": _DECODER | {"num_key_value_heads": [2]},
    "qwen2": _QWEN,
    "qwen3": _QWEN,
    "mixtral": _EXPERTS | {"num_local_experts": [3], "num_experts": [3]},
    "qwen3_moe": _EXPERTS
    | {"num_experts": [9, 0], "moe_intermediate_size": [24], "norm_topk_prob": [True]}
    | {"decoder_sparse_step": [2], "mlp_only_layers": [[0], None], "use_sliding_window": [False]},
    "gemma3_text": _USUAL
    | _BY_LAYER
    | {"num_key_value_heads": [2], "head_dim": [8], "rms_norm_eps": [0.1]}
    | {"query_pre_attn_scalar": [5], "use_bidirectional_attention": [True]}
    | {"rope_local_base_freq": [9.0], "sliding_window_pattern": [1]},
}

# Each starts from settings under which most of its fields count.
_WINDOWED = {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1}
STARTS = {
    "llama": {"rope_parameters": _YARN},
    "mistral": {"head_dim": 16, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    "qwen2": _WINDOWED,
    "qwen3": _WINDOWED,
    "qwen3_moe": _WINDOWED,
}

# These change no hidden state, so none may cause a refusal. They are changed all at once.
HARMLESS = {"architectures": ["Another"], "transformers_version": "4.1.0", "dtype": "float32"}
HARMLESS |= {"output_hidden_states": True, "return_dict": True, "chunk_size_feed_forward": 1}
HARMLESS |= {"id2label": {"0": "a"}, "label2id": {"a": 0}, "problem_type": "regression"}
HARMLESS |= {"is_encoder_decoder": False, "use_cache": False, "tie_word_embeddings": False}
HARMLESS |= {"add_cross_attention": False, "pretraining_tp": 2, "num_decoder_layers": 1}
HARMLESS |= {"final_logit_softcapping": 1.0, "attn_logit_softcapping": 1.0}
HARMLESS |= {"classifier_pooling": "mean", "classifier_activation": "tanh", "classifier_bias": True}
HARMLESS |= {"decoder_bias": False, "deterministic_flash_attn": True, "sparse_prediction": True}
HARMLESS |= {"sparse_pred_ignore_index": 1, "quantization_config": None, "auto_map": {}}
HARMLESS |= {"output_router_logits": False, "router_aux_loss_coef": 0.5}
_HARMLESS_KINDS = {"dropout": 0.5, "initializer": 0.5, "_token_id": 4}


def check(family, changes, folder, may_refuse=True):
    import torch

    config = tiny.config_of(family, **STARTS.get(family, {}) | changes)
    try:
        model = families.build(config, folder)
        with torch.inference_mode():
            want = model(torch.tensor(IDS)).last_hidden_state[0].numpy()
        model.save_pretrained(folder)
    except Exception:  # transformers cannot run it, so only a refusal is right.
        tiny.save_model(folder, family)
        want = None
    tiny.write(folder / "config.json", config)
    try:
        with tiny.serve(folder) as client:
            got = client.encode(IDS, pooling="none").values
    except ringattn.InvalidInputError as error:
        cause = str(error).replace(str(folder), "")
        return None if may_refuse and any(name in cause for name in changes) else cause
    if want is None:
        return "it ran, and transformers does not"
    error = families.relative_error(got, want)
    return None if error <= 1e-4 else f"error {error:.1e}"


@pytest.mark.parametrize("every_value", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "family",  # The mixtures share most of their fields' code with the dense decoders.
    [
        pytest.param(name, marks=[pytest.mark.slow] * ("router_jitter_noise" in FIELDS[name]))
        for name in FIELDS
    ],
)
def test_each_field_in_turn(family, every_value, tmp_path):
    draw = random.Random(f"{SEED} {family}")
    faults = {
        f"{name} = {value}": check(family, {name: value}, tmp_path / f"{name}{number}")
        for name, values in FIELDS[family].items()
        for number, value in enumerate(values if every_value else [draw.choice(values)])
    }
    assert {change: fault for change, fault in faults.items() if fault} == {}


@pytest.mark.parametrize("family", FIELDS)
def test_every_other_field_of_transformers_is_harmless(family, tmp_path):
    from transformers import CONFIG_MAPPING

    others = {field.name for field in dataclasses.fields(CONFIG_MAPPING[family])}
    others -= FIELDS[family].keys()
    changes = {name: x for name in others for kind, x in _HARMLESS_KINDS.items() if kind in name}
    assert others - changes.keys() - HARMLESS.keys() == set()
    assert check(family, HARMLESS | changes, tmp_path, may_refuse=False) is None


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {"rope_scaling": {}}),
        ("mistral", {"rope_scaling": _YARN | {"rope_theta": 500.0}}),
        (
            "modernbert",
            {"rope_scaling": _LINEAR, "rope_parameters": _BY_LAYER["rope_parameters"][0]},
        ),
        ("gemma3_text", {"rope_scaling": _LINEAR, "rope_theta": 50.0}),
    ],
)
def test_added_scaling_keeps_the_base(family, changes, tmp_path):
    assert check(family, changes, tmp_path, may_refuse=False) is None
