"""What the deployment tests share. `./dev test --deploy` installs their tools, and runs them."""

import os
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("calls", "clusters", "harness", "hosts", "pods", "slurm")

import harness  # noqa: E402
from calls import TEXT  # noqa: E402
from clusters import Cluster  # noqa: E402
from hosts import Host, check  # noqa: E402


@pytest.fixture(scope="session")
def root(pytestconfig):
    return pytestconfig.rootpath


@pytest.fixture(scope="session")
def build(root):
    return root / "build" / os.environ.get("RINGATTN_PRESET", "default")


@pytest.fixture(scope="session")
def prefix(build, tmp_path_factory):
    """Where `cmake --install` has put everything."""
    folder = tmp_path_factory.mktemp("install") / "prefix"
    check(["cmake", "--install", build, "--prefix", folder], umask=0o022)
    return folder


@pytest.fixture(scope="session")
def environment(prefix):
    """An operator's, with the installed daemons and the `ringattn` command on PATH."""
    path = [prefix / "bin", Path(sys.executable).parent, "/usr/sbin", *os.get_exec_path()]
    own = {name: value for name, value in os.environ.items() if "RINGATTN_" not in name}
    return own | {"PATH": os.pathsep.join(map(str, path)), "RINGATTN_DEVICE": "cpu"}


@pytest.fixture(scope="session")
def tool():
    """Finds a program that ./dev has taken from conda-forge."""

    def find(package, name):
        program = Path(sys.prefix, "tools", package, "bin", name)
        if not program.exists():
            pytest.skip(f"needs {name}, which ./dev test --deploy installs if it finds micromamba")
        return program.resolve().with_name(name)

    return find


@pytest.fixture(scope="session")
def minilm():
    return harness.find_minilm()


@pytest.fixture(scope="session")
def expected(minilm):
    """TEXT's embedding on one rank, which tests/python compares with sentence-transformers'."""
    report = harness.run_json("encode", "--model", minilm, "--device", "cpu", "--text", TEXT)
    return report["embeddings"][0]


@pytest.fixture
def new_host(tmp_path):
    hosts = []

    def make(name):
        hosts.append(Host(name, tmp_path))
        return hosts[-1]

    yield make
    for host in reversed(hosts):
        host.close()


@pytest.fixture
def lay_out(new_host, tool, root, prefix, minilm):
    def lay_out(name, nodes, local_ranks=None, within=root / "deploy/kubernetes"):
        return Cluster(new_host, tool, root, prefix, minilm, within / name, nodes, local_ranks)

    return lay_out
