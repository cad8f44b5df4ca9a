"""--quantize fp8, and checkpoints that are published in FP8."""

import json

import checkpoints as tiny
import numpy as np
import pytest

import families
import harness
import ringattn

IDS = families.random_ids(100, 3)
FP8 = {"num_bits": 8, "type": "float", "symmetric": True, "observer": "minmax", "dynamic": False}
BY_TOKEN = FP8 | {"strategy": "token", "dynamic": True}
WHOLE = 1 << 20


def fine_grained(**fields):
    return {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"} | fields


def compressed(weights, activations=BY_TOKEN, **fields):
    group = {"targets": ["Linear"], "weights": FP8 | weights, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group | {"output_activations": None}},
        "ignore": ["lm_head"],
        "kv_cache_scheme": None,
    } | fields


# The settings, the block that a scale multiplies, and the scale's name.
LAYOUTS = {
    "blocks": (fine_grained(weight_block_size=[20, 24]), (20, 24), "_scale_inv"),
    "exponents": (fine_grained(scale_fmt="ue8m0"), (128, 128), "_scale_inv"),
    "static": (fine_grained(activation_scheme="static"), (WHOLE, WHOLE), "_scale"),
    "channel": (compressed({"strategy": "channel"}), (1, WHOLE), "_scale"),
    "group": (compressed({"strategy": "group", "group_size": 16}, None), (1, 16), "_scale"),
    "block": (compressed({"strategy": "block", "block_structure": [8, 16]}), (8, 16), "_scale"),
}


def publish(folder, layout, family="qwen3", **fields):
    """Leaves one matrix as it was. Gives transformers' states for the rounded weights."""
    import torch
    from safetensors.torch import load_file, save_file

    settings, (rows, columns), suffix = LAYOUTS[layout]
    tiny.save_model(folder, family, **fields)
    file = folder / "model.safetensors"
    rounded = load_file(file)
    stored = dict(rounded)
    matrices = [name for name, w in stored.items() if w.ndim == 2 and "layers." in name]
    for name in matrices[1:]:
        weight = stored[name]
        blocks = [part.split(columns, dim=1) for part in weight.split(rows)]
        scales = torch.tensor([[block.abs().max() / 448 for block in part] for part in blocks])
        if layout == "exponents":
            scales = scales.log2().ceil().exp2()
        each = scales[torch.arange(len(weight)) // rows][
            :, torch.arange(weight.shape[1]) // columns
        ]
        stored[name] = (weight / each).to(torch.float8_e4m3fn)
        rounded[name] = stored[name].float() * each
        scales = scales.to(torch.float8_e8m0fnu) if layout == "exponents" else scales
        stored[name + suffix] = scales.squeeze() if rows == WHOLE else scales
    save_file(rounded, file)
    want = families.reference(folder, IDS)
    save_file(stored, file)
    tiny.edit(folder / "config.json", quantization_config=settings)
    return want


@pytest.mark.parametrize(
    ("layout", "family"), [*((layout, "qwen3") for layout in LAYOUTS), ("blocks", "nomic_bert")]
)
def test_a_cpu_dequantises_each_layout(layout, family, tmp_path):
    want = publish(tmp_path, layout, family)
    with tiny.serve(tmp_path) as client:
        got = families.hidden_states(client, IDS, 1)
        model = client.model()
    assert max(map(families.relative_error, got, want)) <= 1e-4
    assert model.weights == "f32"
    warnings = " ".join(model.warnings)
    assert ("multiplied in f32" in warnings) == (layout != "group")  # That one has weights alone.
    assert ("activation_scheme" in warnings) == (layout == "static")


def test_stacked_experts_have_a_grid_of_scales_each(tmp_path):
    import torch
    from safetensors.torch import load_file, save_file

    tiny.save_model(tmp_path, "mixtral").save_pretrained(tmp_path, save_original_format=False)
    file = tmp_path / "model.safetensors"
    rounded = load_file(file)
    stored = dict(rounded)
    stacked = [name for name, weight in stored.items() if weight.ndim == 3]
    assert stacked
    for name in stacked:
        scales = torch.rand(stored[name][:, ::8, ::8].shape) + 0.5
        stored[name], stored[name + "_scale_inv"] = stored[name].to(torch.float8_e4m3fn), scales
        each = scales.repeat_interleave(8, 1).repeat_interleave(8, 2)
        rounded[name] = stored[name].float() * each
    save_file(rounded, file)
    want = families.reference(tmp_path, IDS)
    save_file(stored, file)
    tiny.edit(tmp_path / "config.json", quantization_config=fine_grained(weight_block_size=[8, 8]))
    with tiny.serve(tmp_path) as client:
        got = families.hidden_states(client, IDS, 1)
    assert max(map(families.relative_error, got, want)) <= 1e-4


