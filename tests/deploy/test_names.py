"""Every flag, variable and metric that a deploy file names is one that the daemons have."""

import re

import pytest

from harness import run
from hosts import check
from ringattn._local.daemon import find_program

DAEMONS = ["ringattn-coordinator", "ringattn-worker"]
# Read by the launchers, `ringattn fetch`, the bundle's command and the build.
OTHER_VARIABLES = {
    "NODE",
    "FIRST_NODE",
    "ENV_FILE",
    "REVISION",
    "BIN_DIR",
    "PYTHON",
    "CLIENT_ONLY",
    "WITH_CUDA",
}


@pytest.fixture(scope="module")
def flags():
    helps = {name: check([find_program(name), "--help"]) for name in DAEMONS}
    helps["gateway"] = run("gateway", "--help").stdout
    return {
        name: set(re.findall(r"^  (?:-h, ?)?--([\w-]+)", text, re.M))
        for name, text in helps.items()
    }


def unknown_names(text, flags):
    unknown = set()
    for daemon in DAEMONS:
        # A command line, or the rest of a manifest's container.
        pattern = rf"command:[\s\[-]*{daemon}\b(?s:.*?)(?=\n---|\Z)|{daemon}\b.*"
        for use in re.findall(pattern, text.replace("\\\n", " ")):
            unknown |= set(re.findall(r"--(\w[\w-]*)", use)) - flags[daemon]
    known = {flag.upper().replace("-", "_") for names in flags.values() for flag in names}
    return unknown | set(re.findall(r"RINGATTN_(\w+)", text)) - known - OTHER_VARIABLES


def test_flags_and_variables(root, flags):
    files = [file for file in (root / "deploy").rglob("*") if file.is_file()]
    files += [root / "Dockerfile", root / "docs/operations.md", *root.glob("docs/deploy*.md")]
    faults = {file: names for file in files if (names := unknown_names(file.read_text(), flags))}
    assert not faults


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("ringattn-worker --rank 1 \\\n --listen x", "listen"),
        ("command: [ringattn-coordinator]\nargs:\n  - --rank=1\n", "rank"),
        ("- {name: RINGATTN_GPUS, value: 8}", "GPUS"),
    ],
)
def test_a_wrong_name_is_found(flags, text, fault):
    assert unknown_names(text, flags) == {fault}


def test_alerts_use_real_metrics(root):
    used = set(re.findall(r"ringattn_\w+", (root / "deploy/prometheus/alerts.yaml").read_text()))
    assert used
    assert used <= set(
        re.findall(r'"(ringattn_\w+)"', (root / "coordinator/server/metrics.cc").read_text())
    )
