"""Gathering, cancelling and limits, before a service that does as the test says."""

import asyncio
import contextlib
import gzip
import json
import random
import resource
import socket
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import standin
from front import gateway, read
from standin import vector

from harness import wait_for
from ringattn._gateway import limits
from ringattn._gateway.body import Gauge
from ringattn._gateway.engine import Caller, Engine, Job
from ringattn._gateway.errors import Fault, RequestError
from ringattn._gateway.gather import Gatherer, Kind
from ringattn._gateway.model import Sequences
from ringattn._gateway.service import Rows
from ringattn.v1 import ringattn_pb2 as pb

ROUTE = "/v1/embeddings"


@pytest.fixture(scope="module")
def backend():
    with standin.running() as one:
        yield one


@pytest.fixture(scope="module")
def front(backend, tmp_path_factory):
    with gateway(tmp_path_factory.mktemp("front"), backend.address) as one:
        yield one


def send(stack, front, text):
    connection = stack.enter_context(front.connect())
    connection.request("POST", ROUTE, json.dumps({"input": text}))
    return connection


def occupy(stack, front, backend):
    """Takes both of the calls that one rank gets at a time."""
    for count in (1, 2):
        send(stack, front, "a")
        wait_for(lambda: len(backend.calls) == count, "a call")  # noqa: B023


def test_waiting_requests_share_a_call_and_a_bad_one_fails_alone(front, backend):
    texts = [" ".join(["b"] * count) for count in range(1, 21)]
    with contextlib.ExitStack() as stack:
        with backend.holding():
            occupy(stack, front, backend)
            good = [send(stack, front, text) for text in texts]
            spoilt, empty = send(stack, front, "spoilt a a a a"), send(stack, front, " ")
            assert read(empty).status == 400
            wait_for(lambda: front.metric("active_requests") == 23, "the requests")
        rows = [read(connection).body["data"][0]["embedding"] for connection in good]
        assert rows == [[2, count, 1] for count in range(1, 21)]
        status, body, _ = read(spoilt)
    assert (status, "not finite" in body["error"]["message"]) == (500, True)
    assert len(backend.calls[2][1]) == 21


def test_a_call_is_cancelled_once_all_its_callers_have_gone(front, backend):
    before = backend.cancelled
    with contextlib.ExitStack() as stack:
        with backend.holding():
            with contextlib.ExitStack() as early:
                occupy(early, front, backend)
                leaves, stays = send(stack, front, "b"), send(stack, front, "c")
                wait_for(lambda: front.metric("active_requests") == 4, "the requests")
            wait_for(lambda: (backend.cancelled - before, len(backend.calls)) == (2, 3), "the call")
            leaves.close()
            wait_for(lambda: front.metric("active_requests") == 1, "the hang-up")
        assert read(stays).body["data"][0]["embedding"] == [3, 1, 1]
    assert (backend.cancelled - before, len(backend.calls)) == (2, 3)


def test_a_short_request_passes_long_ones_which_still_finish():
    order = []

    async def encode(request, shape, client):
        order.append(request)
        await asyncio.sleep(0)
        return Rows(np.zeros(shape), None)

    async def main():
        gatherer, kind = Gatherer(encode), Kind(b"", 1, None)
        gatherer.most_calls = 1
        long = asyncio.gather(*(gatherer.encode(kind, b"L", 510, 1) for _ in range(5)))

        async def insist():
            while not long.done() and len(order) < 2000:
                await gatherer.encode(kind, b"s", 10, 1)

        await asyncio.gather(long, *(insist() for _ in range(60)))

    asyncio.run(main())
    assert set(order[0]) == set(b"s")
    assert order.count(b"L") == 5
    assert len(order) < 200


def test_the_service_learns_who_calls(front, backend):
    backend.calls.clear()
    vector(front, "a")
    vector(front, "a", ringattn_client="search")
    vector(front, "a " * 600)
    assert [client for client, _ in backend.calls] == [None, "search", "gateway for 127.0.0.1"]
    assert front.call(ROUTE, {"input": "a"}, ringattn_client="é").status == 400
    vector(front, "a", ringattn_priority="high")
    assert backend.priority == pb.PRIORITY_HIGH
    error = front.call("/embed", {"inputs": "a"}, ringattn_priority="hgih").body["error"]
    assert "Did you mean 'high'?" in error


