"""The flags with which `bench attend` and `plan` describe one sequence."""

import dataclasses
from typing import TYPE_CHECKING, Annotated

from typer import Option

from .. import _types
from .._errors import InvalidInputError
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
    density: Annotated[
        float | None, Option(metavar="P", help="Keep this share of each row's blocks, at random.")
    ] = None
    block_size: options.BlockSize = None

    def describe(self, **more: object) -> "AttendBench":
        from .._sdk.messages import build, to_enum, to_window
        from ..internal import bench_pb2
        from ..v1 import ringattn_pb2

        if self.density is not None and not 0 < self.density <= 1:
            raise InvalidInputError(
                f"--density is {self.density:g}, and must be above 0 and at most 1"
            )
        if self.block_size is not None and self.density is None:
            raise InvalidInputError("--block-size needs --density")
        more["dtype"] = to_enum(ringattn_pb2.DType, self.dtype)
        more["window"] = to_window(options.parse_window(self.window))
        return build(bench_pb2.AttendBench, **vars(self) | more)
