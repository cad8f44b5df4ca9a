"""The README's main job, as every deployment is asked to do it."""

import json
import sys
import time

import numpy as np

from harness import COMMAND, wait_for
from hosts import check

TEXT = "Keys and values travel round a ring."
GATEWAY = {
    "RINGATTN_HTTP": "127.0.0.1:8080",
    "RINGATTN_TEI_GRPC": "127.0.0.1:8081",
    "RINGATTN_PROCESSES": "1",
}
INFERENCE_CLIENT = """
import sys
from huggingface_hub import InferenceClient
client = InferenceClient("http://127.0.0.1:8080", token=sys.argv[2], timeout=90)
print(client.feature_extraction(sys.argv[1]).tolist())
"""


def assert_embeds(report, expected, ranks):
    assert report["cp_size"] == ranks
    np.testing.assert_allclose(report["embeddings"], [expected], atol=1e-5)


def assert_gateway_embeds(host, tool, expected, token="none"):
    """With clients that know nothing of ringattn."""
    wait_for(lambda: host.get("http://127.0.0.1:8080/health") is not None, "the gateway")
    command = [*host.network(), sys.executable, "-c", INFERENCE_CLIENT, TEXT, token]
    np.testing.assert_allclose(json.loads(check(command, env={})), [expected], atol=1e-5)
    command = [*host.network(), tool("grpcurl", "grpcurl"), "-plaintext", "-max-time", 90]
    command += ["-H", f"authorization: Bearer {token}", "-d", json.dumps({"inputs": TEXT})]
    reply = json.loads(check([*command, "127.0.0.1:8081", "tei.v1.Embed/Embed"], env={}))
    np.testing.assert_allclose(reply["embeddings"], expected, atol=1e-5)


def assert_recovers(caller, log, coordinator_host, last_rank_host, ranks):
    """The last rank is killed and replaced. Then the coordinator is, and the ranks stay."""

    def pids():
        return {rank: described["pid"] for rank, described in caller.ranks().items()}

    last, whole = ranks - 1, f"is up: {ranks} of {ranks} ranks"
    victim, start = pids()[last], time.monotonic()
    last_rank_host.kill(victim)
    log.expect(f"rank {last} was lost(?s:.*?){whole}")
    print(f"The rank was back after {time.monotonic() - start:.1f} s.")
    before = pids()
    assert before[last] != victim
    coordinator_host.kill(coordinator_host.pid_of("ringattn-coordinator"))
    log.expect(f"the coordinator ended with status 137(?s:.*?){whole}")
    assert pids() == before


class Caller:
    """The `ringattn` command, on a test host's network."""

    def __init__(self, host, address, token_file=None):
        self._prefix = [*host.network(), *COMMAND]
        self._flags = ["--server", address, "--json", "--timeout", "90"]
        self._flags += ["--token-file", token_file] if token_file else []

    def ranks(self):
        reply = json.loads(check([*self._prefix, "status", *self._flags]))
        return {rank["rank"]: rank for rank in reply["ranks"]}

    def encode(self, ranks):
        flags = ["--text", TEXT, "--cp-size", ranks, *self._flags]
        return json.loads(check([*self._prefix, "encode", *flags]))
