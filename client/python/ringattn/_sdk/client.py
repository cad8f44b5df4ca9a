"""The SDK's client. NumPy and the tokenizer load only in the calls that need them."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Self, Unpack

from .._access import Tls
from .._errors import Error, InvalidInputError
from .._files.output import check_output
from .._files.tensors import read_tensors, write_tensors
from .._routes.choice import Router
from .._types import (
    AttendResult,
    AttentionOptions,
    DType,
    EncodeOptions,
    EncodeResult,
    Execution,
    Input,
    Model,
    OnProgress,
    OnRows,
    Pair,
    Report,
    RerankOptions,
    RerankResult,
    Route,
    ScoreOptions,
    ScoreResult,
    Status,
)
from ..v1 import ringattn_pb2 as pb
from .attend import AttendJob
from .callbacks import UnwrapErrors, no_progress
from .context import Context
from .messages import build, from_model, from_status, to_enum, to_execution
from .rerank import to_encode_arguments, to_rerank_result
from .retry import Retry
from .rpc import SERVICE, Channel
from .score import to_score_result, to_score_settings

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from .encode import EncodeJob
    from .tokenizer import Tokenizer

QUERY_SECONDS = 30


class Client:
    """A connection to a service at HOST:PORT. `token` and `tls` are for one that asks for them.

    Threads may share a client. The service gives each client an equal share of its time.

    If a service that it has reached is lost, calls that are safe to repeat wait for its return:
    until their timeout, or for a minute if they have none. `retry_seconds` sets another limit.

    Jobs take a `timeout` in seconds, and an `on_progress(stage, done, total)` that may be called
    from another thread. The stages are "upload" and "download", in bytes, and "compute".
    """

    def __init__(
        self,
        address: str,
        *,
        token: str | None = None,
        tls: Tls | None = None,
        retry_seconds: float | None = None,
    ) -> None:
        self._channel = Channel(address, token, tls, retry_seconds)
        self._router = Router(address)
        self._tokenizer: Tokenizer | None = None

    def close(self) -> None:
        self._channel.close()
        self._router.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def status(self, *, timeout: float | None = QUERY_SECONDS) -> Status:
        """The present state. Unlike other calls, it does not wait for a lost service."""
        request = pb.GetStatusRequest()
        reply = self._channel.call(f"{SERVICE}/GetStatus", request, pb.ServiceStatus, timeout)
        return from_status(reply)

    def model(self, *, timeout: float | None = QUERY_SECONDS) -> Model:
        return from_model(self._get_model(Retry(self._channel, timeout)))

    def encode(
        self, inputs: str | Pair | Iterable[Input], **options: Unpack[EncodeOptions]
    ) -> EncodeResult:
        """Embeddings of texts or of token ids. `EncodeOptions` describes the keyword arguments."""
        from .encode import EncodeJob, to_items

        items, on_rows = to_items(inputs, options), options.get("on_rows")
        retry, tokenizer = Retry(self._channel, options.get("timeout")), self._tokenizer
        if tokenizer is None or not tokenizer.model.fingerprint:
            tokenizer = self._current_tokenizer(retry)
        with UnwrapErrors():
            while True:
                job = None
                try:
                    job = EncodeJob(tokenizer, items, options)
                    retry.deadline += job.tokenizing_seconds
                    return self._run(job, on_rows, retry)
                except InvalidInputError:  # Either end may have refused for a model that is gone.
                    if job and job.has_given_rows:
                        raise
                    known, tokenizer = tokenizer, self._current_tokenizer(retry)
                    if known.serves(tokenizer.model):
                        raise

    def rerank(
        self, query: str, documents: str | Iterable[str], **options: Unpack[RerankOptions]
    ) -> RerankResult:
        """Each document's score for the query, as sentence-transformers' CrossEncoder gives it."""
        pairs, settings = to_encode_arguments(query, documents, options)
        return to_rerank_result(self.encode(pairs, **settings))

    def score(self, inputs: str | Iterable[Input], **options: Unpack[ScoreOptions]) -> ScoreResult:
        """Each token's log-probability under a causal language model. No template wraps a text."""
        return to_score_result(self.encode(inputs, **to_score_settings(options)))

    def attend(
        self,
        tensors: Mapping[str, ArrayLike],
        options: AttentionOptions | None = None,
        *,
        execution: Execution | None = None,
        route: Route = "auto",
        timeout: float | None = None,
        on_progress: OnProgress = no_progress,
    ) -> AttendResult:
        """Attention over "q", "k" and "v", or "qkv": NumPy arrays, or PyTorch tensors.

        docs/attention.md lists the other tensors, and docs/routes.md the ways that they travel.
        """
        from .arrays import ArraySink, to_raw

        raw = {name: to_raw(name, values) for name, values in tensors.items()}
        job, sink = AttendJob(raw, options, execution, route), ArraySink()
        report = job.run(self._channel, self._router, sink, timeout, on_progress)
        return sink.result(tensors.get("q", tensors.get("qkv")), report)

    def attend_file(
        self,
        source: str | os.PathLike[str],
        target: str | os.PathLike[str],
        options: AttentionOptions | None = None,
        *,
        execution: Execution | None = None,
        route: Route = "auto",
        timeout: float | None = None,
        on_progress: OnProgress = no_progress,
    ) -> Report:
        """`attend` from one safetensors file to another, neither of which need fit in memory."""
        check_output(Path(target), [Path(source)])
        job = AttendJob(read_tensors(Path(source)), options, execution, route)
        with write_tensors(Path(target)) as writer:
            return job.run(self._channel, self._router, writer, timeout, on_progress)

    def create_context(
        self,
        *,
        max_tokens: int,
        kv_heads: int,
        head_size: int,
        dtype: DType,
        v_head_size: int | None = None,
        cp_size: int | None = None,
        idle_seconds: float | None = None,
        timeout: float | None = None,
    ) -> Context:
        """Reserves room on `cp_size` ranks, or on all, for K and V that stay between calls.

        The context expires after `idle_seconds` without a call, by default the service's limit.
        """
        request = build(
            pb.CreateContextRequest,
            max_tokens=max_tokens,
            kv_heads=kv_heads,
            head_size=head_size,
            dtype=to_enum(pb.DType, dtype),
            v_head_size=v_head_size,
            cp_size=to_execution(Execution(cp_size=cp_size)).cp_size,
            idle_seconds=idle_seconds,
        )
        method = f"{SERVICE}/CreateContext"
        reply = Retry(self._channel, timeout).run(
            lambda left: self._channel.call(method, request, pb.Context, left)
        )
        return Context(self, reply.id)

    def _get_model(self, retry: Retry, omit_tokenizer: bool = True) -> pb.Model:
        method, request = f"{SERVICE}/GetModel", pb.GetModelRequest(omit_tokenizer=omit_tokenizer)
        return retry.run(lambda left: self._channel.call(method, request, pb.Model, left))

    def _current_tokenizer(self, retry: Retry) -> Tokenizer:
        """Asks for the model, as a service may restart with another one."""
        from .tokenizer import Tokenizer

        tokenizer = self._tokenizer
        if tokenizer is None or not tokenizer.serves(self._get_model(retry)):
            tokenizer = self._tokenizer = Tokenizer(self._get_model(retry, omit_tokenizer=False))
        return tokenizer

    def _run(self, job: EncodeJob, on_rows: OnRows | None, retry: Retry) -> EncodeResult:
        """Within `UnwrapErrors`."""
        for request, timeout in job.calls(on_rows, retry):
            try:
                # gRPC never frees a call that is read on this thread and left early by a callback.
                with (
                    self._channel.stream(
                        f"{SERVICE}/Encode", iter([request]), pb.EncodeResponse, timeout
                    )
                    if on_rows or job.on_progress
                    else self._channel.encode(request, timeout)
                ) as replies:
                    for reply in replies:
                        job.accept(reply)
            except Error as error:
                time.sleep(job.recover(error))
        return job.result()
