"""What a rank admits, with a client that follows docs/routes.md by hand and makes mistakes."""

import contextlib
import fcntl
import os
import queue
import socket
import ssl
import time

import numpy as np
import pytest

import ringattn
from harness import background, wait_for
from ringattn._local.daemon import find_program
from ringattn._routes.link import handshake, receive_into
from ringattn._sdk.rpc import SERVICE, Channel
from ringattn.v1 import ringattn_pb2 as pb

CLIENT_TIMEOUT = 4  # A ticket lasts half of that.
TOKENS = 8192  # The tensors are more than sockets buffer.
BYTES = TOKENS * 8 * 128 * 4
ONES = dict.fromkeys("qkv", np.ones((8, 1, 4), np.float32))


class Service:
    """Two ranks under TLS, of which a job takes both."""

    def __init__(self, address, keys):
        self.tls = ringattn.Tls(keys / "server.pem")
        self.address = address
        self.client = ringattn.Client(address, tls=self.tls)

    @contextlib.contextmanager
    def call(self, tokens=TOKENS):
        """Gives the plan, a function that sends the route, and the replies."""
        shape = {"dtype": pb.DTYPE_F32, "shape": [tokens, 8, 128]}
        header = pb.AttendHeader(
            tensors=[pb.TensorInfo(name=name, **shape) for name in "qkv"],
            options=pb.AttentionOptions(window=pb.Window()),
            execution=pb.Execution(cp_size=2, strategy=pb.STRATEGY_RING),
            want_plan=True,
        )
        requests = queue.SimpleQueue()
        requests.put(pb.AttendRequest(header=header))
        with (
            contextlib.closing(Channel(self.address, tls=self.tls)) as channel,
            channel.stream(
                f"{SERVICE}/Attend", iter(requests.get, None), pb.AttendResponse, 60
            ) as replies,
        ):
            try:
                plan = next(replies).plan
                yield plan, lambda route: requests.put(pb.AttendRequest(route=route)), replies
            finally:
                requests.put(None)

    def assert_unharmed(self, epoch):
        both = ringattn.Execution(cp_size=2)
        result = self.client.attend(ONES, execution=both, route="direct", timeout=60)
        np.testing.assert_allclose(result.out, 1, rtol=1e-6)
        assert self.client.status().epoch == epoch

    def await_idle(self):
        def idle():
            status = self.client.status()
            used = max(rank.memory_used_bytes for rank in status.ranks)
            return status.running_jobs == 0 and used < BYTES // 2

        wait_for(idle, "the job's memory to be free")


