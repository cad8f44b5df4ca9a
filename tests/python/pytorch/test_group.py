"""rt.attention over three ranks. Each `_function` runs on all of them."""

import datetime
import functools
import gc
import itertools
import os
import threading
import time

import pytest
import torch
import torch.distributed as dist

import oracle
import ringattn
import ringattn.torch as rt
from oracle import assert_matches, random_qkv
from ranks import Ranks
from ringattn.torch import _library, _ring


def _even_shards(group, device, strategy, layout):
    masks = [{}, {"causal": True}, {"window": (40, 9)}]
    for (queries, keys), options in itertools.product([(200, 200), (100, 301), (2, 50)], masks):
        q, k, v = random_qkv(device, 2, queries, keys, heads=8, kv_heads=4)
        for mask in (None, torch.rand(2, keys) < torch.tensor([[0.8], [0.3]])):
            own = [rt.shard(x, 1, group, layout) for x in (q, k, v)]
            got = rt.attention(
                *own,
                key_mask=None if mask is None else rt.shard(mask, 1, group, layout),
                **options,
                group=group,
                strategy=strategy,
                layout=layout,
                return_lse=True,
            )
            whole = [rt.unshard(x, 1, group, layout) for x in got]
            assert_matches(whole, oracle.attention(q, k, v, key_mask=mask, **options))


@pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
@pytest.mark.parametrize("strategy", ["auto", "ring", "ulysses"])
def test_matches_the_definition(ranks, strategy, layout):
    ranks.run(_even_shards, strategy, layout)


def _uneven_shards(group, device, strategy):
    # Rank 0 has the same part each time, and so cannot tell the jobs apart by itself.
    for sizes in [(50, 0, 83), (50, 83, 0), (50, 1, 82), (50, 0, 0), (50, 0, 83)]:
        q, k, v = random_qkv(device, 2, sum(sizes), sum(sizes))
        own = [x.split(sizes, 1)[group.rank()] for x in (q, k, v)]
        got = rt.attention(*own, causal=True, group=group, strategy=strategy, return_lse=True)
        whole = [rt.unshard(x, 1, group) for x in got]
        assert_matches(whole, oracle.attention(q, k, v, causal=True))


@pytest.mark.parametrize("strategy", ["ring", "ulysses", "hybrid"])
def test_parts_may_have_any_lengths(ranks, strategy):
    ranks.run(_uneven_shards, strategy)


def _packed(group, device, strategy):
    q, k, v = (x[0] for x in random_qkv(device, 1, 200, 200))
    bounds = [0, 13, 13, 150, 200]
    want = oracle.varlen_attention(q, k, v, bounds, bounds, causal=True)
    options = {"causal": True, "group": group, "strategy": strategy, "return_lse": True}
    for layout in ("contiguous", "zigzag"):
        own = [rt.shard(x, 0, group, layout) for x in (q, k, v)]
        got = rt.varlen_attention(*own, *[torch.tensor(bounds)] * 2, layout=layout, **options)
        assert_matches([rt.unshard(x, 0, group, layout) for x in got], want)

        rows = [rt.shard(torch.arange(*b), 0, group, layout) for b in itertools.pairwise(bounds)]
        own_bounds = torch.tensor([0, *map(len, rows)]).cumsum(0)
        own = [x[torch.cat(rows)] for x in (q, k, v)]
        got = rt.varlen_attention(*own, own_bounds, own_bounds, layout=layout, **options)
        assert_matches(got, [x[torch.cat(rows)] for x in want])


@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
def test_packed_sequences_take_own_or_whole_bounds(ranks, strategy):
    ranks.run(_packed, strategy)