def test_one_client_cannot_fill_the_queue():
    async def main():
        engine, finish = Engine(mock.Mock(), None, False), asyncio.Event()
        engine.model = mock.Mock()

        def run(host):
            return asyncio.create_task(engine.run(lambda _: finish.wait(), None, Caller(host, {})))

        requests = [*(run("greedy") for _ in range(1100)), run("modest")]
        await asyncio.sleep(0)
        finish.set()
        return await asyncio.gather(*requests, return_exceptions=True)

    refused = [isinstance(outcome, RequestError) for outcome in asyncio.run(main())]
    assert refused == [False] * 1024 + [True] * 76 + [False]


def test_overload_says_when_to_call_again(front):
    status, body, headers = front.call("/embed", {"inputs": "busy"})
    assert (status, body["error_type"], headers["Retry-After"]) == (429, "Overloaded", "3")
    status, body, headers = front.call(ROUTE, {"input": "busy"})
    assert (status, body["error"]["code"], headers["Retry-After"]) == (
        429,
        "rate_limit_exceeded",
        "3",
    )


def test_replies_show_no_path(front):
    replies = [front.call(path).body for path in ("/info", "/v1/models", "/v1/models/other")]
    replies += [front.call("/rerank", {"query": "a", "texts": ["b"]}).body]
    for reply in map(json.dumps, replies):
        assert "letters" in reply
        assert "secret" not in reply


@pytest.mark.parametrize(
    ("start", "filler", "cause"),
    [(b"[", b"1,", "an array passes the limit of 2,097,152"), (b"[", b"[1],", "the body passes")],
)
def test_an_oversized_body_is_refused_before_its_end(front, start, filler, cause):
    with front.connect() as connection:
        connection.putrequest("POST", ROUTE)
        connection.putheader("Content-Length", 50 << 20)
        connection.endheaders(b'{"input": ' + start + filler * (3 << 20))
        status, body, _ = read(connection)
    assert (status, cause in body["error"]["message"]) == (413, True)


def test_a_compressed_body_counts_as_it_unpacks(front):
    def call(count):
        body = gzip.compress(b'{"input": [%b1]}' % (b"1," * count), 1)
        return front.call(ROUTE, body, Content_Encoding="gzip").status

    assert (call(2), call(3 << 20)) == (200, 413)


def test_a_huge_text_is_cut(front):
    (item,) = front.result(ROUTE, {"input": "b " * (9 << 20), "truncate": True})["data"]
    assert item["embedding"] == [2, 1000, 1]


