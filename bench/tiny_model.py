"""A random BERT with a classifier and a tokenizer, small enough that a CPU is fast at it."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save

WORDS = [f"word{number}" for number in range(100)]
MAX_TOKENS = 512


def save_model(folder: Path, seed: int = 0, width: int = 64, layers: int = 2) -> None:
    """Each seed has its own weights and its own token ids. Files are replaced whole."""
    random = np.random.default_rng(seed)
    tables = {"word": len(WORDS), "position": MAX_TOKENS, "token_type": 2}
    shapes: dict[str, tuple[int, ...]] = {
        "bert.embeddings.LayerNorm": (width,),
        "bert.pooler.dense": (width, width),
        "classifier": (1, width),
    }
    for layer in (f"bert.encoder.layer.{number}" for number in range(layers)):
        for name in "query", "key", "value":
            shapes[f"{layer}.attention.self.{name}"] = (width, width)
        for name in "attention.output", "intermediate", "output":
            shapes[f"{layer}.{name}.dense"] = (width, width)
        for name in "attention.output", "output":
            shapes[f"{layer}.{name}.LayerNorm"] = (width,)
    weights = {
        f"bert.embeddings.{name}_embeddings.weight": random.normal(size=(rows, width))
        for name, rows in tables.items()
    }
    for name, shape in shapes.items():
        is_norm = len(shape) == 1
        weights[f"{name}.weight"] = random.normal(is_norm, width**-0.5, shape)
        weights[f"{name}.bias"] = random.normal(0, 0.1, shape[0])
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
