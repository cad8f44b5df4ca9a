"""The short form of bench/soak.py. Whether memory stays flat takes the long one to tell."""

import os
import subprocess
import sys
from pathlib import Path

SOAK = Path(__file__).parents[3] / "bench/soak.py"


def test_no_fault_costs_a_call_or_spoils_a_result():
    command = [sys.executable, SOAK, "--device", "cpu", "--ranks", "2", "--seconds", "6"]
    env = os.environ | {"RINGATTN_THREADS": "1"}
    reply = subprocess.run(command, capture_output=True, text=True, env=env, timeout=540)
    for check in "0 results were wrong", "0 calls failed", "every kind of job ran":
        assert f"met     {check}" in reply.stdout, reply.stdout + reply.stderr
