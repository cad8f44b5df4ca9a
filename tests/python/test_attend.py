"""Attend through the SDK and the command: every option must reach the ranks."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from harness import assert_refused, run, run_json
from ringattn import AttentionOptions, Execution, InvalidInputError


def random_qkv(tokens=50, heads=4, size=16, dtype=np.float32):
    generator = np.random.default_rng(tokens)
    return {name: generator.normal(size=(tokens, heads, size)).astype(dtype) for name in "qkv"}


def reference(q, k, v, *, q_scaling=1, softcap=None, bias=0, window=(np.inf, np.inf)):
    """One sequence, in float64."""
    q, k, v = (x.astype(np.float64).transpose(1, 0, 2) for x in (q, k, v))
    scores = q @ k.transpose(0, 2, 1) / (np.sqrt(q.shape[-1]) * q_scaling)
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    r = np.arange(k.shape[1]) - np.arange(q.shape[1])[:, None] - (k.shape[1] - q.shape[1])
    weights = np.exp(scores + bias) * ((-window[0] <= r) & (r <= window[1]))
    total = weights.sum(-1)
    return (weights @ v / total[..., None]).transpose(1, 0, 2), np.log(total).T


def assert_matches(out, lse, expected):
    np.testing.assert_allclose(out, expected[0], atol=2e-5)
    np.testing.assert_allclose(lse, expected[1], atol=2e-5)


@pytest.fixture
def source(tmp_path):
    save_file(random_qkv(), tmp_path / "in.safetensors")
    return tmp_path / "in.safetensors"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.safetensors"


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_16_bit_result_keeps_its_type(client, dtype):
    tensors = random_qkv(dtype=dtype)
    result = client.attend(tensors, execution=Execution(cp_size=3))
    expected = reference(**tensors)[0]
    rounding = np.linalg.norm(expected.astype(dtype).astype(np.float64) - expected)
    assert result.out.dtype == dtype
    assert np.linalg.norm(result.out.astype(np.float64) - expected) <= 2 * rounding


def test_tensors_of_many_chunks_arrive_whole_and_report_progress(client):
    tensors, length = random_qkv(tokens=9000, size=64), 30
    last = {}
    result = client.attend(
        {**tensors, "input_lengths": [length] * 300},
        execution=Execution(cp_size=2),
        on_progress=lambda stage, done, total: last.update({stage: (done, total)}),
    )
    for first in range(0, 9000, length):
        rows = slice(first, first + length)
        expected = reference(*(tensors[name][rows] for name in "qkv"))
        assert_matches(result.out[rows], result.lse[rows], expected)
    assert last["upload"] == (3 * tensors["q"].nbytes,) * 2
    assert last["download"] == (result.out.nbytes + result.lse.nbytes,) * 2


def test_strided_and_big_endian_arrays_are_read_by_value(client):
    tensors = random_qkv()
    odd = {**tensors, "q": np.asfortranarray(tensors["q"]), "k": tensors["k"].astype(">f4")}
    result = client.attend(odd)
    assert_matches(result.out, result.lse, reference(**tensors))


def test_threads_share_a_client(client):
    jobs = [random_qkv(tokens) for tokens in range(20, 28)]
    with ThreadPoolExecutor(4) as pool:
        for job, result in zip(jobs, pool.map(client.attend, jobs), strict=True):
            assert_matches(result.out, result.lse, reference(**job))


def test_the_sdk_reads_and_writes_files(client, source, target):
    report = client.attend_file(source, target, AttentionOptions(causal=True))
    assert report.kernel == "cpu"
    assert_matches(**load_file(target), expected=reference(**random_qkv(), window=(np.inf, 0)))


@pytest.mark.parametrize(
    ("change", "arguments", "cause"),
    [
        ({"q": np.zeros((50, 4, 16))}, {}, "q is float64"),
        ({"q": np.zeros((50, 4, 16), np.int32)}, {}, "q is I32"),
        ({"input_lengths": np.array([50], np.float32)}, {}, "input_lengths is F32"),
        ({"input_lengths": [20, 20]}, {}, "input_lengths"),
        ({"mask": np.zeros(1, np.float32)}, {}, "unknown tensor 'mask'"),
        ({}, {"options": AttentionOptions(num_heads=2**40)}, "num_heads"),
        ({}, {"options": AttentionOptions(q_scaling=0)}, "q_scaling"),
        ({}, {"execution": Execution(cp_size=0)}, "cp_size"),
        ({}, {"execution": Execution(cp_size=4)}, "cp_size"),
        ({}, {"execution": Execution(kernel="hoper")}, "Did you mean 'hopper'"),
    ],
)
def test_bad_input_is_named_and_the_service_goes_on(client, change, arguments, cause):
    with pytest.raises(InvalidInputError, match=cause):
        client.attend(random_qkv() | change, **arguments)
    assert client.attend(random_qkv()).out.shape == (50, 4, 16)


def test_a_refusal_during_a_long_upload_keeps_its_cause(client):
    tensors = {name: np.zeros((40_000, 4, 64), np.float32) for name in "qkv"}
    with pytest.raises(InvalidInputError, match="input_lengths"):
        client.attend({**tensors, "input_lengths": [1]})


@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
def test_the_command_passes_its_flags_on(service, source, target, strategy):
    flags = ["--window", "7,3", "--softcap", 2, "--q-scaling", 0.5, "--strategy", strategy]
    report = service.run_json("attend", source, "-o", target, "--cp-size", 2, *flags)
    expected = reference(**random_qkv(), window=(7, 3), softcap=2, q_scaling=0.5)
    assert_matches(**load_file(target), expected=expected)
    ran = {name: report[name] for name in ("cp_size", "strategy", "transport", "precision")}
    assert ran == {"cp_size": 2, "strategy": strategy, "transport": "gloo", "precision": "exact"}
    assert report["mesh"] == ([1, 2] if strategy == "ring" else [2, 1])


def test_a_whole_plugin_configuration_works_unchanged(service, source, target, tmp_path):
    tensors = random_qkv()
    bias = np.random.default_rng(1).normal(size=(4, 50, 50)).astype(np.float32)
    qkv = np.concatenate([tensors[name].reshape(50, -1) for name in "qkv"], axis=1)
    save_file({"qkv": qkv, "relative_attention_bias": bias}, source)
    fields = {"num_heads": 4, "head_size": 16, "q_scaling": 2, "context_fmha_type": 1, "type_id": 0}
    fields |= {"do_relative_attention": 1, "max_distance": 0, "remove_padding": 1, "sage_attn": 0}
    fields |= {f"sage_attn_{name}_block_size": 0 for name in "qkv"}
    fields |= {"cp_size": 2, "cp_rank": 0, "cp_group": [0, 2]}
    config = tmp_path / "plugin.json"
    config.write_text(json.dumps(fields))

    report = service.run_json("attend", source, "-o", target, "--plugin-config", config)
    result = load_file(target)
    assert (report["ranks"], result["out"].shape) == ([0, 2], (50, 64))
    expected = reference(**tensors, q_scaling=2, bias=bias)
    assert_matches(result["out"].reshape(50, 4, 16), result["lse"], expected)


def test_without_a_server_the_command_starts_the_ranks_that_it_needs(source, target):
    report = run_json("attend", source, "-o", target, "--device", "cpu", "--cp-size", 2, "--causal")
    assert report["cp_size"] == 2
    assert_matches(**load_file(target), expected=reference(**random_qkv(), window=(np.inf, 0)))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--window", "5"], "--window is '5'"),
        (["--softcap", "-1"], "softcap"),
        (["--max-distance", "8"], "max_distance"),
        (["--timeout", "nan"], "--timeout is nan"),
        (["--ranks", "2"], "--ranks cannot be used with --server"),
    ],
)
def test_a_refused_command_leaves_no_file(service, source, target, flags, cause):
    assert_refused(service.run("attend", source, "-o", target, *flags), cause)
    assert list(source.parent.iterdir()) == [source]


def test_a_cut_off_file_is_refused(service, source, target):
    source.write_bytes(source.read_bytes()[:-1])
    assert_refused(service.run("attend", source, "-o", target), f"{source} is cut off")


def test_an_output_never_replaces_the_input_or_a_pipe(service, source, target):
    assert_refused(service.run("attend", source, "-o", source), "is also an input")
    os.mkfifo(target)
    assert_refused(service.run("attend", source, "-o", target), "not a regular file")


def test_too_few_ranks_are_refused_before_any_start(source, target):
    reply = run("attend", source, "-o", target, "--ranks", 2, "--cp-size", 3)
    assert_refused(reply, "needs 3 ranks, and --ranks is 2")


def test_the_sdk_does_not_overwrite_its_input(client, tmp_path):
    with pytest.raises(InvalidInputError, match="also an input"):
        client.attend_file(tmp_path / "x", tmp_path / "x")


def test_a_window_may_be_open_on_either_side(client):
    tensors = dict.fromkeys("qkv", np.random.default_rng(0).normal(size=(200, 2, 16)).astype("f4"))
    for window, same in ((None, 0), (200, 0)), ((3, None), (3, 200)), ((None, None), None):
        got, want = (client.attend(tensors, AttentionOptions(window=w)).out for w in (window, same))
        np.testing.assert_allclose(got, want, atol=1e-5)
    with pytest.raises(InvalidInputError, match="window is 5"):
        client.attend(tensors, AttentionOptions(window=5))
    with pytest.raises(InvalidInputError, match="options is a mapping"):
        client.attend(tensors, {"causal": True})
