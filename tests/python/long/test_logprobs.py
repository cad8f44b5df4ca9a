"""`score`, against transformers' log-probabilities. `pytest -s` prints what the docs quote."""

import asyncio
import json
import os
import signal
from pathlib import Path

import checkpoints as tiny
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import families
import harness
import language
import ringattn
from ringattn._local.hub import find_checkpoint

IDS = families.random_ids(37, 600, 1, 2, 90)


def assert_scores_match(name, client, model, sequences=IDS):
    want = language.logprobs(model, sequences)
    for ranks in 1, 3:
        result = client.score(sequences, **tiny.on(ranks))
        assert [each[0] for each in result.by_input()] == [0] * len(sequences)
        assert result.logprobs.shape == want.shape
        error = np.abs(result.logprobs - want).max()
        print(f"\n{name} on {ranks} ranks: log-probabilities differ by at most {error:.1e}")
        assert error <= 1e-4


def test_an_untied_head_over_the_whole_vocabulary(lm, mixtral):
    sequences = families.random_ids(37, 600, 1, 2, 90, vocabulary=language.VOCABULARY)
    assert_scores_match("mixtral", lm, mixtral, [*sequences, [0, 3071, 3072, 8300, 0]])


@pytest.mark.parametrize("name", ["qwen3_moe", "llama", "gemma3"])
def test_a_tied_head(name, tmp_path):
    model = language.save(language.MODELS[name], tmp_path)
    assert "lm_head.weight" not in load_file(tmp_path / "model.safetensors")
    with tiny.serve(tmp_path, 3) as client:
        assert_scores_match(name, client, model)


@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
def test_a_call_of_many_batches(lm, mixtral, strategy):
    want = np.tile(language.logprobs(mixtral, IDS), 7)
    execution = ringattn.Execution(cp_size=2, strategy=strategy)
    np.testing.assert_allclose(lm.score(IDS * 7, execution=execution).logprobs, want, atol=1e-4)


def test_a_text_is_scored_without_the_chat_template(lm, lm_service, mixtral_folder):
    from transformers import AutoTokenizer

    want = AutoTokenizer.from_pretrained(mixtral_folder)("Keys travel.").input_ids
    assert lm.encode("Keys travel.", return_tokens=True).token_ids != [want]

    async def score():
        async with ringattn.AsyncClient(lm_service.address) as client:
            return await client.score("Keys travel.", return_tokens=True)

    result = asyncio.run(score())
    assert result.token_ids == [want]
    np.testing.assert_array_equal(result.logprobs, lm.score([want]).logprobs)


def test_the_command_scores_a_genome(lm, lm_service, tmp_path):
    (tmp_path / "a.fa").write_text(">reference\nACGTAC\nGT\n>variant\nACGAAC\n")
    want = lm.score(["ACGTACGT", "ACGAAC"])

    def score(*flags):
        return lm_service.run("score", tmp_path / "a.fa", *flags)

    assert "scored 2 sequences" in score("-o", tmp_path / "a.safetensors").stderr
    tensors = load_file(tmp_path / "a.safetensors")
    assert sorted(tensors) == ["input_lengths", "logprobs"]
    assert tensors["input_lengths"].tolist() == want.input_lengths
    np.testing.assert_allclose(tensors["logprobs"], want.logprobs, atol=1e-5, strict=True)
    about = json.loads((tmp_path / "a.safetensors.meta.json").read_text())
    assert about["ids"] == ["reference", "variant"]

    assert score("-o", tmp_path / "a.npy").returncode == 0
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), tensors["logprobs"], strict=True)
    np.testing.assert_allclose(
        json.loads(score("--json").stdout)["logprobs"], want.logprobs, atol=1e-5
    )
    for line, own in zip(score().stdout.splitlines(), want.by_input(), strict=True):
        np.testing.assert_allclose(json.loads(line), own, atol=1e-5)
    harness.assert_refused(score("-o", tmp_path / "a.parquet"), "name a .safetensors or .npy file")


def test_an_encoder_has_no_language_head(service):
    harness.assert_refused(service.run("score", "--text", "a"), "it has no language head")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["LlamaModel"]}, "saved as a ForCausalLM class"),
        ({"is_causal": False}, "it attends both ways"),
        ({"tie_word_embeddings": False}, "the weights lack lm_head.weight"),
    ],
)
def test_a_decoder_that_cannot_score_says_why_and_still_embeds(changes, cause, tmp_path):
    tiny.save_model(tmp_path, "llama", "CausalLM", tie_word_embeddings=True)
    tiny.edit(tmp_path / "config.json", **changes)
    with tiny.serve(tmp_path) as client:
        assert cause in client.model().logprobs_obstacle
        with pytest.raises(ringattn.InvalidInputError, match=cause):
            client.score([[1, 2]])
        assert client.encode([[1, 2]]).values.shape == (1, tiny.WIDTH)


def test_an_adapter_of_a_tied_head_leaves_the_embeddings_alone(tmp_path):
    import torch

    model = tiny.save_model(tmp_path, "llama", "CausalLM", tie_word_embeddings=True)
    a, b = torch.randn(2, tiny.WIDTH) / 4, torch.randn(200, 2) / 4
    name = "base_model.model.lm_head.lora_{}.weight"
    adapter = {name.format("A"): a.numpy(), name.format("B"): b.numpy()}
    save_file(adapter, tmp_path / "adapter_model.safetensors")
    tiny.write(tmp_path / "adapter_config.json", {"peft_type": "LORA", "r": 2, "lora_alpha": 2})
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight + b @ a)
    with tiny.serve(tmp_path, 3) as client:
        assert_scores_match("an adapter", client, model, IDS[:1])


@pytest.mark.parametrize(
    "options",
    [
        {"pooling": "logprobs"},
        {"pooling": "none", "layers": [1, 3]},
        {"pooling": "mean", "layers": [0, 2]},
    ],
    ids=str,
)
def test_a_killed_rank_costs_only_time(lm, lm_service, options):
    sequences, before = IDS * 12, lm_service.pids()
    want, victims = lm.encode(sequences, **options, **tiny.on(3)).values, [before[1]]

    def kill(stage, done, total):
        if victims and done:
            os.kill(victims.pop(), signal.SIGKILL)

    got = lm.encode(sequences, on_progress=kill, **options, **tiny.on(3)).values
    np.testing.assert_array_equal(got, want)
    harness.wait_for(lambda: lm_service.pids().get(1, before[1]) != before[1], "a new rank")


@pytest.mark.slow
def test_smollm2_gives_transformers_log_probabilities():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = find_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")
    licence = (Path(__file__).parents[3] / "LICENSE").read_text()
    texts = [licence[:2500], "Hi", "Der Zug nach Zürich fährt um 7:45 ab. 東京は晴れです。"]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    want = language.logprobs(model, AutoTokenizer.from_pretrained(folder)(texts).input_ids)
    with tiny.serve(folder, 3) as client:
        for ranks in 1, 3:
            got = client.score(texts, **tiny.on(ranks)).logprobs
            error = families.relative_error(got, want)
            print(f"\nSmolLM2, {len(want)} tokens, {ranks} ranks: relative L2 error {error:.1e}")
            print(f"and a log-probability differs by at most {np.abs(got - want).max():.1e}")
            assert error <= 1e-4
