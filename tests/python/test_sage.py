"""Asking for 8-bit attention, what runs in its place, and inputs that are hard for it."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ringattn
from harness import ON_GPU, assert_refused, run, run_json
from ringattn import AttentionOptions, Execution, InvalidInputError
from test_attend import random_qkv, reference

SHAPE = ["--tokens", 256, "--heads", 2, "--head-size", 64]
PLUGIN = {"sage_attn": 1} | {
    f"sage_attn_{name}_block_size": size for name, size in zip("qkv", (64, 32, 32), strict=True)
}
TOLERANCE = 6e-2


def assert_fell_back(report, cause):
    fields = report if isinstance(report, dict) else vars(report)
    assert fields["precision"] == "exact"
    (note,) = (note for note in fields["notes"] if note.startswith("sage: "))
    assert cause in note


def error(got, expected):
    return np.linalg.norm(got.astype(np.float64) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("dtype", "size", "sage", "cause"),
    [
        (np.float16, 64, "auto", "runs on cpu"),
        (np.float16, 64, (64, 64, 256), "runs on cpu"),
        (np.float16, 64, (8, 16, 32), "not 8,16,32"),
        (np.float16, 256, "auto", "not 256"),
        (np.float32, 64, "auto", "not f32"),
    ],
)
def test_the_exact_path_runs_instead_and_says_why(client, dtype, size, sage, cause):
    tensors = random_qkv(size=size, dtype=dtype)
    exact, asked = (
        client.attend(tensors, execution=Execution(cp_size=2, sage=one)) for one in (None, sage)
    )
    assert (exact.report.precision, exact.report.notes) == ("exact", [])
    assert_fell_back(asked.report, cause)
    assert asked.report.exchanged_bytes == exact.report.exchanged_bytes
    np.testing.assert_array_equal(asked.out, exact.out)


def test_the_plugins_fields_ask_for_it_too(client):
    tensors = random_qkv(dtype=np.float16)
    for execution in (None, Execution(sage=(64, 32, 32))):
        result = client.attend(tensors, AttentionOptions(plugin_config=PLUGIN), execution=execution)
        assert_fell_back(result.report, "runs on cpu")
    unused = AttentionOptions(plugin_config=PLUGIN | {"sage_attn": 0})
    assert client.attend(tensors, unused).report.notes == []


@pytest.mark.parametrize(
    ("sage", "cause"),
    [
        (True, "sage is True"),
        ("64,64,256", "three block sizes"),
        ((64, 64), "three block sizes"),
        ((64, 0, 256), "sage.k_block is 0"),
        ((64, 64, 2**40), "v_block"),
    ],
)
def test_the_sdk_names_bad_blocks(client, sage, cause):
    with pytest.raises(InvalidInputError, match=cause):
        client.attend(random_qkv(), execution=Execution(sage=sage))


def test_every_command_passes_the_flag_on(service, tmp_path):
    source, target = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
    tensors = random_qkv(dtype=np.float16)
    save_file(tensors, source)
    for command, cause in [
        (["attend", source, "-o", target], "not 1,2,3"),
        (["encode", "--text", "A text."], "not f32"),
        (["bench", "attend", *SHAPE, "--seconds", 0.01], "not 1,2,3"),
        (["bench", "encode", "--tokens", 8, "--seconds", 0.01], "not f32"),
        (["plan", *SHAPE], "not 1,2,3"),
    ]:
        reply = service.run(*command, "--sage", "1,2,3", "--json")
        assert reply.returncode == 0, reply.stderr
        assert_fell_back(json.loads(reply.stdout), cause)
        assert "note: sage: " in reply.stderr
    assert error(load_file(target)["out"], reference(**tensors)[0]) < 4e-4


@pytest.mark.parametrize(
    ("command", "value"),
    [
        (["attend", "in.safetensors", "-o", "out.safetensors"], "on"),
        (["encode", "--text", "A text.", "--model", "."], "64,64"),
        (["bench", "attend", *SHAPE], "64,0,256"),
        (["bench", "encode", "--tokens", 8, "--model", "."], "64,-1,256"),
        (["plan", *SHAPE], ""),
    ],
)
def test_every_command_refuses_a_bad_value(command, value, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_refused(run(*command, "--sage", value), f"--sage is {value!r}", "like 64,64,256")


def test_a_plan_for_imagined_gpus_is_in_8_bits():
    plan = run_json("plan", *SHAPE, "--sage", "auto")
    assert (plan["precision"], plan["notes"]) == ("sage", [])


@pytest.fixture(scope="module")
def gpus(minilm):
    with (
        ringattn.LocalService(model=minilm, device="cuda", ranks=4, dtype="f16") as service,
        service.client() as client,
    ):
        if "hopper" not in client.status().ranks[0].kernels:
            pytest.skip("needs a Hopper GPU")
        yield client


class TestOnAGpu:
    pytestmark = ON_GPU

    @pytest.mark.parametrize("strategy", ["ring", "ulysses", "hybrid"])
    @pytest.mark.parametrize("sage", ["auto", (64, 64, 256), (64, 32, 32)], ids=str)
    def test_attend_runs_in_8_bits(self, gpus, strategy, sage):
        tensors = random_qkv(tokens=1100, size=128, dtype=ml_dtypes.bfloat16)
        exact, result = (
            gpus.attend(tensors, execution=Execution(cp_size=4, strategy=strategy, sage=one))
            for one in (None, sage)
        )
        assert (result.report.precision, result.report.notes) == ("sage", [])
        out, lse = reference(**tensors)
        assert 2 * error(exact.out, out) < error(result.out, out) <= TOLERANCE
        np.testing.assert_allclose(result.lse, lse, atol=0.05)
        if strategy == "ring":
            assert result.report.exchanged_bytes < exact.report.exchanged_bytes

    @pytest.mark.parametrize(
        ("ranks", "strategy"), [(1, "auto"), (4, "ring"), (4, "ulysses"), (4, "hybrid")]
    )
    def test_encode_runs_in_8_bits_only_if_asked(self, gpus, ranks, strategy):
        texts = ["Keys and values travel round the ring. " * 25, "A short text.", ""]
        exact, result = (
            gpus.encode(texts, execution=Execution(cp_size=ranks, strategy=strategy, sage=one))
            for one in (None, "auto")
        )
        assert (exact.report.precision, result.report.precision) == ("exact", "sage")
        assert 0 < error(result.values, exact.values) <= TOLERANCE

    @pytest.mark.parametrize(
        ("dtype", "size", "kernel", "cause"),
        [
            (np.float32, 64, "auto", "not f32"),
            (np.float16, 256, "auto", "not 256"),
            (np.float16, 64, "portable", "runs on portable"),
        ],
    )
    def test_the_exact_path_runs_where_it_cannot(self, gpus, dtype, size, kernel, cause):
        tensors = random_qkv(tokens=300, size=size, dtype=dtype)
        result = gpus.attend(tensors, execution=Execution(cp_size=2, kernel=kernel, sage="auto"))
        assert_fell_back(result.report, cause)
        assert error(result.out, reference(**tensors)[0]) < 4e-4

    @staticmethod
    def attend(gpus, tensors, ranks=4):
        result = gpus.attend(tensors, execution=Execution(cp_size=ranks, sage="auto"))
        assert result.report.precision == "sage"
        return result

    @pytest.mark.parametrize("factor", [3, 50, 3000, 1e12])
    def test_a_key_that_takes_all_the_weight_gives_its_value(self, gpus, factor):
        tensors = random_qkv(tokens=1024, size=128, dtype=ml_dtypes.bfloat16)
        tensors["q"] = (tensors["k"].astype(np.float32) * factor).astype(ml_dtypes.bfloat16)
        assert error(self.attend(gpus, tensors).out, tensors["v"].astype(np.float64)) <= TOLERANCE

    @pytest.mark.parametrize("size", [1e-3, 1, 7, 25])
    def test_the_largest_integer_products_stay_finite(self, gpus, size):
        tensors = random_qkv(tokens=1024, size=128, dtype=np.float16)
        # The rotation turns these into rows whose every channel is at the end of INT8's range.
        signs = (-1) ** np.arange(1024)[:, None, None]
        tensors["k"] = np.zeros_like(tensors["k"])
        tensors["k"][..., ::32] = size * signs
        tensors["q"] = tensors["k"] * np.linspace(0.5, 1, 1024, dtype=np.float16)[:, None, None]
        assert error(self.attend(gpus, tensors).out, reference(**tensors)[0]) <= TOLERANCE

    @pytest.mark.parametrize("name", ["q", "k", "v"])
    @pytest.mark.parametrize("constant", [0, 3])
    def test_constant_blocks_are_no_trouble(self, gpus, name, constant):
        tensors = random_qkv(tokens=700, size=64, dtype=np.float16)
        tensors[name][:400] = constant if name == "v" else constant / 8
        assert error(self.attend(gpus, tensors).out, reference(**tensors)[0]) <= TOLERANCE

    @pytest.mark.parametrize("hidden", [-1e9, -np.inf, np.finfo(np.float32).min])
    def test_a_dense_bias_can_hide_whole_tiles(self, gpus, hidden):
        tensors = random_qkv(tokens=600, size=64, dtype=np.float16)
        bias = np.zeros((4, 600, 600), np.float32)
        bias[..., :300] = hidden
        result = self.attend(gpus, tensors | {"relative_attention_bias": bias})
        assert error(result.out, reference(**tensors, bias=bias)[0]) <= TOLERANCE

    @pytest.mark.parametrize("name", ["q", "k", "v"])
    @pytest.mark.parametrize("bad", [np.nan, np.inf])
    def test_a_bad_value_shows_in_its_own_sequence_alone(self, gpus, name, bad):
        tensors = random_qkv(tokens=900, size=64, dtype=np.float16)
        tensors["input_lengths"] = np.array([290, 330, 280])
        clean = self.attend(gpus, tensors, 2).out
        tensors[name][300, 0, 5] = bad
        out = self.attend(gpus, tensors, 2).out
        assert not np.isfinite(out[300, 0]).all()
        for rows in (slice(290), slice(620, None)):
            np.testing.assert_array_equal(out[rows], clean[rows])

    def test_a_bad_key_spares_the_queries_of_earlier_blocks(self, gpus):
        tensors = random_qkv(tokens=600, size=64, dtype=np.float16)
        expected = reference(**tensors, window=(np.inf, 0))[0]
        tensors["k"][590, 0, 5] = np.nan
        execution = Execution(cp_size=1, sage="auto")
        out = gpus.attend(tensors, AttentionOptions(causal=True), execution=execution).out
        assert error(out[:576], expected[:576]) <= TOLERANCE
        assert np.isnan(out[590:, 0]).all()

    def test_a_t5_bias_can_hide_far_keys(self, gpus):
        tensors = random_qkv(tokens=1024, size=64, dtype=np.float16)
        table = np.zeros((4, 32), np.float32)
        table[:, [15, 31]] = np.finfo(np.float32).min
        tensors["relative_attention_bias"] = table
        exact, result = (
            gpus.attend(tensors, AttentionOptions(max_distance=128), execution=Execution(sage=one))
            for one in (None, "auto")
        )
        assert error(result.out, exact.out.astype(np.float64)) <= TOLERANCE