def _long(group, device, sage):
    # Long enough for Ulysses to work in chunks of heads. The window keeps it cheap.
    q, k, v = random_qkv(device, 1, 16_400, 16_400, heads=12, size=16)
    options = {"window": (60, 60), "return_lse": True}
    want = [rt.shard(x, 1, group).double().cpu() for x in rt.attention(q, k, v, **options)]
    own = [rt.shard(x, 1, group) for x in (q, k, v)]
    for strategy in ("ulysses", "ring"):
        got = rt.attention(*own, group=group, strategy=strategy, sage=sage, **options)
        assert_matches(got, want, 6e-2 if sage else None)


@pytest.mark.parametrize("sage", [False, True])
def test_a_long_sequence_matches_one_device(ranks, sage):
    if sage and (ranks.device == "cpu" or torch.cuda.get_device_capability() != (9, 0)):
        pytest.skip("8 bits need Hopper")
    ranks.run(_long, sage)


def _shard(group, _):
    return [
        rt.shard(torch.arange(13), -1, group, layout).tolist()
        for layout in ("contiguous", "zigzag")
    ]


def test_the_layouts(ranks):
    assert ranks.run(_shard) == [
        [[0, 1, 2, 3, 4], [0, 1, 2, 11, 12]],
        [[5, 6, 7, 8], [3, 4, 9, 10]],
        [[9, 10, 11, 12], [5, 6, 7, 8]],
    ]


@torch.inference_mode()
def _subgroup(group, device):
    pair = dist.new_group([0, 2])
    if group.rank() == 1:
        return
    q, k, v = random_qkv(device, 1, 91, 91)
    own = map(functools.partial(rt.shard, dim=1, group=pair), (q, k, v))
    out = rt.unshard(rt.attention(*own, group=pair), 1, pair)
    assert oracle.error(out, oracle.attention(q, k, v)[0]) <= oracle.TOLERANCES[out.dtype]
    ring = _ring.ring_of(pair)
    dist.destroy_process_group(pair)
    del pair, own
    gc.collect()
    for thread in threading.enumerate():
        if thread.name == "ringattn-close":
            thread.join()
    assert ring.peers.failure == "it has been closed"


def test_a_subgroup_has_a_ring_of_its_own_which_ends_with_it(ranks):
    ranks.run(_subgroup)


def _compiled(group, device):
    def block(q, k, v):
        return -rt.attention(q * 2, k, v, causal=True, group=group, layout="zigzag")

    own = [rt.shard(x, 1, group, "zigzag") for x in random_qkv(device, 1, 100, 100)]
    assert torch.equal(torch.compile(block, fullgraph=True, backend="aot_eager")(*own), block(*own))


def test_compiles_as_one_graph(ranks):
    ranks.run(_compiled)


def _steady_state(group, device):
    own = [rt.shard(x, 1, group) for x in random_qkv(device, 1, 3000, 3000, heads=3)]
    for strategy in ("ring", "ulysses"):
        rt.attention(*own, group=group, strategy=strategy)
        rank = _ring.ring_of(group).ranks[own[0].device]
        tables = rank.allocated_bytes()
        assert tables < 1 << 20
        if device == "cuda":
            torch.cuda.synchronize()
            torch.cuda._sleep(1 << 31)
            slept = torch.cuda.current_stream().record_event()
        for _ in range(3):
            rt.attention(*own, group=group, strategy=strategy)
        assert device == "cpu" or not slept.query()
        assert rank.allocated_bytes() == tables


def test_steady_state_neither_waits_for_the_gpu_nor_keeps_a_workspace(ranks):
    ranks.run(_steady_state)


def _auto(group, _):
    def choice(heads):
        tokens = 4000 if group.rank() == 1 else 0
        rt.attention(*random_qkv("cpu", 1, tokens, tokens, heads), group=group)
        return next(reversed(_ring.ring_of(group)._entries.values())).plan.strategy

    return choice(heads=3), choice(heads=1)


def test_auto_shares_out_heads_where_a_ring_would_leave_one_rank_all_the_work(ranks):
    if ranks.device == "cuda":
        pytest.skip("the choice depends on the links between the GPUs")
    assert ranks.run(_auto) == [("ulysses", "ring")] * 3


