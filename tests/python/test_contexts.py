"""Resident contexts through the SDK: their results, their refusals, and their ends."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import ringattn
from harness import ON_GPU, wait_for
from ringattn import AttentionOptions, ContextLostError, Execution, InvalidInputError
from ringattn._errors import ExhaustedError
from ringattn._sdk.rpc import SERVICE
from ringattn.v1 import ringattn_pb2 as pb
from test_attend import assert_matches, random_qkv, reference

CAUSAL = AttentionOptions(causal=True)
DTYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
TOLERANCES = {"f32": 2e-5, "f16": 4e-4, "bf16": 3e-3}  # Of the relative error against float64.
SHAPE = {"kv_heads": 4, "head_size": 16, "dtype": "f32"}  # That of random_qkv.


def filled(client, tensors, **more):
    context = client.create_context(max_tokens=200, **SHAPE, **more)
    context.append(tensors["k"], tensors["v"])
    return context


def assert_holds(context, tensors):
    result = context.attend({"q": tensors["q"]})
    assert_matches(result.out, result.lse, reference(**tensors))


def error_of(got, expected):
    return np.linalg.norm(got.astype(np.float64) - expected) / np.linalg.norm(expected)


def check_prefill(client, lengths, dtype, cp_size, size, kernel="auto"):
    """Causal chunks against float64 and against one call, with 4 query heads over 2 of K and V."""
    q, k, v = random_qkv(sum(lengths), 4, size, DTYPES[dtype]).values()
    k, v = k[:, :2], v[:, :2]
    results, begin = [], 0
    with client.create_context(
        max_tokens=len(q) + 100, kv_heads=2, head_size=size, dtype=dtype, cp_size=cp_size
    ) as context:
        for end in np.cumsum(lengths):
            assert context.append(k[begin:end], v[begin:end]) == end
            results.append(context.attend({"q": q[begin:end]}, CAUSAL, kernel=kernel))
            begin = end
    out, lse = (np.concatenate([getattr(r, name) for r in results]) for name in ("out", "lse"))
    execution = Execution(cp_size=cp_size, kernel=kernel)
    whole = client.attend({"q": q, "k": k, "v": v}, CAUSAL, execution=execution)
    exact, exact_lse = reference(q, k.repeat(2, 1), v.repeat(2, 1), window=(np.inf, 0))

    error, difference = error_of(out, exact), error_of(out, whole.out.astype(np.float64))
    print(f"{dtype}, {cp_size} ranks, {whole.report.kernel}: {error=:.2e}, {difference=:.2e}")
    assert out.dtype == q.dtype
    assert error <= TOLERANCES[dtype]
    assert difference <= np.sqrt(2) * TOLERANCES[dtype]  # Each has rounding errors of its own.
    np.testing.assert_allclose(lse, exact_lse, rtol=1e-4, atol=1e-4)
    assert {(r.report.cp_size, r.report.kernel) for r in results} == {
        (cp_size, whole.report.kernel)
    }


@pytest.mark.parametrize(("dtype", "cp_size"), [("f32", 1), ("f32", 3), ("bf16", 2), ("f16", 3)])
def test_uneven_causal_chunks_equal_one_call(client, dtype, cp_size):
    check_prefill(client, [1, 130, 0, 2, 517, 64, 3], dtype, cp_size, size=20)


@pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=ON_GPU), pytest.param("cpu", marks=pytest.mark.slow)]
)
def test_uneven_causal_chunks_equal_one_call_with_keys_to_split(device):
    lengths = [1, 700, 0, 2, 2311, 129, 128, 3]
    with ringattn.LocalService(device=device, ranks=3) as service, service.client() as client:
        check_prefill(client, lengths, "bf16", 3, size=128)
        check_prefill(client, lengths, "bf16", 1, size=128)
        check_prefill(client, lengths, "f16", 2, size=20)


@pytest.mark.parametrize(
    ("options", "name", "shape"),
    [
        (AttentionOptions(window=(20, 3), softcap=2, q_scaling=0.5), None, None),
        (CAUSAL, "alibi_slopes", (4,)),
        (AttentionOptions(max_distance=64), "relative_attention_bias", (4, 32)),
        (AttentionOptions(), "relative_attention_bias", (4, 7, 150)),
    ],
)
def test_masks_and_biases_follow_positions(client, options, name, shape):
    tensors = random_qkv(150)
    queries = {"q": tensors["q"][:7]}
    if name:
        queries[name] = np.random.default_rng(1).uniform(0, 1, shape).astype(np.float32)
    with filled(client, tensors) as context:
        result = context.attend(queries, options)
    whole = client.attend(tensors | queries, options)
    assert (result.report.strategy, result.report.ranks) == ("resident", [0, 1, 2])
    assert_matches(result.out, result.lse, (whole.out, whole.lse))


@pytest.mark.parametrize("route", ["coordinator", "direct", "shared-memory"])
def test_every_route_appends_and_attends(client, route):
    q, k, v = random_qkv(700).values()
    queries = {"q": q[:9], "alibi_slopes": np.float32([0.5, 0.1, 0.01, 0])}
    shared = [ringattn.shared_array((400, *k.shape[1:]), np.float32) for _ in range(2)]
    shared[0][:], shared[1][:] = k[300:], v[300:]
    with client.create_context(max_tokens=700, **SHAPE) as context:
        assert context.append(k[:1], v[:1], route=route) == 1
        assert context.append(v[:0], k[:0], route=route) == 1
        assert context.append(k[1:333], v[1:333], route=route) == 333
        assert context.append(*shared, position=300, route=route) == 700
        with pytest.raises(InvalidInputError, match="max_tokens is 700"):
            context.append(k[:1], v[:1], route=route)
        with pytest.raises(InvalidInputError, match="route"):
            context.append(k[:1], v[:1], route=route.upper())
        result = context.attend(queries, route=route)
    whole = client.attend(queries | {"k": k, "v": v})
    assert result.report.route == route
    assert_matches(result.out, result.lse, (whole.out, whole.lse))


def test_a_large_call_goes_round_the_coordinator_unless_the_service_is_older(client, monkeypatch):
    q, k, v = random_qkv(20_000).values()
    stream = client._channel.stream
    with client.create_context(max_tokens=20_000, **SHAPE) as context:
        context.append(k[:5], v[:5])
        new = context.attend({"q": q})
        monkeypatch.setattr(
            client._channel,
            "stream",
            lambda method, *rest: stream(method.replace("Direct", "Unknown"), *rest),
        )
        old = context.attend({"q": q})
        assert context.append(k[5:], v[5:]) == 20_000
    assert (new.report.route, old.report.route) == ("shared-memory", "coordinator")
    np.testing.assert_array_equal(new.out, old.out)


def test_an_empty_context_gives_zeros_and_no_call_grows_with_it(client):
    tensors = random_qkv(200)
    queries = {"q": tensors["q"][:5]}
    with client.create_context(max_tokens=200, **SHAPE) as context:
        empty = context.attend(queries)
        context.append(tensors["k"], tensors["v"])
        full = context.attend(queries)
    assert not empty.out.any()
    assert np.isneginf(empty.lse).all()
    assert full.report.exchanged_bytes == empty.report.exchanged_bytes > 0


def test_a_position_replaces_what_follows_a_prefix(client):
    first, second = random_qkv(90), random_qkv(70)
    with filled(client, first) as context:
        assert context.append(second["k"][41:], second["v"][41:], position=41) == 70
        for name in "kv":
            second[name][:41] = first[name][:41]
        assert_holds(context, second)


def test_threads_append_and_attend_together(client):
    """Every value of an append is its number, so the mean shows a torn or a missing one."""
    zeros = np.zeros((10, 4, 16), np.float32)
    with client.create_context(max_tokens=80, **SHAPE) as context:

        def work(number):
            context.append(zeros, zeros + number)
            return np.exp(context.attend({"q": zeros}).lse[0, 0])

        with ThreadPoolExecutor(4) as pool:
            seen = np.array(list(pool.map(work, range(8))))
        np.testing.assert_allclose(seen, seen.round(-1), rtol=1e-5)
        np.testing.assert_allclose(context.attend({"q": zeros}).out, 3.5, rtol=1e-5)


def test_bad_calls_are_named_and_change_nothing(client):
    tensors = random_qkv(150)
    q, k, v = tensors.values()
    with filled(client, tensors) as context:
        for call, cause in [
            (lambda: context.append(k, v), "150 tokens to follow .* max_tokens is 200"),
            (lambda: context.append(k[:1], v[:1], position=151), "position is 151"),
            (lambda: context.append(k[:1], v[:1], position=-1), "position is -1"),
            (lambda: context.append(k[:2], v[:1]), r"v has shape \[1, 4, 16\] and k"),
            (lambda: context.append(k[:1, :2], v[:1]), r"needs \[tokens, 4, 16\]"),
            (lambda: context.append(k[:1].astype("f2"), v[:1]), "k has dtype DTYPE_F16"),
            (lambda: context.attend({"q": q[:, :3]}), "a multiple of 4"),
            (lambda: context.attend({"q": q[None]}), r"q has shape \[1, 150, 4, 16\]"),
            (lambda: context.attend(tensors), "tensors has 'k'"),
            (lambda: context.attend({}), "no 'q'"),
            (lambda: context.attend({"q": q}, AttentionOptions(softcap=-1)), "softcap is -1"),
        ]:
            with pytest.raises(InvalidInputError, match=cause):
                call()
        assert_holds(context, tensors)

    for field, value in [
        ("max_tokens", 0),
        ("kv_heads", 0),
        ("head_size", 257),
        ("v_head_size", -1),
        ("cp_size", 4),
        ("idle_seconds", 1e9),
        ("idle_seconds", float("nan")),
    ]:
        with pytest.raises(InvalidInputError, match=f"{field} is"):
            client.create_context(**{"max_tokens": 1, **SHAPE, field: value})


def half_an_append(client, context, before_the_end):
    """Sends all of K, for the context's first rows, and none of V."""
    k = np.full((3000, 4, 16), np.nan, np.float32)
    infos = [pb.TensorInfo(name=name, dtype=pb.DTYPE_F32, shape=k.shape) for name in "kv"]

    def requests():
        header = pb.ContextHeader(context=context.id, tensors=infos, position=0)
        yield pb.ContextRequest(header=header)
        yield pb.ContextRequest(chunk=pb.Chunk(tensor="k", data=k.tobytes()))
        before_the_end()

    return client._channel.stream(f"{SERVICE}/AppendContext", requests(), pb.Context, 120)