@pytest.fixture(scope="module")
def daemons(keys, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guards")
    command = [find_program("ringattn-coordinator"), "--listen", "127.0.0.1:0", "--ranks", 2]
    command += ["--address-file", folder / "address", "--client-timeout", CLIENT_TIMEOUT]
    command += ["--tls-cert", keys / "server.pem", "--tls-key", keys / "server.key"]
    with contextlib.ExitStack() as stack:
        stack.enter_context(background(command, folder / "coordinator.log"))
        wait_for((folder / "address").exists, "the coordinator")
        address = (folder / "address").read_text().split()[0].replace("127.0.0.1", "localhost")
        for rank in range(2):
            command = [find_program("ringattn-worker"), "--coordinator", address, "--rank", rank]
            command += ["--device", "cpu", "--threads", 1, "--tls-ca", keys / "server.pem"]
            stack.enter_context(background(command, folder / f"{rank}.log"))
        service = Service(address, keys)
        stack.enter_context(service.client)
        wait_for(lambda: service.client.status().ready, "the ranks")
        yield service


@pytest.fixture
def service(daemons):
    """No test may cost it its epoch, or leave a job behind."""
    epoch = daemons.client.status().epoch
    yield daemons
    daemons.await_idle()
    daemons.assert_unharmed(epoch)


def dial(rank, ticket=None, certificate=None):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.load_verify_locations(cadata=certificate or rank.certificate)
    connection = context.wrap_socket(socket.create_connection((rank.host, rank.port), 60))
    handshake(connection, pb.RankHello(ticket=ticket or rank.ticket))
    return connection


def test_a_port_is_on_loopback_and_speaks_only_tls(service):
    with service.call(2) as (plan, _, _):
        first, second = plan.ranks
        assert first.host == second.host == "127.0.0.1"
        with pytest.raises(ssl.SSLCertVerificationError):
            dial(first, certificate=second.certificate)
        with (
            socket.create_connection((first.host, first.port), 60) as plain,
            pytest.raises(ConnectionError),
        ):
            handshake(plain, pb.RankHello(ticket=first.ticket))


def test_a_ticket_admits_one_connection_to_one_rank(service):
    with service.call(2) as (plan, _, _):
        first, second = plan.ranks
        with dial(first):
            for ticket in (first.ticket, second.ticket, bytes(16)):
                with pytest.raises(ConnectionError, match="unknown, expired or already used"):
                    dial(first, ticket)
    service.await_idle()
    with pytest.raises(ConnectionError, match="unknown, expired or already used"):
        dial(second)  # It went with its call.


def test_a_ticket_expires(service):
    with service.call(2) as (plan, _, _):
        time.sleep(CLIENT_TIMEOUT / 2 + 0.1)
        with pytest.raises(ConnectionError, match="unknown, expired or already used"):
            dial(plan.ranks[0])


@pytest.mark.parametrize(
    ("route", "cause"), [(pb.ROUTE_DIRECT, "has accepted no ticket"), (7, "route is 7")]
)
def test_a_route_that_was_not_taken_is_refused(service, route, cause):
    def choose_and_wait():
        with service.call(2) as (_, choose, replies):
            choose(route)
            list(replies)

    with pytest.raises(ringattn.InvalidInputError, match=cause):
        choose_and_wait()


@pytest.mark.parametrize("stage", ["upload", "download"])
@pytest.mark.parametrize("fault", ["hangs up", "cancels", "stalls"])
def test_a_client_that_vanishes_mid_stream_holds_nothing(service, stage, fault):
    epoch = service.client.status().epoch
    with contextlib.ExitStack() as stack:
        plan, choose, replies = stack.enter_context(service.call())
        streams = [stack.enter_context(dial(rank)) for rank in plan.ranks]
        choose(pb.ROUTE_DIRECT)
        for stream in streams:
            stream.sendall(bytes(3 * BYTES // 2 if stage == "download" else 1000))
        if stage == "download":
            receive_into(streams[0], memoryview(bytearray(1000)))
        if fault == "stalls":
            service.assert_unharmed(epoch)  # Other jobs run meanwhile.
        if fault == "hangs up":
            streams[0].close()
        if fault == "cancels":
            replies.cancel()
        service.await_idle()
        if fault != "cancels":
            cause = "idle for 4s" if fault == "stalls" else "broke"
            assert cause in replies.details()


@contextlib.contextmanager
def region(size, seals=fcntl.F_SEAL_SHRINK):
    descriptors = [os.memfd_create("test", os.MFD_ALLOW_SEALING), *os.pipe()]
    os.ftruncate(descriptors[0], size)
    fcntl.fcntl(descriptors[0], fcntl.F_ADD_SEALS, seals)
    try:
        yield descriptors[:2]
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


ROW = 8 * 128 * 4
OFFSETS = {"q": 0, "k": 0, "v": 0, "lse": 2 * ROW, "out": 3 * ROW}
SIZE = 5 * ROW


def share(rank, descriptors, offsets=OFFSETS):
    tensors = [pb.SharedTensor(name=name, offset=at) for name, at in offsets.items()]
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(f"\0{rank.socket}")
        hello = pb.RankHello(ticket=rank.ticket, tensors=tensors)
        handshake(connection, hello, descriptors * len(tensors))


def assert_not_shared(service, cause, *arguments):
    with service.call(2) as (plan, _, _), pytest.raises(ConnectionError, match=cause):
        share(max(plan.ranks, key=lambda rank: rank.outputs[0].runs[:1]), *arguments)


def test_a_region_must_hold_its_tensors(service):
    with region(SIZE - 1) as small:
        assert_not_shared(service, f"out at offset {3 * ROW} does not fit .* {SIZE - 1} b", small)
    with region(SIZE) as exact:
        for offset in (-1, SIZE, 2**63 - 1):
            assert_not_shared(
                service, "k at offset .* does not fit", exact, OFFSETS | {"k": offset}
            )
        assert_not_shared(service, "k is in no region", exact, {"q": 0})
        assert_not_shared(service, "each needs two", exact[:1])


def test_a_region_must_be_writable_memory_that_cannot_shrink(service, tmp_path):
    with region(SIZE, seals=0) as unsealed:
        assert_not_shared(service, "sealed against shrinking", unsealed)
    (tmp_path / "file").write_bytes(bytes(SIZE))
    with (
        region(SIZE) as (memory, pipe),
        open(tmp_path / "file", "r+b") as file,
        open(f"/proc/self/fd/{memory}", "rb") as read_only,
    ):
        assert_not_shared(service, "not a memfd", [file.fileno(), pipe])
        assert_not_shared(service, "reading and writing", [read_only.fileno(), pipe])
        assert_not_shared(service, "not a pipe", [memory, memory])


def test_a_region_cannot_shrink_under_a_job(service):
    values = np.arange(2 * ROW // 4, dtype=np.float32).tobytes()
    with region(SIZE) as descriptors, service.call(2) as (plan, choose, replies):
        os.pwrite(descriptors[0], values, 0)
        for rank in plan.ranks:
            share(rank, descriptors)
        with pytest.raises(PermissionError):
            os.ftruncate(descriptors[0], ROW)
        choose(pb.ROUTE_SHARED_MEMORY)
        assert [reply.report.route for reply in replies] == ["shared-memory"]
        assert os.pread(descriptors[0], 2 * ROW, OFFSETS["out"]) == values
