"""A block mask through the SDK, the command and KServe, on every route and strategy."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ringattn
from harness import ON_GPU, assert_refused, run_json
from ringattn import AttentionOptions, Execution, InvalidInputError
from ringattn._sdk import block_mask as packing
from ringattn._sdk import tensor_call
from test_attend import random_qkv

ROUTES = ["coordinator", "direct", "shared-memory"]


def random_mask(heads, queries, keys, size=128, density=0.5):
    """Its second row of blocks sees nothing, and later heads see less."""
    shape = (heads, -(-queries // size), -(-keys // size))
    shares = density * np.linspace(1.5, 0.3, heads)[:, None, None]
    mask = np.random.default_rng(shape).random(shape) < shares
    mask[:, 0, 0], mask[:, 1] = True, False
    return mask


def reference(q, k, v, block_mask, size=128, causal=False):
    """One sequence, in float64."""
    q, k, v = (x.astype(np.float64).transpose(1, 0, 2) for x in (q, k, v))
    k, v = (x.repeat(len(q) // len(x), 0) for x in (k, v))
    queries, keys = q.shape[1], k.shape[1]
    seen = (block_mask != 0).repeat(size, 1).repeat(size, 2)[:, :queries, :keys]
    if causal:
        seen = seen & np.tri(queries, keys, keys - queries, bool)
    weights = np.exp(q @ k.transpose(0, 2, 1) / np.sqrt(q.shape[-1])) * seen
    total = weights.sum(-1)
    out = weights @ v / np.where(total > 0, total, 1)[..., None]
    with np.errstate(divide="ignore"):
        return out.transpose(1, 0, 2), np.log(total).T


def assert_matches(out, lse, expected, tolerance=2e-5):
    np.testing.assert_allclose(out.astype(np.float64), expected[0], atol=tolerance)
    np.testing.assert_allclose(lse, expected[1], atol=tolerance)


def check_routes(client, strategy, dtype, tolerance):
    tensors = random_qkv(900, heads=6, size=64, dtype=dtype)
    tensors["block_mask"] = random_mask(6, 900, 900, 64)
    expected = reference(**tensors, size=64, causal=True)
    options = AttentionOptions(causal=True, block_size=64)
    execution = Execution(cp_size=3, strategy=strategy)
    results = [client.attend(tensors, options, execution=execution, route=x) for x in ROUTES]
    assert [result.report.route for result in results] == ROUTES
    for result in results:
        assert_matches(result.out, result.lse, expected, tolerance)
        assert result.out.tobytes() == results[0].out.tobytes()
    seen = tensors["block_mask"].repeat(64, 1).repeat(64, 2)[:, :900, :900]
    assert results[0].report.density == pytest.approx(np.tril(seen).sum() / (6 * 900 * 901 / 2))


@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
def test_every_route_takes_a_mask(client, strategy):
    check_routes(client, strategy, np.float32, 2e-5)


def check_window(client, dtype, tolerance):
    """The middle rank fetches keys from both of its neighbours in one step."""
    tensors = random_qkv(1500, heads=2, size=64, dtype=dtype)
    tensors["block_mask"] = abs(np.arange(12) - np.arange(12)[None, :, None]) <= 2
    result = client.attend(tensors, execution=Execution(cp_size=3, strategy="ring"))
    assert_matches(result.out, result.lse, reference(**tensors), tolerance)


def test_a_window_of_blocks_is_fetched_from_both_sides(client):
    check_window(client, np.float32, 2e-5)


@pytest.mark.parametrize(
    "transport", [pytest.param(x, marks=ON_GPU) for x in ("nccl", "peer-copy")]
)
def test_every_route_takes_a_mask_on_a_gpu(transport):
    service = ringattn.LocalService(ranks=3, device="cuda", transport=transport)
    with service, service.client() as client:
        for strategy in ("ring", "ulysses"):
            check_routes(client, strategy, np.float16, 4e-3)
        check_window(client, np.float16, 4e-3)


@pytest.mark.parametrize("route", ROUTES)
def test_a_padded_batch_of_other_keys_shares_the_mask(client, route):
    lengths, kv_lengths = [300, 0, 129], [520, 40, 700]
    draw = np.random.default_rng(0).normal
    q, k, v = (
        draw(size=(3, *shape, 8)).astype(np.float32) for shape in [(400, 4), (900, 2), (900, 2)]
    )
    mask = random_mask(1, 300, 700).astype(np.uint8) * 7
    tensors = {"q": q, "k": k, "v": v, "input_lengths": lengths, "kv_lengths": kv_lengths}
    execution = Execution(cp_size=3, strategy="ring")
    result = client.attend(tensors | {"block_mask": mask}, execution=execution, route=route)
    for i, (rows, keys) in enumerate(zip(lengths, kv_lengths, strict=True)):
        expected = reference(q[i, :rows], k[i, :keys], v[i, :keys], mask)
        assert_matches(result.out[i, :rows], result.lse[i, :rows], expected)
        assert not result.out[i, rows:].any()


def test_hidden_keys_do_not_travel(client):
    tensors, execution = random_qkv(6 * 128, size=8), Execution(cp_size=3, strategy="ring")

    def exchanged(mask):
        masked = tensors | {"block_mask": mask[None]}
        return client.attend(masked, execution=execution).report.exchanged_bytes

    plain = client.attend(tensors, execution=execution).report
    assert plain.density is None
    assert exchanged(np.ones((6, 6), bool)) == plain.exchanged_bytes
    assert exchanged(np.kron(np.eye(3, dtype=bool), np.ones((2, 2), bool))) == 0
    neighbours = np.eye(6, dtype=bool) | np.eye(6, k=1, dtype=bool) | np.eye(6, k=-1, dtype=bool)
    assert exchanged(neighbours) == plain.exchanged_bytes * 4 // 12


def test_a_mask_is_read_by_value(client):
    torch = pytest.importorskip("torch")
    tensors, mask = random_qkv(300), random_mask(4, 300, 300)
    expected = reference(**tensors, block_mask=mask)
    for form in (np.asfortranarray(mask), torch.from_numpy(mask), mask.tolist()):
        result = client.attend(tensors | {"block_mask": form})
        assert_matches(result.out, result.lse, expected)


@pytest.mark.parametrize(
    ("mask", "size", "cause"),
    [
        (np.ones((4, 3, 2), bool), None, r"is \[4, 3, 2\], but must be \[4 or 1, 3, 3\]"),
        (np.ones((2, 3, 3), bool), None, r"is \[2, 3, 3\], but must be \[4 or 1, 3, 3\]"),
        (np.ones((1, 3, 3), bool), 64, r"must be \[4 or 1, 5, 5\] for 300 queries"),
        (np.ones((1, 0, 3), bool), None, r"must be \[4 or 1, 3, 3\]"),
        (np.ones((3, 3), bool), None, r"is BOOL \[3, 3\], but must be BOOL or U8 \[4 or 1, 3, 3\]"),
        (np.ones((1, 3, 3), np.float32), None, r"is F32 .* must be BOOL or U8 \[4 or 1, 3, 3\]"),
        (np.ones((1, 3, 3)), 64, r"is float64 .* must be BOOL or U8 \[4 or 1, 5, 5\]"),
        (object(), None, r"is object .* must be BOOL or U8 \[4 or 1, 3, 3\]"),
        (np.ones((1, 3, 3), bool), 100, "block_size is 100, but must be 64 or 128"),
        (np.ones((1, 3, 3), bool), 0, "block_size is 0, but must be 64 or 128"),
        (None, 64, "block_size is set, but there is no tensor block_mask"),
    ],
)
def test_a_bad_mask_is_refused_with_the_shape_that_is_wanted(client, mask, size, cause):
    tensors = random_qkv(300) | ({} if mask is None else {"block_mask": mask})
    with pytest.raises(InvalidInputError, match=cause):
        client.attend(tensors, AttentionOptions(block_size=size))


def test_a_mask_past_the_limit_is_not_sent(client, monkeypatch):
    monkeypatch.setattr(packing, "_MAX_BYTES", 11)
    with pytest.raises(InvalidInputError, match=r"takes 12 bytes .* the limit is 11"):
        client.attend(random_qkv(300) | {"block_mask": random_mask(4, 300, 300)})


def test_a_service_that_ignores_the_mask_is_found_out(client, monkeypatch):
    requests = tensor_call.TensorCall.requests

    def as_an_earlier_release_reads_them(call, choice=None):
        call.first.header.ClearField("block_mask")
        return requests(call, choice)

    monkeypatch.setattr(tensor_call.TensorCall, "requests", as_an_earlier_release_reads_them)
    with pytest.raises(ringattn.Error, match="a release that takes none"):
        client.attend(random_qkv(300) | {"block_mask": random_mask(4, 300, 300)})


def test_a_context_refuses_a_mask(client):
    tensors = random_qkv(300)
    with client.create_context(max_tokens=300, kv_heads=4, head_size=16, dtype="f32") as context:
        context.append(tensors["k"], tensors["v"])
        with pytest.raises(InvalidInputError, match="block_mask is set, but a context takes no"):
            context.attend({"q": tensors["q"], "block_mask": random_mask(1, 300, 300)})
        with pytest.raises(InvalidInputError, match="block_size is set, but a context takes no"):
            context.attend({"q": tensors["q"]}, AttentionOptions(block_size=64))


@pytest.mark.parametrize("dtype", [bool, np.uint8])
def test_the_command_reads_a_mask_from_its_file(service, tmp_path, dtype):
    tensors = random_qkv(333) | {"block_mask": random_mask(4, 333, 333, 64).astype(dtype)}
    source, target = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
    save_file(tensors, source)
    assert_refused(service.run("attend", source, "-o", target), "must be [4 or 1, 3, 3]")
    report = service.run_json("attend", source, "-o", target, "--block-size", 64, "--cp-size", 2)
    assert_matches(**load_file(target), expected=reference(**tensors, size=64))
    assert 0 < report["density"] < 1


def test_kserve_takes_a_mask(service):
    triton = pytest.importorskip("tritonclient.grpc")
    from tritonclient.utils import InferenceServerException

    from test_kserve import infer

    tensors, mask = random_qkv(300), random_mask(4, 300, 300, 64)
    with triton.InferenceServerClient(service.address) as server:
        for form in (mask, mask.astype(np.uint8)):
            result = infer(server, "attention", tensors | {"block_mask": form}, block_size=64)
            expected = reference(**tensors, block_mask=mask, size=64)
            assert_matches(result.as_numpy("out"), result.as_numpy("lse"), expected)
        for form in (mask, mask[:, :3, :3].astype(np.float64)):
            with pytest.raises(InferenceServerException, match=r"must be .*\[4 or 1, 3, 3\]"):
                infer(server, "attention", tensors | {"block_mask": form})
        with pytest.raises(InferenceServerException, match="inputs has no 'block_mask'"):
            infer(server, "attention", tensors, block_size=64)


BENCH = ["bench", "attend", "--heads", 3, "--head-size", 32, "--dtype", "f32", "--seconds", 0.05]


@pytest.mark.parametrize(
    "flags", [["--strategy", "ring"], ["--strategy", "ulysses", "--block-size", 64]]
)
def test_the_benchmark_counts_and_checks_only_kept_pairs(service, flags):
    result = service.run_json(*BENCH, "--tokens", 1280, "--density", 0.3, *flags)
    assert result["density"] == pytest.approx(0.3)
    assert result["tflops"] * result["ms"] * 1e9 == pytest.approx(0.3 * 4 * 1280**2 * 3 * 32)
    assert 0 < result["error"] < 1e-5


@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
def test_a_ring_share_takes_a_density(service, strategy):
    flags = ["--ring-share", 3, "--ring-rank", 1, "--causal", "--strategy", strategy]
    assert 0 < service.run_json(*BENCH, "--tokens", 512, "--density", 0.4, *flags)["error"] < 1e-5


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--density", 0], "--density is 0"),
        (["--density", "nan"], "--density is nan"),
        (["--density", 1.5], "--density is 1.5"),
        (["--block-size", 64], "--block-size needs --density"),
        (["--density", 0.5, "--block-size", 32], "block_size is 32"),
    ],
)
def test_the_benchmark_refuses_bad_flags(service, flags, cause):
    assert_refused(service.run(*BENCH, "--tokens", 256, *flags), cause)


def test_a_plan_counts_kept_blocks():
    shape = ["plan", "--tokens", 1 << 20, "--heads", 32, "--head-size", 128, "--strategy", "ring"]
    dense, sparse = run_json(*shape), run_json(*shape, "--density", 0.25)
    assert sparse["ms"] == pytest.approx(dense["ms"] / 4, rel=0.02)
