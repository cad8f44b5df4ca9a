"""The flags with which `bench attend` and `plan` describe one sequence."""

import dataclasses
from typing import TYPE_CHECKING, Annotated

from typer import Option

from .. import _types
from . import options

if TYPE_CHECKING:
    from ..internal.bench_pb2 import AttendBench


@dataclasses.dataclass
class Sequence:
    tokens: Annotated[int, Option(min=1, metavar="S", help="The length of the one sequence.")]
    heads: Annotated[int, Option(min=1, metavar="H", help="Query heads.")]
    head_size: Annotated[int, Option(min=1, metavar="D", help="Of Q and K.")]
    kv_heads: Annotated[int | None, Option(min=1, metavar="H", help="By default --heads.")] = None
    v_head_size: Annotated[
        int | None, Option(min=1, metavar="D", help="By default --head-size.")
    ] = None
    dtype: Annotated[_types.DType, Option(help="Of Q, K and V.")] = "bf16"
    causal: options.Causal = False
    window: options.Window = None

    def describe(self, **more: object) -> "AttendBench":
        from .._sdk.messages import build, to_enum, to_window
        from ..internal import bench_pb2
        from ..v1 import ringattn_pb2

        more["dtype"] = to_enum(ringattn_pb2.DType, self.dtype)
        more["window"] = to_window(options.parse_window(self.window))
        return build(bench_pb2.AttendBench, **vars(self) | more)
