"""The flags with which `bench attend` and `plan` describe one sequence."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from .. import _types
from . import options

if TYPE_CHECKING:
    from ..internal.bench_pb2 import AttendBench

Tokens = Annotated[int, Option(min=1, metavar="S", help="The length of the one sequence.")]
Heads = Annotated[int, Option(min=1, metavar="H", help="Query heads.")]
HeadSize = Annotated[int, Option(min=1, metavar="D", help="Of Q and K.")]
KvHeads = Annotated[int | None, Option(min=1, metavar="H", help="By default --heads.")]
VHeadSize = Annotated[int | None, Option(min=1, metavar="D", help="By default --head-size.")]
DType = Annotated[_types.DType, Option(help="Of Q, K and V.")]


def describe(
    tokens: int,
    heads: int,
    head_size: int,
    kv_heads: int | None,
    v_head_size: int | None,
    dtype: _types.DType,
    causal: bool,
    window: str | None,
    **more: object,
) -> "AttendBench":
    from .._sdk.messages import build, to_enum, to_window
    from ..internal import bench_pb2
    from ..v1 import ringattn_pb2

    return build(
        bench_pb2.AttendBench,
        dtype=to_enum(ringattn_pb2.DType, dtype),
        tokens=tokens,
        heads=heads,
        head_size=head_size,
        kv_heads=kv_heads,
        v_head_size=v_head_size,
        causal=causal,
        window=to_window(options.parse_window(window)),
        **more,
    )