def test_an_append_that_is_cut_short_changes_nothing(client):
    tensors, release = random_qkv(), threading.Event()
    with client.create_context(max_tokens=3000, **SHAPE) as context:
        context.append(tensors["k"], tensors["v"])
        with (
            pytest.raises(InvalidInputError, match="v has 0 bytes"),
            half_an_append(client, context, lambda: None) as replies,
        ):
            list(replies)
        with half_an_append(client, context, release.wait):
            wait_for(lambda: client.status().running_jobs, "the append to begin")
        release.set()
        assert_holds(context, tensors)


def test_a_context_ends_when_dropped_or_idle(client):
    tensors = random_qkv()
    with filled(client, tensors) as dropped:
        assert_holds(ringattn.Context(client, dropped.id), tensors)
    with pytest.raises(ContextLostError, match="was dropped"):
        dropped.attend({"q": tensors["q"]})

    # Each takes six tenths of the three ranks, in memory that is never touched.
    tokens = client.status().ranks[0].memory_budget_bytes * 3 * 6 // 10 // 2**13
    large = {"max_tokens": tokens, "kv_heads": 8, "head_size": 128, "dtype": "f32"}
    idle = client.create_context(**large, idle_seconds=0.2)

    def second():
        try:
            return client.create_context(**large)
        except ExhaustedError:
            return None

    with wait_for(second, "the first to expire"):
        with pytest.raises(ContextLostError, match="has expired"):
            idle.drop()
        with pytest.raises(ExhaustedError, match="beside the resident contexts"):
            client.create_context(**large)
        result = client.attend(tensors)
        assert_matches(result.out, result.lse, reference(**tensors))


