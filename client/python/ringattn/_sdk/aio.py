"""The SDK's client for asyncio."""

import asyncio
from collections.abc import Iterable
from typing import Self, Unpack, cast

import grpc
from google.protobuf.message import Message

from .._access import Tls
from .._errors import Error, InvalidInputError
from .._types import (
    EncodeOptions,
    EncodeResult,
    Input,
    Item,
    Model,
    OnRows,
    Pair,
    RerankOptions,
    RerankResult,
    ScoreOptions,
    ScoreResult,
    Status,
)
from ..v1 import ringattn_pb2 as pb
from .callbacks import UnwrapErrors
from .client import QUERY_SECONDS
from .encode import EncodeJob, to_items
from .messages import from_model, from_status
from .rerank import to_encode_arguments, to_rerank_result
from .retry import Retry
from .rpc import SERVICE, Endpoint, M, deadline, serialize
from .score import to_score_result, to_score_settings
from .tokenizer import Tokenizer

_CONCURRENT_CALLS = 512  # Enough to fill batches, and half of a default queue.


class AsyncChannel(Endpoint):
    _api = grpc.aio
    _channel: grpc.aio.Channel

    async def close(self) -> None:
        self._is_closed = True
        await self._channel.close(None)

    async def call(self, method: str, request: Message, reply: type[M], timeout: float | None) -> M:
        stub = self._open_channel().unary_unary(method, serialize, reply.FromString)
        with self._translate_errors():
            return cast(M, await stub(request, timeout=deadline(timeout), metadata=self._metadata))


class AsyncClient:
    """`Client`'s `encode`, `model` and `status` as coroutines. Cancelling one cancels its job.

    It belongs to the event loop that makes it, and tokenises on other threads.
    """

    def __init__(
        self,
        address: str,
        *,
        token: str | None = None,
        tls: Tls | None = None,
        retry_seconds: float | None = None,
    ) -> None:
        self._channel = AsyncChannel(address, token, tls, retry_seconds)
        self._tokenizer: Tokenizer | None = None
        self._fetching = asyncio.Lock()
        self._turns = asyncio.Semaphore(_CONCURRENT_CALLS)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def status(self, *, timeout: float | None = QUERY_SECONDS) -> Status:
        method, request = f"{SERVICE}/GetStatus", pb.GetStatusRequest()
        return from_status(await self._channel.call(method, request, pb.ServiceStatus, timeout))

    async def model(self, *, timeout: float | None = QUERY_SECONDS) -> Model:
        return from_model(await self._get_model(Retry(self._channel, timeout)))

    async def encode(
        self, inputs: str | Pair | Iterable[Input], **options: Unpack[EncodeOptions]
    ) -> EncodeResult:
        items, retry = to_items(inputs, options), Retry(self._channel, options.get("timeout"))
        try:
            async with asyncio.timeout(deadline(options.get("timeout"))):
                await self._turns.acquire()
        except TimeoutError:
            raise Error("the call timed out behind this client's other calls") from None
        try:
            with UnwrapErrors():
                return await self._encode(items, options, retry)
        finally:
            self._turns.release()

    async def _encode(
        self, items: list[Item], options: EncodeOptions, retry: Retry
    ) -> EncodeResult:
        tokenizer = self._tokenizer
        if tokenizer is None or not tokenizer.model.fingerprint:
            tokenizer = await self._current_tokenizer(retry)
        while True:
            job = None
            try:
                job = await asyncio.to_thread(EncodeJob, tokenizer, items, options)
                retry.deadline += job.tokenizing_seconds
                return await self._run(job, options.get("on_rows"), retry)
            except InvalidInputError:  # Either end may have refused for a model that is gone.
                if job and job.has_given_rows:
                    raise
                known, tokenizer = tokenizer, await self._current_tokenizer(retry)
                if known.serves(tokenizer.model):
                    raise

    async def rerank(
        self, query: str, documents: str | Iterable[str], **options: Unpack[RerankOptions]
    ) -> RerankResult:
        pairs, settings = to_encode_arguments(query, documents, options)
        return to_rerank_result(await self.encode(pairs, **settings))

    async def score(
        self, inputs: str | Iterable[Input], **options: Unpack[ScoreOptions]
    ) -> ScoreResult:
        return to_score_result(await self.encode(inputs, **to_score_settings(options)))

    async def _current_tokenizer(self, retry: Retry) -> Tokenizer:
        model = await self._get_model(retry)
        async with self._fetching:
            if self._tokenizer is None or not self._tokenizer.serves(model):
                self._tokenizer = Tokenizer(await self._get_model(retry, omit_tokenizer=False))
            return self._tokenizer

    async def _run(self, job: EncodeJob, on_rows: OnRows | None, retry: Retry) -> EncodeResult:
        for request, timeout in job.calls(on_rows, retry):
            try:
                with self._channel.encode(request, timeout) as replies:
                    async for reply in replies:
                        job.accept(reply)
            except Error as error:
                await asyncio.sleep(job.recover(error))
        return job.result()

    async def _get_model(self, retry: Retry, omit_tokenizer: bool = True) -> pb.Model:
        method, request = f"{SERVICE}/GetModel", pb.GetModelRequest(omit_tokenizer=omit_tokenizer)
        return await retry.run_async(
            lambda left: self._channel.call(method, request, pb.Model, left)
        )
