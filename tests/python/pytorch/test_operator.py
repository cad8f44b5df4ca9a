"""rt.attention on one device."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import oracle
import ringattn
import ringattn.torch as rt
from oracle import assert_matches, random_qkv
from ringattn.torch import _attention, _ring

OPTIONS = [
    {},
    {"causal": True},
    {"window": (20, 7), "scale": 0.2},
    {"window": (None, 3), "softcap": 2.0},
    {"causal": True, "window": (30, None)},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("dtype", list(oracle.TOLERANCES), ids=str)
def test_matches_the_definition(device, dtype, options):
    for queries, keys, size in [(150, 150, 64), (70, 301, 128), (90, 41, 21)]:
        q, k, v = random_qkv(device, 2, queries, keys, kv_heads=2, size=size, dtype=dtype)
        got = rt.attention(q, k, v, return_lse=True, **options)
        assert_matches(got, oracle.attention(q, k, v, **options))
        assert torch.equal(rt.attention(q, k, v, **options), got[0])


@pytest.mark.parametrize("shape", [(0, 5, 5), (2, 0, 5), (2, 5, 0), (1, 1, 1)], ids=str)
def test_takes_empty_tensors(device, shape):
    q, k, v = random_qkv(device, *shape)
    assert_matches(rt.attention(q, k, v, return_lse=True), oracle.attention(q, k, v))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_masked_keys_are_never_read(device, options):
    q, k, v = random_qkv(device, 4, 200, 200)
    places = torch.arange(200)
    mask = torch.stack([places < 150, places >= 33, torch.rand(200) < 0.7, places < 0])
    for rows in (slice(0, 4), slice(0, 1), slice(1, 2), slice(3, 4)):
        want = oracle.attention(q[rows], k[rows], v[rows], key_mask=mask[rows], **options)
        hidden = (x.masked_fill(~mask.to(device)[..., None, None], torch.nan)[rows] for x in (k, v))
        got = rt.attention(q[rows], *hidden, key_mask=mask[rows], return_lse=True, **options)
        assert_matches(got, want)


def test_masks_that_keep_as_many_keys_are_told_apart(device):
    q, k, v = random_qkv(device, 1, 40, 40)
    for mask in (torch.arange(40)[None] < 30, torch.arange(40)[None] >= 10):
        got = rt.attention(q, k, v, key_mask=mask.to(device), return_lse=True)
        assert_matches(got, oracle.attention(q, k, v, key_mask=mask))


def test_packed_sequences_stay_apart(device):
    q, k, v = (x[0] for x in random_qkv(device, 1, 200, 260))
    for q_bounds, k_bounds in [
        ([0, 50, 50, 200], [0, 7, 99, 260]),
        ([0, 9, 80, 200], [0, 0, 9, 260]),
    ]:
        bounds = [torch.tensor(q_bounds, dtype=torch.int32, device=device), torch.tensor(k_bounds)]
        got = rt.varlen_attention(q, k, v, *bounds, causal=True, return_lse=True)
        assert_matches(got, oracle.varlen_attention(q, k, v, q_bounds, k_bounds, causal=True))


def test_slices_of_a_fused_qkv_are_read_in_place(device):
    fused = torch.randn(2, 90, 3, 4, 64).to(device, oracle.dtype_on(device))
    q, k, v = fused.unbind(2)
    assert all(_attention._readable(x) is x for x in (q, k, v, q[:, :1], q[:1, ::2], k[:, :, :2]))
    assert_matches(rt.attention(q, k, v, return_lse=True), oracle.attention(q, k, v))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: x[:, :50],
        lambda x: x[:, :1],
        lambda x: x[:1, ::2],
        lambda x: x[..., 1:33],
        lambda x: x[..., ::2],
        lambda x: x[:1].expand(2, -1, -1, -1),
        lambda x: x[:, :, :1].expand(-1, -1, 6, -1),
        lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x),
    ],
)
def test_any_view_gives_the_same_result(device, view):
    q, k, v = map(view, random_qkv(device, 2, 80, 80))
    assert torch.equal(rt.attention(q, k, v), rt.attention(*(x.clone() for x in (q, k, v))))
    assert_matches(rt.attention(q, k, v, return_lse=True), oracle.attention(q, k, v))


def test_follows_autocast(device):
    q, k, v = random_qkv(device, 1, 30, 30, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        got = rt.attention(q, k, v.bfloat16())
    assert torch.equal(got, rt.attention(q.bfloat16(), k.bfloat16(), v.bfloat16()))


def test_says_when_it_cannot_run_in_8_bits(device):
    q, k, v = random_qkv(device, 1, 31, 31, dtype=torch.float32)
    with pytest.warns(UserWarning, match="exact: 8-bit attention takes f16 or bf16"):
        assert torch.equal(rt.attention(q, k, v, sage=True), rt.attention(q, k, v))


def test_old_plans_are_dropped(device):
    q, k, v = random_qkv(device, 1, 8, 300, heads=1)
    for keys in range(1, 300):
        rt.attention(q, k[:, :keys], v[:, :keys])
    assert sum(not entry.captured for entry in _ring.alone._entries.values()) <= 128
    got = rt.attention(q, k[:, :9], v[:, :9], return_lse=True)
    assert_matches(got, oracle.attention(q, k[:, :9], v[:, :9]))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda q: {"q": q[0]}, r"q is \[8, 6, 64\], but must be \[batch"),
        (lambda q: {"q": q.numpy()}, "q is a ndarray"),
        (lambda q: {"q": q.double()}, "q's dtype is 'float64'"),
        (lambda q: {"k": q.half()}, "k's dtype is torch.float16"),
        (lambda q: {"v": q[:, :7]}, "may differ in size alone"),
        (lambda q: {"q": q[:, :, :4]}, "k's heads must divide q's"),
        (lambda q: {"q": q[:1]}, "differ only in their tokens and heads"),
        (lambda q: dict.fromkeys("kv", q[:, :, :0]), "with some heads"),
        (lambda q: dict.fromkeys("qkv", q.repeat(1, 1, 1, 5)), "head_size is 320"),
        (lambda q: {"scale": 0}, "scale is 0"),
        (lambda q: {"scale": float("nan")}, "scale is nan"),
        (lambda q: {"softcap": -1}, "softcap is -1"),
        (lambda q: {"window": (-1, 0)}, r"window is \(-1, 0\)"),
        (lambda q: {"window": 5}, "window is a int"),
        (lambda q: {"window": (1, 2, 3)}, r"window is \(1, 2, 3\)"),
        (lambda q: {"window": (1.5, 2)}, "whole number"),
        (lambda q: {"causal": "no"}, "causal is a str"),
        (lambda q: {"strategy": "tree"}, "strategy is 'tree'"),
        (lambda q: {"layout": "striped"}, "layout is 'striped'"),
        (lambda q: {"block_mask": q}, r"block_mask is \[2, 8, 6, 64\] of float32"),
        (lambda q: {"key_mask": torch.ones(2, 8)}, "key_mask is .* of torch.float32"),
        (lambda q: {"group": -100}, "group is -100"),
    ],
)
def test_bad_input_is_refused_by_name(change, cause):
    given = dict(zip("qkv", random_qkv("cpu", 2, 8, 8), strict=True))
    with pytest.raises(ringattn.InvalidInputError, match=cause):
        rt.attention(**given | change(given["q"]))


@pytest.mark.parametrize(
    ("bounds", "cause"),
    [
        ([0, 3, 7], "cu_seqlens_q ends at 7, but there are 8 tokens"),
        ([1, 3, 8], "must start at 0"),
        ([0, 9, 8], "never fall"),
        ([0, 8], "bounds 1 sequences"),
        ([0.0, 3.0, 8.0], "int32 or int64"),
    ],
)
def test_bad_bounds_are_refused(bounds, cause):
    q, k, v = (x[0] for x in random_qkv("cpu", 1, 8, 8))
    with pytest.raises(ringattn.InvalidInputError, match=cause):
        rt.varlen_attention(q, k, v, torch.tensor(bounds), torch.tensor([0, 3, 8]))


def test_no_gradient_is_dropped():
    q, k, v = random_qkv("cpu", 1, 8, 8)
    v.requires_grad_()
    assert not rt.attention(q, k, v).requires_grad
    compiled = torch.compile(rt.attention, backend="aot_eager")
    for call in (rt.attention, torch.ops.ringattn.attention, compiled):
        with torch.enable_grad(), pytest.raises(ValueError, match="v needs a gradient"):
            call(q, k, v)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(ValueError, match="q needs a grad"):
        rt.attention(torch.autograd.forward_ad.make_dual(q, q), k, v)


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacrev, torch.func.jacfwd])
def test_no_transform_gets_a_derivative_of_zero(transform):
    with torch.enable_grad(), pytest.raises(ringattn.InvalidInputError, match="needs a gradient"):
        transform(lambda x: rt.attention(x, x, x).sum())(torch.ones(1, 8, 2, 4))


def test_autocast_leaves_float64_alone():
    q = torch.ones(1, 8, 2, 4, dtype=torch.float64)
    with torch.autocast("cpu"), pytest.raises(ringattn.InvalidInputError, match="float64"):
        rt.attention(q, q, q)


def test_a_loaders_forked_worker_keeps_to_its_one_thread():
    python("""
