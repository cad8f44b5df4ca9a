"""Runs a manifest's pod on a test host, doing the part of the kubelet that the manifests use."""

import copy
import os
import re
import subprocess
import sys
from pathlib import Path

import yaml

from hosts import check

PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
TOKENS = {"client": "for-clients", "worker": "for-workers", "metrics": "for-scrapers"}
MODEL = "/run/volume/model"
CHECKOUT = Path(__file__).parents[2]


def render(kubectl, folder):
    """A kustomization's objects, by kind and name."""
    objects = yaml.safe_load_all(check([kubectl, "kustomize", folder]))
    return {(one["kind"], one["metadata"]["name"]): one for one in objects}


def templates_of(objects):
    """The pod templates of the coordinator and of the workers."""
    if group := objects.get(("LeaderWorkerSet", "ringattn-group")):
        both = group["spec"]["leaderWorkerTemplate"]
        return both["leaderTemplate"], both["workerTemplate"]
    if job := objects.get(("MPIJob", "ringattn-mpi")):
        both = job["spec"]["mpiReplicaSpecs"]
        return both["Launcher"]["template"], both["Worker"]["template"]
    keys = [("Deployment", "ringattn-coordinator"), ("StatefulSet", "ringattn-worker")]
    return tuple(objects[key]["spec"]["template"] for key in keys)


def _expand(text, env):
    return re.sub(r"\$\((\w+)\)", lambda match: env.get(match[1], match[0]), text)


class Pod:
    """`fields` answers the downward API, and `injected` is what an operator adds to containers."""

    def __init__(self, host, template, settings, fields, injected):
        self.host = host
        self._spec = copy.deepcopy(template["spec"])
        [self.container] = self._spec["containers"]
        self._settings = settings
        self._fields = fields
        self._injected = injected
        self._kept = []  # Capabilities that its user has.

    def _environment(self, container):
        env = {"PATH": PATH}
        for source in container.get("envFrom", []):
            assert source == {"configMapRef": {"name": "ringattn"}}
            env |= self._settings
        env |= self._injected
        for entry in container.get("env", []):
            if "value" in entry:
                env[entry["name"]] = _expand(entry["value"], env)
            else:
                env[entry["name"]] = self._fields[entry["valueFrom"]["fieldRef"]["fieldPath"]]
        return env

    def prepare(self, prefix, model=None):
        """Lays out the image and the volumes, and runs the init containers."""
        run = self.host.run
        for folder in ("bin", "share"):
            run("mount", "--bind", prefix / folder, f"/usr/local/{folder}")
        if "initContainers" in self._spec:
            script = f'mkdir /run/volume; cp -rL "$0" {MODEL}; chmod -R a+rX /run/volume'
            run("sh", "-ec", script, model)
        volumes = {volume["name"]: volume for volume in self._spec["volumes"]}
        for mount in self.container["volumeMounts"]:
            path, volume = mount["mountPath"], volumes[mount["name"]]
            if "secret" in volume:
                for item in volume["secret"]["items"]:
                    self.host.write(f"{path}/{item['path']}", TOKENS[item["key"]])
            elif path != "/tmp":
                run("sh", "-ec", 'mkdir -p "$0"; mount -t tmpfs volume "$0"', path)
        # These run as root and see the real /tmp, since Python may be out of other users' reach.
        for container in self._spec.get("initContainers", []):
            env = self._environment(container)
            env["PATH"] += f"{os.pathsep}{Path(sys.executable).parent}"
            run(*container["command"], env=env)

    def add_python(self):
        """Gives it the `ringattn` command, and the right to read that wherever it is installed."""
        self._injected = self._injected | {"PATH": f"{PATH}:{Path(sys.executable).parent}"}
        self._kept = ["dac_read_search"]

    def _as_container(self, command):
        security = self._spec["securityContext"] | self.container["securityContext"]
        user = [f"--reuid={security['runAsUser']}", f"--regid={security['runAsGroup']}"]
        added = security["capabilities"].get("add", [])
        user.append(",+".join(["--bounding-set=-all", *map(str.lower, added), *self._kept]))
        user += [f"--{kind}-caps=+{name}" for kind in ("inh", "ambient") for name in self._kept]
        env = self._environment(self.container)
        words = [_expand(word, env) for word in command]
        return ["setpriv", *user, "--clear-groups", "--no-new-privs", *words], env

    def start(self):
        # The checkout has the `ringattn` command, so it stays in sight even if it lies in /tmp.
        script = """mkdir /run/checkout; mount --bind "$0" /run/checkout
            mount -t tmpfs volume /tmp
            [ -d "$0" ] || { mkdir -p "$0"; mount --bind /run/checkout "$0"; }
            umount /run/checkout; rmdir /run/checkout"""
        self.host.run("sh", "-ec", script, CHECKOUT)
        assert self.container["securityContext"]["readOnlyRootFilesystem"]
        self.host.run("mount", "-o", "remount,bind,ro", "/")
        words, env = self._as_container(self.container["command"] + self.container.get("args", []))
        self.process = self.host.start(self.container["name"], *words, env=env)
        return self.process

    def passes(self, probe):
        if request := self.container[probe].get("httpGet"):
            ports = {port["name"]: port["containerPort"] for port in self.container["ports"]}
            url = f"http://127.0.0.1:{ports[request['port']]}{request['path']}"
            return self.host.get(url) is not None
        words, env = self._as_container(self.container[probe]["exec"]["command"])
        reply = subprocess.run([*self.host.inside(), *words], env=env, capture_output=True)
        return reply.returncode == 0
