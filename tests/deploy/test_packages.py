"""The packages, installed and used outside the checkout."""

import importlib.util
import json
import os
import re
import shutil
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import ringattn
from calls import TEXT, assert_embeds
from harness import MINILM, serve
from hosts import check

pytestmark = pytest.mark.timeout(3600)  # A cold ccache means a whole build.


@pytest.fixture(scope="module")
def repository(root, tmp_path_factory):
    """The working tree, committed."""
    folder = tmp_path_factory.mktemp("repository")
    listed = check(
        ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=root
    )
    for name in listed.split("\0"):
        if (root / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(root / name, folder / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "The working tree"]):
        check([*git, *step], cwd=folder)
    return folder


@pytest.fixture
def compiling(build, tmp_path):
    """An environment that gives a package the preset's flags, so that ccache has its objects."""
    cache = dict(re.findall(r"^(\w+):\w+=(.*)", (build / "CMakeCache.txt").read_text(), re.M))
    names = ["RINGATTN_WERROR", "RINGATTN_WITH_CUDA", "CMAKE_CXX_COMPILER"]
    statistics = tmp_path / "ccache.log"
    yield {
        "CMAKE_ARGS": " ".join(f"-D{name}={cache[name]}" for name in names),
        "CUDAARCHS": cache.get("CMAKE_CUDA_ARCHITECTURES", "") if build.name == "release" else "",
        "CCACHE_STATSLOG": str(statistics),
    }
    if statistics.exists():
        counts = Counter(statistics.read_text().split())
        hits = counts["direct_cache_hit"] + counts["preprocessed_cache_hit"]
        print(f"ccache: {hits} hits, {counts['cache_miss']} misses")


class Venv:
    def __init__(self, folder):
        self.bin = folder / "venv/bin"
        self.env = {name: value for name, value in os.environ.items() if "RINGATTN_" not in name}
        self.env.pop("PYTHONPATH", None)
        self.env["PIP_COMPILE"] = "0"  # For the builds' own environments too.
        self.env["PATH"] = os.pathsep.join(
            path for path in os.get_exec_path() if not shutil.which("ringattn-worker", path=path)
        )
        self._folder = folder
        check([sys.executable, "-m", "venv", self.bin.parent])

    def run(self, program, *arguments, **env):
        return check([self.bin / program, *arguments], env=self.env | env, cwd=self._folder)

    def install(self, what, **env):
        self.run("pip", "install", what, **env)
        assert self.run("ringattn", "--version") == f"ringattn {ringattn.__version__}\n"

    def encode(self, *flags):
        return json.loads(self.run("ringattn", "encode", *flags, "--text", TEXT, "--json"))


MAIN_JOB = ["--model", MINILM, "--ranks", 4, "--cp-size", 4, "--device", "cpu"]


def test_wheel(repository, compiling, expected, tmp_path):
    venv = Venv(tmp_path)
    source = shutil.copytree(repository, tmp_path / "source")
    venv.run("pip", "wheel", "--no-deps", source, **compiling)
    shutil.rmtree(source)
    [wheel] = tmp_path.glob(f"ringattn-{ringattn.__version__}-py3-none-linux_*.whl")
    venv.install(wheel)
    assert_embeds(venv.encode(*MAIN_JOB), expected, 4)

    for daemon in ("ringattn-coordinator", "ringattn-worker"):
        assert venv.run(daemon, "--version") == f"{ringattn.__version__}\n"
        for line in re.findall(
            r".*lib(?:grpc|absl|protobuf|gloo).*", check(["ldd", venv.bin / daemon])
        ):
            assert f"=> {venv.bin.parent}/" in line
    assert not list(venv.bin.parent.glob("lib/ringattn/libibverbs*"))
    for script in ("ringattn-launch", "ringattn-node", "ringattn-rank"):
        assert "Usage" in venv.run(script, "--help")
    assert os.access(venv.bin.parent / "share/ringattn/mpirun/serve", os.X_OK)

    # PyTorch takes minutes to install, so it is borrowed. The wheel's own folder comes first.
    [packages] = venv.bin.parent.glob("lib/python*/site-packages")
    borrowed = Path(importlib.util.find_spec("torch").origin).parents[1]
    (packages / "borrowed.pth").write_text(f"{borrowed}\n")
    example = shutil.copy(repository / "examples/torch_attention.py", tmp_path)
    torchrun = ["-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", 2]
    output = venv.run("python", *torchrun, example, GLOO_SOCKET_IFNAME="lo")
    assert output.count("is right") == 2


