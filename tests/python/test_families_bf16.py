"""Every family and head in bf16 on several ranks, against transformers' own bf16 error.

The cases need no network, and are independent, so several processes may share them out. The last
wants an 80 GB GPU to itself. `-m slow` runs small forms of them on the CPU.
"""

import contextlib
import json
from pathlib import Path

import numpy as np
import pytest

import families
import harness
import ringattn

RANKS = 8
HEAD_RANKS = 2
QWEN3_SHAPE = Path(__file__).parents[2] / "bench/shapes/qwen3-0.6b/config.json"

pytestmark = pytest.mark.parametrize(
    "device",
    [pytest.param("cuda", marks=harness.ON_GPU), pytest.param("cpu", marks=pytest.mark.slow)],
)


@contextlib.contextmanager
def connect(folder, device, ranks=RANKS, **settings):
    with (
        ringattn.LocalService(
            model=folder, device=device, ranks=ranks, dtype="bf16", restart=False, **settings
        ) as service,
        ringattn.Client(service.address) as client,
    ):
        yield client


def assert_within_twice_their_error(name, folder, sequences, device, **settings):
    exact = np.concatenate(families.reference(folder, sequences, "float32", device))
    rounded = np.concatenate(families.reference(folder, sequences, "bfloat16", device))
    with connect(folder, device, **settings) as client:
        got = np.concatenate(families.hidden_states(client, sequences, RANKS))
    compare(f"{name} on {device}", got, rounded, exact)


def compare(name, got, rounded, exact):
    ours, theirs = (families.relative_error(values, exact) for values in (got, rounded))
    print(f"\n{name}: bf16 error {ours:.2e}, transformers' {theirs:.2e}", flush=True)
    assert ours <= 2 * theirs


def transport_on(device):
    """Peer-copy would set aside a quarter of the GPU, and leave no room for cases side by side."""
    return "nccl" if device == "cuda" else "auto"


def write_qwen3_shape(folder, device, **changes):
    if device == "cpu":
        changes |= {"num_hidden_layers": 2, "vocab_size": 1000, "hidden_size": 64}
    (folder / "config.json").write_text(json.dumps(json.loads(QWEN3_SHAPE.read_text()) | changes))


@pytest.mark.parametrize("name", families.FAMILIES)
def test_family(name, device, tmp_path):
    families.save_small(name, tmp_path)
    sequences = families.random_ids(2000 if device == "cuda" else 200, 1, 333, 37)
    transport = transport_on(device)
    assert_within_twice_their_error(name, tmp_path, sequences, device, transport=transport)


@pytest.mark.parametrize("name", families.HEADS)
def test_head(name, device, tmp_path):
    sequences = families.save_head(name, tmp_path, 2000 if device == "cuda" else 200)
    exact = families.reference_logits(tmp_path, sequences, "float32", device)
    rounded = families.reference_logits(tmp_path, sequences, "bfloat16", device)
    with connect(tmp_path, device, HEAD_RANKS, transport=transport_on(device)) as client:
        execution = ringattn.Execution(cp_size=HEAD_RANKS, strategy="ring")
        got = client.encode(sequences, pooling="logits", execution=execution).values
    compare(f"the head of {name} on {device}", got, rounded, exact)


def test_qwen3_shape_at_its_limit(device, tmp_path):
    import torch
    from transformers import AutoConfig, AutoModel

    write_qwen3_shape(tmp_path, device)
    config = AutoConfig.from_pretrained(tmp_path)
    torch.manual_seed(0)
    with torch.device(device):
        AutoModel.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    tokens = 32768 if device == "cuda" else 256
    sequences = families.random_ids(tokens, vocabulary=config.vocab_size)
    name = f"the Qwen3-0.6B shape at {tokens:,} tokens"
    assert_within_twice_their_error(name, tmp_path, sequences, device)


def test_two_layers_take_a_million_tokens(device, tmp_path):
    tokens = 1 << 20 if device == "cuda" else 1 << 10
    write_qwen3_shape(tmp_path, device, num_hidden_layers=2, max_position_embeddings=tokens // 32)
    settings = {"max_tokens": tokens, "random_weights": True}
    with connect(tmp_path, device, **settings) as client:
        execution = ringattn.Execution(cp_size=RANKS, strategy="ring")
        result = client.encode(families.random_ids(tokens), pooling="mean", execution=execution)
    print(f"\n{tokens:,} tokens on {device}: {result.report}", flush=True)
    assert (result.input_lengths, result.report.cp_size) == ([tokens], RANKS)
    # The mean is finite only if every state is. The last norm gives each a mean square of 1.
    assert 0 < np.mean(result.values**2) <= 1.1
