"""The life of `ringattn serve` and of its daemons."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import ringattn
from harness import (
    COMMAND,
    assert_refused,
    background,
    children_of,
    is_running,
    run,
    serve,
    wait_for,
)
from ringattn._local.daemon import find_program


def worker_among(pids):
    named = (pid for pid in pids if os.readlink(f"/proc/{pid}/exe").endswith("ringattn-worker"))
    return next(named, None)


def test_status_lists_the_live_ranks(service):
    status = service.run_json("status")
    assert status["ready"] is True
    assert [(rank["rank"], rank["device"]) for rank in status["ranks"]] == [
        (n, "cpu") for n in range(3)
    ]
    assert {rank["pid"] for rank in status["ranks"]} < set(children_of(service.process.pid))
    assert "3 of 3" in service.run("status").stdout


def test_status_exits_1_where_no_service_listens():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        reply = run("status", "--server", address)
    assert reply.returncode == 1
    assert f"no service answers at {address}" in reply.stderr


def test_a_malformed_address_is_a_usage_error():
    assert_refused(run("status", "--server", "localhost"), "HOST:PORT")


def test_a_port_in_use_is_reported(service):
    reply = run("serve", "--device", "cpu", "--listen", service.address)
    assert reply.returncode != 0
    assert service.address in reply.stderr.splitlines()[-1]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL], ids=str)
def test_no_daemon_outlives_serve(tmp_path, number):
    with serve(tmp_path, "--ranks", 2) as service:
        daemons = children_of(service.process.pid)
        assert len(daemons) == 3
        service.process.send_signal(number)
        assert service.process.wait(30) == (-number if number == signal.SIGKILL else 0)
        wait_for(lambda: not any(map(is_running, daemons)), "the daemons to end", 10)


def test_a_killed_worker_and_a_killed_coordinator_are_replaced(tmp_path):
    flags = ["--ranks", 2, "--metrics", "127.0.0.1:0"]
    with serve(tmp_path, *flags) as service, ringattn.Client(service.address) as client:
        victim = service.pids()[1]
        os.kill(victim, signal.SIGKILL)
        wait_for(lambda: service.pids().get(1, victim) != victim, "a new rank 1")
        ones = dict.fromkeys("qkv", np.ones((8, 1, 4), np.float32))
        result = client.attend(ones, execution=ringattn.Execution(cp_size=2), timeout=60)
        np.testing.assert_allclose(result.lse, 2 + np.log(8), rtol=1e-6)
        with pytest.raises(ringattn.InvalidInputError, match="model"):
            client.encode("This service has none.")

        workers = service.pids()
        (coordinator,) = set(children_of(service.process.pid)) - set(workers.values())
        os.kill(coordinator, signal.SIGKILL)
        wait_for(
            lambda: re.search(r"(?s)coordinator was ended.*is up: 2 of 2", service.log.read_text()),
            "a new coordinator",
        )
        assert service.pids() == workers
        with ringattn.Client(service.address) as later:
            result = later.attend(ones, execution=ringattn.Execution(cp_size=2), timeout=60)
        np.testing.assert_allclose(result.lse, 2 + np.log(8), rtol=1e-6)
        first, second = re.findall(r"metrics at (\S+)", service.log.read_text())
        assert first == second


def test_without_restarts_a_killed_coordinator_ends_the_service():
    before = set(children_of(os.getpid()))
    with ringattn.LocalService(device="cpu", restart=False) as service, service.client() as client:
        worker = client.status().ranks[0].pid
        (coordinator,) = set(children_of(os.getpid())) - before - {worker}
        os.kill(coordinator, signal.SIGKILL)
        with pytest.raises(ringattn.Error, match="coordinator was ended by signal 9"):
            service.wait()
    assert not is_running(worker)


def test_a_stalled_worker_is_replaced_and_its_attend_is_sent_again(tmp_path, monkeypatch, caplog):
    (tmp_path / "ringattn-worker").symlink_to(find_program("ringattn-worker"))
    impatient = tmp_path / "ringattn-coordinator"
    impatient.write_text(
        f'#!/bin/sh\nexec "{find_program("ringattn-coordinator")}" --heartbeat-timeout 2 "$@"\n'
    )
    impatient.chmod(0o755)
    monkeypatch.setenv("RINGATTN_BIN_DIR", str(tmp_path))
    monkeypatch.setenv("RINGATTN_LOG_JOBS", "1")
    monkeypatch.setattr("ringattn._local.service._ABSENCE_SECONDS", 0.5)
    caplog.set_level("INFO", "ringattn")
    v = np.random.default_rng(0).normal(size=(50_000, 2, 16)).astype(np.float32)
    with ringattn.LocalService(ranks=2, device="cpu") as service, service.client() as client:
        victim = client.status().ranks[1].pid
        os.kill(victim, signal.SIGSTOP)
        result = client.attend(
            dict.fromkeys("qkv", v),
            ringattn.AttentionOptions(window=(0, 0)),
            execution=ringattn.Execution(cp_size=2),
            timeout=120,
        )
        assert not is_running(victim)
    np.testing.assert_allclose(result.out, v, rtol=1e-5)
    assert "Sending the job again" in caplog.text
    assert "rank 1 has stalled" in caplog.text
    assert f"job {result.report.job_id}: Attend took" in caplog.text


@pytest.mark.parametrize("victim", ["command", "worker"])
def test_a_job_that_is_cut_short_leaves_no_file_and_no_daemon(tmp_path, victim):
    source, log = tmp_path / "in.safetensors", tmp_path / "log"
    save_file({name: np.zeros((400_000, 1, 4), np.float32) for name in "qkv"}, source)
    command = [*COMMAND, "attend", source, "-o", tmp_path / "out", "--device", "cpu", "--ranks", 2]
    with background(command, log) as process:
        wait_for(lambda: len(children_of(process.pid)) == 3, "the daemons")
        daemons = children_of(process.pid)
        if victim == "command":
            process.terminate()
        else:
            os.kill(wait_for(lambda: worker_among(daemons), "a worker"), signal.SIGKILL)
        assert process.wait(60) == 1
    assert ("stopped by SIGTERM" if victim == "command" else "ended by signal 9") in log.read_text()
    assert sorted(tmp_path.iterdir()) == [source, log]
    assert not any(map(is_running, daemons))


def test_a_token_guards_the_service_and_none_is_left_behind(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    right, wrong = tmp_path / "right", tmp_path / "wrong"
    right.write_text("made-up-for-this-test\r\n", encoding="utf-16")
    wrong.write_text("another")
    with serve(tmp_path, "--token-file", right) as service:
        assert service.run_json("status", "--token-file", right)["ready"]
        assert_refused(service.run("status", "--token-file", wrong), "refused the token")
        assert_refused(service.run("status"), "needs a token")
        service.process.kill()
    assert not list((tmp_path / "tmp").iterdir())


def test_a_rank_returns_when_its_model_does(minilm, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("ringattn._local.daemon._FIRST_DELAY_SECONDS", 0.05)
    monkeypatch.setattr("ringattn._local.daemon._LONGEST_DELAY_SECONDS", 0.2)
    model = shutil.copytree(minilm, tmp_path / "model")
    with ringattn.LocalService(model=model, device="cpu") as service, service.client() as client:
        before = client.encode([[101, 7592, 102]]).values
        model.rename(tmp_path / "away")
        os.kill(client.status().ranks[0].pid, signal.SIGKILL)

        def delays():
            return re.findall(r"Restarting rank 0 in (\S+) s", caplog.text)

        wait_for(lambda: len(delays()) >= 7, "seven restarts")
        assert delays()[1:7] == ["0.1", *["0.2"] * 5]
        (tmp_path / "away").rename(model)
        wait_for(lambda: client.status().ready, "the rank's return")
        np.testing.assert_array_equal(client.encode([[101, 7592, 102]], timeout=60).values, before)


def test_the_command_starts_without_its_heavy_libraries():
    heavy = {"grpc", "numpy", "tokenizers", "huggingface_hub", "rich"}
    script = "import sys, ringattn._cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", script], text=True).split()
    assert heavy.isdisjoint(loaded)
