"""How much of `bench encode`'s rate reaches callers of the gateway, with BERT-base's shape.

With --device cpu, a model of one thin layer stands in, and only the gateway's own CPU time for a
request is reported.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import itertools
import json
import random
import statistics
import string
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import uvloop
from safetensors.numpy import save_file

import ringattn
from common import check, cpu_seconds, run, serving
from ringattn._gateway.settings import Settings
from ringattn._gateway.supervisor import Gateway
from tiny_model import bert_shapes

WIDTH = 768
LEAST_SHARES = {(32, 50): 0.80, (8, 512): 0.85}  # By texts and tokens in a request.
LEAST_SINGLE_TEXTS = 6000
MOST_IDLE_MS = 4.0
CALLERS = {(32, 50): 96, (8, 512): 48, (1, 50): 256}
WARM_UP_SECONDS = 0.5
# This share of the words has never been sent before. Each is a run of this mark in a request's
# template, which gets random digits, and so is one unknown token.
NEW_WORDS, MARK = 0.05, "#"
ROUTES = {
    "embed": ("/embed", "inputs", {}),
    "openai": ("/v1/embeddings", "input", {"encoding_format": "base64"}),  # As its client asks.
}


@dataclasses.dataclass
class Load:
    port: int
    requests: list[bytes]
    callers: int
    begin: float
    """Requests count if they end from then until `end`. Every process reads the same clock."""
    end: float


def save_weights(folder: Path, layers: int, inner: int) -> None:
    """Real files, since a service with --random-weights has no tokenizer."""
    chance = np.random.default_rng(0)
    tensors = {
        name: (0.02 * chance.standard_normal(shape, "f") + name.endswith("Norm.weight")).astype("e")
        for name, shape in bert_shapes(30_522, WIDTH, inner, layers).items()
    }
    save_file(tensors, folder / "model.safetensors")
    config = {"model_type": "bert", "num_hidden_layers": layers, "intermediate_size": inner}
    (folder / "config.json").write_text(json.dumps(config))


def save_vocabulary(folder: Path) -> list[str]:
    """For WordPiece, and of BERT's size. Returns its words, which are a token each."""
    chance = random.Random(0)
    drawn = ("".join(chance.choices(string.ascii_lowercase, k=3 + n % 4)) for n in range(40_000))
    words = list(dict.fromkeys(drawn))[:30_000]
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    (folder / "vocab.txt").write_text("\n".join(special + words))
    return words


def make_requests(words: list[str], route: str, texts: int, tokens: int) -> list[bytes]:
    path, field, more = ROUTES[route]
    chance, requests = random.Random(1), []
    words = words + [MARK * 9] * round(len(words) * NEW_WORDS / (1 - NEW_WORDS))
    for _ in range(64):
        inputs = [" ".join(chance.choices(words, k=tokens - 2)) for _ in range(texts)]
        body = json.dumps({field: inputs} | more)
        head = f"POST {path} HTTP/1.1\r\nHost: bench\r\nContent-Length: {len(body)}\r\n\r\n"
        requests.append((head + body).encode())
    return requests


def fill_in(templates: list[bytes]) -> Iterator[bytes]:
    chance = np.random.default_rng()
    requests = [np.frombuffer(template, np.uint8).copy() for template in templates]
    for request, marks in itertools.cycle([(r, np.flatnonzero(r == ord(MARK))) for r in requests]):
        request[marks] = ord("0") + 10 * chance.random(len(marks))
        yield request.tobytes()


async def call_until(load: Load, requests: Iterator[bytes], times: list[float]) -> None:
    """A bare client, which reads each reply whole and does not parse it."""
    reader, writer = await asyncio.open_connection("127.0.0.1", load.port, limit=1 << 22)
    with contextlib.closing(writer):
        for request in requests:
            start = time.monotonic()
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(head.split(b"Content-Length: ")[1].split()[0]))
            if not head.startswith(b"HTTP/1.1 200"):
                raise RuntimeError(body.decode())
            if (now := time.monotonic()) >= load.end:
                return
            if now >= load.begin:
                times.append(now - start)


