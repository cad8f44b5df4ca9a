"""Every kind of job that the soak sends, each with a check of its result."""

import asyncio
import itertools
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ringattn
from tiny_model import WORDS

Array = NDArray[Any]
Answers = dict[str, list[Array]]
"""For each pooling, the rows of each of TEXTS."""

TIMEOUT_SECONDS = 120
TOLERANCE = 1e-3
TEXTS = [" ".join(random.Random(n).choices(WORDS, k=n)) for n in range(1, 480, 15)]
QUERY = " ".join(WORDS[:5])
CAUSAL = ringattn.AttentionOptions(causal=True)


class WrongResultError(Exception):
    pass


def answers_of(client: ringattn.Client) -> Answers:
    """From a service of one rank that nothing disturbs."""
    return {
        "mean": [client.encode(text, pooling="mean").values for text in TEXTS],
        "none": [client.encode(text, pooling="none").values for text in TEXTS],
        "scores": [client.rerank(QUERY, text).scores for text in TEXTS],
    }


def causal_attention(q: Array, k: Array, v: Array) -> Array:
    """In float64. The last query lines up with the last key."""
    queries, keys, values = (x.astype(np.float64).transpose(1, 0, 2) for x in (q, k, v))
    scores = queries @ keys.transpose(0, 2, 1) / np.sqrt(q.shape[-1])
    weights = np.exp(scores) * np.tri(len(q), len(k), len(k) - len(q))
    out: Array = (weights / weights.sum(-1, keepdims=True) @ values).transpose(1, 0, 2)
    return out


class Jobs:
    """For one thread. `models` has the answers of each checkpoint that the service may run."""

    def __init__(self, address: str, seed: int, models: Sequence[Answers], ranks: int) -> None:
        self._random = random.Random(seed)
        self._arrays = np.random.default_rng(seed)
        self._models, self._ranks = models, ranks
        self._client = ringattn.Client(address)
        self._loop = asyncio.Runner()
        self._async_client = self._loop.run(self._connect(address))
        self._client.model()
        self.kinds: list[Callable[[], None]] = [
            self.short_encode,
            self.corpus,
            self.hidden_states,
            self.rerank,
            self.async_encodes,
            self.attend,
            self.context,
        ]

    def close(self) -> None:
        self._client.close()
        self._loop.run(self._async_client.close())
        self._loop.close()

    def short_encode(self) -> None:
        self._embed(self._pick(1, among=4))

    def corpus(self) -> None:
        self._embed(self._pick(self._random.randint(20, 200)))

    def hidden_states(self, on_block: Callable[[], object] = lambda: None, texts: int = 8) -> None:
        chosen, blocks = self._pick(texts), list[tuple[int, Array]]()

        def keep(first: int, rows: Array) -> None:
            blocks.append((first, rows))
            on_block()

        self._client.encode(
            [TEXTS[n] for n in chosen],
            pooling="none",
            on_rows=keep,
            execution=self._execution(),
            timeout=TIMEOUT_SECONDS,
        )
        blocks.sort(key=lambda block: block[0])
        self._check_one_model(np.concatenate([rows for _, rows in blocks]), "none", chosen)

    def rerank(self) -> None:
        chosen = self._pick(10)
        result = self._client.rerank(QUERY, [TEXTS[n] for n in chosen], timeout=TIMEOUT_SECONDS)
        self._check_one_model(result.scores, "scores", chosen)

    def async_encodes(self) -> None:
        async def one(n: int) -> None:
            result = await self._async_client.encode(
                TEXTS[n], pooling="mean", timeout=TIMEOUT_SECONDS
            )
            self._check_one_model(result.values, "mean", [n])

        async def several() -> None:
            calls = map(one, self._pick(16, among=8))
            for error in filter(None, await asyncio.gather(*calls, return_exceptions=True)):
                raise error

        self._loop.run(several())

    def attend(self) -> None:
        q, k, v = self._tensors(self._random.randint(1, 600))
        result = self._client.attend(
            {"q": q, "k": k, "v": v},
            CAUSAL,
            execution=self._execution(),
            route=self._random.choice(["coordinator", "direct", "shared-memory"]),
            timeout=TIMEOUT_SECONDS,
        )
        self._check(result.out, [causal_attention(q, k, v)])

    def context(self) -> None:
        q, k, v = self._tensors(300)
        with self._client.create_context(
            max_tokens=len(k),
            kv_heads=k.shape[1],
            head_size=k.shape[2],
            dtype="f32",
            cp_size=self._execution().cp_size,
            idle_seconds=30,
            timeout=TIMEOUT_SECONDS,
        ) as context:
            for at, end in itertools.pairwise([0, 100, 101, 300]):
                context.append(k[at:end], v[at:end], position=at, timeout=TIMEOUT_SECONDS)
                out = context.attend({"q": q[at:end]}, CAUSAL, timeout=TIMEOUT_SECONDS).out
                self._check(out, [causal_attention(q[at:end], k[:end], v[:end])])

    async def _connect(self, address: str) -> ringattn.AsyncClient:
        await (client := ringattn.AsyncClient(address)).model()
        return client

    def _pick(self, count: int, among: int = len(TEXTS)) -> list[int]:
        return self._random.choices(range(among), k=count)

    def _tensors(self, tokens: int) -> Array:
        return self._arrays.standard_normal((3, tokens, 2, 32), np.float32)

    def _execution(self) -> ringattn.Execution:
        return ringattn.Execution(
            cp_size=self._random.choice([None, *range(1, self._ranks + 1)]),
            strategy=self._random.choice(["auto", "ring", "ulysses"]),
            priority=self._random.choice(["low", "normal", "high"]),
        )

    def _embed(self, chosen: list[int]) -> None:
        result = self._client.encode(
            [TEXTS[n] for n in chosen],
            pooling="mean",
            execution=self._execution(),
            timeout=TIMEOUT_SECONDS,
        )
        self._check_one_model(result.values, "mean", chosen)

    def _check_one_model(self, got: Array, pooling: str, chosen: list[int]) -> None:
        self._check(got, [np.concatenate([m[pooling][n] for n in chosen]) for m in self._models])

    def _check(self, got: Array, allowed: list[Array]) -> None:
        if got.shape != allowed[0].shape:
            raise WrongResultError(f"the shape is {got.shape}, and not {allowed[0].shape}")
        if not (error := min(np.abs(got - want).max() for want in allowed)) <= TOLERANCE:
            raise WrongResultError(f"a value is off by {error:.2g}")
