"""A kustomization's pods on hosts that a switch joins, with what its operator would add."""

from calls import Caller
from hosts import Switch, check
from pods import MODEL, TOKENS, Pod, render, templates_of

LEADER = "ringattn-group-0.ringattn-group.default"
# The coordinator's host name, the label that numbers the nodes and its first value, and the
# variables that the operator sets.
VARIANTS = {
    "base": ("ringattn-coordinator", "apps.kubernetes.io/pod-index", 0, {}),
    "leader-worker-set": (
        LEADER,
        "leaderworkerset.sigs.k8s.io/worker-index",
        1,
        {"LWS_LEADER_ADDRESS": LEADER},
    ),
    "mpi-job": (
        "launcher",
        "training.kubeflow.org/replica-index",
        0,
        {
            "OMPI_MCA_orte_default_hostfile": "/run/mpi/hostfile",
            "OMPI_MCA_plm_rsh_agent": "/run/openssh/bin/ssh -F /home/ringattn/.ssh/config",
        },
    ),
}


class Cluster:
    """A host for the coordinator's pod, and one for each of `nodes` pods of CPU ranks."""

    def __init__(self, new_host, tool, root, prefix, model, folder, nodes, local_ranks=None):
        self.objects = render(tool("kubernetes", "kubectl"), folder)
        shipped = self.objects["ConfigMap", "ringattn"]["data"]
        local_ranks = local_ranks or int(shipped["RINGATTN_LOCAL_RANKS"])
        changes = {
            "RINGATTN_MODEL_NAME": MODEL,
            "RINGATTN_RANKS": str(nodes * local_ranks),
            "RINGATTN_LOCAL_RANKS": str(local_ranks),
            "RINGATTN_DEVICE": "cpu",
        }
        assert changes.keys() <= shipped.keys()
        self.settings = shipped | changes

        name, label, first, injected = VARIANTS[folder.name]
        hosts = [new_host(name), *(new_host(f"worker-{node}") for node in range(nodes))]
        self._gateway_host, self._prefix = new_host("gateway"), prefix
        self.switch = Switch(new_host("switch"), [*hosts, self._gateway_host])
        self.address = self.switch.addresses[name]
        coordinator, worker = templates_of(self.objects)
        fields = {"status.podIP": self.address}
        self.coordinator = Pod(hosts[0], coordinator, self.settings, fields, injected)
        self.workers = [
            Pod(host, worker, self.settings, {f"metadata.labels['{label}']": str(index)}, injected)
            for index, host in enumerate(hosts[1:], first)
        ]
        for pod in (self.coordinator, *self.workers):
            pod.prepare(prefix, model)
        token_file = hosts[0].folder / "token"
        token_file.write_text(TOKENS["client"])
        self.caller = Caller(hosts[1], f"{self.address}:50051", token_file)
        self._under_mpi = folder.name == "mpi-job"
        if self._under_mpi:
            self._add_ssh(tool("openssh", "sshd").parents[1], root, local_ranks)

    def start(self):
        """Gives the coordinator's log."""
        for pod in self.workers:
            pod.start()
            if self._under_mpi:
                pod.process.expect("listening")
        return self.coordinator.start()

    def start_gateway(self):
        template = self.objects["Deployment", "ringattn-gateway"]["spec"]["template"]
        assert ("Service", "ringattn") in self.objects
        self._gateway_host.name_hosts({"ringattn": self.address})
        pod = Pod(self._gateway_host, template, self.settings, {}, {})
        pod.container["env"].append({"name": "RINGATTN_PROCESSES", "value": "1"})
        pod.prepare(self._prefix)
        pod.add_python()
        pod.start()
        return pod

    def _add_ssh(self, openssh, root, slots):
        folder = self.coordinator.host.folder
        check([openssh / "bin/ssh-keygen", "-q", "-t", "ecdsa", "-N", "", "-f", folder / "key"])
        for pod in (self.coordinator, *self.workers):
            _add_ssh(pod, openssh, root, folder)
        for pod in self.workers:
            arguments = pod.container["args"]
            arguments[arguments.index("/usr/sbin/sshd")] = "/run/openssh/bin/sshd"
            arguments[-1] = "/home/ringattn/.ssh/sshd_config"
            for part in ("auth", "session"):
                arguments.append(f"-oSshd{part}Path=/run/openssh/libexec/sshd-{part}")
        lines = [f"{pod.host.name} slots={slots}\n" for pod in self.workers]
        self.coordinator.host.write("/run/mpi/hostfile", "".join(lines))


def _add_ssh(pod, openssh, root, folder):
    """What the image and the MPI operator give each pod."""
    host = pod.host
    host.run("sh", "-ec", 'mkdir /run/openssh; mount --bind "$0" /run/openssh', openssh)
    host.write(
        "/etc/passwd", "root:x:0:0::/:/bin/sh\nringattn:*:10001:10001::/home/ringattn:/bin/sh\n"
    )
    host.run("sh", "-ec", "mount -t tmpfs -o mode=755 home /home; mkdir -pm755 /home/ringattn/.ssh")
    files = {
        "id_rsa": folder / "key",
        "authorized_keys": folder / "key.pub",
        "config": root / "deploy/image/ssh_config",
        "sshd_config": root / "deploy/image/sshd_config",
    }
    for name, source in files.items():
        host.run(
            "sh", "-c", f"umask 022; cat >/home/ringattn/.ssh/{name}", input=source.read_text()
        )
