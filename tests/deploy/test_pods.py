"""The manifests' own commands and environments, on hosts that a switch joins.

One host has the coordinator's pod, and two have a pod of two ranks each.
"""

import shutil

from calls import assert_embeds, assert_gateway_embeds, assert_recovers
from harness import wait_for
from pods import TOKENS

CAP_IPC_LOCK = 14


def hosts_of(caller):
    return [rank["host"] for _, rank in sorted(caller.ranks().items())]


def test_base_carries_on_without_a_host_and_takes_it_back(lay_out, expected):
    cluster = lay_out("base", nodes=2, local_ranks=2)
    coordinator, (near, far) = cluster.coordinator, cluster.workers
    assert ("Service", coordinator.host.name) in cluster.objects
    near.start()
    far.start()
    assert not far.passes("readinessProbe")
    log = coordinator.start()
    log.expect("is up: 4 of 4 ranks")
    assert hosts_of(cluster.caller) == ["worker-0"] * 2 + ["worker-1"] * 2
    assert_embeds(cluster.caller.encode(4), expected, 4)
    assert far.passes("readinessProbe")
    assert far.passes("livenessProbe")

    cluster.switch.set_link(far.host, "down")
    log.expect("is up: 2 of 4 ranks")
    assert hosts_of(cluster.caller) == ["worker-0"] * 2
    assert_embeds(cluster.caller.encode(2), expected, 2)

    cluster.switch.set_link(far.host, "up")
    log.expect("is up: 4 of 4 ranks")
    assert_embeds(cluster.caller.encode(4), expected, 4)

    far.host.kill(cluster.caller.ranks()[3]["pid"])
    far.process.expect("rank 3 ended with status 137, and will start again")
    log.expect("rank 3 was lost(?s:.*)is up: 4 of 4 ranks")

    # The probe goes by the age of a stopped rank's last heartbeat, so that is set back here.
    pid = cluster.caller.ranks()[3]["pid"]
    far.host.kill(pid, "STOP")
    far.host.run("touch", "--date=2 minutes ago", "/run/ringattn/ringattn-node-1/1")
    assert not far.passes("livenessProbe")
    assert not far.passes("readinessProbe")
    far.host.kill(pid, "CONT")
    wait_for(lambda: far.passes("readinessProbe"), "the rank to wake")

    for pod in (far, coordinator, near):
        pod.process.terminate()
        assert pod.process.wait() == 0
    assert "rank 2 left" in log.text()


def test_leader_worker_set_and_its_gateway(lay_out, tool, expected):
    cluster = lay_out("leader-worker-set", nodes=2, local_ranks=2)
    gateway = cluster.start_gateway()  # It comes up before the service does.
    cluster.start().expect("is up: 4 of 4 ranks")
    assert_embeds(cluster.caller.encode(4), expected, 4)
    wait_for(lambda: gateway.passes("readinessProbe"), "the gateway")
    assert_gateway_embeds(gateway.host, tool, expected, TOKENS["client"])
    gateway.process.terminate()
    assert gateway.process.wait() == 0


def test_mpi_job_with_rdma(lay_out, root, expected, tmp_path):
    manifests = shutil.copytree(root / "deploy/kubernetes", tmp_path / "manifests")
    with (manifests / "base/kustomization.yaml").open("a") as file:
        file.write("components: [../rdma/efa, ../rdma/infiniband, ../rdma/locked-memory]\n")
    cluster = lay_out("mpi-job", nodes=2, local_ranks=2, within=manifests)
    far = cluster.workers[1]
    assert far.container["resources"]["limits"].keys() == {
        "nvidia.com/gpu",
        "vpc.amazonaws.com/efa",
        "hugepages-2Mi",
        "rdma/rdma_shared_device_a",
    }
    cluster.settings["NCCL_IB_HCA"] = "everywhere"
    far.container["env"].append({"name": "NCCL_IB_HCA", "value": "=mlx5_0, $here"})
    forwarded = dict.fromkeys(["NCCL_A", "FI_A", "OFI_NCCL_A", "UCX_A", "CUDA_A"], "a b")
    launcher = cluster.coordinator
    launcher.container["env"] += [{"name": name, "value": "a b"} for name in forwarded]
    log = cluster.start()
    log.expect("is up: 4 of 4 ranks")
    assert hosts_of(cluster.caller) == ["worker-0"] * 2 + ["worker-1"] * 2
    assert_recovers(cluster.caller, log, launcher.host, far.host, 4)
    assert_embeds(cluster.caller.encode(4), expected, 4)

    process = f"/proc/{cluster.caller.ranks()[3]['pid']}"
    variables = far.host.run("cat", f"{process}/environ").split("\0")
    wanted = forwarded | {"NCCL_IB_HCA": "=mlx5_0, $here", "FI_PROVIDER": "efa"}
    assert {f"{name}={value}" for name, value in wanted.items()} <= set(variables)
    status = far.host.run("cat", f"{process}/status")
    assert "Uid:\t10001\t10001\t10001" in status
    assert f"CapEff:\t{1 << CAP_IPC_LOCK:016x}" in status
    log.terminate()
    assert log.wait() == 0
