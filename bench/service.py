"""Measures a local service with default settings: how soon it recovers from a killed rank, a
stalled rank and a killed coordinator, and the coordinator's peak memory under a 2.5 GB Attend."""

import argparse
import json
import os
import signal
import time

import numpy as np

import ringattn
from common import coordinator_pid, memory_mib, serving, wait_for

TIMEOUT_SECONDS = 600


def attend(client: ringattn.Client, tokens: int, heads: int, cp_size: int) -> None:
    ones = np.ones((tokens, heads, 128), np.float16)
    result = client.attend(
        {"q": ones, "k": ones, "v": ones},
        ringattn.AttentionOptions(window=(1, 1)),
        execution=ringattn.Execution(cp_size=cp_size),
        route="coordinator",
        timeout=TIMEOUT_SECONDS,
    )
    if not (result.out == 1).all():
        raise RuntimeError("the result is wrong")


def recovery(client: ringattn.Client, ranks: int, fault: signal.Signals) -> dict[str, float]:
    """Seconds from the fault until a job on all the others has run, and until one on all has.

    The service is left to replace the rank by itself.
    """
    victim = client.status().ranks[0].pid
    start = time.monotonic()
    os.kill(victim, fault)
    wait_for(lambda: victim not in [rank.pid for rank in client.status().ranks])
    attend(client, 64, 1, ranks - 1)
    running = time.monotonic() - start
    attend(client, 64, 1, ranks)
    return {"running_s": round(running, 2), "whole_s": round(time.monotonic() - start, 2)}


def restart(client: ringattn.Client, ranks: int) -> float:
    """Seconds from the coordinator's death until a job on all the ranks has run."""
    victim = coordinator_pid()
    start = time.monotonic()
    os.kill(victim, signal.SIGKILL)
    attend(client, 64, 1, ranks)
    return round(time.monotonic() - start, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4, choices=range(2, 17), metavar="N")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--transport", default="auto")
    options = parser.parse_args()
    with serving(**vars(options)) as client:
        results: dict[str, object] = {
            "kill": recovery(client, options.ranks, signal.SIGKILL),
            "stall": recovery(client, options.ranks, signal.SIGSTOP),
            "coordinator_s": restart(client, options.ranks),
        }
        attend(client, 102_400, 32, options.ranks)
        results["coordinator_peak_mib"] = memory_mib(coordinator_pid(), "VmHWM")
    print(json.dumps(results))


if __name__ == "__main__":
    main()
