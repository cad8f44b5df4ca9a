"""The Attend call, on raw bytes: a header and chunks go up, and the same come down."""

import struct
from collections.abc import Mapping

from .._errors import Error, InvalidInputError, unknown_name
from .._files.tensors import Layout, RawTensor
from .._routes.choice import Router, wants_plan
from .._routes.link import Sink
from .._types import AttentionOptions, Execution, OnProgress, Report, Route
from ..v1 import ringattn_pb2 as pb
from .callbacks import UnwrapErrors, wrap_errors
from .messages import build, to_enum, to_execution, to_window
from .plugin import to_plugin_config
from .retry import Retry
from .rpc import Channel
from .tensor_call import TensorCall

_STREAMED = ("q", "k", "v", "qkv", "relative_attention_bias", "alibi_slopes")
_LENGTHS = ("input_lengths", "kv_lengths")
_IN_HEADER = (*_LENGTHS, "block_mask")


def _lengths(name: str, tensor: RawTensor) -> pb.Lengths:
    dtype, shape = tensor.layout.dtype, tensor.layout.shape
    if dtype not in ("I32", "I64") or len(shape) != 1:
        raise InvalidInputError(f"{name} is {dtype} {list(shape)}, and must be I32 or I64 [batch]")
    code = "i" if dtype == "I32" else "q"
    return pb.Lengths(values=struct.unpack(f"<{shape[0]}{code}", tensor.data))


def to_info(name: str, layout: Layout) -> pb.TensorInfo:
    if name in _IN_HEADER:
        raise InvalidInputError(f"a context takes no {name}")
    if name not in _STREAMED:
        raise unknown_name("tensor", name, _STREAMED + _IN_HEADER)
    if layout.dtype not in ("F32", "F16", "BF16"):
        raise InvalidInputError(f"{name} is {layout.dtype}, and must be F32, F16 or BF16")
    dtype = to_enum(pb.DType, layout.dtype.lower())
    return build(pb.TensorInfo, name=name, dtype=dtype, shape=layout.shape)


def to_options(options: AttentionOptions) -> pb.AttentionOptions:
    if isinstance(options, Mapping):
        raise InvalidInputError("options is a mapping, not a ringattn.AttentionOptions")
    return build(
        pb.AttentionOptions,
        num_heads=options.num_heads,
        q_scaling=options.q_scaling,
        softcap=options.softcap,
        causal=options.causal,
        window=to_window(options.window),
        max_distance=options.max_distance,
    )


class AttendJob:
    """Making one checks all that can be checked without a service."""

    def __init__(
        self,
        tensors: Mapping[str, RawTensor],
        options: AttentionOptions | None,
        execution: Execution | None,
        route: Route = "auto",
    ) -> None:
        self._route = route
        options = options or AttentionOptions()
        settings, plugin = to_options(options), options.plugin_config
        self._streamed = {name: x for name, x in tensors.items() if name not in _IN_HEADER}
        lengths = {name: _lengths(name, tensors[name]) for name in _LENGTHS if name in tensors}
        self._header = pb.AttendHeader(
            tensors=[to_info(name, tensor.layout) for name, tensor in self._streamed.items()],
            options=settings,
            execution=to_execution(execution),
            plugin_config=None if plugin is None else to_plugin_config(plugin),
            want_plan=wants_plan(route, self._streamed.values()),
            input_lengths=lengths.get("input_lengths"),
            kv_lengths=lengths.get("kv_lengths"),
        )
        if "block_mask" in tensors:
            from .block_mask import add_block_mask

            add_block_mask(self._header, tensors["block_mask"], options.block_size)
        elif options.block_size is not None:
            raise InvalidInputError("block_size is set, but there is no tensor block_mask")

    @property
    def ranks_needed(self) -> int:
        """The fewest ranks that a service must have, or 0 if the job does not say."""
        plugin = self._header.plugin_config
        named = (rank + 1 for rank in plugin.cp_group)
        return max(0, self._header.execution.cp_size, plugin.cp_size, *named)

    def run(
        self,
        channel: Channel,
        router: Router,
        sink: Sink,
        timeout: float | None,
        on_progress: OnProgress,
    ) -> Report:
        """The service keeps no copy of the input, so a job that it loses is sent again."""
        retry, tell = Retry(channel, timeout), wrap_errors(on_progress)
        header = self._header
        first = pb.AttendRequest(header=header)
        call = TensorCall(
            channel, router, first, self._streamed, sink, self._route, retry.deadline, tell
        )
        with UnwrapErrors():
            report = retry.run(lambda left: call.attempt("Attend", header.want_plan, left))
        if header.HasField("block_mask") and report.density is None:
            raise Error("block_mask is set, but the service is of a release that takes none")
        return report
