"""Small random models of each family, and transformers as the reference for any checkpoint."""

import json
import os
from pathlib import Path
from unittest import mock

import numpy as np

import ringattn

# The reference is transformers' own code, and not kernels that it would fetch from the hub.
os.environ.setdefault("USE_HUB_KERNELS", "0")

VOCABULARY = 97

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 200,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
}
_DECODER = _SIZES | {"num_key_value_heads": 2}
_LLAMA = _DECODER | {"model_type": "llama"}
_MODERNBERT = _SIZES | {"model_type": "modernbert", "local_attention": 32, "num_hidden_layers": 4}
_MODERNBERT |= {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
_T5 = {"model_type": "t5", "vocab_size": VOCABULARY, "d_model": 96, "d_ff": 200, "num_layers": 3}
_QWEN3 = _DECODER | {"model_type": "qwen3", "head_dim": 64}
_GEMMA3 = _DECODER | {"model_type": "gemma3_text", "head_dim": 64, "query_pre_attn_scalar": 48}
_GEMMA3 |= {"sliding_window": 40, "sliding_window_pattern": 3}
MIXTRAL = _DECODER | {"model_type": "mixtral", "intermediate_size": 72, "num_local_experts": 5}
QWEN3_MOE = _DECODER | {"model_type": "qwen3_moe", "head_dim": 64, "moe_intermediate_size": 40}
QWEN3_MOE |= {"num_experts": 12, "num_experts_per_tok": 3, "mlp_only_layers": [1]}
_TRAINED = {"original_max_position_embeddings": 64}

# These get the config.json that transformers saves today.
FAMILIES = {
    "bert": _SIZES | {"model_type": "bert"},
    "roberta": _SIZES | {"model_type": "roberta"},
    "xlm-roberta": _SIZES | {"model_type": "xlm-roberta", "type_vocab_size": 1},
    "mpnet": _SIZES | {"model_type": "mpnet"},
    "distilbert": {"model_type": "distilbert", "vocab_size": VOCABULARY, "dim": 128}
    | {"hidden_dim": 200, "n_layers": 3, "n_heads": 4, "max_position_embeddings": 2048},
    "nomic_bert": _SIZES | {"model_type": "nomic_bert"},
    "gte": _SIZES | {"model_type": "gte", "type_vocab_size": 2},
    "modernbert": _MODERNBERT,
    "t5": _T5 | {"num_heads": 4},
    "t5-gated": _T5 | {"num_heads": 3, "feed_forward_proj": "gated-gelu"},
    "llama": _LLAMA | {"attention_bias": True, "mlp_bias": True},
    "mistral": _DECODER | {"model_type": "mistral", "sliding_window": 50},
    "qwen2": _DECODER | {"model_type": "qwen2"},
    "qwen3": _QWEN3,
    "gemma3": _GEMMA3,
    "embeddinggemma": _GEMMA3 | {"use_bidirectional_attention": True},
}

# These keep their config.json as it stands here, in the forms that published checkpoints have.
VARIANTS = {
    "modernbert-biases": _MODERNBERT
    | {"global_rope_theta": 5e4, "local_rope_theta": 500.0, "global_attn_every_n_layers": 2}
    | {"norm_bias": True, "attention_bias": True, "mlp_bias": True},
    "qwen2-sliding": FAMILIES["qwen2"]
    | {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "qwen3-bidirectional": _QWEN3 | {"is_causal": False, "rope_theta": 1e6},
    "mistral-bidirectional": FAMILIES["mistral"] | {"is_causal": False},
    "rope-linear": _LLAMA | {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "rope-dynamic": _LLAMA
    | {"max_position_embeddings": 64, "rope_scaling": {"type": "dynamic", "factor": 2.0}},
    "rope-yarn": _QWEN3
    | {"rope_parameters": {"rope_type": "yarn", "factor": 32.0, "rope_theta": 5e3, **_TRAINED}},
    "rope-yarn-tuned": _LLAMA
    | {
        "rope_scaling": {"type": "yarn", "factor": 32.0, "beta_fast": 4.0, "beta_slow": 0.5}
        | {"mscale": 1.0, "mscale_all_dim": 0.5, "truncate": False, **_TRAINED}
    },
    "rope-llama3": _LLAMA
    | {
        "rope_scaling": {"rope_type": "llama3", "factor": 8.0, **_TRAINED}
        | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    },
}


def save_small(name: str, folder: Path) -> None:
    """In shards."""
    written = (FAMILIES | VARIANTS)[name]
    build(written, folder).save_pretrained(folder, max_shard_size="1MB")
    if name in VARIANTS:
        (folder / "config.json").write_text(json.dumps(written))


def build(fields: dict, folder: Path, loader=None):
    """With weights so large that attention is far from uniform and every bias counts."""
    import torch
    from transformers import AutoConfig

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(fields))
    config = AutoConfig.from_pretrained(folder)
    torch.manual_seed(0)
    model = (loader or _class_for(config)).from_config(config)
    centre = 0 if config.model_type == "gemma3_text" else 1  # Its norms add the 1 themselves.
    for key, weight in model.state_dict().items():
        if weight.ndim == 1:
            weight.normal_(centre if key.endswith("weight") else 0, 0.2)
        elif any(part in key for part in ("embed", "shared", "relative")):
            weight.normal_(0, 0.5 if centre else 0.5 / config.hidden_size**0.5)
        elif key.endswith("SelfAttention.q.weight"):  # T5 does not scale its scores.
            weight.normal_(0, 1.2 / (weight.shape[1] * config.d_kv) ** 0.5)
        else:
            weight.normal_(0, 1.2 / weight.shape[-1] ** 0.5)
    return model.eval()


def _class_for(config):
    from transformers import AutoModel, AutoModelForTextEncoding

    return AutoModelForTextEncoding if config.model_type == "t5" else AutoModel


def random_ids(*lengths: int, vocabulary: int = VOCABULARY) -> list[list[int]]:
    """Padding ids are among them, which shift RoBERTa's positions."""
    random = np.random.default_rng(1)
    return [random.integers(vocabulary, size=length).tolist() for length in lengths]


def reference(folder, sequences, dtype="float32", device="cpu") -> list[np.ndarray]:
    """transformers' last hidden states, for each sequence alone."""
    import torch
    from transformers import AutoConfig

    loader = _class_for(AutoConfig.from_pretrained(folder))
    model = loader.from_pretrained(folder, dtype=getattr(torch, dtype)).to(device)
    states = {}
    # In fp32, PyTorch has no fused kernel for grouped heads, and would hold all the scores.
    ungrouped = mock.patch(
        "transformers.integrations.sdpa_attention.use_gqa_in_sdpa", return_value=False
    )
    with torch.inference_mode(), ungrouped:
        # Shortest first, since dynamic RoPE keeps the scaling of the longest that it has seen.
        for index, ids in sorted(enumerate(sequences), key=lambda item: len(item[1])):
            output = model(input_ids=torch.tensor([ids], device=device))
            states[index] = output.last_hidden_state[0].float().cpu().numpy()
    return [states[index] for index in range(len(sequences))]


def hidden_states(client, sequences, ranks) -> list[np.ndarray]:
    execution = ringattn.Execution(cp_size=ranks, strategy="ring")
    result = client.encode(sequences, pooling="none", execution=execution)
    assert result.report.cp_size == ranks
    return np.split(result.values, np.cumsum(result.input_lengths)[:-1])


def relative_error(got, want) -> float:
    assert np.shape(got) == np.shape(want)
    want = np.asarray(want, np.float64)
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


# Each family's head for sequence classification, and a language model's yes or no.
HEADS = {name: FAMILIES[name] for name in FAMILIES if not name.startswith("t5")}
HEADS |= {
    "modernbert-mean": _MODERNBERT | {"classifier_pooling": "mean", "classifier_bias": True},
    "qwen3": _QWEN3 | {"pad_token_id": 5},
    "qwen3-answer": _QWEN3 | {"tie_word_embeddings": True},
}
_YES, _NO = 11, 12


def save_head(name: str, folder: Path, longest: int = 300) -> list[list[int]]:
    """Gives inputs for it. Some end in padding, which a decoder's head passes over."""
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

    answers = name.endswith("answer")
    loader = AutoModelForCausalLM if answers else AutoModelForSequenceClassification
    build(HEADS[name] | {"num_labels": 5}, folder, loader).save_pretrained(folder)
    if answers:
        vocabulary = {"model": {"vocab": {"yes": _YES, "no": _NO}}}
        (folder / "tokenizer.json").write_text(json.dumps(vocabulary))
    sequences = random_ids(longest, 1, *range(20, 90, 3))
    return [*sequences, sequences[2] + [5] * 60, [5, 5]]


def reference_logits(folder, sequences, dtype="float32", device="cpu") -> np.ndarray:
    import torch
    import transformers

    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    model = getattr(transformers, name).from_pretrained(folder, dtype=getattr(torch, dtype))
    model.to(device)
    with torch.inference_mode():
        rows = [model(torch.tensor([ids], device=device)).logits[0].float() for ids in sequences]
    if name.endswith("ForCausalLM"):
        rows = [row[-1, [_YES]] - row[-1, [_NO]] for row in rows]
    return torch.stack(rows).cpu().numpy()