def test_scales_must_be_there_and_fit(tmp_path):
    from safetensors.torch import load_file, save_file

    publish(tmp_path, "blocks")
    tiny.edit(tmp_path / "config.json", quantization_config=fine_grained(weight_block_size=[8, 8]))
    tiny.assert_refused(tmp_path, r"weight_scale_inv has shape \[2, 2\], but config.json calls for")
    stored = load_file(tmp_path / "model.safetensors")
    save_file({n: w for n, w in stored.items() if "scale" not in n}, tmp_path / "model.safetensors")
    tiny.assert_refused(tmp_path, "is FP8, but has no _scale")
    tiny.edit(tmp_path / "config.json", quantization_config=None)
    tiny.assert_refused(tmp_path, "is F8_E4M3")


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"quant_method": "gptq"}, "quant_method"),
        (fine_grained(fmt="e5m2"), "fmt"),
        (fine_grained(weight_block_size=[128]), "weight_block_size"),
        (fine_grained(kv_cache_scheme="static"), "kv_cache_scheme"),
        (compressed({"type": "int"}), "weights.type"),
        (compressed({"num_bits": 4}), "weights.num_bits"),
        (compressed({"symmetric": False}), "weights.symmetric"),
        (compressed({"actorder": "group"}), "weights.actorder"),
        (compressed({}, BY_TOKEN | {"type": "int"}), "input_activations.type"),
        (compressed({}, format="dense"), "format"),
        (compressed({}, transform_config={"config_groups": {}}), "transform_config"),
        (compressed({}, sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config.format"),
    ],
)
def test_other_settings_are_refused_by_name(settings, field, tmp_path):
    tiny.write(tmp_path / "config.json", tiny.config_of("qwen3", quantization_config=settings))
    with pytest.raises(ringattn.InvalidInputError, match=rf"quantization_config\S*\.{field} is"):
        ringattn.LocalService(model=tmp_path, device="cpu", random_weights=True)


def test_a_cpu_takes_the_exact_path_and_says_so(tmp_path):
    tiny.write(tmp_path / "config.json", tiny.config_of("bert"))
    flags = ["--model", tmp_path, "--device", "cpu", "--tokens", 8, "--seconds", 0.01]
    reply = harness.run("bench", "encode", *flags, "--quantize", "fp8", "--json")
    assert json.loads(reply.stdout)["weights"] == "f32"
    assert "note: quantize: FP8 needs a Hopper GPU" in reply.stderr
    with pytest.raises(ringattn.InvalidInputError, match="--quantize describes a model"):
        ringattn.LocalService(quantize="fp8")


def on_gpu(folder, ids, execution=None, **settings):
    with (
        ringattn.LocalService(model=folder, device="cuda", ranks=1, **settings) as service,
        service.client() as client,
    ):
        if "hopper" not in client.status().ranks[0].kernels:
            pytest.skip("FP8 needs a Hopper GPU")
        return client.encode(ids, pooling="none", execution=execution), client.model()


@pytest.mark.parametrize(
    ("layout", "sage"),
    [pytest.param(*case, marks=harness.ON_GPU) for case in [("channel", None), ("blocks", "auto")]],
)
def test_a_gpu_multiplies_them_in_fp8(layout, sage, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
    want = np.concatenate(publish(tmp_path, layout, **sizes))
    result, model = on_gpu(tmp_path, IDS, ringattn.Execution(sage=sage))
    assert (result.report.weights, model.weights, model.warnings) == ("fp8", "fp8", [])
    assert result.report.precision == ("sage" if sage else "exact")
    error = families.relative_error(result.values, want)
    print(f"\n{layout}: {error:.1e}")
    # Each of 8 matrices has up to two roundings of 2^-5, and each of 2 attentions an error of 6e-2.
    assert error <= np.hypot(4 * 2**-5, 2**0.5 * 6e-2 if sage else 0)
    _, wholly = on_gpu(tmp_path, IDS, quantize="fp8")
    assert wholly.fingerprint != model.fingerprint