def test_a_full_request_of_a_long_models_inputs_is_taken(front, backend, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(backend, "max_tokens", 1100)
        patch.setattr(backend, "model", 2)
        wait_for(lambda: front.result("/info")["max_input_length"] == 1100, "the model")
        request = {"input": [[1] * 1100] * 2048, "encoding_format": "base64"}
        assert front.result(ROUTE, request)["usage"]["total_tokens"] == 2048 * 1100
    assert vector(front, "a") == [1, 1, 1]


def test_more_tokens_than_a_call_takes_go_in_several(monkeypatch):
    async def encode(request, shape, client):
        calls.append(request.partition(b"*")[0])  # The settings start with that tag.
        return Rows(np.full(shape, len(calls)), None)

    monkeypatch.setattr(limits, "MAX_CALL_TOKENS", 1000)
    calls, engine = [], Engine(mock.Mock(encode=encode), None, False)
    model = mock.Mock(description=pb.Model(fingerprint="1"))
    job = Job(engine, model, limits.Lease(engine.memory), Caller("host", {}))
    sequences = Sequences([b"a", b"b", b"c", b"d"], [400, 600, 1, 1000])
    values = asyncio.run(job.encode(sequences, pb.EncodeRequest(), 1))
    assert (calls, values[:, 0].tolist()) == ([b"ab", b"c", b"d"], [1, 1, 2, 3])


def test_large_inputs_and_results_have_stated_limits(front):
    error = front.call("/embed", {"inputs": ["a", " " * 2_000_000]}).body["error"]
    assert (error.startswith("input 1: "), "mostly spaces" in error) == (True, True)
    assert len(front.call("/embed", {"inputs": "a", "prompt_name": "a" * 9999}).body["error"]) < 200
    status, body, _ = front.call("/embed_all", {"inputs": "a " * 600})
    assert (status, "the result would take 150 MiB" in body["error"]) == (413, True)
    assert front.call("/tokenize", {"inputs": "a " * 600_000}).status == 413
    reply = front.call("/embed", {"inputs": "b " * 1_000_000, "normalize": False})
    assert (reply.body, reply.headers["X-Truncated-Inputs"]) == ([[2, 1000, 1]], "1")


def test_stalled_uploads_leave_room_for_others_and_give_it_back(front):
    piece = b"\n" * (1 << 20)

    def upload(connection):
        connection.putrequest("POST", ROUTE)
        connection.putheader("Content-Length", 100 << 20)
        connection.endheaders()
        for _ in range(90):
            connection.send(piece)

    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(front.connect()) for _ in range(3)]
        for connection in connections:
            upload(connection)
        wait_for(lambda: front.metric("held_bytes") == 90 << 20, "the first body")
        assert [read(connection).status for connection in connections[1:]] == [429, 429]
        assert vector(front, "c") == [3, 1, 1]
    wait_for(lambda: front.metric("held_bytes") == 0, "the memory")


def test_refused_requests_leave_nothing_behind(front):
    def resident_mib():
        pages = int(Path(f"/proc/{front.pids()[0]}/statm").read_text().split()[1])
        return pages * resource.getpagesize() >> 20

    before, body = resident_mib(), json.dumps({"input": "busy", "user": "b" * 15_000_000}).encode()
    assert {front.call(ROUTE, body).status for _ in range(25)} == {429}
    assert resident_mib() - before < 200


def test_nothing_takes_more_than_it_leaves():
    memory = limits.Memory(1000)
    with limits.Lease(memory) as first, limits.Lease(memory) as second:
        for part in "the body", "the ids", "the result":  # Its own parts do not crowd it out.
            first.take(part, 500)
        for size, fault in (501, Fault.TOO_LARGE), (313, Fault.OVERLOADED):
            with pytest.raises(RequestError) as refusal:
                second.take("it", size)
            assert refusal.value.fault == fault
        second.take("it", 312)
    assert memory.free == 1000


def test_the_gauge_is_exact_wherever_a_body_is_split():
    chance = random.Random(0)
    for _ in range(300):
        texts = ["".join(chance.choices('a,[{"\\é', k=chance.randrange(30))) for _ in range(4)]
        body, gauge = json.dumps([[1, 2, 3], texts, [4]]).encode(), Gauge()
        while body:
            size = chance.randint(1, 9)
            gauge.feed(body[:size])
            body = body[size:]
        assert (gauge.values, gauge.longest_array) == (11, 4)


def test_what_is_not_http_is_refused_and_not_logged(front):
    with socket.create_connection(tuple(front.address.split(":")), timeout=120) as connection:
        connection.sendall(b"\x16\x03\x01 as a client of HTTPS starts\r\n\r\n")
        assert b" 400 " in connection.recv(1000)
    assert "Traceback" not in front.log.read_text()


def test_a_client_that_asks_first_is_told_to_go_on(front):
    body = json.dumps({"input": "a"}).encode()
    with socket.create_connection(tuple(front.address.split(":")), timeout=120) as connection:
        head = f"POST {ROUTE} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n"
        connection.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
        assert connection.recv(1000).startswith(b"HTTP/1.1 100 ")
        connection.sendall(body)
        assert connection.recv(1000).startswith(b"HTTP/1.1 200 ")
