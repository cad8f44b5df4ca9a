"""Every launcher, with its settings for nodes of eight GPUs, gives each rank a different one."""

import re

import pytest

from clusters import VARIANTS
from harness import wait_for
from slurm import start_slurm, submit


def assert_eight_local_ranks(log):
    def places():
        found = set(re.findall(r"rank (\d+) is local rank (\d+)", log.text()))
        return len(found) >= 8 and found

    assert wait_for(places, "eight workers") == {(str(n), str(n)) for n in range(8)}


@pytest.mark.parametrize("name", VARIANTS)
def test_kubernetes(lay_out, name):
    cluster = lay_out(name, nodes=1)
    log, [worker] = cluster.start(), cluster.workers
    assert_eight_local_ranks(log if name == "mpi-job" else worker.process)
    assert "nothing reads" not in log.text() + worker.process.text()


@pytest.mark.parametrize("command", ["script", "mpirun"])
def test_mpirun(new_host, prefix, environment, command):
    host = new_host("node")
    host.name_hosts({"node": "127.0.0.1"})
    options = ["--allow-run-as-root", "--oversubscribe"]
    if command == "script":
        words = [prefix / "share/ringattn/mpirun/serve", 8, *options]
    else:  # The worker itself asks MPI.
        words = ["mpirun", *options, "-n", 8, "ringattn-worker", "--coordinator=127.0.0.1:1"]
    env = environment | {"RINGATTN_LOCAL_RANKS": "8"}
    assert_eight_local_ranks(host.start("serve", *words, env=env))


def test_slurm(new_host, environment, prefix, tmp_path):
    host, env = start_slurm(new_host, environment, tmp_path)
    _, output = submit(host, env, prefix)
    assert_eight_local_ranks(output)
