"""Attention in float64, straight from docs/attention.md."""

import itertools

import torch

# A little over what rounding the weights and the output costs.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-4, torch.bfloat16: 3.2e-3}


def dtype_on(device):
    return torch.bfloat16 if device == "cuda" else torch.float32


def random_qkv(device, batch, queries, keys, heads=6, kv_heads=None, size=64, dtype=None):
    shapes = [(queries, heads), (keys, kv_heads or heads), (keys, kv_heads or heads)]
    return [torch.randn(batch, *s, size).to(device, dtype or dtype_on(device)) for s in shapes]


def attention(
    q,
    k,
    v,
    causal=False,
    scale=None,
    window=None,
    softcap=None,
    key_mask=None,
    block_mask=None,
    block_size=128,
):
    q, k, v = (x.double().cpu() for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (scale or q.shape[3] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    r = torch.arange(k.shape[1]) - torch.arange(q.shape[1])[:, None] - (k.shape[1] - q.shape[1])
    left, right = (torch.inf if side is None else side for side in window or (None, None))
    seen = (r >= -left) & (r <= (0 if causal else right))
    if key_mask is not None:
        seen = seen & key_mask.cpu()[:, None, None]
    if block_mask is not None:
        rows, columns = (torch.arange(x.shape[1]) // block_size for x in (q, k))
        seen = seen & block_mask.cpu().bool()[:, rows][:, :, columns]
    scores = scores.masked_fill(~seen, -torch.inf)
    out = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1).nan_to_num(), v)
    return out, scores.logsumexp(-1).transpose(1, 2)


def varlen_attention(q, k, v, q_bounds, k_bounds, **options):
    results = [
        attention(q[None, a:b], k[None, c:d], v[None, c:d], **options)
        for (a, b), (c, d) in zip(*map(itertools.pairwise, (q_bounds, k_bounds)), strict=True)
    ]
    return [torch.cat(parts, 1)[0] for parts in zip(*results, strict=True)]


def error(got, want):
    """Relative L2."""
    assert got.shape == want.shape
    got, want = got.double().cpu(), want.double().cpu()
    return float((got - want).norm() / want.norm().clamp(min=1e-30))


def assert_matches(got, want, tolerance=None):
    """Both are (out, lse)."""
    assert error(got[0], want[0]) <= (tolerance or TOLERANCES[got[0].dtype])
    limit = 0.15 if tolerance else 1e-4
    torch.testing.assert_close(got[1].double().cpu(), want[1], rtol=limit, atol=limit)
