"""Short calls share batches, and nothing else. A paused worker makes them queue up together."""

import asyncio
import contextlib
import json
import os
import shutil
import signal

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ringattn
from harness import wait_for

POISON = 7592  # "hello"
PROMPTS = {"query": "Represent this question: ", "passage": "passage: "}


@pytest.fixture(scope="module")
def checkpoint(minilm, tmp_path_factory):
    """MiniLM's first layer, with prompts that are not pooled and one token that gives NaN."""
    folder = tmp_path_factory.mktemp("model") / "prompted"
    shutil.copytree(minilm, folder, ignore=shutil.ignore_patterns("*.safetensors", "*.bin", "onnx"))
    weights = load_file(minilm / "model.safetensors")
    weights = {name: w for name, w in weights.items() if "layer." not in name or "layer.0" in name}
    weights["embeddings.word_embeddings.weight"][POISON] = np.nan
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    for name, changes in {
        "config.json": {"num_hidden_layers": 1},
        "1_Pooling/config.json": {"include_prompt": False},
        "config_sentence_transformers.json": {"prompts": PROMPTS, "default_prompt_name": "passage"},
    }.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
    return folder


@pytest.fixture(scope="module")
def lone(checkpoint):
    """One rank, and a client."""
    with ringattn.LocalService(model=checkpoint, device="cpu") as one, one.client() as client:
        yield one, client


def run_together(lone, calls, *, queued, running=1, wake=signal.SIGCONT):
    """Each call's result or exception. The worker gets `wake` once so many jobs wait for it."""
    service, client = lone
    pid = client.status().ranks[0].pid

    def lined_up():
        status = client.status()
        return status.queued_jobs >= queued and status.running_jobs >= running

    async def main():
        async with service.async_client() as caller:
            await caller.encode("Loads the tokenizer.")
            os.kill(pid, signal.SIGSTOP)
            try:
                first = asyncio.create_task(caller.encode("Takes the free rank."))
                await asyncio.to_thread(wait_for, lambda: client.status().running_jobs, "a batch")
                tasks = [asyncio.create_task(caller.encode([x], **more)) for x, more in calls]
                await asyncio.to_thread(wait_for, lined_up, "the calls to queue")
                hurried = [
                    task for task, call in zip(tasks, calls, strict=True) if "timeout" in call[1]
                ]
                await asyncio.gather(*hurried, return_exceptions=True)
            finally:
                os.kill(pid, wake)
            await first
            return await asyncio.gather(*tasks, return_exceptions=True)

    return asyncio.run(main())


def assert_as_alone(client, calls, results):
    for (item, options), result in zip(calls, results, strict=True):
        assert isinstance(result, ringattn.EncodeResult), result
        np.testing.assert_allclose(result, client.encode([item], **options), atol=1e-5)


def batches(results):
    """Calls of one batch report the same time for it."""
    return len({result.report.timings.compute_ms for result in results})


def test_calls_of_one_kind_share_a_batch_and_get_their_own_results(lone):
    kinds = [
        {},
        {"prompt": ""},
        {"spans": [[(0, 4), (5, 11)]]},
        {"dimensions": 8},
        {"pooling": "cls"},
        {"execution": ringattn.Execution(sage="auto")},
        {"execution": ringattn.Execution(sage=(64, 64, 256))},
    ]
    calls = [(f"text number {n} " * (1 + n % 3), kinds[n % 7]) for n in range(21)]
    results = run_together(lone, calls, queued=21)
    assert batches(results) == 5
    assert len({result.report.job_id for result in results}) == 21
    assert [bool(result.report.notes) for result in results] == [n % 7 >= 5 for n in range(21)]
    assert_as_alone(lone[1], calls, results)


def test_one_calls_failure_spares_its_batch(lone):
    epoch = lone[1].status().epoch
    calls = [([101, 2000 + n, 102], {}) for n in range(9)]
    results = run_together(lone, [*calls, ([101, POISON, 102], {})], queued=10)
    assert "not finite" in str(results.pop())
    assert_as_alone(lone[1], calls, results)
    assert lone[1].status().epoch == epoch


def test_a_call_that_times_out_leaves_the_rest_of_its_batch_running(lone):
    calls = [([2000 + n] * 256, {}) for n in range(3)]
    results = run_together(lone, [([101] * 256, {"timeout": 1}), *calls], queued=0)
    assert "timed out" in str(results.pop(0))
    assert_as_alone(lone[1], calls, results)


def test_a_shared_batch_runs_again_after_its_rank_is_lost(lone):
    calls = [([2000 + n] * 256, {}) for n in range(5)]
    results = run_together(lone, calls, queued=1, running=2, wake=signal.SIGKILL)
    assert batches(results) < 5
    assert_as_alone(lone[1], calls, results)


def test_short_calls_finish_while_long_ones_fill_every_rank(service, client):
    corpus = [[2000] * 256] * 400

    async def main():
        async with ringattn.AsyncClient(service.address) as caller:
            ring = ringattn.Execution(cp_size=3)
            longs = [asyncio.create_task(caller.encode(corpus, execution=ring)) for _ in range(3)]
            await asyncio.to_thread(wait_for, lambda: client.status().queued_jobs, "a full line")
            short = await caller.encode("A short query.")
            assert not any(task.done() for task in longs)
            for task in longs:
                task.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await task
            return short

    short = asyncio.run(main())
    wait_for(lambda: client.status().running_jobs == 0, "the cancelled jobs to end", 60)
    np.testing.assert_allclose(short, client.encode("A short query."), atol=1e-6)


@pytest.mark.parametrize(
    "options", [{}, {"prompt_name": "query"}, {"prompt": "Mine: "}, {"prompt": ""}]
)
def test_prompts_are_used_and_left_out_of_the_pool_as_sentence_transformers_does(
    checkpoint, lone, options
):
    from sentence_transformers import SentenceTransformer

    texts = ["What is a ring?", "A longer text, " * 100]
    expected = SentenceTransformer(str(checkpoint), device="cpu").encode(texts, **options)
    np.testing.assert_allclose(lone[1].encode(texts, truncate=True, **options), expected, atol=1e-5)
    assert lone[1].model().prompts == PROMPTS


def test_a_result_that_is_not_finite_is_named_and_leaves_the_ranks_connected(checkpoint):
    with (
        ringattn.LocalService(model=checkpoint, device="cpu", ranks=2) as service,
        service.client() as client,
    ):
        epoch = client.status().epoch
        both = ringattn.Execution(cp_size=2)
        with pytest.raises(ringattn.Error, match=r"sequence 2: .*not finite"):
            client.encode([[101, 102], [101, 7], [101, POISON, 5, 102], [101]], execution=both)
        assert np.isfinite(client.encode([[101, 5, 102]], execution=both).values).all()
        assert client.status().epoch == epoch