def _one_bad_rank(group, device):
    q, k, v = random_qkv(device, 2, 9, 9)
    good = {"q": q, "k": k, "v": v, "group": group}
    want = rt.attention(**good)
    for bad, cause in [
        ({"q": q[0]}, r"q is \[9, 6, 64\]"),
        ({"q": None}, "q is a NoneType"),
        ({"window": "wide"}, "window is a str"),
        ({"k": k.clone().requires_grad_()}, "k needs a gradient"),
        ({"causal": True}, "causal is False on rank 0, but True on rank 1"),
        ({"q": q[:1], "k": k[:1], "v": v[:1]}, "sequences is 2 on rank 0, but 1 on rank 1"),
        ({"q": q.half(), "k": k.half(), "v": v.half()}, "but float16 on rank 1"),
    ]:
        with torch.enable_grad(), pytest.raises(ringattn.InvalidInputError, match=cause):
            rt.attention(**good | (bad if group.rank() == 1 else {}))
        assert torch.equal(rt.attention(**good), want)

    nested = torch.nested.nested_tensor(list(q), layout=torch.jagged)
    with pytest.raises((NotImplementedError, ringattn.Error), match=r"ringattn.attention"):
        rt.attention(**good | ({"q": nested} if group.rank() == 1 else {}))
    assert torch.equal(rt.attention(**good), want)

    with pytest.raises(ringattn.InvalidInputError, match="softcap is -1"):
        rt.attention(**good, softcap=-1)
    bounds = torch.tensor([0, 9 - group.rank()])
    with pytest.raises(ringattn.InvalidInputError, match=r"ends at 8, but there are 9 .* rank 1"):
        rt.varlen_attention(q[0], k[0], v[0], bounds, bounds, group=group)
    with pytest.raises(ringattn.InvalidInputError, match="attention on rank 0, but unshard on"):
        rt.unshard(q, 1, group) if group.rank() == 2 else rt.attention(**good)
    with pytest.raises(ringattn.InvalidInputError, match="dim is 4"):
        rt.unshard(q, 2 + group.rank(), group)
    assert torch.equal(rt.attention(**good), want)


def test_bad_input_raises_on_every_rank_and_the_group_goes_on(ranks):
    ranks.run(_one_bad_rank)


def _lose_a_peer(_, device, fate, within_a_pass):
    timeout = 12 if device == "cuda" else 4
    dist.barrier()
    group = dist.new_group(timeout=datetime.timedelta(seconds=timeout))
    tensors = random_qkv(device, 1, 50, 50)
    rt.attention(*tensors, group=group, strategy="ring").cpu()
    dist.barrier()

    def leave(*_):
        os._exit(1) if fate == "dies" else time.sleep(600)

    if group.rank() == 2 and within_a_pass:
        _library.Plan.run = leave
    elif group.rank() == 2:
        leave()
    start = time.monotonic()
    # A GPU's pass has long been queued, so its failure shows where the result is first used.
    late = device == "cuda" and within_a_pass
    with pytest.raises(
        (ringattn.UnavailableError, RuntimeError) if late else ringattn.UnavailableError
    ):
        rt.attention(*tensors, group=group, strategy="ring").cpu()
    assert time.monotonic() - start < 2 * timeout
    with pytest.raises(
        (ringattn.UnavailableError, RuntimeError) if late else ringattn.UnavailableError
    ):
        rt.attention(*tensors, group=group, strategy="ring")


@pytest.mark.parametrize("within_a_pass", [False, True])
@pytest.mark.parametrize("fate", ["dies", "stalls"])
def test_a_lost_peer_raises(device, tmp_path, fate, within_a_pass):
    with Ranks(3, device, tmp_path) as ranks:
        ranks.run(_lose_a_peer, fate, within_a_pass, answering=2)