import torch, ringattn.torch as rt
torch.set_num_threads(2)
q = torch.randn(1, 1024, 4, 32)
want = rt.attention(q, q, q)
(got,) = torch.utils.data.DataLoader(
    [q], num_workers=1, timeout=60, collate_fn=lambda xs: rt.attention(*xs * 3),
    multiprocessing_context="fork",
)
assert torch.equal(got, want)
""")


def test_opcheck(device):
    q, k, v = random_qkv(device, 2, 20, 30, kv_heads=3)
    operator = torch.ops.ringattn.attention.default
    bounds = [torch.tensor([0, 5, 20]), torch.tensor([0, 9, 30])]
    torch.library.opcheck(operator, (q, k, v))
    torch.library.opcheck(operator, (q, k, v[..., :32]), {"window": [4, 2], "return_lse": True})
    torch.library.opcheck(operator, (q, k, v), {"key_mask": torch.rand(2, 30) < 0.8})
    torch.library.opcheck(operator, (q[0], k[0], v[0], *bounds), {"causal": True, "scale": 0.3})


def test_compiles_as_one_graph(device):
    def block(fused, bounds):
        q, k, v = (fused * 2).unbind(2)
        out, lse = rt.attention(q, k, v, causal=True, window=(q.shape[1] // 2, 0), return_lse=True)
        return -out, lse, rt.varlen_attention(q[0], k[0], v[0], bounds, bounds)

    # On a CPU, Inductor would spend a minute in the C++ compiler.
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (40, 77):
        fused = torch.randn(2, tokens, 3, 4, 64).to(device, oracle.dtype_on(device))
        bounds = torch.tensor([0, 11, tokens])
        torch.testing.assert_close(compiled(fused, bounds), block(fused, bounds), rtol=0, atol=0)


def test_a_shape_that_has_been_seen_allocates_only_in_pytorch(device):
    q, k, v = random_qkv(device, 1, 300, 300, size=21)  # On a GPU these are padded in a workspace.
    rt.attention(q, k, v)
    rank = _ring.alone.ranks[q.device]
    tables, plans = rank.allocated_bytes(), set(_ring.alone._entries)
    rt.attention(q.clone(), k, v)
    assert (rank.allocated_bytes(), set(_ring.alone._entries)) == (tables, plans)


def test_no_second_nccl_is_loaded():
    rt.attention(*random_qkv("cpu", 1, 1, 1))
    assert len(set(re.findall(r"\S+/libnccl\.so\S*", Path("/proc/self/maps").read_text()))) <= 1


def python(code, **environment):
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | environment)


def test_the_package_alone_does_not_import_pytorch():
    python("import sys, ringattn; ringattn.Client; assert 'torch' not in sys.modules")


def test_runs_without_transformers_beside_a_global_pytorch():
    """With its symbols global, PyTorch's own Gloo would stand in for the library's."""
    code = """
import sys, threading, torch
sys.modules["transformers"] = None
from ringattn.torch._library import Rank
parts, barrier, results = {}, threading.Barrier(2), []
def run(rank):
    def meet(own):
        parts[rank] = own
        barrier.wait()
        everyone = [parts[0], parts[1]]
        barrier.wait()
        return everyone
    results.append(Rank(torch.device("cpu"), rank, 2, 60, "", meet).all_gather(b"%d" % rank))
threads = [threading.Thread(target=run, args=[rank]) for rank in (0, 1)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
assert results == [b"01", b"01"]
"""
    python(code, TORCH_USE_RTLD_GLOBAL="1")
