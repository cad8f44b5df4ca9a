"""A real SLURM of one node, whose eight GPUs are made up."""

import shutil
import subprocess

import pytest

from harness import wait_for
from hosts import Log

CONFIGURATION = """
ClusterName=test
SlurmctldHost=node(127.0.0.2)
SlurmUser=root
AuthInfo=socket=/run/munge/socket
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
GresTypes=gpu
MailProg=/bin/true
StateSaveLocation=/run/slurm
SlurmdSpoolDir={folder}/spool
NodeName=node NodeAddr=127.0.0.2 CPUs=8 RealMemory=8000 Gres=gpu:8
PartitionName=all Nodes=node Default=YES State=UP
"""


def start_slurm(new_host, environment, folder):
    """Gives the host, and the environment of its commands."""
    if not shutil.which("slurmctld", path=environment["PATH"]):
        pytest.skip("needs SLURM and munge, which ./dev test --deploy installs")
    host = new_host("node")
    # SLURM's address lookups need one besides 127.0.0.1.
    host.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
    host.name_hosts({"node": "127.0.0.2"})
    host.write("/run/slurm/slurm.conf", CONFIGURATION.format(folder=folder))
    host.write("/run/slurm/gres.conf", "Name=gpu File=/run/gpu[0-7]\n")
    env = environment | {"SLURM_CONF": "/run/slurm/slurm.conf"}
    prepare = "mkdir /run/munge; mungekey -k /run/munge/key; for n in $(seq 0 7); do "
    host.run("sh", "-ec", prepare + "ln -s /dev/null /run/gpu$n; done", env=env)
    files = ["--socket=socket", "--key-file=key", "--pid-file=pid", "--seed-file=seed"]
    files = [flag.replace("=", "=/run/munge/") for flag in files]
    host.start("munged", "munged", "--foreground", *files, env=env).expect("Created .* thread")
    host.start("slurmctld", "slurmctld", "-D", env=env)
    host.start("slurmd", "slurmd", "-D", env=env)

    def is_idle():
        command = [*host.inside(), "sinfo", "--noheader", "--format=%t"]
        return subprocess.run(command, env=env, capture_output=True).stdout == b"idle\n"

    wait_for(is_idle, "SLURM's node")
    return host, env


def submit(host, env, prefix, *options):
    """Gives the job's id and its output."""
    script = prefix / "share/ringattn/slurm/serve.sbatch"
    command = ["sbatch", "--parsable", f"--chdir={host.folder}", *options, script]
    job = host.run(*command, env=env).strip()
    return job, Log(host.folder / f"ringattn-{job}.out")
