"""Flags that come from the environment."""

import os
import re
import socket
import subprocess

import pytest

import ringattn
from harness import COMMAND, assert_refused, background, run, run_json, wait_for
from ringattn._local import service
from ringattn._local.daemon import find_program


def run_worker(*flags, **env):
    command = [find_program("ringattn-worker"), *flags]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    ("flags", "env", "cause"),
    [
        ([], {"RINGATTN_LOCAL_RANKS": "many"}, "RINGATTN_LOCAL_RANKS is 'many', but must be an"),
        ([], {"RINGATTN_RANDOM_WEIGHTS": "maybe"}, "RINGATTN_RANDOM_WEIGHTS is 'maybe'"),
        ([], {"RINGATTN_RANDOM_WEIGHTS": "true"}, "--random-weights needs --model"),
        ([], {"RINGATTN_RANDOM_WEIGHTS": "0", "RINGATTN_RANK": ""}, "--coordinator is missing"),
        (["--coordinator=a"], {"RINGATTN_COORDINATOR": "b"}, "--coordinator is 'a'"),
        (["--rank=0"], {"RINGATTN_RANK": "x", "RINGATTN_COORDINATOR": "b"}, "--coordinator is 'b'"),
        (["--coordinator=a", "--coordinator", "b"], {}, "--coordinator is 'b'"),
        (["--dty=f8"], {}, "--dtype is 'f8'"),
        (["--local", "1"], {}, "unknown flag --local"),
        (["--model=", "--random-weights"], {}, "--model is ''"),
        (["--rank", "0", "extra"], {}, "unexpected argument 'extra'"),
        (["--coordinator=a:1", "--rank=0", "--local-rank=010", "--local-ranks=9"], {}, "is 10,"),
    ],
)
def test_a_daemon_reads_it_after_its_command_line(flags, env, cause):
    assert_refused(run_worker("--device=cpu", *flags, **env), cause)


def test_a_ready_file_never_replaces_another(tmp_path):
    (tmp_path / "notes").write_text("kept")
    assert_refused(run_worker(RINGATTN_READY_FILE=str(tmp_path / "notes")), "not an empty file")
    assert (tmp_path / "notes").read_text() == "kept"
    assert_refused(run_worker(f"--ready-file={tmp_path}/no/file"), "cannot be written")


def test_a_flag_that_does_nothing_is_named():
    assert "--dtype, --max-tokens and --model-name do nothing" in run_worker("--dtype=f16").stderr
    command = [find_program("ringattn-coordinator"), "--metrics-token-file=/absent"]
    reply = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert "--metrics-token-file does nothing" in reply.stderr


def test_a_coordinator_takes_only_a_socket_that_nobody_listens_on(tmp_path):
    command = [find_program("ringattn-coordinator"), "--listen=127.0.0.1:0", "--ranks=1"]
    command.append(f"--socket={tmp_path}/s")
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(f"{tmp_path}/s")
        other.listen()
        reply = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert_refused(reply, "--socket", "in use")
    with background(command, tmp_path / "log"):
        wait_for(lambda: "listening on" in (tmp_path / "log").read_text(), "the coordinator")


def test_a_local_service_waits_as_long_as_its_coordinator_drains(monkeypatch):
    monkeypatch.setenv("RINGATTN_DRAIN_TIMEOUT", "120")
    waits, stop_all = [], service.stop_all
    monkeypatch.setattr(
        service, "stop_all", lambda *given: waits.append(given[1]) or stop_all(*given)
    )
    ringattn.LocalService(device="cpu").stop()
    assert waits[0] > 120


def test_serve_reads_it_and_passes_on_the_rest(tmp_path):
    env = {"RANKS": "2", "DEVICE": "cpu", "LISTEN": "127.0.0.1:0", "MEMORY_BUDGET": "12345678"}
    env |= {"MEMORY_BUGDET": "1", "SOCKET": "withheld", "EMPTY": ""}
    log = tmp_path / "log"
    with background([*COMMAND, "serve"], log, **{f"RINGATTN_{k}": v for k, v in env.items()}):
        match = wait_for(lambda: re.search(r"serving on (\S+)\n", log.read_text()), "the service")
        with ringattn.Client(match[1]) as client:
            assert [rank.memory_budget_bytes for rank in client.status().ranks] == [12345678] * 2
    unread = re.findall(r"warning: RINGATTN_(\w+) is set, but nothing reads it", log.read_text())
    assert {*unread} & {*env} == {"MEMORY_BUGDET", "SOCKET"}


def test_a_job_on_its_own_ranks_ignores_a_services_settings(minilm):
    env = {"RINGATTN_TOKEN_FILE": "/absent", "RINGATTN_MAX_TOKENS": "1", "RINGATTN_RANKS": "5"}
    report = run_json("encode", "--model", minilm, "--device", "cpu", "--text", "Hi.", **env)
    assert len(report["embeddings"][0]) == 384


def test_fetch_prints_a_folder(minilm):
    assert run("fetch", minilm).stdout == f"{minilm}\n"
    assert_refused(run("fetch", "/no/such/folder"), "does not exist")
