"""A block mask as Attend's header carries it, with a bit for each block."""

from collections.abc import Mapping

import numpy as np

from .._errors import InvalidInputError
from .._files.tensors import RawTensor
from ..v1 import ringattn_pb2 as pb

_MAX_BYTES = 32 << 20


def _expected_shape(header: pb.AttendHeader, size: int) -> str:
    """As far as the header tells. The service checks the shape of a mask that it can be sent."""
    shapes: Mapping[str, list[int]] = {x.name: list(x.shape) for x in header.tensors}
    try:
        if "qkv" in shapes:
            heads = header.options.num_heads or header.plugin_config.num_heads
            queries = keys = shapes["qkv"][-2]
        else:
            heads, queries, keys = shapes["q"][-2], shapes["q"][-3], shapes["k"][-3]
    except (KeyError, IndexError):
        return f"[heads or 1, ceil(queries / {size}), ceil(keys / {size})]"
    queries = max(header.input_lengths.values, default=queries)
    keys = max(header.kv_lengths.values or header.input_lengths.values, default=keys)
    first = "1" if heads == 1 else f"{heads or 'heads'} or 1"
    return f"[{first}, {-(-queries // size)}, {-(-keys // size)}]"


def add_block_mask(header: pb.AttendHeader, mask: RawTensor, block_size: int | None) -> None:
    size = 128 if block_size is None else block_size
    if size not in (64, 128):
        raise InvalidInputError(f"block_size is {size!r:.80}, but must be 64 or 128")
    size, dtype, shape = int(size), mask.layout.dtype, mask.layout.shape
    if dtype not in ("BOOL", "U8") or len(shape) != 3:
        raise InvalidInputError(
            f"block_mask is {dtype} {list(shape)}, but must be BOOL or U8 "
            f"{_expected_shape(header, size)} in blocks of {size}"
        )
    if (packed := shape[0] * shape[1] * -(-shape[2] // 8)) > _MAX_BYTES:
        raise InvalidInputError(
            f"block_mask {list(shape)} takes {packed} bytes at a bit for each block, "
            f"but the limit is {_MAX_BYTES}. The job needs {_expected_shape(header, size)}"
        )
    kept = np.frombuffer(mask.data, np.uint8).reshape(shape)
    bits = np.packbits(kept, axis=-1, bitorder="little").tobytes()
    header.block_mask.CopyFrom(pb.BlockMask(block_size=size, shape=shape, bits=bits))