def test_cudaarchs_picks_the_gpus(root, tmp_path):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    configure = ["cmake", "-GNinja", "-S", root, "-B", tmp_path, "-DRINGATTN_BUILD_TESTS=OFF"]
    check(configure, env=os.environ | {"CUDAARCHS": "100-real;120-virtual"})
    commands = json.loads((tmp_path / "compile_commands.json").read_text())
    by_file = {Path(one["file"]): one["command"] for one in commands}
    cuda = [command for file, command in by_file.items() if file.suffix == ".cu"]
    targets = {tuple(re.findall(r",code=\[?(\w+)", command)) for command in cuda}
    assert targets == {("sm_100", "compute_120"), ("sm_90a",)}  # The second is the hopper kernel's.
    assert "-DRINGATTN_CUDA_CAPABILITIES=100,0 " in by_file[root / "kernels/cuda/device.cc"]
    assert "-DRINGATTN_PTX=0,120 " in by_file[root / "kernels/embedded_ptx.cc"]


def test_git_url(repository, compiling, expected, tmp_path):
    venv = Venv(tmp_path)
    venv.install(f"git+file://{repository}", **compiling)
    assert_embeds(venv.encode(*MAIN_JOB), expected, 4)


@pytest.fixture(scope="module")
def service(minilm, prefix, tmp_path_factory):
    """On the daemons of `cmake --install`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RINGATTN_BIN_DIR", str(prefix / "bin"))
        with serve(tmp_path_factory.mktemp("service"), "--model", minilm) as running:
            yield running


def test_client_only(repository, service, expected, tmp_path):
    venv = Venv(tmp_path)
    # No compiler, CMake, protoc or CUDA is within reach.
    tools = tmp_path / "tools"
    tools.mkdir()
    for name in ("git", "sh", "uname"):
        (tools / name).symlink_to(shutil.which(name))
    venv.install(f"git+file://{repository}", RINGATTN_CLIENT_ONLY="1", PATH=str(tools))
    assert [file.name for file in venv.bin.glob("ringattn*")] == ["ringattn"]
    assert_embeds(venv.encode("--server", service.address), expected, 1)


def test_a_cmake_project_uses_the_installed_libraries(root, prefix, service, tmp_path):
    source, build = shutil.copytree(root / "examples", tmp_path / "source"), tmp_path / "build"
    check(
        [
            "cmake",
            "-GNinja",
            "-S",
            source,
            "-B",
            build,
            f"-DCMAKE_PREFIX_PATH={prefix}",
            "-DWITH_CLIENT=ON",
        ]
    )
    check(["ninja", "-C", build, "example_mpi_cpu", "example_client"])
    assert (prefix / "include/ringattn/v1/ringattn.proto").is_file()

    loopback = ["--mca", "oob_tcp_if_include", "lo", "--mca", "btl_tcp_if_include", "lo"]
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", *loopback]
    check([*mpirun, "-n", 2, build / "example_mpi_cpu"])  # It checks its own result.
    values = np.array(check([build / "example_client", service.address]).split(), dtype=float)
    hello = service.run_json("encode", "--text", "hello")["embeddings"][0]
    np.testing.assert_allclose(values, hello, atol=1e-5)


def test_a_cmake_project_that_names_a_release_finds_this_one(root, prefix, tmp_path):
    releases = [record.parent.name for record in root.glob("tests/release/*/cpp.txt")]
    assert releases
    finds = [f"find_package(ringattn {release} CONFIG REQUIRED)" for release in releases]
    lines = ["cmake_minimum_required(VERSION 3.25)", "project(user CXX)", *finds]
    (tmp_path / "CMakeLists.txt").write_text("\n".join(lines))
    check(["cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}"])
