"""The SDK's client for asyncio."""

import asyncio
from collections.abc import Iterable
from typing import Self, Unpack

import grpc
from google.protobuf.message import Message

from .._access import Tls
from .._errors import InvalidInputError
from .._types import (
    EncodeOptions,
    EncodeResult,
    Input,
    Model,
    OnRows,
    Pair,
    RerankOptions,
    RerankResult,
    Status,
)
from ..v1 import ringattn_pb2 as pb
from .client import QUERY_SECONDS
from .encode import EncodeJob, to_items
from .messages import from_model, from_status
from .rerank import to_encode_arguments, to_rerank_result
from .rpc import SERVICE, Endpoint, M, deadline, serialize
from .tokenizer import Tokenizer

_CONCURRENT_CALLS = 512  # Enough to fill batches, and half of a default queue.


class AsyncChannel(Endpoint):
    def __init__(self, address: str, token: str | None = None, tls: Tls | None = None) -> None:
        super().__init__(address, token, tls)
        self._channel: grpc.aio.Channel = self._connect(grpc.aio)

    async def close(self) -> None:
        await self._channel.close(None)

    async def call(self, method: str, request: Message, reply: type[M], timeout: float | None) -> M:
        stub = self._channel.unary_unary(method, serialize, reply.FromString)
        with self._translate_errors():
            return await stub(request, timeout=deadline(timeout), metadata=self._metadata)


class AsyncClient:
    """`Client`'s `encode`, `model` and `status` as coroutines. Cancelling one cancels its job.

    It belongs to the event loop that makes it, and tokenises on other threads.
    """

    def __init__(self, address: str, *, token: str | None = None, tls: Tls | None = None) -> None:
        self._channel = AsyncChannel(address, token, tls)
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
        return from_model(await self._get_model(timeout))

    async def encode(
        self, inputs: str | Pair | Iterable[Input], **options: Unpack[EncodeOptions]
    ) -> EncodeResult:
        async with self._turns:
            return await self._encode(inputs, options)

    async def _encode(
        self, inputs: str | Pair | Iterable[Input], options: EncodeOptions
    ) -> EncodeResult:
        items = to_items(inputs, options)
        known, job, timeout = self._tokenizer, None, options.get("timeout")
        if known is not None and known.model.fingerprint:
            try:
                job = await asyncio.to_thread(EncodeJob, known, items, options)
                return await self._run(job, options.get("on_rows"))
            except InvalidInputError:
                if (job and job.has_rows) or await self._current_tokenizer(timeout) is known:
                    raise
        tokenizer = await self._current_tokenizer(timeout)
        job = await asyncio.to_thread(EncodeJob, tokenizer, items, options)
        return await self._run(job, options.get("on_rows"))

    async def rerank(
        self, query: str, documents: str | Iterable[str], **options: Unpack[RerankOptions]
    ) -> RerankResult:
        pairs, settings = to_encode_arguments(query, documents, options)
        return to_rerank_result(await self.encode(pairs, **settings))

    async def _current_tokenizer(self, timeout: float | None) -> Tokenizer:
        model = await self._get_model(timeout)
        async with self._fetching:
            if self._tokenizer is None or not self._tokenizer.serves(model):
                self._tokenizer = Tokenizer(await self._get_model(timeout, omit_tokenizer=False))
            return self._tokenizer

    async def _run(self, job: EncodeJob, on_rows: OnRows | None) -> EncodeResult:
        for request, timeout in job.calls(on_rows):
            with self._channel.encode(request, timeout) as replies:
                async for reply in replies:
                    job.accept(reply)
        return job.result()

    async def _get_model(self, timeout: float | None, omit_tokenizer: bool = True) -> pb.Model:
        request = pb.GetModelRequest(omit_tokenizer=omit_tokenizer)
        return await self._channel.call(f"{SERVICE}/GetModel", request, pb.Model, timeout)
