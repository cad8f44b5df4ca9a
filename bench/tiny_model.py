"""Random BERTs. The tiny one has a classifier and a tokenizer, and a CPU is fast at it."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save

WORDS = [f"word{number}" for number in range(100)]
MAX_TOKENS = 512


def bert_shapes(words: int, width: int, inner: int, layers: int) -> dict[str, tuple[int, ...]]:
    parts: dict[str, tuple[int, ...]] = {"embeddings.LayerNorm": (width,)}
    for layer in (f"encoder.layer.{number}" for number in range(layers)):
        square = ["self.query", "self.key", "self.value", "output.dense"]
        parts |= {f"{layer}.attention.{name}": (width, width) for name in square}
        parts |= {f"{layer}.{name}.LayerNorm": (width,) for name in ("attention.output", "output")}
        parts[f"{layer}.intermediate.dense"] = inner, width
        parts[f"{layer}.output.dense"] = width, inner
    shapes = {f"{name}.bias": shape[:1] for name, shape in parts.items()}
    for name, rows in ("word", words), ("position", MAX_TOKENS), ("token_type", 2):
        parts[f"embeddings.{name}_embeddings"] = rows, width
    return shapes | {f"{name}.weight": shape for name, shape in parts.items()}


def save_model(folder: Path, seed: int = 0, width: int = 64, layers: int = 2) -> None:
    """Each seed has its own weights and its own token ids. Files are replaced whole."""
    random = np.random.default_rng(seed)
    shapes = {f"bert.{n}": s for n, s in bert_shapes(len(WORDS), width, width, layers).items()}
    for name, rows in ("bert.pooler.dense", width), ("classifier", 1):
        shapes |= {f"{name}.weight": (rows, width), f"{name}.bias": (rows,)}
    weights = {n: random.normal("Norm.weight" in n, width**-0.5, s) for n, s in shapes.items()}
    config = {
        "model_type": "bert",
        "architectures": ["BertForSequenceClassification"],
        "id2label": {"0": "relevant"},
        "vocab_size": len(WORDS),
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "max_position_embeddings": MAX_TOKENS,
        "type_vocab_size": 2,
    }
    vocabulary = dict(zip(WORDS, random.permutation(len(WORDS)).tolist(), strict=True))
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": WORDS[0]},
    }
    files = {
        "config.json": json.dumps(config).encode(),
        "tokenizer.json": json.dumps(tokenizer).encode(),
        "tokenizer_config.json": b'{"tokenizer_class": "PreTrainedTokenizerFast"}',
        "model.safetensors": save({name: x.astype(np.float32) for name, x in weights.items()}),
    }
    for name, data in files.items():
        (folder / "draft").write_bytes(data)
        (folder / "draft").replace(folder / name)
