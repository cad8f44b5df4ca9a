"""What only a GPU has: streams, CUDA graphs, and 8 bits."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import oracle
import ringattn.torch as rt
from oracle import assert_matches, random_qkv

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
]


@pytest.fixture(params=["exact", "sage", "padded"])
def job(request):
    """The last two need a workspace."""
    if request.param == "sage" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("8 bits need Hopper")
    tensors = random_qkv("cuda", 2, 700, 700, size=60 if request.param == "padded" else 128)
    return tensors, {"sage": request.param == "sage", "causal": True}


def test_results_owe_nothing_to_what_the_workspace_held(job):
    (q, k, v), options = job
    mask = torch.arange(700) < torch.tensor([[700], [433]])
    torch.cuda.empty_cache()
    for size in (1 << 9, 1 << 19, 1 << 26):
        _ = [torch.full((size,), 0xFF, dtype=torch.uint8, device="cuda") for _ in range(4)]
    del _
    got = rt.attention(q, k, v, key_mask=mask, return_lse=True, **options)
    want = oracle.attention(q, k, v, causal=True, key_mask=mask)
    assert_matches(got, want, 6e-2 if options["sage"] else None)
    assert options["sage"] == (oracle.error(got[0], want[0]) > 1e-2)


def test_steady_state_neither_waits_nor_allocates(job):
    (q, k, v), options = job
    rt.attention(q, k, v, **options)
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as trace:
        torch.cuda._sleep(1 << 30)
        with torch.profiler.record_function("steady"):
            for _ in range(5):
                rt.attention(q, k, v, **options)
        assert not torch.cuda.current_stream().query()
    span = next(event.time_range for event in trace.events() if event.name == "steady")
    calls = {
        event.name
        for event in trace.events()
        if event.name.startswith("cu") and span.start <= event.time_range.start <= span.end
    }
    assert any("Launch" in name for name in calls), "the trace does not see the library"
    assert not [n for n in calls if any(w in n for w in ("Synchronize", "lloc", "Free", "Memcpy"))]


def test_runs_in_order_on_the_current_stream(job):
    tensors, options = job
    want = rt.attention(*tensors, **options)
    torch.cuda.synchronize()
    results = []
    for stream in [torch.cuda.Stream() for _ in range(3)]:
        with torch.cuda.stream(stream):
            late = [torch.zeros_like(x) for x in tensors]
            torch.cuda._sleep(1 << 24)
            for to, given in zip(late, tensors, strict=True):
                to.copy_(given)
            results += [rt.attention(*late, **options).clone() for _ in range(10)]
    torch.cuda.synchronize()
    assert all(torch.equal(result, want) for result in results)


def test_a_cuda_graph_captures_a_new_shape_and_keeps_its_plan(job):
    tensors, options = job
    rt.attention(*tensors, **options)
    q, k, v = (x[:, :611].clone() for x in tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = rt.attention(q, k, v, **options)
    for keys in range(1, 200):  # Enough other shapes to push out any plan that is not kept.
        rt.attention(q[:1, :3], k[:1, :keys], v[:1, :keys])
    for _ in range(3):
        q.normal_()
        graph.replay()
        assert torch.equal(out, rt.attention(q, k, v, **options))


def test_compiles_into_cuda_graphs(job):
    tensors, options = job
    q, k, v = (x[:, :433].clone() for x in tensors)
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    compiled = torch.compile(
        lambda q: -rt.attention(q * 2, k, v, **options), mode="reduce-overhead", fullgraph=True
    )
    for _ in range(4):
        assert torch.equal(compiled(q.normal_()), -rt.attention(q * 2, k, v, **options))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0
