"""rt.attention under a block mask."""

import itertools

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

import oracle
import ringattn
import ringattn.torch as rt
from oracle import assert_matches, random_qkv
from ringattn import masks

OPTIONS = [{}, {"causal": True}, {"window": (150, 40), "softcap": 2.0}]

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


def random_mask(heads, queries, keys, size=128):
    return torch.rand(heads, -(-queries // size), -(-keys // size)) < 0.5


def can_run_in_8_bits(device):
    return device == "cuda" and torch.cuda.get_device_capability() == (9, 0)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("sage", [False, True])
def test_matches_the_definition(device, sage, options):
    if sage and not can_run_in_8_bits(device):
        pytest.skip("8 bits need Hopper")
    for (queries, keys, head_size), size in itertools.product(
        [(450, 450, 128), (270, 601, 64), (130, 300, 72)], [64, 128]
    ):
        q, k, v = random_qkv(device, 2, queries, keys, heads=4, kv_heads=2, size=head_size)
        for heads, place, dtype in [(4, device, torch.bool), (1, "cpu", torch.uint8)]:
            mask = random_mask(heads, queries, keys, size).to(place, dtype)
            given = options | {"block_mask": mask, "block_size": size}
            got = rt.attention(q, k, v, sage=sage, return_lse=True, **given)
            assert_matches(got, oracle.attention(q, k, v, **given), 6e-2 if sage else None)


def test_combines_with_a_key_mask_and_packed_sequences(device):
    q, k, v = random_qkv(device, 2, 300, 300, heads=2)
    mask = random_mask(2, 300, 300).transpose(1, 2)
    given = {"block_mask": mask, "key_mask": torch.arange(300) >= torch.tensor([[70], [0]])}
    got = rt.attention(q, k, v, return_lse=True, **given)
    assert_matches(got, oracle.attention(q, k, v, **given))

    bounds = [0, 40, 300]
    packed = (q[0], k[0], v[0])
    got = rt.varlen_attention(
        *packed, *[torch.tensor(bounds)] * 2, block_mask=mask, return_lse=True
    )
    assert_matches(got, oracle.varlen_attention(*packed, bounds, bounds, block_mask=mask))


def test_takes_a_builders_array(device):
    q, k, v = random_qkv(device, 1, 450, 450, heads=2)
    got = rt.attention(q, k, v, block_mask=masks.documents([128, 322]), return_lse=True)
    want = oracle.varlen_attention(q[0], k[0], v[0], [0, 128, 450], [0, 128, 450])
    assert_matches([x[0] for x in got], want)


@pytest.mark.parametrize("size", [64, 128])
def test_takes_flex_attentions_masks(device, size):
    q, k, v = random_qkv(device, 1, 300, 401, heads=2)
    mask = random_mask(2, 300, 401, size).to(device)
    want = rt.attention(q, k, v, block_mask=mask, block_size=size)

    def keeps(_, head, query, key):
        return mask[head, query // size, key // size]

    made = create_block_mask(keeps, None, 2, 300, 401, device, size)
    order = mask.int().argsort(dim=-1, descending=True).int()
    listed = BlockMask.from_kv_blocks(mask.sum(-1).int()[None], order[None], BLOCK_SIZE=size)
    for flex in (made, made, listed):
        assert torch.equal(rt.attention(q, k, v, block_mask=flex), want)
    for flex in (made, listed):
        compiled = torch.compile(rt.attention, backend="aot_eager", fullgraph=flex is listed)
        assert torch.equal(compiled(q, k, v, block_mask=flex), want)
        torch.compiler.reset()


def test_compiles_whole(device):
    q, k, v = random_qkv(device, 1, 300, 300, heads=2)
    compiled = torch.compile(rt.attention, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        given = {"block_mask": random_mask(2, 300, 300, 64).to(device), "block_size": 64}
        got = compiled(q, k, v, return_lse=True, **given)
        assert_matches(got, oracle.attention(q, k, v, **given))


def flex_mask(keeps=lambda _, h, query, key: key >= 0, batch=None, size=128):
    return create_block_mask(keeps, batch, None, 200, 300, "cpu", size)


def all_partial(keeps):
    counts, indices = torch.full((1, 1, 2), 3).int(), torch.arange(3).expand(1, 1, 2, 3).int()
    return BlockMask.from_kv_blocks(counts, indices, mask_mod=keeps)


def test_a_mask_mod_is_tried_pair_by_pair_and_at_every_call():
    qkv, reach = random_qkv("cpu", 2, 200, 300), torch.tensor([999, 0])
    mask = all_partial(lambda _, h, query, key: (key < reach).any())
    assert_matches(rt.attention(*qkv, block_mask=mask, return_lse=True), oracle.attention(*qkv))
    reach[0] = 200
    with pytest.raises(ringattn.InvalidInputError, match=r"block \[0, 0, 1\]"):
        rt.attention(*qkv, block_mask=mask)


def made_for(queries, keys):
    return create_block_mask(lambda _, h, query, key: key < keys, None, None, queries, keys, "cpu")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (lambda: {"block_mask": torch.ones(2, 3).bool()}, r"must be \[6 or 1, 2, 3\] of bool"),
        (lambda: {"block_mask": torch.ones(2, 2, 3).bool()}, r"must be \[6 or 1, 2, 3\]"),
        (lambda: {"block_mask": torch.ones(1, 2, 3)}, r"float32, but must be \[6 or 1, 2, 3\]"),
        (lambda: {"block_mask": torch.tensor(1)}, r"int64, but must be \[6 or 1, 2, 3\]"),
        (lambda: {"block_mask": random_mask(1, 200, 300), "block_size": 64}, r"1, 4, 5\] of"),
        (lambda: {"block_mask": random_mask(1, 200, 300), "block_size": 0}, "block_size is 0"),
        (lambda: {"block_size": 64}, "there is no block_mask"),
        (lambda: {"block_mask": [[[True]]]}, "block_mask is a list"),
        (lambda: {"block_mask": flex_mask(lambda _, h, q, k: k <= q)}, r"block \[0, 0, 0\]"),
        (lambda: {"block_mask": flex_mask(batch=2)}, "its batch must be 1"),
        (lambda: {"block_mask": flex_mask(size=(128, 64))}, "must be square"),
        (lambda: {"block_mask": flex_mask(size=256)}, "block_size is 256"),
        (lambda: {"block_mask": flex_mask(), "block_size": 64}, "has blocks of 128"),
        (lambda: {"block_mask": all_partial(lambda b, h, q, k: k >= b)}, r"block \[0, 0, 0\]"),
        (lambda: {"block_mask": all_partial(lambda b, h, q, k: k >= h)}, r"block \[1, 0, 0\]"),
        (lambda: {"block_mask": all_partial(lambda b, h, q, k: k.absent)}, "cannot be read"),
        (lambda: {"block_mask": made_for(200, 290)}, "made for 200 queries and 290 keys"),
        (lambda: {"block_mask": made_for(150, 300)}, "but there are 200 and 300"),
        (lambda: {"block_mask": random_mask(1, 200, 300).to("meta")}, "block_mask is on the meta"),
        (lambda: {"key_mask": torch.ones(2, 300, device="meta").bool()}, "key_mask is on the meta"),
        (lambda: {"block_mask": random_mask(1, 200, 300), "block_size": 2**70}, "64 or 128"),
    ],
)
def test_a_bad_mask_is_refused_with_what_was_expected(given, cause):
    with pytest.raises(ringattn.InvalidInputError, match=cause):
        rt.attention(*random_qkv("cpu", 2, 200, 300), **given())


def _over_group(group, device, strategy, layout):
    q, k, v = random_qkv(device, 1, 700, 700, heads=6, kv_heads=3)
    own = [rt.shard(x, 1, group, layout) for x in (q, k, v)]
    ring = {"group": group, "strategy": strategy, "layout": layout, "return_lse": True}
    precisions = [False, True] if can_run_in_8_bits(device) else [False]
    for size, place, sage in itertools.product([64, 128], ["cpu", device], precisions):
        mask = random_mask(6 if size == 128 else 1, 700, 700, size).to(place)
        given = {"block_mask": mask, "block_size": size, "causal": layout == "zigzag"}
        got = [
            rt.unshard(x, 1, group, layout) for x in rt.attention(*own, sage=sage, **ring, **given)
        ]
        assert_matches(got, oracle.attention(q, k, v, **given), 6e-2 if sage else None)


@pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
def test_over_a_group(ranks, strategy, layout):
    ranks.run(_over_group, strategy, layout)


def _masks_that_differ(group, device):
    own = random_qkv(device, 1, 100, 100)
    mask = torch.ones(1, 3, 3, dtype=torch.bool)
    with pytest.raises(ringattn.InvalidInputError, match=r"must be \[6 or 1, 3, 3\]"):
        rt.attention(*own, block_mask=mask[:, :1], group=group)
    array = mask.numpy().astype(object if group.rank() == 1 else bool)
    with pytest.raises(ringattn.InvalidInputError, match="block_mask cannot be read"):
        rt.attention(*own, block_mask=array, group=group)
    mask[0, 1, 2] = group.rank() != 1
    with pytest.raises(ringattn.InvalidInputError, match="block_mask"):
        rt.attention(*own, block_mask=mask, group=group)
    assert rt.attention(*own, block_mask=mask | True, group=group).isfinite().all()


def test_every_rank_refuses_masks_that_differ_and_goes_on(ranks):
    ranks.run(_masks_that_differ)


@pytest.mark.gpu
@needs_gpu
def test_a_mask_that_changes_on_the_gpu_makes_the_host_wait_for_nothing():
    q, k, v = random_qkv("cuda", 1, 700, 700, size=128)
    given = [random_mask(6, 700, 700).cuda() for _ in range(4)]
    rt.attention(q, k, v, block_mask=given[0])
    mask = torch.zeros_like(given[0])
    torch.cuda._sleep(1 << 30)
    got = [rt.attention(q, k, v, block_mask=mask.copy_(each), return_lse=True) for each in given]
    assert not torch.cuda.current_stream().query()
    for result, each in zip(got, given, strict=True):
        assert_matches(result, oracle.attention(q, k, v, block_mask=each))

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = rt.attention(q, k, v, block_mask=mask)
    for result, each in zip(got, given, strict=True):
        mask.copy_(each)
        graph.replay()
        assert torch.equal(out, result[0])
