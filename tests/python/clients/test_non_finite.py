"""A NaN that may have spread past the mask is reported."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import ringattn
from harness import ON_GPU
from ringattn import AttentionOptions, Execution

CAUSAL = AttentionOptions(causal=True)


def ones(*shape, dtype=np.float32):
    return {name: np.ones((*shape, 2, 8), dtype) for name in "qkv"}


def is_noted(report):
    return any("NaN" in note for note in report.notes)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("window", [None, (5, 0)])
@pytest.mark.parametrize("row", [0, 77, 99, 199])
def test_a_bad_value_is_noted_wherever_it_lies(client, row, window, dtype):
    tensors = ones(200, dtype=dtype) | {"input_lengths": np.array([100, 0, 100])}
    options = AttentionOptions(causal=True, window=window)
    assert not is_noted(client.attend(tensors, options).report)
    tensors["v"][row, 1, 3] = np.nan
    assert is_noted(client.attend(tensors, options).report)


def test_padding_may_hold_anything(client, tmp_path):
    source, target = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
    tensors = ones(2, 50) | {"input_lengths": np.array([30, 40])}
    for row, noted in (30, False), (29, True):
        tensors["v"][0, row] = np.inf
        save_file(tensors, source)
        assert is_noted(client.attend_file(source, target, CAUSAL)) == noted


def test_a_context_notes_it_too(client):
    q, k, v = ones(40).values()
    v[35] = np.nan
    with client.create_context(max_tokens=40, kv_heads=2, head_size=8, dtype="f32") as context:
        context.append(k, v, priority="low")
        assert is_noted(context.attend({"q": q}, CAUSAL, priority="high").report)


@pytest.mark.parametrize("row", [30, 130, 229, 400])
def test_a_bad_key_is_noted_under_a_causal_block_mask(client, row):
    tensors = ones(540) | {"input_lengths": np.array([28, 512])}
    tensors["block_mask"] = np.eye(4, dtype=bool)[None]
    tensors["k"][row] = np.nan
    assert is_noted(client.attend(tensors, CAUSAL).report)


def check_each_rank_notes_it(client):
    options = AttentionOptions(window=(0, 0))
    for strategy in ("ring", "ulysses"):
        execution = Execution(cp_size=2, strategy=strategy)
        for row in (None, 0, 599):
            tensors = ones(600, dtype=np.float16)
            if row is not None:
                tensors["v"][row, 1, 7] = np.inf
            report = client.attend(tensors, options, execution=execution).report
            assert is_noted(report) == (row is not None)


def test_each_rank_looks_at_its_own_rows(client):
    check_each_rank_notes_it(client)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=ON_GPU)])
def test_a_gpu_notes_it_too(device):
    with ringattn.LocalService(ranks=2, device=device) as service, service.client() as client:
        check_each_rank_notes_it(client)
        test_a_context_notes_it_too(client)
