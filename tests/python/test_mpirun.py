"""The daemons under mpirun, called by a client that knows nothing but their address."""

import contextlib
import shutil

import numpy as np
import pytest

import ringattn
from harness import ON_GPU, background, run_json, wait_for
from ringattn._local.daemon import find_program

TEXTS = [
    "Each rank keeps its queries, and keys and values travel round a ring.",
    "Hi.",
    "Ünïcode, CAPITALS and 数字 all pass through the service's own tokenizer.",
    " ".join(f"On day {day} the ship sailed {17 * day} miles to the west." for day in range(15)),
]


@pytest.fixture(scope="module")
def expected(minilm):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(minilm), device="cpu").float().encode(TEXTS)


@pytest.mark.parametrize(
    ("device", "ranks", "dtype", "transport", "kernel", "cosine"),
    [
        pytest.param("cpu", 3, "f32", "gloo", "cpu", 0.99999, id="cpu"),
        pytest.param("cuda", 8, "f16", "nccl", "hopper", 0.999, id="gpu", marks=ON_GPU),
    ],
)
def test_encode(minilm, expected, tmp_path, device, ranks, dtype, transport, kernel, cosine):
    model = shutil.copytree(minilm, tmp_path / "model")
    address_file, log = tmp_path / "address", tmp_path / "mpirun.log"
    command = [
        *("mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
        *("-n", 1, find_program("ringattn-coordinator")),
        *("--listen", "127.0.0.1:0", "--address-file", address_file),
        *(":", "-n", ranks, find_program("ringattn-worker")),
        *("--model", model, "--device", device, "--dtype", dtype, "--transport", transport),
    ]
    loopback = {"OMPI_MCA_oob_tcp_if_include": "lo", "OMPI_MCA_btl_tcp_if_include": "lo"}
    with background(command, log, **loopback) as mpirun:

        def is_ready():
            assert mpirun.poll() is None, log.read_text()
            if not address_file.exists():
                return False
            # If the job is ending, the next try says why.
            with (
                contextlib.suppress(ringattn.UnavailableError),
                ringattn.Client(address_file.read_text().split()[0]) as client,
            ):
                return client.status().ready
            return False

        wait_for(is_ready, f"the ranks, whose log is {log}", 240)
        shutil.rmtree(model)
        report = run_json(
            "encode",
            *("--server", address_file.read_text().split()[0], "--cp-size", ranks),
            *("--strategy", "ring"),
            *(f"--text={text}" for text in TEXTS),
            HF_HOME=tmp_path / "empty",
            HF_HUB_OFFLINE=1,
        )

    assert (report["cp_size"], report["transport"], report["kernel"]) == (ranks, transport, kernel)
    actual = np.array(report["embeddings"])
    np.testing.assert_allclose(np.linalg.norm(actual, axis=1), 1, atol=1e-3)
    norms = np.linalg.norm(actual, axis=1) * np.linalg.norm(expected, axis=1)
    cosines = (actual * expected).sum(axis=1) / norms
    print(f"lowest cosine on {ranks} {device} ranks in {dtype}: {cosines.min():.7f}")
    assert cosines.min() >= cosine
