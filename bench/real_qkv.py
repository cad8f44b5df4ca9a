"""Q, K and V as a real model's layers see them on real text."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from tokenizers import Tokenizer

from ringattn._local.hub import find_checkpoint

Tensors = dict[str, torch.Tensor]
"""q, k and v in bf16, each [batch, tokens, heads, size]."""


@dataclass(frozen=True)
class Capture:
    model: str
    causal: bool
    layers: dict[int, Tensors]


def cut(text: str, parts: int) -> list[str]:
    return [text[len(text) * i // parts : len(text) * (i + 1) // parts] for i in range(parts)]


def _ids(folder: Path, texts: list[str], tokens: int) -> list[list[int]]:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(tokens)
    ids = [tokenizer.encode(text).ids for text in texts]
    if min(map(len, ids)) < tokens:
        raise SystemExit(f"the text is too short for {len(texts)} sequences of {tokens} tokens")
    return ids


def capture(model: str, texts: list[str], tokens: int, device: str) -> Capture:
    """Runs transformers in fp32 on the start of each text, and listens in on its attention."""
    from transformers import AutoModel

    folder = find_checkpoint(model)
    network = AutoModel.from_pretrained(folder, attn_implementation="sdpa").float().to(device)
    attend = torch.nn.functional.scaled_dot_product_attention
    layers: dict[int, Tensors] = {}
    causal = False

    def listen(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> torch.Tensor:
        nonlocal causal
        mask = options.get("attn_mask")
        if mask is not None and mask.min() != mask.max():
            raise SystemExit(f"{model} has a window or a bias, which a capture does not keep")
        causal = bool(options.get("is_causal"))
        root = q.shape[-1] ** 0.5
        scaled = q * (options.get("scale") or 1 / root) * root
        layers[len(layers)] = {
            name: tensor.transpose(1, 2).bfloat16().contiguous().cpu()
            for name, tensor in zip("qkv", (scaled, k, v), strict=True)
        }
        return attend(q, k, v, **options)

    with mock.patch("torch.nn.functional.scaled_dot_product_attention", listen), torch.no_grad():
        network(input_ids=torch.tensor(_ids(folder, texts, tokens), device=device))
    if not layers:
        raise SystemExit(f"{model} does not use PyTorch's attention")
    return Capture(model, causal, layers)


def save(captured: Capture, path: Path, layers: list[int] | None, head: int | None) -> None:
    """Keeps `layers`, and one query head with its K and V. None means all."""
    tensors = {}
    for layer in layers or captured.layers:
        if layer not in captured.layers:
            raise SystemExit(f"{captured.model} has no layer {layer}")
        heads = captured.layers[layer]["q"].shape[2]
        if head is not None and not 0 <= head < heads:
            raise SystemExit(f"{captured.model} has no head {head}")
        for name, tensor in captured.layers[layer].items():
            kept = tensor if head is None else tensor[:, :, [head * tensor.shape[2] // heads]]
            tensors[f"{layer}.{name}"] = kept.contiguous()
    save_file(tensors, path, {"model": captured.model, "causal": str(int(captured.causal))})


def load(path: Path) -> Capture:
    with safe_open(path, "pt") as file:
        names, metadata = file.keys(), file.metadata()
        layers = {
            layer: {name: file.get_tensor(f"{layer}.{name}") for name in "qkv"}
            for layer in sorted({int(name.partition(".")[0]) for name in names})
        }
    return Capture(metadata["model"], metadata["causal"] == "1", layers)
