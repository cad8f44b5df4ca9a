"""Three hosts that all reach the coordinator, of which one cannot reach the other two."""

import json
import time

from calls import Caller, assert_embeds
from harness import COMMAND, wait_for
from hosts import Switch, check


def test_the_other_two_serve_within_a_minute(new_host, environment, minilm, expected):
    head, *nodes = hosts = [new_host(name) for name in ("head", "node0", "node1", "node2")]
    addresses = Switch(new_host("switch"), hosts).addresses
    address = f"{addresses['head']}:50051"

    def set_cut(action):
        # Frames for a card that nobody has are lost in silence, as behind a firewall.
        for peer in ("node1", "node2"):
            card = [addresses[peer], "lladdr", "02:00:00:00:00:99", "dev", "eth0"]
            nodes[0].run("ip", "neighbour", action, *card)

    def ask(command, *flags):
        words = [*head.network(), *COMMAND, command, "--server", address, "--json", *flags]
        return json.loads(check(words))

    set_cut("replace")
    flags = ["--listen", address, "--ranks", 3, "--insecure"]
    coordinator = head.start("coordinator", "ringattn-coordinator", *flags, env=environment)
    flags = ["--coordinator", address, "--model", minilm, "--threads", 1]

    def start_worker(rank, label="worker"):
        return nodes[rank].start(label, "ringattn-worker", *flags, "--rank", rank, env=environment)

    workers = [start_worker(rank) for rank in range(3)]
    for _ in workers:
        coordinator.expect("joined from")
    start = time.monotonic()
    coordinator.expect("is up: 2 of 3 ranks", seconds=60)
    caller = Caller(head, address)
    assert_embeds(caller.encode(2), expected, 2)
    print(f"served {time.monotonic() - start:.1f} s after the last rank joined")
    status = ask("status")
    assert [rank["rank"] for rank in status["ranks"]] == [1, 2]
    [warning] = status["warnings"]
    assert warning.startswith("On rank 0 (node0), the worker is kept out")
    assert "cut off from ranks 1-2" in warning

    # A new worker is tried at once, which spares this test the wait.
    set_cut("delete")
    workers[0].terminate()
    assert workers[0].wait() == 0
    workers[0] = start_worker(0, "again")
    coordinator.expect("is up: 3 of 3 ranks")
    assert_embeds(caller.encode(3), expected, 3)
    wait_for(lambda: not ask("status")["warnings"], "the warning to go")

    # A ring that is cut while it serves would otherwise wait for --step-timeout.
    set_cut("replace")
    start = time.monotonic()
    coordinator.expect("can no longer reach", seconds=60)
    coordinator.expect("is up: 2 of 3 ranks", seconds=60)
    assert_embeds(caller.encode(2), expected, 2)
    print(f"served {time.monotonic() - start:.1f} s after the second cut")
    assert not any(worker.has_ended() for worker in workers)
