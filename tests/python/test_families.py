"""Every family against transformers in fp32. `pytest -s` prints what docs/models.md quotes."""

from pathlib import Path

import numpy as np
import pytest

import families
import harness
import ringattn
from ringattn._local.hub import find_checkpoint

MAX_ERROR = 1e-4
_ROOT = Path(__file__).parents[2]
_LICENCE = " ".join((_ROOT / "LICENSE").read_text().split())


def assert_matches(name, folder, sequences, rank_counts=(1, 3)):
    expected = families.reference(folder, sequences)
    settings = {"ranks": max(rank_counts), "max_tokens": max(map(len, sequences))}
    with (
        ringattn.LocalService(model=folder, device="cpu", **settings) as service,
        ringattn.Client(service.address) as client,
    ):
        for ranks in rank_counts:
            got = families.hidden_states(client, sequences, ranks)
            error = max(map(families.relative_error, got, expected))
            print(f"{name} on {ranks} ranks: relative L2 error at most {error:.1e}")
            assert error <= MAX_ERROR


def tokenize(folder, text, limit):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(limit)
    return tokenizer.encode(text).ids


@pytest.mark.parametrize("name", families.FAMILIES | families.VARIANTS)
def test_small_random_model(name, tmp_path):
    families.save_small(name, tmp_path)
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert_matches(name, tmp_path, families.random_ids(37, 300, 1, 2, 90))


@pytest.mark.parametrize(
    "name",
    [
        "google-t5/t5-small",
        pytest.param("answerdotai/ModernBERT-base", marks=pytest.mark.slow),
        pytest.param("FacebookAI/xlm-roberta-base", marks=pytest.mark.slow),
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.slow),
    ],
)
def test_real_checkpoint(name):
    folder = find_checkpoint(name)
    texts = [_LICENCE, "Hi", "Der Zug nach Zürich fährt um 7:45 ab. 東京は晴れです。"]
    assert_matches(name, folder, [tokenize(folder, text, 512) for text in texts])


@pytest.mark.slow
def test_t5_small_takes_8192_tokens_on_four_ranks():
    folder = find_checkpoint("google-t5/t5-small")
    manual = " ".join(page.read_text() for page in sorted((_ROOT / "docs").glob("*.md")))
    ids = tokenize(folder, _LICENCE + manual, 8192)
    assert len(ids) == 8192
    assert_matches("t5-small at 8,192 tokens", folder, [ids], rank_counts=[4])


def test_dense_modules_match_sentence_transformers(minilm, tmp_path):
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense

    transformer, pooling, normalize = SentenceTransformer(str(minilm), device="cpu")
    torch.manual_seed(0)
    dense = [Dense(384, 100), Dense(100, 48, bias=False, activation_function=torch.nn.Identity())]
    model = SentenceTransformer(modules=[transformer, pooling, *dense, normalize], device="cpu")
    model.save(str(tmp_path), create_model_card=False)

    texts = [_LICENCE[:600], "Keys and values travel round the ring."]
    with (
        ringattn.LocalService(model=tmp_path, device="cpu", ranks=2) as service,
        ringattn.Client(service.address) as client,
    ):
        got = client.encode(texts, execution=ringattn.Execution(cp_size=2)).values
    assert families.relative_error(got, model.encode(texts)) <= MAX_ERROR


@pytest.mark.parametrize("pooling", ["last", "none"])
def test_overflow_is_an_error_that_suggests_bf16(pooling, tmp_path):
    from safetensors.numpy import load_file, save_file

    families.save_small("qwen3", tmp_path)
    for shard in tmp_path.glob("*.safetensors"):
        weights = load_file(shard)
        for key in weights:
            weights[key] *= np.float32(1000 if "up_proj" in key or "down_proj" in key else 1)
        save_file(weights, shard)
    (tmp_path / "ids.jsonl").write_text("[5, 6, 7]\n")

    output = tmp_path / "out" / "result.safetensors"
    output.parent.mkdir()
    command = ["encode", "--model", tmp_path, "--device", "cpu", "--pooling", pooling, "-o", output]
    command += ["--ids", tmp_path / "ids.jsonl", "--ranks", 2, "--cp-size", 2]
    reply = harness.run(*command, "--dtype", "f16")
    assert reply.returncode != 0
    assert "not finite in f16: try --dtype bf16" in reply.stderr
    assert not any(output.parent.iterdir())
    assert harness.run(*command, "--dtype", "bf16").returncode == 0
