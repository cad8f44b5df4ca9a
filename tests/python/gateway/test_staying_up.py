"""The gateway through lost processes, a lost service, a new model and new credentials."""

import contextlib
import http.client
import json
import os
import shutil
import signal
import socket
import ssl
import subprocess
import tempfile

import grpc
import pytest
import standin
from front import gateway, read
from standin import WORDS, vector

from harness import assert_refused, is_running, run, serve, wait_for
from ringattn._local.scratch import scratch_folder
from ringattn.v1 import tei_pb2 as tei


@pytest.fixture
def backend():
    with standin.running() as one:
        yield one


def embed_by_grpc(channel, token=None):
    method = channel.unary_unary("/tei.v1.Embed/Embed", None, tei.EmbedResponse.FromString)
    request = tei.EmbedRequest(inputs="b", normalize=False).SerializeToString()
    metadata = [("authorization", f"Bearer {token}")] if token else []
    return list(method(request, metadata=metadata, timeout=120).embeddings)


def test_a_killed_process_costs_only_its_own_requests_and_comes_back(backend, tmp_path):
    scratch = tmp_path / "tmp"
    scratch.mkdir()
    with gateway(tmp_path, backend.address, "--processes", 2, TMPDIR=str(scratch)) as front:
        victim, other = front.pids()
        with contextlib.ExitStack() as stack:
            connections = []
            with backend.holding():
                for paused in other, victim:  # So that each process takes one request.
                    os.kill(paused, signal.SIGSTOP)
                    connections.append(stack.enter_context(front.connect()))
                    connections[-1].request("POST", "/v1/embeddings", json.dumps({"input": "b"}))
                    wait_for(lambda: len(backend.calls) == len(connections), "the call")
                    os.kill(paused, signal.SIGCONT)
                os.kill(victim, signal.SIGKILL)
                with pytest.raises(ConnectionError):
                    read(connections[0])
            assert read(connections[1]).status == 200
        assert [vector(front, "c") for _ in range(10)] == [[3, 1, 1]] * 10
        wait_for(lambda: front.metric("process_starts_total") == 3, "the new process")
        wait_for(lambda: front.metric("ready_processes") == 2, "its first answer")
        assert front.metric('requests_total{route="/v1/embeddings",status="200"}') == 11

        pids = front.pids()
        for pid in pids:  # With none alive, a connection waits for the next.
            os.kill(pid, signal.SIGKILL)
        wait_for(lambda: not any(map(is_running, pids)), "their end")
        assert vector(front, "c") == [3, 1, 1]
        with grpc.insecure_channel(front.grpc) as channel:
            grpc.channel_ready_future(channel).result(120)
            assert embed_by_grpc(channel) == [2, 1, 1]

        pids = front.pids()
        front.process.kill()
        wait_for(lambda: not any(map(is_running, pids)), "the orphans' end")
    assert not list(scratch.iterdir())


def test_a_folder_goes_once_its_owner_has_been_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "ringattn-other").mkdir()
    with scratch_folder() as live:
        shutil.copytree(live, tmp_path / "ringattn-left")  # Nobody holds the copy's lock.
        with scratch_folder() as new:
            assert set(tmp_path.iterdir()) == {tmp_path / "ringattn-other", live, new}
    assert [path.name for path in tmp_path.iterdir()] == ["ringattn-other"]


def test_it_follows_the_service_and_then_drains(backend, tmp_path):
    backend.stop()
    with gateway(tmp_path, backend.address) as front, contextlib.ExitStack() as stack:
        status, body, headers = front.call("/embed", {"inputs": "a"})
        assert (status, body["error_type"], headers["Retry-After"]) == (503, "Unhealthy", "1")
        assert front.call("/health").status == 503
        backend.start()
        wait_for(lambda: front.call("/health").status == 200, "the service")
        assert vector(front, "a") == [1, 1, 1]

        # The model changes while a call waits, and its new tokenizer gives "a" another id.
        # Not all of its ranks have joined yet.
        connection = stack.enter_context(front.connect())
        with backend.holding():
            connection.request("POST", "/v1/embeddings", json.dumps({"input": "a"}))
            wait_for(lambda: backend.calls, "the call")
            backend.words, backend.model = [WORDS[0], "c", "b", "a", *WORDS[4:]], 2
            backend.ready = False
        assert read(connection).body["data"][0]["embedding"] == [3, 1, 2]

        backend.ready, backend.model = True, None
        status, body, _ = front.call("/embed", {"inputs": "a"})
        assert (status, "start it with --model" in body["error"]) == (503, True)
        backend.model = 2
        wait_for(lambda: front.call("/health").status == 200, "the model")

        with backend.holding():
            connection.request("POST", "/v1/embeddings", json.dumps({"input": "b"}))
            wait_for(lambda: backend.calls, "the call")
            backend.stop()
            backend.start()
            wait_for(lambda: len(backend.calls) == 2, "the same call again")
            front.process.terminate()

            def refuses():
                with socket.socket() as probe:
                    return probe.connect_ex((connection.host, connection.port))

            wait_for(refuses, "the port to close")
        status, body, headers = read(connection)
        assert (body["data"][0]["embedding"], headers["Connection"]) == ([2, 1, 2], "close")
        assert front.process.wait(60) == 0


