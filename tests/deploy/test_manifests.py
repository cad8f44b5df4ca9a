"""The manifests, before a real kube-apiserver and against their operators' APIs."""

import copy
import subprocess

import pytest
import yaml

import ringattn
from harness import wait_for
from hosts import Host, check
from pods import render, templates_of

KUSTOMIZATIONS = ["base", "leader-worker-set", "mpi-job"]

# The fields that the overlays may use, with their types or values. From leaderworkerset_types.go
# (v1) of kubernetes-sigs/lws, and types.go (v2beta1) of kubeflow/mpi-operator.
REPLICA = {"replicas": int, "restartPolicy": ("Never", "OnFailure"), "template": dict}
OPERATORS = {
    ("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet"): {
        "replicas": int,
        "startupPolicy": ("LeaderCreated", "LeaderReady"),
        "leaderWorkerTemplate": {
            "size": int,
            "restartPolicy": ("None", "RecreateGroupOnPodRestart"),
            "leaderTemplate": dict,
            "workerTemplate": dict,
        },
    },
    ("kubeflow.org/v2beta1", "MPIJob"): {
        "slotsPerWorker": int,
        "sshAuthMountPath": str,
        "launcherCreationPolicy": ("AtStartup", "WaitForWorkersReady"),
        "mpiImplementation": ("OpenMPI", "Intel", "MPICH"),
        "runPolicy": {"cleanPodPolicy": ("All", "Running", "None"), "backoffLimit": int},
        "mpiReplicaSpecs": {"Launcher": REPLICA, "Worker": REPLICA},
    },
}


def assert_conforms(value, schema):
    if isinstance(schema, dict):
        for name, field in value.items():
            assert name in schema
            assert_conforms(field, schema[name])
    else:
        assert value in schema if isinstance(schema, tuple) else isinstance(value, schema)


@pytest.fixture(scope="module")
def rendered(tool, root):
    kubectl = tool("kubernetes", "kubectl")
    return {name: render(kubectl, root / "deploy/kubernetes" / name) for name in KUSTOMIZATIONS}


@pytest.fixture(scope="module")
def dry_run(tool, tmp_path_factory):
    """Into a namespace that objects to any pod outside the restricted security standard."""
    etcd, server, kubectl = (
        tool("kubernetes", name) for name in ("etcd", "kube-apiserver", "kubectl")
    )
    folder = tmp_path_factory.mktemp("kubernetes")
    check(["openssl", "genrsa", "-out", folder / "key", "2048"])
    (folder / "tokens").write_text("secret,admin,1,system:masters\n")
    command = [kubectl, "--kubeconfig=/dev/null", f"--cache-dir={folder}/cache", "--token=secret"]
    command += ["--server=https://127.0.0.1:6443", "--certificate-authority=/run/api/apiserver.crt"]
    host = Host("control-plane", folder)

    def call(*arguments, text=""):
        words = [*host.inside(), *command, *arguments]
        return subprocess.run(words, input=text, capture_output=True, text=True, env={})

    try:
        host.name_hosts({host.name: "127.0.0.1"})
        host.start("etcd", etcd, "--data-dir=/run/etcd")
        host.start(
            "api",
            server,
            *("--etcd-servers=http://127.0.0.1:2379", "--cert-dir=/run/api"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
            *("--service-cluster-ip-range=10.96.0.0/24", f"--token-auth-file={folder}/tokens"),
            "--service-account-issuer=test",
            f"--service-account-key-file={folder}/key",
            f"--service-account-signing-key-file={folder}/key",
        )
        label = ["label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted"]
        wait_for(lambda: call("get", "--raw=/readyz").stdout == "ok", "kube-apiserver")
        wait_for(lambda: call(*label).returncode == 0, "its default namespace")
        strict = ["--dry-run=server", "--validate=strict", "--warnings-as-errors"]
        yield lambda objects: call("apply", *strict, "-f-", text=yaml.safe_dump_all(objects))
    finally:
        host.close()


def as_deployment(template):
    selector = {"matchLabels": template["metadata"]["labels"]}
    name = template["metadata"]["labels"]["app.kubernetes.io/component"]
    spec = {"selector": selector, "template": template}
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec}


@pytest.mark.parametrize("name", KUSTOMIZATIONS)
def test_strict_dry_run(rendered, dry_run, name):
    objects = list(rendered[name].values())
    if name != "base":
        [custom] = [one for one in objects if (one["apiVersion"], one["kind"]) in OPERATORS]
        assert_conforms(custom["spec"], OPERATORS[custom["apiVersion"], custom["kind"]])
        workloads = [key for key in rendered[name] if key[0] in ("Deployment", "StatefulSet")]
        assert workloads == [("Deployment", "ringattn-gateway")]
        objects.remove(custom)
        objects += map(as_deployment, templates_of(rendered[name]))
    reply = dry_run(objects)
    assert reply.returncode == 0, reply.stderr
    assert reply.stdout.count("created (server dry run)") == len(objects)


@pytest.mark.parametrize(
    ("field", "complaint"), [("hostPid", 'unknown field "'), ("hostPID", "violate PodSecurity")]
)
def test_the_dry_run_is_strict(rendered, dry_run, field, complaint):
    workers = copy.deepcopy(rendered["base"]["StatefulSet", "ringattn-worker"])
    workers["spec"]["template"]["spec"][field] = True
    reply = dry_run([workers])
    assert reply.returncode != 0
    assert complaint in reply.stderr


def test_the_counts_and_the_version_agree(rendered):
    settings = rendered["base"]["ConfigMap", "ringattn"]["data"]
    local = int(settings["RINGATTN_LOCAL_RANKS"])
    nodes = int(settings["RINGATTN_RANKS"]) / local
    assert rendered["base"]["StatefulSet", "ringattn-worker"]["spec"]["replicas"] == nodes
    group = rendered["leader-worker-set"]["LeaderWorkerSet", "ringattn-group"]["spec"]
    assert group["leaderWorkerTemplate"]["size"] == nodes + 1
    job = rendered["mpi-job"]["MPIJob", "ringattn-mpi"]["spec"]
    assert (job["mpiReplicaSpecs"]["Worker"]["replicas"], job["slotsPerWorker"]) == (nodes, local)
    for objects in rendered.values():
        [coordinator], [ranks] = (one["spec"]["containers"] for one in templates_of(objects))
        assert ranks["resources"]["limits"]["nvidia.com/gpu"] == local
        assert coordinator["image"] == ranks["image"] == f"ringattn:{ringattn.__version__}"
        template = objects["Deployment", "ringattn-gateway"]["spec"]["template"]
        [gateway] = template["spec"]["containers"]
        assert gateway["image"] == ranks["image"]
        ports = [f"0.0.0.0:{port['containerPort']}" for port in gateway["ports"]]
        assert ports == [settings["RINGATTN_HTTP"], settings["RINGATTN_TEI_GRPC"]]
