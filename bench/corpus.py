"""Runs `ringattn encode` on generated corpora. Exits 1 unless the command's memory is the same for
a tenth of the records as for all, and a run killed at 70% resumes quickly, with all its rows."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

import ringattn
from common import check, memory_mib, run
from tiny_model import WORDS, save_model

KILLED_AT = 0.7
MOST_GROWTH = 0.1
MOST_RESUMED_SHARE = 0.6  # Of a whole run's time.
TOKENS = 8


def write_corpus(path: Path, records: int) -> None:
    words = np.array(WORDS, object)[np.random.default_rng(0).integers(100, size=(records, TOKENS))]
    ids, texts = [f"doc-{n}" for n in range(records)], list(map(" ".join, words))
    if path.suffix == ".jsonl":
        with path.open("w") as file:
            for key, text in zip(ids, texts, strict=True):
                file.write(f'{{"id": "{key}", "text": "{text}"}}\n')
    else:
        write = pq.write_table if path.suffix == ".parquet" else pyarrow.csv.write_csv
        write(pa.table({"id": ids, "text": texts}), path)


def measure(command: list[str]) -> tuple[float, float]:
    """Its seconds, and its peak memory in MiB."""
    start, peak = time.monotonic(), 0.0
    with subprocess.Popen(command) as process:
        while process.poll() is None:  # Its rusage would count this process's memory too.
            peak = max(peak, memory_mib(process.pid, "VmHWM"))
            time.sleep(0.02)
    if process.returncode:
        raise RuntimeError("the command failed")
    return time.monotonic() - start, peak


def kill_midway(command: list[str], progress: Path) -> float:
    """Gives the share of the rows that had been saved."""
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            if progress.exists():
                with progress.open("rb") as file:
                    state = json.loads(file.readline())
                if (share := state["done"] / state["rows"]) >= KILLED_AT:
                    process.kill()
                    return float(share)
            time.sleep(0.02)
    raise RuntimeError("the run ended before it could be killed: give more --records")


def is_same(one: Path, other: Path) -> bool:
    tables = [pq.read_table(path) for path in (one, other)]
    a, b = (table["embedding"].combine_chunks().flatten().to_numpy() for table in tables)
    # In 16 bits, a vector depends a little on its batch.
    return bool(tables[0]["id"].equals(tables[1]["id"]) and np.allclose(a, b, atol=0.05))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--format", choices=["jsonl", "parquet", "csv"], default="jsonl")
    parser.add_argument("--model", help="default: a tiny random one")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_model(folder, layers=1)
        corpus, whole, resumed = (
            folder / file for file in (f"in.{options.format}", "whole.parquet", "resumed.parquet")
        )
        with ringattn.LocalService(model=options.model or folder, device=options.device) as service:
            command = [sys.executable, "-P", "-m", "ringattn", "encode", "--id-field", "id"]
            command += ["--server", service.address, "--corpus", os.fspath(corpus), "-o"]
            write_corpus(corpus, options.records // 10)
            _, small_mib = measure([*command, str(whole)])
            write_corpus(corpus, options.records)
            whole_seconds, large_mib = measure([*command, str(whole)])
            saved = kill_midway([*command, str(resumed)], Path(f"{resumed}.progress"))
            seconds, _ = measure([*command, str(resumed), "--resume"])
        growth = f"from {small_mib:.0f} to {large_mib:.0f} MiB (at most {MOST_GROWTH:.0%} more)"
        check(large_mib <= small_mib * (1 + MOST_GROWTH), f"memory went {growth}")
        check(
            seconds <= MOST_RESUMED_SHARE * whole_seconds,
            f"from {saved:.0%}, it resumed in {seconds:.1f} s, and a whole run took "
            f"{whole_seconds:.1f} s (at most {MOST_RESUMED_SHARE:.0%} of that)",
        )
        check(is_same(whole, resumed), "every id and row was in place")


if __name__ == "__main__":
    run(main)
