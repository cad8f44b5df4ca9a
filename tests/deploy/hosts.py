"""Test hosts: namespaces with their own network, name, mounts and processes."""

import contextlib
import functools
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness import children_of, wait_for

NAMESPACES = ["--net", "--mount", "--uts", "--pid"]
UNSHARE = ["unshare", *NAMESPACES, "--fork", "--mount-proc"]


@functools.cache
def _obstacle():
    if os.geteuid() != 0:
        return "test hosts need root"
    if missing := [name for name in ("ip", "unshare", "nsenter") if not shutil.which(name)]:
        return f"test hosts need {', '.join(missing)}"
    command = [*UNSHARE, "sh", "-ec", "ip link add type veth; ip link add type bridge"]
    reply = subprocess.run(command, capture_output=True, text=True)
    return reply.returncode and f"cannot make network namespaces: {reply.stderr.strip()}"


def check(command, **options):
    """Runs a command that must succeed, and gives its output."""
    words = list(map(str, command))
    reply = subprocess.run(words, capture_output=True, text=True, timeout=3000, **options)
    assert reply.returncode == 0, f"{words}\n{reply.stdout[-4000:]}\n{reply.stderr[-4000:]}"
    return reply.stdout


class Log:
    def __init__(self, path: Path):
        self.path = path
        self._read = 0

    def text(self):
        return self.path.read_text(errors="replace") if self.path.exists() else ""

    def has_ended(self):
        return False

    def expect(self, pattern, seconds=120):
        """Waits for a match that comes after the last one."""

        def search():
            ended = self.has_ended()
            match = re.compile(pattern).search(self.text(), self._read)
            assert match or not ended, f"{self.path.name} ended without {pattern!r}"
            return match

        match = wait_for(search, repr(pattern), seconds)
        self._read = match.end()
        return match


class Process(Log):
    def __init__(self, command, path, **options):
        super().__init__(path)
        with path.open("w") as file:
            self._entry = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                **options,
            )

    def has_ended(self):
        return self._entry.poll() is not None

    def terminate(self):
        os.kill(children_of(self._entry.pid)[0], signal.SIGTERM)  # nsenter passes on no signal.

    def interrupt(self):
        """Ctrl-C, for a command that was started under setsid."""
        os.killpg(children_of(self._entry.pid)[0], signal.SIGINT)

    def wait(self):
        return self._entry.wait(90)


class Host:
    """Its first process waits on a pipe, and the kernel ends all the others when that one ends."""

    def __init__(self, name, folder):
        if obstacle := _obstacle():
            pytest.skip(obstacle)
        self.name = name
        self.folder = folder
        self.processes = []
        self._holder = subprocess.Popen(
            [*UNSHARE, "bash", "-c", "echo; read -r"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._holder.stdout.readline()
        [self.pid] = children_of(self._holder.pid)
        self.run("sh", "-ec", f"hostname {name}; ip link set lo up; mount -t tmpfs run /run")
        self.write("/etc/resolv.conf", "")

    def network(self):
        """The prefix of a command that runs on this host's network, and is otherwise outside."""
        return ["nsenter", f"--target={self.pid}", "--net"]

    def inside(self):
        return ["nsenter", f"--target={self.pid}", *NAMESPACES]

    def run(self, *command, **options):
        return check([*self.inside(), *command], **options)

    def start(self, label, *command, **options):
        log = self.folder / f"{self.name}-{label}.log"
        self.processes.append(Process([*self.inside(), *command], log, **options))
        return self.processes[-1]

    def write(self, path, text):
        """Makes a file in one of this host's own folders, or hides the real host's behind one."""
        script = """umask 022
            case $0 in
              /run/*) mkdir -p "${0%/*}"; cat >"$0" ;;
              *) cat >"/run/${0##*/}"; [ ! -e "$0" ] || mount --bind "/run/${0##*/}" "$0" ;;
            esac"""
        self.run("sh", "-ec", script, path, input=text)

    def name_hosts(self, addresses):
        lines = [f"{address} {name}\n" for name, address in addresses.items()]
        self.write("/etc/hosts", "".join(["127.0.0.1 localhost\n", *lines]))

    def pid_of(self, command):
        """Of this host's oldest process whose command line has that text, after a slash or none."""
        script = 'for p in /proc/[0-9]*; do echo "${p#/proc/}" `tr "\\0" " " <$p/cmdline`; done'
        lines = self.run("sh", "-c", script).splitlines()
        return min(int(line.split()[0]) for line in lines if re.search(rf"[ /]{command} ", line))

    def get(self, url):
        """The text at an address on this host's network, or None if it is refused."""
        fetch = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).read().decode())"
        command = [*self.network(), sys.executable, "-c", fetch, url]
        reply = subprocess.run(command, capture_output=True, text=True, env={}, timeout=60)
        return None if reply.returncode else reply.stdout

    def kill(self, pid, name="KILL"):
        self.run("sh", "-c", f"kill -{name} {pid}")

    def close(self):
        self._holder.communicate(timeout=60)
        for process in self.processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait()
            print(f"--- {process.path.name}\n{process.text()[-6000:]}")


class Switch:
    """A bridge on a host of its own. The hosts on it know each other by name."""

    def __init__(self, own, hosts):
        self._own = own
        self._ports = {host: f"port{index}" for index, host in enumerate(hosts)}
        self.addresses = {host.name: f"10.77.0.{index + 1}" for index, host in enumerate(hosts)}
        own.run("ip", "link", "add", "switch", "up", "type", "bridge")
        for host, port in self._ports.items():
            cable = ["type", "veth", "peer", "name", "eth0", "netns", host.pid]
            check([*own.network(), "ip", "link", "add", port, "up", "master", "switch", *cable])
            host.run("ip", "address", "add", f"{self.addresses[host.name]}/24", "dev", "eth0")
            host.run("ip", "link", "set", "eth0", "up")
            host.name_hosts(self.addresses)

    def set_link(self, host, state):
        self._own.run("ip", "link", "set", self._ports[host], state)
