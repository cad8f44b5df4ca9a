"""Requests that are still on their way cannot take the coordinator far past --max-memory."""

import contextlib
import os
import re
import socket
import threading
from pathlib import Path

import grpc
import numpy as np

import ringattn
from harness import children_of, wait_for

MIB = 1 << 20
LIMIT = 256 * MIB
CLIENTS = 24
SENT = 32 * MIB  # By each, which is three times the limit in all.


def copy(source, target, count):
    with contextlib.suppress(OSError):
        while count > 0 and (data := source.recv(min(count, MIB))):
            target.sendall(data)
            count -= len(data)


@contextlib.contextmanager
def link_that_stalls(address):
    """An address for one connection to the service, which passes on only the first SENT bytes."""
    host, port = address.split(":")
    with (
        socket.create_server((host, 0)) as listener,
        socket.create_connection((host, int(port))) as service,
        grpc.insecure_channel(
            f"{host}:{listener.getsockname()[1]}", [("grpc.enable_http_proxy", 0)]
        ) as channel,
    ):
        grpc.channel_ready_future(channel)
        with listener.accept()[0] as client:
            upload = threading.Thread(target=copy, args=(client, service, SENT))
            download = threading.Thread(target=copy, args=(service, client, MIB))
            upload.start()
            download.start()
            try:
                yield channel, upload
            finally:
                for end in (client, service):
                    with contextlib.suppress(OSError):
                        end.shutdown(socket.SHUT_RDWR)
                upload.join()
                download.join()


def memory_of(pid, field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def test_unfinished_requests_are_ended_and_the_service_goes_on(monkeypatch):
    monkeypatch.setenv("RINGATTN_MAX_MEMORY", f"{LIMIT // MIB}MiB")
    # AddressSanitizer would keep what is freed.
    prompt = "quarantine_size_mb=0:allocator_release_to_os_interval_ms=0"
    monkeypatch.setenv("ASAN_OPTIONS", f"{os.environ.get('ASAN_OPTIONS', '')}:{prompt}")
    others = set(children_of(os.getpid()))
    with (
        ringattn.LocalService(ranks=1, device="cpu") as service,
        service.client() as client,
        contextlib.ExitStack() as links,
    ):
        before = client.status()
        (coordinator,) = set(children_of(os.getpid())) - others - {before.ranks[0].pid}
        request, calls = bytes(SENT + MIB), []
        for _ in range(CLIENTS):
            channel, upload = links.enter_context(link_that_stalls(service.address))
            call = channel.unary_unary("/ringattn.v1.RingAttention/Encode").future(request)
            calls.append(call)
            wait_for(lambda c=call, u=upload: c.done() or not u.is_alive(), "the link to stall")
        wait_for(lambda: memory_of(coordinator, "VmRSS") <= LIMIT, "memory to be given back")

        assert memory_of(coordinator, "VmHWM") < 1.5 * LIMIT
        ended = [call for call in calls if call.done()]
        assert len(ended) >= CLIENTS - LIMIT // SENT
        for call in ended:
            assert call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
            assert f"--max-memory is {LIMIT}" in call.details()
        ones = np.ones((8, 1, 8), np.float32)
        np.testing.assert_allclose(client.attend({"q": ones, "k": ones, "v": ones}).out, ones)
        assert client.status().epoch == before.epoch
