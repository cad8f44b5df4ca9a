"""Tokens and certificates that are replaced while a service runs."""

import contextlib
import subprocess
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import ringattn
from harness import background, wait_for
from ringattn._local.daemon import find_program

ROWS = np.ones((8, 1, 4), np.float32)


def issue(folder):
    """Tokens that start with the folder's name, and a certificate that is its own authority."""
    folder.mkdir()
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 "
        "-subj /CN=ringattn -addext subjectAltName=IP:127.0.0.1 -out pem -keyout key"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    for role in ("client", "worker", "metrics"):
        (folder / role).write_text(f"{folder.name}-{role}\n")
    return folder


def point(link, folder):
    """Swaps a link to the files' folder, as the kubelet does."""
    link.with_suffix(".new").symlink_to(folder)
    link.with_suffix(".new").replace(link)


def connect(address, folder, token=None):
    tls = ringattn.Tls(folder / "pem", folder / "pem", folder / "key")
    return ringattn.Client(address, token=token or f"{folder.name}-client", tls=tls)


def admits(address, folder, token=None):
    with contextlib.suppress(ringattn.Error), connect(address, folder, token) as client:
        return client.status(timeout=10).ready
    return False


def scrapes(address, token):
    request = urllib.request.Request(f"http://{address}/metrics")
    request.add_header("Authorization", f"Bearer {token}")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(urllib.error.HTTPError), opener.open(request):
        return True
    return False


def attend(client):
    result = client.attend(dict.fromkeys("qkv", ROWS), timeout=60)
    np.testing.assert_allclose(result.lse, 2 + np.log(8), rtol=1e-6)


def test_the_daemons_follow_their_files_each_in_its_own_time(tmp_path):
    old, new = issue(tmp_path / "old"), issue(tmp_path / "new")
    here, there = tmp_path / "coordinator", tmp_path / "worker"
    point(here, old)
    point(there, old)
    log, worker_log, addresses = tmp_path / "log", tmp_path / "worker.log", tmp_path / "addresses"

    def coordinator(listen):
        flags = ["--ranks=1", "--token-grace=0.1", "--metrics=127.0.0.1:0", f"--listen={listen}"]
        flags += [f"--{role}-token-file={here / role}" for role in ("worker", "metrics")]
        flags += [f"--token-file={here}/client", f"--address-file={addresses}"]
        flags += [f"--tls-cert={here}/pem", f"--tls-key={here}/key", f"--tls-client-ca={here}/pem"]
        return background([find_program("ringattn-coordinator"), *flags], log)

    with contextlib.ExitStack() as stack:
        first = stack.enter_context(coordinator("127.0.0.1:0"))
        wait_for(addresses.exists, "the coordinator")
        address, _, metrics = addresses.read_text().split()
        flags = ["--device=cpu", "--rank=0", f"--coordinator={address}"]
        flags += [f"--token-file={there}/worker", f"--tls-ca={there}/pem"]
        flags += [f"--tls-cert={there}/pem", f"--tls-key={there}/key"]
        worker = stack.enter_context(
            background([find_program("ringattn-worker"), *flags], worker_log)
        )
        wait_for(lambda: admits(address, old), "the rank")

        # Neither a missing file nor a key without its certificate closes the port.
        (old / "client").rename(old / "away")
        wait_for(lambda: "keeping the old tokens" in log.read_text(), "a warning")
        assert admits(address, old)
        (old / "away").rename(old / "client")
        half = issue(tmp_path / "half")
        for name in ("pem", "client", "worker", "metrics"):
            (half / name).write_text((old / name).read_text())
        point(here, half)
        wait_for(lambda: "took new TLS files" in log.read_text(), "the new key")
        assert admits(address, old)

        # The worker has opened no stream for tasks yet, so it dials with the new certificates.
        # Its token is still the one that it joined with.
        (new / "key").write_text((new / "key").read_text(), encoding="utf-16", newline="\r\n")
        for link in (here, there):
            point(link, new)
        wait_for(lambda: admits(address, new), "the new certificate and token")
        wait_for(lambda: not admits(address, new, "old-client"), "the old token to lapse")
        assert not admits(address, old, "new-client")
        assert scrapes(metrics, "new-metrics")
        assert not scrapes(metrics, "old-metrics")
        with connect(address, new) as client:
            attend(client)
        assert " ends: " not in log.read_text()

        # A coordinator that has a newer token than the worker refuses it only until that comes.
        newer = issue(tmp_path / "newer")
        for name in ("pem", "key"):
            (newer / name).write_bytes((new / name).read_bytes())
        point(here, newer)
        first.kill()
        first.wait()
        stack.enter_context(coordinator(address))
        wait_for(lambda: log.read_text().count("refused a worker") > 1, "two refusals")
        point(there, newer)
        wait_for(lambda: admits(address, newer), "the rank's return")
        assert worker.poll() is None


def test_no_call_and_no_context_is_lost(tmp_path, monkeypatch):
    old, new = issue(tmp_path / "old"), issue(tmp_path / "new")
    live = tmp_path / "live"
    point(live, old)
    monkeypatch.setenv("RINGATTN_TOKEN_GRACE", "600")
    files = {"tls_cert": live / "pem", "tls_key": live / "key", "tls_client_ca": live / "pem"}
    with (
        ringattn.LocalService(device="cpu", token_file=live / "client", **files) as service,
        connect(service.address, old) as before,
        ThreadPoolExecutor(1) as pool,
    ):
        context = before.create_context(max_tokens=8, kv_heads=1, head_size=4, dtype="f32")
        context.append(ROWS, ROWS)
        done = threading.Event()

        def call_until_done():
            while not done.is_set():
                attend(before)

        calls = pool.submit(call_until_done)
        try:
            point(live, new)
            wait_for(lambda: admits(service.address, new), "the new files")
        finally:
            done.set()
        calls.result()
        attend(before)
        with service.client() as own:
            attend(own)
        with connect(service.address, new) as after:  # Its certificate has the same names.
            kept = ringattn.Context(after, context.id)
            np.testing.assert_allclose(kept.attend({"q": ROWS}).lse, 2 + np.log(8), rtol=1e-6)
