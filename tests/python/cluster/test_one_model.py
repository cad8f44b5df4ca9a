"""Workers with different weights never serve together, as through a rolling update."""

import contextlib
import shutil
import urllib.request

import numpy as np
from safetensors.numpy import load_file, save_file

import ringattn
from harness import background, run, wait_for
from ringattn._local.daemon import find_program

TEXTS = ["Keys and values travel round a ring."] * 8


def test_a_rolling_update_serves_one_model_at_a_time(minilm, client, tmp_path):
    new = shutil.copytree(minilm, tmp_path / "new", ignore=shutil.ignore_patterns("model.*"))
    weights = load_file(minilm / "model.safetensors")
    for name in ("weight", "bias"):  # Of the last layer, so that each vector is turned round.
        weights[f"encoder.layer.5.output.LayerNorm.{name}"] *= -1
    save_file(weights, new / "model.safetensors")
    old_rows = client.encode(TEXTS).values

    with contextlib.ExitStack() as stack:
        file = tmp_path / "address"
        flags = ["--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0", "--address-file", file]
        command = [find_program("ringattn-coordinator"), "--ranks", 3, *flags]
        stack.enter_context(background(command, tmp_path / "coordinator.log"))
        wait_for(file.exists, "the coordinator")
        address, _, metrics = file.read_text().splitlines()
        caller = stack.enter_context(ringattn.Client(address))
        workers = {}

        def start(rank, model):
            if rank in workers:
                workers[rank].terminate()
                workers[rank].wait()
            command = [find_program("ringattn-worker"), "--coordinator", address, "--rank", rank]
            command += ["--device", "cpu", "--threads", 1, "--model", model]
            workers[rank] = stack.enter_context(background(command, tmp_path / f"{rank}.log"))

        def check(serving, kept_out, rows):
            def has_settled():
                status = caller.status()
                places = [warning.partition(" (")[0] for warning in status.warnings]
                ranks = [rank.rank for rank in status.ranks]
                return status.ready and ranks == serving and places == kept_out

            wait_for(has_settled, f"ranks {serving}")
            for size in (None, len(serving)):
                result = caller.encode(TEXTS, execution=ringattn.Execution(cp_size=size))
                np.testing.assert_allclose(result.values, rows, atol=1e-5)

        for rank, model in enumerate([new, minilm, minilm]):
            start(rank, model)
        check([1, 2], ["On rank 0"], old_rows)
        printed = run("status", "--server", address).stdout
        assert "kept out, because it has 'new' with the fingerprint" in printed
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert "\nringattn_warnings 1\n" in opener.open(f"http://{metrics}/metrics").read().decode()

        start(1, new)
        check([0, 1], ["On rank 2"], -old_rows)
        assert workers[2].poll() is None
        start(2, new)
        check([0, 1, 2], [], -old_rows)
