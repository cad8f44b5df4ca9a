"""What both Python clients do when the service is lost, busy or changed."""

import asyncio
import socket
import threading

import grpc
import numpy as np
import pytest

import ringattn
import scripted
from ringattn._sdk import encode, retry
from ringattn.v1 import ringattn_pb2 as pb

INPUTS = [[n] for n in range(6)]


@pytest.fixture
def fake():
    with scripted.running() as service:
        yield service


@pytest.fixture(params=[ringattn.Client, ringattn.AsyncClient])
def connect(request):
    """Makes a client of either kind, and gives its `encode` as a blocking function."""
    clients = []

    async def run(call, *arguments, **options):
        result = call(*arguments, **options)
        return await result if asyncio.iscoroutine(result) else result

    def make(address, **options):
        clients.append(client := runner.run(run(request.param, address, **options)))
        return lambda *inputs, **more: runner.run(run(client.encode, *inputs, **more))

    with asyncio.Runner() as runner:
        yield make
        for client in clients:
            runner.run(run(client.close))


def lose(fake, *blocks, model=1):
    def call(request, context):
        yield from (fake.rows(request, *block) for block in blocks)
        fake.model = model
        context.abort(grpc.StatusCode.UNAVAILABLE, "lost")

    return call


def refuse(*trailers):
    def call(request, context):
        context.set_trailing_metadata(trailers)
        context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "busy")

    return call


def test_each_client_has_a_name_of_its_own_and_calls_state_their_priority(fake, connect):
    one, other = connect(fake.address), connect(fake.address)
    one(INPUTS)
    one(INPUTS, execution=ringattn.Execution(priority="high"))
    other(INPUTS, execution=ringattn.Execution(priority="low"))
    assert fake.clients[0] == fake.clients[1] != fake.clients[2]
    sent = [request.execution.priority for request in fake.requests]
    assert sent == [pb.PRIORITY_NORMAL, pb.PRIORITY_HIGH, pb.PRIORITY_LOW]
    with pytest.raises(ringattn.InvalidInputError, match="unknown priority 'urgent'"):
        one(INPUTS, execution=ringattn.Execution(priority="urgent"))


def test_a_lost_call_goes_on_where_it_was_and_gives_each_row_once(fake, connect):
    fake.script = [lose(fake, (0, 2), (3, 4)), lose(fake), lose(fake, (0, 4))]
    given = []
    connect(fake.address)(
        INPUTS, on_rows=lambda first, rows: given.extend(enumerate(rows[:, 0].tolist(), first))
    )
    assert sorted(given) == [(n, n) for n in range(6)]
    assert [len(request.sequences) for request in fake.requests] == [6, 4, 4, 1]


def test_no_result_has_rows_of_two_models(fake, connect):
    call = connect(fake.address)
    fake.script = [lose(fake, (0, 2), model=2)]
    assert call(INPUTS).values.tolist() == [[n, 2] for n in range(6)]
    fake.script, given = [lose(fake, (0, 2), model=3)], []
    with pytest.raises(ringattn.InvalidInputError, match="model_fingerprint"):
        call(INPUTS, on_rows=lambda first, rows: given.extend(rows[:, 1].tolist()))
    assert given == [2, 2]


def test_a_call_waits_for_a_service_that_restarts(fake, connect):
    call = connect(fake.address)
    call(INPUTS)
    fake.stop()
    with pytest.raises(ringattn.UnavailableError, match="no service answers"):
        call(INPUTS, timeout=0.45)
    fake.model = 2
    (restart := threading.Timer(0.3, fake.start)).start()
    np.testing.assert_array_equal(call(INPUTS).values[:, 1], 2)
    restart.join()


def test_a_client_that_has_never_found_a_service_does_not_wait(connect, caplog):
    caplog.set_level("INFO", "ringattn")
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(ringattn.UnavailableError, match="no service answers"):
            connect(f"127.0.0.1:{reserved.getsockname()[1]}")(INPUTS, timeout=100)
    assert "again" not in caplog.text


def test_retries_are_bounded(fake, connect, monkeypatch):
    fake.script = [lose(fake)] * 6
    with pytest.raises(ringattn.UnavailableError, match="lost"):
        connect(fake.address, retry_seconds=0)(INPUTS)
    assert len(fake.requests) == 1
    monkeypatch.setattr(retry, "_RUN_SECONDS", 0)  # Each attempt ran, and may be the cause.
    with pytest.raises(ringattn.UnavailableError, match="lost"):
        connect(fake.address)(INPUTS)
    assert len(fake.requests) == 6


def test_a_busy_service_says_when_to_return(fake, connect, monkeypatch):
    call = connect(fake.address)
    for trailers, seconds in [([("grpc-retry-pushback-ms", "1500")], 1.5), ([], None)]:
        fake.script = [refuse(*trailers)]
        with pytest.raises(ringattn.ExhaustedError, match="busy") as caught:
            call(INPUTS)
        assert caught.value.retry_after == seconds

    monkeypatch.setattr(encode, "_CALL_VECTORS", 3)  # A job that is half done waits by itself.
    fake.script = [lambda request, context: (), refuse(("grpc-retry-pushback-ms", "10"))]
    assert call(INPUTS).values[:, 0].tolist() == list(range(6))


@pytest.mark.parametrize("callback", ["on_rows", "on_progress"])
@pytest.mark.parametrize(
    "kind", [ringattn.UnavailableError, ringattn.InvalidInputError, grpc.RpcError, SystemExit]
)
def test_what_a_callback_raises_comes_out_as_itself(fake, connect, callback, kind):
    error = kind("from the callback")

    def fail(*arguments):
        raise error

    fake.script = [lambda request, context: [pb.EncodeResponse(progress={"done": 1})]]
    with pytest.raises(kind) as caught:
        connect(fake.address)(INPUTS, **{callback: fail})
    assert (caught.value, error.__context__, len(fake.requests)) == (error, None, 1)


def test_a_closed_client_says_so(fake):
    closed = pytest.raises(ringattn.InvalidInputError, match="has been closed")
    with ringattn.Client(fake.address) as client:
        client.encode(INPUTS)
    zeros = dict.fromkeys("qkv", np.zeros((2, 1, 8), np.float32))
    for call in (client.status, lambda: client.encode(INPUTS), lambda: client.attend(zeros)):
        with closed:
            call()

    async def use_after_closing():
        async with ringattn.AsyncClient(fake.address) as client:
            await client.encode(INPUTS)
        for call in (client.status, lambda: client.encode(INPUTS)):
            with closed:
                await call()

    asyncio.run(use_after_closing())
