"""`--kernel cudnn`, from the command to the report."""

import os

import numpy as np
import pytest

import ringattn
from harness import ON_GPU
from ringattn._local.daemon import _environment


def test_a_local_worker_is_shown_the_cudnn_that_pip_installed(tmp_path, monkeypatch):
    folder = tmp_path / "nvidia/cudnn/lib"
    folder.mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("LD_LIBRARY_PATH", "/own")
    assert _environment()["LD_LIBRARY_PATH"] == f"/own:{folder}"
    monkeypatch.delenv("LD_LIBRARY_PATH")
    assert _environment()["LD_LIBRARY_PATH"] == os.fspath(folder)


def attend(client, kernel, **options):
    q, k, v = np.random.default_rng(0).standard_normal((3, 700, 2, 64)).astype(np.float16)
    execution = ringattn.Execution(kernel=kernel, cp_size=2, strategy="ring")
    return client.attend(
        {"q": q, "k": k, "v": v}, ringattn.AttentionOptions(**options), execution=execution
    )


def test_a_cpu_says_that_it_ran_its_own_kernel(client):
    report = attend(client, "cudnn").report
    assert report.kernel == "cpu"
    assert any("cudnn does not take this job" in note for note in report.notes)


@pytest.fixture(scope="module")
def gpus():
    with ringattn.LocalService(device="cuda", ranks=2) as service, service.client() as client:
        if "cudnn" not in client.status().ranks[0].kernels:
            pytest.skip("needs cuDNN 9.19 or later")
        yield client


class TestOnAGpu:
    pytestmark = ON_GPU

    @pytest.mark.parametrize(
        ("options", "kernel"),
        [
            ({"causal": True}, "cudnn"),
            ({"window": (9, 9)}, "portable"),
            ({"softcap": 5}, "portable"),
        ],
    )
    def test_the_report_names_the_kernel_that_ran(self, gpus, options, kernel):
        result = attend(gpus, "cudnn", **options)
        assert result.report.kernel == kernel
        assert not any("some ranks" in note for note in result.report.notes)
        np.testing.assert_allclose(result.out, attend(gpus, "unfused", **options).out, atol=3e-3)
