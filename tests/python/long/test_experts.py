"""Mixtures of experts against transformers. `pytest -s` prints what the docs quote."""

import checkpoints as tiny
import pytest
from safetensors.numpy import load_file, save_file

import families

MODELS = {
    "mixtral": families.MIXTRAL,
    "qwen3_moe": families.QWEN3_MOE | {"norm_topk_prob": True},
}
IDS = families.random_ids(37, 300, 1, 2, 90)


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_both_layouts_of_the_weights(name, stacked, tmp_path):
    families.build(MODELS[name], tmp_path).save_pretrained(
        tmp_path, save_original_format=not stacked
    )
    names = load_file(tmp_path / "model.safetensors")
    assert any(name.endswith("gate_up_proj") for name in names) == stacked
    want = families.reference(tmp_path, IDS)
    with tiny.serve(tmp_path, 3) as client:
        for ranks in 1, 3:
            got = families.hidden_states(client, IDS, ranks)
            error = max(map(families.relative_error, got, want))
            print(f"\n{name} on {ranks} ranks: relative L2 error at most {error:.1e}")
            assert error <= 1e-4


def test_a_sequence_that_leaves_experts_idle(lm, mixtral_folder):
    ids = [[7] * 2047 + [8]]
    got = families.hidden_states(lm, [[9] * 40, *ids], 3)[1:] + families.hidden_states(lm, ids, 1)
    tiny.assert_close(got, families.reference(mixtral_folder, ids) * 2)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_experts_per_tok": 9}, "num_experts_per_tok is 9, but there are only 8 experts"),
        ({"num_local_experts": 5000}, "num_local_experts is 5000"),
        ({"num_local_experts": 9}, r"gate.weight has shape \[8, 32\]"),
    ],
)
def test_wrong_counts_are_named(changes, cause, tmp_path):
    tiny.save_model(tmp_path, "mixtral")
    tiny.edit(tmp_path / "config.json", **changes)
    tiny.assert_refused(tmp_path, cause)


def test_a_missing_expert_is_named(tmp_path):
    tiny.save_model(tmp_path, "mixtral")
    weights = load_file(tmp_path / "model.safetensors")
    del weights["layers.1.block_sparse_moe.experts.7.w3.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    tiny.assert_refused(tmp_path, r"have no layers\.1\..*experts\.7\.w3\.weight")