def make_certificate(folder):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 "
        "-subj /CN=gateway -addext subjectAltName=IP:127.0.0.1 -out cert.pem -keyout key.pem"
    )
    folder.mkdir()
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


def test_replaced_tokens_and_certificates_are_taken_with_no_call_dropped(backend, tmp_path):
    old, new = (make_certificate(tmp_path / name) for name in ("old", "new"))
    for folder in old, new:
        (folder / "token").write_text(f"{folder.name}\r\n")
    live, backend.token = tmp_path / "live", "old"

    def switch(folder):  # As Kubernetes does.
        (tmp_path / "next").symlink_to(folder)
        (tmp_path / "next").replace(live)

    switch(old)
    flags = ["--token-file", live / "token", "--token-grace", 2]
    flags += ["--tls-cert", live / "cert.pem", "--tls-key", live / "key.pem"]
    with gateway(tmp_path, backend.address, *flags) as front, contextlib.ExitStack() as stack:

        def connect(folder):
            tls = ssl.create_default_context(cafile=folder / "cert.pem")
            connection = http.client.HTTPSConnection(front.address, context=tls, timeout=120)
            return stack.enter_context(contextlib.closing(connection))

        def channel(folder):
            trust = grpc.ssl_channel_credentials((folder / "cert.pem").read_bytes())
            return stack.enter_context(grpc.secure_channel(front.grpc, trust))

        def status(connection, token, path="/embed"):
            method, body = ("POST", '{"inputs": "a"}') if path == "/embed" else ("GET", None)
            connection.request(method, path, body, {"Authorization": f"Bearer {token}"})
            return read(connection).status

        kept, kept_channel = connect(old), channel(old)
        paths = ["/embed", "/info", "/metrics", "/openapi.json", "/health"]
        assert [status(kept, "wrong", path) for path in paths] == [401, 401, 401, 401, 200]
        assert [status(kept, "old", path) for path in paths] == [200] * 5
        assert embed_by_grpc(kept_channel, "old") == [2, 1, 1]
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            embed_by_grpc(kept_channel)

        switch(new)  # The service still has the old token.
        assert status(kept, "new") == 200
        backend.token = "new"
        assert embed_by_grpc(kept_channel, "new") == [2, 1, 1]
        wait_for(lambda: status(kept, "old") == 401, "the old token to lapse")
        assert status(connect(new), "new") == 200
        assert embed_by_grpc(channel(new), "new") == [2, 1, 1]

        shutil.copy(old / "key.pem", new)
        (new / "token").write_text("")
        wait_for(lambda: front.log.read_text().count("keeps what it read") >= 2, "the warnings")
        assert (status(connect(new), "new"), status(kept, "")) == (200, 401)


def test_it_calls_a_service_with_credentials_of_its_own(minilm, keys, tmp_path):
    flags = ["--model", minilm, "--token-file", keys / "token", "--tls-cert", keys / "server.pem"]
    flags += ["--tls-key", keys / "server.key", "--tls-client-ca", keys / "client.pem"]
    with serve(tmp_path, *flags) as service:
        flags = ["--server-token-file", keys / "token", "--tls-ca", keys / "server.pem"]
        flags += ["--server-tls-cert", keys / "client.pem", "--server-tls-key", keys / "client.key"]
        flags += ["--metrics-token-file", keys / "scraper"]
        with gateway(tmp_path, service.address.replace("127.0.0.1", "localhost"), *flags) as front:
            assert len(vector(front, "a")) == 384
            assert front.call("/metrics").status == 401
            assert front.call("/metrics", Authorization="Bearer scraper").status == 200


def test_bad_flags_are_named(keys, tmp_path):
    def refused(*flags, cause):
        assert_refused(run("gateway", "--http", "127.0.0.1:0", *flags), cause)

    refused("--server", "nowhere", cause="is not HOST:PORT")
    refused("--tei-grpc", "0.0.0.0:0", cause="--tei-grpc is 0.0.0.0:0, which is open")
    refused("--tls-cert", keys / "server.pem", "--tls-key", keys / "client.key", cause="client.key")
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        refused("--tei-grpc", f"127.0.0.1:{taken.getsockname()[1]}", cause="in use")
    assert_refused(run("serve", "--auto-truncate"), "need --http or --tei-grpc")
    assert_refused(run("gateway", "--tei-grpc", "127.0.0.1:0", "--auto-truncate"), "needs --http")
    assert_refused(run("serve", "--model-name", "a"), "--model-name describes a model")
