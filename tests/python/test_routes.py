"""Attend's three routes through the SDK and the command, and its PyTorch tensors."""

import gc
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import grpc
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ringattn
from harness import ON_GPU, wait_for
from ringattn import AttentionOptions, Execution
from ringattn._routes import direct, shared
from test_attend import random_qkv, reference

ROUTES = ["coordinator", "direct", "shared-memory"]
THREE = Execution(cp_size=3, strategy="ring")
OWN_KEY = AttentionOptions(window=(0, 0))  # The output is then V.


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def large(tokens=6000):
    """It takes several blocks on each rank, and is beyond what the coordinator carries."""
    values = np.arange(tokens * 8 * 128, dtype=np.float32).reshape(tokens, 8, 128) % 8191
    return {"q": values * 0, "k": values, "v": values}


JOBS = {
    "packed": (
        {"q": normal(70, 4, 16), "k": normal(90, 2, 16), "v": normal(90, 2, 8)}
        | {"input_lengths": [40, 0, 30], "kv_lengths": [50, 1, 39], "alibi_slopes": normal(4)},
        AttentionOptions(causal=True),
    ),
    "padded and fused": (
        {"qkv": normal(3, 40, 96, dtype=np.float16), "input_lengths": [40, 0, 7]}
        | {"relative_attention_bias": normal(2, 8, dtype=np.float16)},
        AttentionOptions(num_heads=2, max_distance=20),
    ),
    "dense bias": (
        random_qkv(dtype=ml_dtypes.bfloat16) | {"relative_attention_bias": normal(4, 50, 50)},
        None,
    ),
    "empty shards": (random_qkv(tokens=1), None),
    "no tokens": (random_qkv(tokens=0), None),
}


def assert_routes_agree(client, job):
    relayed, *others = (client.attend(*job, execution=THREE, route=route) for route in ROUTES)
    assert [result.report.route for result in [relayed, *others]] == ROUTES
    for result in others:
        assert (result.out.dtype, result.out.shape) == (relayed.out.dtype, relayed.out.shape)
        assert result.out.tobytes() == relayed.out.tobytes()
        assert result.lse.tobytes() == relayed.lse.tobytes()


def mapped_regions(pid):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "/memfd:ringattn " in line}


@pytest.mark.parametrize("job", JOBS)
def test_routes_give_the_same_bits(client, job):
    assert_routes_agree(client, JOBS[job])


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=ON_GPU)])
def test_routes_give_the_same_bits_on_a_gpu(device):
    with ringattn.LocalService(ranks=3, device=device) as service, service.client() as client:
        for job in [*JOBS.values(), (large(), OWN_KEY)]:
            assert_routes_agree(client, job)


def test_the_fastest_open_route_is_chosen(service, monkeypatch):
    def chosen():
        result = client.attend(tensors, OWN_KEY, execution=THREE)
        np.testing.assert_array_equal(result.out, tensors["v"])
        return result.report.route

    def closed(*arguments):
        raise ConnectionRefusedError("closed by the test")

    tensors = large()
    with ringattn.Client(service.address) as client:
        assert client.attend(random_qkv()).report.route == "coordinator"
        assert chosen() == "shared-memory"
        monkeypatch.setattr(shared, "handshake", closed)
        assert chosen() == "direct"
        monkeypatch.setattr(direct, "handshake", closed)
        assert chosen() == "coordinator"
        with pytest.raises(ringattn.UnavailableError, match="'direct' is closed: closed by the"):
            client.attend(tensors, route="direct")
        with pytest.raises(ringattn.InvalidInputError, match="Did you mean 'shared-memory'"):
            client.attend(tensors, route="shared_memory")


def test_a_data_port_that_is_in_use_is_named_and_tried_again(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        monkeypatch.setenv("RINGATTN_DATA_PORT", str(port))
        with ringattn.LocalService(device="cpu") as service, service.client() as client:
            cause = f"--data-port: cannot listen on port {port} .*in use"
            with pytest.raises(ringattn.UnavailableError, match=cause):
                client.attend(random_qkv(), route="direct")
            taken.close()
            assert client.attend(random_qkv(), route="direct").report.route == "direct"


def test_very_many_sequences_go_through_the_coordinator(client):
    tensors = dict.fromkeys("qkv", normal(40_000, 2, 1, 8))
    tensors["input_lengths"] = np.ones(40_000, np.int32)
    assert client.attend(tensors).report.route == "coordinator"
    with pytest.raises(ringattn.InvalidInputError, match="too many sequences"):
        client.attend(tensors, route="direct")


def test_the_command_takes_a_route(service, client, tmp_path):
    tensors, options = JOBS["padded and fused"]
    source, target = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
    save_file({name: np.asarray(values) for name, values in tensors.items()}, source)
    want = client.attend(tensors, options, execution=THREE)
    flags = ["--num-heads", 2, "--max-distance", 20, "--cp-size", 3, "--strategy", "ring"]
    for route in ROUTES[1:]:
        report = service.run_json("attend", source, "-o", target, *flags, "--route", route)
        assert report["route"] == route
        assert load_file(target)["out"].tobytes() == want.out.tobytes()
        assert load_file(target)["lse"].tobytes() == want.lse.tobytes()


def test_regions_are_registered_once_and_go_with_their_arrays(service):
    pid = service.pids()[0]
    before = mapped_regions(pid) | mapped_regions(os.getpid())
    with ringattn.Client(service.address) as client:
        block = ringattn.shared_array((3, 50, 4, 16), np.float32)

        def call(scale):
            block[...] = scale * normal(*block.shape)
            tensors = dict(zip("qkv", block, strict=True))
            return client.attend(tensors, execution=THREE, route="shared-memory").out

        kept, want = call(1), reference(*block)[0]
        call(2)
        regions = mapped_regions(pid) - before
        assert len(regions) == 3  # The inputs, the result that is kept, and the one that is not.
        for scale in (0.5, 1.5):
            np.testing.assert_allclose(call(scale), reference(*block)[0], atol=1e-4)
        assert mapped_regions(pid) - before == regions
    np.testing.assert_allclose(kept, want, atol=1e-4)
    kept = block = None
    gc.collect()
    wait_for(lambda: not regions & mapped_regions(pid), "the rank to unmap the regions")


def test_a_killed_client_leaves_no_memory_behind(service):
    script = f"""
import numpy, ringattn
x = ringattn.shared_array((9, 1, 4), numpy.float32)
client = ringattn.Client("{service.address}")
client.attend(dict(q=x, k=x, v=x), execution=ringattn.Execution(cp_size=3), route="shared-memory")
print("torch" in __import__("sys").modules, flush=True)
input()
"""
    pid = service.pids()[0]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], text=True, **pipes) as process:
        assert process.stdout.readline() == "False\n"
        regions = mapped_regions(process.pid)
        assert len(regions & mapped_regions(pid)) == 2
        process.kill()
    wait_for(lambda: not regions & mapped_regions(pid), "the rank to unmap the regions")


