"""`ringattn doctor --server` on CPUs and on a shared GPU. test_verdicts.py tests its limits."""

import contextlib
import itertools
import json
import os
import signal
import threading

import pytest

from harness import ON_GPU, assert_refused, run, serve

# Whether these pass depends on what else this machine is doing.
TIMED = ("link speed", "rank speed")


@contextlib.contextmanager
def throttled(pid, running=0.005, stopped=0.035):
    """The process runs and is stopped by turns, for so many seconds."""
    done = threading.Event()

    def throttle():
        while not done.wait(running):
            os.kill(pid, signal.SIGSTOP)
            done.wait(stopped)
            os.kill(pid, signal.SIGCONT)

    thread = threading.Thread(target=throttle)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_it_tries_every_link_and_strategy(service):
    reply = service.run("doctor", "--seconds", 0.05, "--json")
    report = json.loads(reply.stdout)
    checks = {check["name"]: check["ok"] for check in report["checks"]}
    assert report["ok"] == all(checks.values()) == (reply.returncode == 0)
    assert checks.keys() >= set(TIMED)
    untimed = {name: ok for name, ok in checks.items() if name not in TIMED}
    names = ["ranks", "distinct GPUs", "links", "ring", "ulysses", "scaling"]
    assert untimed == dict.fromkeys(names, True)

    links = [(link["from"], link["to"], link["transport"]) for link in report["links"]]
    assert links == [(a, b, "gloo") for a, b in itertools.permutations(range(3), 2)]
    assert all(link["gb_per_s"] > 0 for link in report["links"])
    runs = [(run["ranks"], run["strategy"]) for run in report["scaling"]]
    assert runs == [(1, "ring"), (2, "ring"), (3, "ring"), (3, "ulysses")]
    for one in report["scaling"]:
        assert min(one["ms"], one["predicted_ms"]) > 0
        assert 0 < one["error"] < 1e-4
    assert [rank["pid"] for rank in report["status"]["ranks"]] == list(service.pids().values())


def test_it_names_a_rank_that_is_slowed_down(service):
    with throttled(service.pids()[1]):
        reply = service.run("doctor", "--seconds", 0.05)
    [line] = [line for line in reply.stdout.splitlines() if " rank speed " in line]
    assert line.startswith("failed")
    assert "rank 1 on " in line
    assert reply.returncode == 1
    assert "rank speed" in reply.stderr


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=ON_GPU)])
def test_it_names_a_gpu_rank_that_stalls(device, tmp_path):
    with (
        serve(tmp_path, "--device", device, "--ranks", 3) as service,
        throttled(service.pids()[1], running=0.02, stopped=0.05),
    ):
        reply = service.run("doctor", "--seconds", 0.1, "--json")
    checks = {check["name"]: check for check in json.loads(reply.stdout)["checks"]}
    assert "rank 1 on " in checks["rank speed"]["detail"]
    assert reply.returncode == 1
    for name in ("ranks", "distinct GPUs", "links", "ring", "ulysses", "scaling"):
        assert checks[name]["ok"], checks[name]


def test_the_service_limits_the_seconds(service):
    assert_refused(service.run("doctor", "--seconds", 301), "seconds is 301")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--seconds 1", "--seconds cannot be used without --server"),
        ("--server 127.0.0.1:1 --device cpu", "--device cannot be used with --server"),
        ("--server 127.0.0.1:1 --seconds 0", "--seconds is 0"),
    ],
)
def test_flags_that_would_do_nothing_are_refused(flags, cause):
    assert_refused(run("doctor", *flags.split()), cause)