def drive(load: Load) -> list[float]:
    """The seconds of each request that counts."""
    times: list[float] = []

    async def call() -> None:
        requests = fill_in(load.requests)
        await asyncio.gather(*(call_until(load, requests, times) for _ in range(load.callers)))

    uvloop.run(call())
    return times


def bench_rate(client: ringattn.Client, tokens: int) -> float:
    """In tokens a second, on a batch as large as those that the coordinator packs."""
    job = {"batch": 16_384 // tokens, "tokens": tokens}
    return float(1000 * job["batch"] * tokens / client._channel.bench(encode=job, seconds=0.5).ms)


@dataclasses.dataclass
class Bench:
    options: argparse.Namespace
    client: ringattn.Client
    gateway: Gateway
    pool: ProcessPoolExecutor
    words: list[str]

    def measure(self, route: str, shape: tuple[int, int], callers: int) -> tuple[float, float, str]:
        """Requests a second, their median in ms, and the gateway's cost in words."""
        drivers = min(self.options.drivers, callers)
        requests = make_requests(self.words, route, *shape)
        begin, seconds = time.monotonic() + WARM_UP_SECONDS, self.options.seconds
        load = Load(self.gateway.http_port, requests, callers // drivers, begin, begin + seconds)
        runs = self.pool.map(drive, [load] * drivers)
        time.sleep(max(begin - time.monotonic(), 0))
        before = cpu_seconds(*self.gateway.pids)
        time.sleep(max(load.end - time.monotonic(), 0))
        spent = cpu_seconds(*self.gateway.pids) - before
        times = list(itertools.chain(*runs))
        rate, cost = len(times) / seconds, 1000 * spent / len(times)
        return rate, 1000 * statistics.median(times), f"{cost:.2f} ms of gateway CPU a request"

    def run(self, route: str) -> None:
        for shape, callers in [*CALLERS.items(), ((1, 50), 1)]:
            if self.options.device == "cpu" and shape[0] > 1:
                callers = 3  # A CPU takes seconds over the requests of more.
            rate, median, cost = self.measure(route, shape, callers)
            name = f"{route}, {shape[0]} x {shape[1]}, {callers} at a time: {cost}"
            if self.options.device == "cpu":
                print(name, flush=True)
            elif callers == 1:
                check(
                    median < MOST_IDLE_MS,
                    f"{name}, median {median:.2f} ms (under {MOST_IDLE_MS:g})",
                )
            elif least := LEAST_SHARES.get(shape):
                tokens = rate * shape[0] * shape[1]
                share = tokens / bench_rate(self.client, shape[1])
                figures = f"{name}, {tokens:,.0f} tokens/s, {share:.0%} of bench encode"
                check(share >= least, f"{figures} (at least {least:.0%})")
            else:
                figures = f"{name}, {rate:,.0f} texts/s (at least {LEAST_SINGLE_TEXTS:,})"
                check(rate >= LEAST_SINGLE_TEXTS, figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--route", choices=list(ROUTES), action="append", help="By default both.")
    parser.add_argument("--processes", type=int, help="Of the gateway.")
    parser.add_argument("--drivers", type=int, default=3, help="Processes that send the requests.")
    parser.add_argument("--seconds", type=float, default=2, help="For each figure.")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        model = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        save_weights(model, *((1, 16) if options.device == "cpu" else (12, 4 * WIDTH)))
        words = save_vocabulary(model)
        client = stack.enter_context(serving(model=model, ranks=1, device=options.device))
        pool = stack.enter_context(ProcessPoolExecutor(options.drivers, get_context("spawn")))
        started = pool.map(drive, [Load(0, [], 0, 0, 0)] * options.drivers)
        gateway = Gateway(Settings(http="127.0.0.1:0", processes=options.processes))
        stack.enter_context(gateway.serving(client._channel.address))
        list(started)
        bench = Bench(options, client, gateway, pool, words)
        bench.measure("embed", (32, 50), 1 if options.device == "cpu" else 96)  # It fills caches.
        for route in options.route or ROUTES:
            bench.run(route)


if __name__ == "__main__":
    run(main)