def test_a_context_outlives_a_rank_that_holds_none_of_it():
    tensors = random_qkv()
    with ringattn.LocalService(device="cpu", ranks=3) as service, service.client() as client:
        context = filled(client, tensors, cp_size=2)
        before = client.status()
        (other,) = {0, 1, 2} - set(context.attend({"q": tensors["q"]}).report.ranks)
        os.kill(before.ranks[other].pid, signal.SIGKILL)
        wait_for(lambda: client.status().epoch != before.epoch, "a new epoch")
        assert_holds(context, tensors)
        client.attend(tensors, execution=Execution(cp_size=3))
        assert_holds(context, tensors)


def test_a_lost_rank_gives_an_error_and_a_credential_owns_its_context(keys, tmp_path):
    authority = tmp_path / "both.pem"
    authority.write_text("".join((keys / f"{n}.pem").read_text() for n in ("client", "stranger")))
    pair = {"tls_cert": keys / "server.pem", "tls_key": keys / "server.key"}
    tensors = random_qkv()
    with ringattn.LocalService(device="cpu", ranks=2, tls_client_ca=authority, **pair) as service:

        def connect(name):
            tls = ringattn.Tls(keys / "server.pem", keys / f"{name}.pem", keys / f"{name}.key")
            return ringattn.Client(service.address.replace("127.0.0.1", "localhost"), tls=tls)

        with connect("client") as client, connect("client") as same, connect("stranger") as other:
            context = filled(client, tensors)
            foreign = ringattn.Context(other, context.id)
            for call in (foreign.drop, lambda: foreign.attend({"q": tensors["q"]})):
                with pytest.raises(ContextLostError, match="NOT_FOUND"):
                    call()
            assert_holds(ringattn.Context(same, context.id), tensors)

            before = client.status()
            os.kill(before.ranks[1].pid, signal.SIGSTOP)
            with ThreadPoolExecutor(1) as pool:
                running = pool.submit(context.attend, {"q": tensors["q"]})
                wait_for(lambda: client.status().running_jobs, "the call to begin")
                os.kill(before.ranks[1].pid, signal.SIGKILL)
                assert isinstance(running.exception(), ContextLostError | ringattn.UnavailableError)

            # Nor does the rank's successor, which has none of its keys, answer for it.
            wait_for(lambda: client.status().epoch != before.epoch, "a new epoch")
            with filled(client, tensors, cp_size=2) as again:
                for call in (
                    lambda: context.attend({"q": tensors["q"]}),
                    lambda: context.append(tensors["k"], tensors["v"]),
                ):
                    with pytest.raises(ContextLostError, match=r"a rank has died.*DATA_LOSS"):
                        call()
                assert_holds(again, tensors)
            context.drop()


def test_a_context_takes_no_lengths(client):
    tensors = {"q": np.ones((10, 2, 8), np.float32), "input_lengths": [5, 5]}
    with (
        client.create_context(max_tokens=10, kv_heads=2, head_size=8, dtype="f32") as context,
        pytest.raises(InvalidInputError, match="a context takes no input_lengths"),
    ):
        context.attend(tensors)
