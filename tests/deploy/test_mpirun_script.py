"""deploy/mpirun/serve on one host. test_pods.py runs it on several, as the MPIJob does."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from calls import GATEWAY, Caller, assert_embeds, assert_gateway_embeds, assert_recovers
from harness import MINILM, wait_for


@pytest.fixture
def host(new_host):
    node = new_host("node")
    node.name_hosts({"node": "127.0.0.1"})
    return node


@pytest.fixture(params=[4, 5], ids="open-mpi-{}".format)
def serve(request, host, tool, prefix, environment):
    env = dict(environment, HF_HUB_OFFLINE="1")
    script = prefix / "share/ringattn/mpirun/serve"
    # A shell ignores Ctrl-C in its background jobs, and this test may be one.
    command = [
        "env",
        "--default-signal=INT",
        "setsid",
        script,
        3,
        "--allow-run-as-root",
        "--oversubscribe",
    ]
    if request.param == 5:
        folder = tool("openmpi", "mpirun").parent
        env["PATH"] = f"{folder}{os.pathsep}{env['PATH']}"
    return lambda **more: host.start("serve", *command, env=env | more)


def test_serves_text_mends_itself_and_drains(host, serve, tool, expected):
    settings = {"RINGATTN_HEARTBEAT_TIMEOUT": "90", "RINGATTN_DRAIN_TIMEOUT": "90"}
    settings |= {"RINGATTN_LISTEN": "127.0.0.1:0", "RINGATTN_METRICS": "127.0.0.1:9464"}
    service = serve(RINGATTN_MODEL=MINILM, RINGATTN_MAX_CALL="1", **settings, **GATEWAY)
    caller = Caller(host, service.expect(r"ringattn is at (\S+),")[1])
    assert re.findall(r"(\w+) is set, but nothing reads", service.text()) == ["RINGATTN_MAX_CALL"]
    service.expect("is up: 3 of 3 ranks")
    assert_embeds(caller.encode(3), expected, 3)

    assert_recovers(caller, service, host, host, 3)
    host.kill(host.pid_of("ringattn gateway"))
    service.expect("the gateway ended with status 137")
    assert_gateway_embeds(host, tool, expected)
    ranks = caller.ranks()

    def calls_wait():
        return "\nringattn_calls 1\n" in host.get("http://127.0.0.1:9464/metrics")

    # A paused rank holds a call open while the signal comes.
    with ThreadPoolExecutor(1) as pool:
        host.kill(ranks[0]["pid"], "STOP")
        call = pool.submit(caller.encode, 3)
        wait_for(calls_wait, "the call to arrive", 60)
        service.interrupt()
        service.expect("stopping, with 1 calls to finish")
        host.kill(ranks[0]["pid"], "CONT")
        assert_embeds(call.result(), expected, 3)
    assert service.wait() == 0

    def all_have_ended():
        return "ringattn" not in host.run("sh", "-c", "cat /proc/[0-9]*/comm || true")

    # Open MPI 5 signals its tasks' process groups, and does not wait for the workers in them.
    wait_for(all_have_ended, "the workers to end", 10)


def test_fails_when_no_worker_can_start(serve, tmp_path):
    service = serve(RINGATTN_MODEL=str(tmp_path / "absent"))
    assert service.wait() == 1
    assert f"{tmp_path}/absent" in service.text()
    assert service.text().endswith("error: every worker has ended\n")


def test_a_task_replaces_a_frozen_worker_and_reads_its_nodes_settings(host, environment, tmp_path):
    settings = tmp_path / "settings"
    text = "export RINGATTN_DEVICE=cpu\nexport RINGATTN_HEARTBEAT_TIMEOUT=1\n"
    settings.write_text(text, encoding="utf-8-sig", newline="\r\n")
    env = environment | {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "RINGATTN_RANKS": "1"}
    env |= {"RINGATTN_DEVICE": "wrong", "RINGATTN_ENV_FILE": str(settings)}
    env |= {"RINGATTN_HEARTBEAT_TIMEOUT": "90", "RINGATTN_READY_FILE": str(tmp_path / "ready")}
    service = host.start("launch", "ringattn-launch", "ringattn-rank", env=env)
    service.expect("is up: 1 of 1 ranks")
    wait_for((tmp_path / "ready").exists, "a heartbeat")
    host.kill(host.pid_of("ringattn-worker"), "STOP")
    service.expect("rank 0 has stalled, and will be killed(?s:.*)is up: 1 of 1 ranks")
    service.terminate()
    assert service.wait() == 0


def test_fails_when_the_gateway_cannot_start(host, environment):
    env = environment | {"RINGATTN_RANKS": "1", "RINGATTN_HTTP": "0.0.0.0:8080"}
    service = host.start("launch", "ringattn-launch", "sleep", 600, env=env)
    assert service.wait() == 1
    assert "--http is 0.0.0.0:8080, which is open to other hosts" in service.text()
    assert service.text().endswith("error: the gateway could not start\n")


def test_names_an_mpirun_that_does_not_match(host, tool, environment):
    if "Open MPI) 4." not in host.run("mpirun", "--version"):
        pytest.skip("needs a worker that links Open MPI 4")
    command = [tool("openmpi", "mpirun"), "--allow-run-as-root", "--oversubscribe", "-n", 2]
    service = host.start("mpirun", *command, "ringattn-worker", env=environment)
    assert service.wait() == 2
    assert "mpirun started 2 processes, but MPI counts 1" in service.text()