# The last three are also what a route, the service and gRPC raise themselves.
@pytest.mark.parametrize("kind", [SystemExit, OSError, ringattn.UnavailableError, grpc.RpcError])
@pytest.mark.parametrize("moment", ["first upload", "last upload", "first download"])
@pytest.mark.parametrize("route", ROUTES)
def test_what_on_progress_raises_ends_the_job_as_itself(client, route, moment, kind, caplog):
    raised = []

    def fail_once(stage, done, total):
        if not raised and stage in moment and (done == total or "first" in moment):
            raised.append(kind("from the callback"))
            raise raised[0]

    with pytest.raises(kind) as caught:
        client.attend(large(), OWN_KEY, route=route, on_progress=fail_once)
    assert caught.value is raised[0]
    assert not [record for record in caplog.records if record.name.startswith("grpc")]
    wait_for(lambda: client.status().running_jobs == 0, "the ranks to be free")


@pytest.mark.parametrize("route", ROUTES[1:])
def test_a_deadline_ends_the_job(client, route):
    def dawdle(stage, done, total):
        time.sleep(0.3)

    with pytest.raises(ringattn.Error, match="timed out"):
        client.attend(large(), OWN_KEY, route=route, timeout=0.5, on_progress=dawdle)
    wait_for(lambda: client.status().running_jobs == 0, "the ranks to be free")


def test_a_job_that_loses_a_rank_is_sent_again_under_mutual_tls(keys):
    flags = {"tls_cert": keys / "server.pem", "tls_key": keys / "server.key"}
    tls = ringattn.Tls(keys / "server.pem", keys / "client.pem", keys / "client.key")
    tensors, victims = large(), []

    def kill(stage, done, total):
        if victims:
            os.kill(victims.pop(), signal.SIGKILL)

    with (
        ringattn.LocalService(
            ranks=2, device="cpu", tls_client_ca=keys / "client.pem", **flags
        ) as service,
        ringattn.Client(service.address.replace("127.0.0.1", "localhost"), tls=tls) as client,
    ):
        for route in ROUTES[1:]:
            victims.append(client.status().ranks[1].pid)
            both = Execution(cp_size=2, strategy="ring")
            result = client.attend(tensors, OWN_KEY, execution=both, route=route, on_progress=kill)
            assert (result.report.route, victims) == (route, [])
            np.testing.assert_array_equal(result.out, tensors["v"])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_GPU)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_pytorch_tensors_come_back_as_such(client, dtype, device):
    import torch

    arrays = random_qkv(dtype=np.dtype(dtype))
    tensors = {
        name: torch.tensor(x.astype(np.float32), device=device).to(getattr(torch, dtype))
        for name, x in arrays.items()
    }
    tensors["q"].requires_grad_()
    tensors["k"] = tensors["k"].transpose(0, 2).contiguous().transpose(0, 2)
    shared = ringattn.shared_array(tensors["v"].shape, tensors["v"].dtype)
    tensors["v"] = shared.copy_(tensors["v"])
    want = client.attend(arrays | {"input_lengths": [20, 30]}, execution=THREE)
    tensors["input_lengths"] = torch.tensor([20, 30])
    for route in ROUTES:
        got = client.attend(tensors, execution=THREE, route=route)
        assert (got.out.dtype, got.out.device.type) == (tensors["q"].dtype, device)
        np.testing.assert_array_equal(got.out.float().cpu(), want.out.astype(np.float32))
        np.testing.assert_array_equal(got.lse.cpu(), want.lse)


def test_bad_tensors_and_shapes_are_named(client):
    import torch

    for q, cause in [
        (torch.zeros(1, 1, 1, dtype=torch.float64), "q is float64"),
        (torch.zeros(1, 1, 1, device="meta"), "q cannot be read"),
    ]:
        with pytest.raises(ringattn.InvalidInputError, match=cause):
            client.attend({"q": q})
    with pytest.raises(ringattn.InvalidInputError, match=r"shape is \[-1\]"):
        ringattn.shared_array([-1], np.float16)


def test_no_process_uses_a_region_again_after_a_fork():
    """In a process of its own, as this one has threads."""
    script = """
import os
from ringattn._routes.regions import RegionPool
pool = RegionPool()
pool.give(first := pool.take(64))
assert pool.take(64) is first
pool.give(first)
child = os.fork()
assert pool.take(64) is not first
assert child == 0 or os.waitpid(child, 0)[1] == 0
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0
