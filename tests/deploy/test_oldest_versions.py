"""The oldest versions that docs/pytorch.md claims. tests/python runs on the newest."""

import os
import subprocess
import sys

import pytest

SLOW = [pytest.mark.slow, pytest.mark.timeout(3600)]


@pytest.mark.parametrize(
    ("install", "tests"),
    [
        # Its attention registry is private, and so the likeliest to differ.
        ("--no-deps diffusers==0.37.0", "test_diffusers.py -k three_ranks"),
        pytest.param("transformers==5.17.0", "test_transformers.py", marks=SLOW),
        pytest.param("torch==2.6.0", "test_operator.py test_group.py", marks=SLOW),
    ],
    ids=["diffusers", "transformers", "torch"],
)
def test_the_oldest_version(install, tests, root, tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", tmp_path]
    subprocess.run([*pip, *install.split()], check=True)
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "not gpu", *tests.split()],
        cwd=root / "tests/python/pytorch",
        env=os.environ | {"PYTHONPATH": path},
        check=True,
    )
