"""Tokens, TLS and metrics, through `ringattn serve`, the other commands and the SDK."""

import os
import re
import signal
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

import grpc
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ringattn
from harness import assert_refused, run, serve, wait_for
from ringattn._local.daemon import find_program
from ringattn.v1 import ringattn_pb2 as pb

ONES = dict.fromkeys("qkv", np.ones((8, 1, 4), np.float32))


def identity(keys, name):
    return ["--tls-cert", keys / f"{name}.pem", "--tls-key", keys / f"{name}.key"]


def by_name(address):
    """The certificate names no address that the service's own workers could dial."""
    return address.replace("127.0.0.1", "localhost")


def scrape(address, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    request = urllib.request.Request(f"http://{address}/metrics", headers=headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        lines = reply.read().decode().splitlines()
    return {line.split()[0]: float(line.split()[1]) for line in lines if line[0] != "#"}


def assert_guarded(address, *wrong_tokens):
    for token in (None, *wrong_tokens):
        with pytest.raises(urllib.error.HTTPError, match="401"):
            scrape(address, token)


def test_mutual_tls_admits_only_certificate_holders(keys, tmp_path):
    flags = ["--tls-client-ca", keys / "client.pem", "--token-file", keys / "token"]
    flags += ["--metrics", "127.0.0.1:0", "--metrics-token-file", keys / "scraper"]
    with serve(tmp_path, "--ranks", 2, *identity(keys, "server"), *flags) as service:
        service.address = by_name(service.address)
        authority = tmp_path / "saved-on-windows.pem"
        authority.write_text((keys / "server.pem").read_text(), encoding="utf-16", newline="\r\n")
        trust = ["--tls-ca", authority, "--token-file", keys / "token"]
        source, target = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
        save_file(ONES, source)
        service.run_json("attend", source, "-o", target, *trust, *identity(keys, "client"))
        np.testing.assert_allclose(load_file(target)["out"], 1, rtol=1e-6)

        for tls, hint in [
            (None, "give --tls-ca"),
            (ringattn.Tls(authority), "--tls-cert"),
            (ringattn.Tls(authority, keys / "stranger.pem", keys / "stranger.key"), "--tls-cert"),
            (ringattn.Tls(keys / "stranger.pem"), "come from the authority"),
        ]:
            with (
                ringattn.Client(service.address, token="sesame", tls=tls) as client,
                pytest.raises(ringattn.UnavailableError, match=hint),
            ):
                client.status()

        metrics = re.search(r"metrics at http://(\S+)/metrics", service.log.read_text())[1]
        assert_guarded(metrics, "sesame")
        assert scrape(metrics, "scraper")["ringattn_ranks"] == 2


def test_tls_alone_asks_nothing_of_a_client(keys):
    pair = {"tls_cert": keys / "server.pem", "tls_key": keys / "server.key"}
    with (
        ringattn.LocalService(device="cpu", **pair) as service,
        ringattn.Client(by_name(service.address), tls=ringattn.Tls(pair["tls_cert"])) as client,
    ):
        assert client.status().ready


def test_credentials_that_make_no_sense_are_usage_errors(keys):
    assert_refused(run("status", *identity(keys, "client")), "need --tls-ca")
    assert_refused(run("serve", "--tls-cert", keys / "server.pem"), "together")
    for tls, cause in [
        (ringattn.Tls(keys / "token"), "holds no certificate"),
        (ringattn.Tls(keys / "absent"), "cannot read"),
        (ringattn.Tls(keys / "server.pem", keys / "client.pem"), "together"),
        (ringattn.Tls(*[keys / "client.pem"] * 3), "holds no private key"),
    ]:
        with pytest.raises(ringattn.InvalidInputError, match=cause):
            ringattn.Client("127.0.0.1:1", tls=tls)


def test_metrics_follow_calls_and_ranks_and_need_the_token(keys, minilm):
    with (
        ringattn.LocalService(
            model=minilm, ranks=2, device="cpu", token_file=keys / "token", metrics="127.0.0.1:0"
        ) as service,
        service.client() as client,
    ):
        assert_guarded(service.metrics_address, "sesamE")
        client.attend(ONES)
        client.encode([[101, 7592, 102]])
        with pytest.raises(ringattn.InvalidInputError):
            client.attend({"q": ONES["q"]})
        os.kill(client.status().ranks[1].pid, signal.SIGKILL)

        def recovered():
            values = scrape(service.metrics_address, "sesame")
            return values["ringattn_recoveries_total"] and values["ringattn_ranks"] == 2 and values

        values = wait_for(recovered, "the rank's return")

        # A client's token does not make a worker.
        flags = ["--coordinator", service.address, "--rank", "0", "--token-file", keys / "token"]
        command = [find_program("ringattn-worker"), "--device", "cpu", *flags]
        assert_refused(subprocess.run(command, capture_output=True, text=True), "bearer token")

    expected = {
        'ringattn_calls_total{code="OK",method="Attend"}': 1,
        'ringattn_calls_total{code="INVALID_ARGUMENT",method="Attend"}': 1,
        'ringattn_call_seconds_count{method="Encode",phase="compute"}': 1,
        'ringattn_tokens_total{method="Attend"}': 8,
        'ringattn_tokens_total{method="Encode"}': 3,
        'ringattn_lost_ranks_total{cause="disconnected"}': 1,
        "ringattn_recoveries_total": 1,
        "ringattn_queued_jobs": 0,
        "ringattn_ready": 1,
    }
    assert {name: values[name] for name in expected} == expected
    weights = Path(minilm, "model.safetensors").stat().st_size
    assert values['ringattn_rank_memory_used_bytes{rank="0"}'] == pytest.approx(weights, rel=0.1)
    assert values["process_resident_memory_bytes"] > 2**20


def test_every_method_of_the_api_needs_the_token(keys):
    methods = pb.DESCRIPTOR.services_by_name["RingAttention"].methods
    assert len(methods) >= 8
    with (
        ringattn.LocalService(device="cpu", token_file=keys / "token") as service,
        grpc.insecure_channel(service.address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        for method in methods:
            call = channel.stream_stream(f"/ringattn.v1.RingAttention/{method.name}")
            assert call(iter([b""]), timeout=60).code() == grpc.StatusCode.UNAUTHENTICATED
