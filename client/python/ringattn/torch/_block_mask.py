"""A block mask, from the forms in which callers give it."""

import hashlib

import numpy as np
import torch
from torch.nn.attention.flex_attention import BlockMask, create_mask, noop_mask

from .._errors import InvalidInputError
from ._job import Job, MaskShape

DEFAULT_BLOCK_SIZE = 128
_BLOCKS_AT_ONCE = 1024  # That a mask_mod is tried on.

Given = tuple[torch.Tensor | None, int, list[int] | None]
"""A mask, the size of its blocks, and the numbers of queries and keys that it was made for."""


def _listed(counts: torch.Tensor, indices: torch.Tensor, columns: int) -> torch.Tensor:
    """FlexAttention's lists as [heads, rows, columns]. Its own `to_dense` may drop columns."""
    used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    dense = indices.new_zeros((*counts.shape, columns + 1), dtype=torch.bool)
    dense.scatter_(-1, torch.where(used, indices, columns).long(), True)
    return dense[..., :columns].reshape(-1, counts.shape[-1], columns)


def _seen_whole(mask: BlockMask, blocks: torch.Tensor) -> torch.Tensor:
    """Whether `mask_mod` shows every pair, for rows of a sequence, a head, a row and a column."""
    size, (queries, keys) = mask.BLOCK_SIZE[0], mask.seq_lengths
    sequence, head, row, column = blocks.unbind(1)

    def sees(
        _: torch.Tensor, n: torch.Tensor, query: torch.Tensor, key: torch.Tensor
    ) -> torch.Tensor:
        query = (row[n] * size + query).clamp(max=queries - 1)
        key = (column[n] * size + key).clamp(max=keys - 1)
        return mask.mask_mod(sequence[n], head[n], query, key)

    return create_mask(sees, 1, len(blocks), size, size, blocks.device)[0].flatten(1).all(1).bool()


def _partial_block(
    mask: BlockMask, listed: torch.Tensor, sequences: int, heads: int
) -> list[int] | None:
    """The head, row and column of a listed block in which `mask_mod` hides a pair.

    FlexAttention also lists as partial the whole blocks that a sequence ends in. The answer is not
    kept, as a `mask_mod` may read tensors that change.
    """
    heads = heads if len(listed) == 1 else len(listed)
    blocks = listed.expand(sequences, heads, -1, -1).nonzero()
    for first in range(0, len(blocks), _BLOCKS_AT_ONCE):
        some = blocks[first : first + _BLOCKS_AT_ONCE]
        if len(partial := some[~_seen_whole(mask, some)]) > 0:
            return [int(index) for index in partial[0, 1:]]
    return None


def _from_flex(mask: BlockMask, block_size: int | None, sequences: int, heads: int) -> Given | str:
    size = mask.BLOCK_SIZE[0]
    if mask.BLOCK_SIZE[1] != size:
        return f"block_mask has blocks of {mask.BLOCK_SIZE}, but they must be square"
    if block_size not in (None, size):
        return f"block_size is {block_size}, but block_mask has blocks of {size}"
    if mask.kv_indices.shape[:-3].numel() != 1:
        return f"block_mask is {list(mask.shape)}, but its batch must be 1: all sequences share it"
    columns = -(-mask.seq_lengths[1] // size)
    kept = _listed(mask.kv_num_blocks, mask.kv_indices, columns)
    if mask.mask_mod is not noop_mask and (
        block := torch.compiler.disable(_partial_block)(mask, kept, sequences, heads)
    ):
        return (
            f"block_mask's mask_mod hides only a part of block {block}, but blocks must be whole. "
            "Give any causal mask or window as an option of its own"
        )
    if mask.full_kv_num_blocks is not None and mask.full_kv_indices is not None:
        kept = kept | _listed(mask.full_kv_num_blocks, mask.full_kv_indices, columns)
    return kept, size, list(mask.seq_lengths)


def to_tensor(
    mask: torch.Tensor | np.ndarray | BlockMask | None,
    block_size: int | None,
    sequences: int,
    heads: int,
) -> Given | str:
    """Or what is wrong with the mask."""
    if block_size not in (None, 64, 128):
        return f"block_size is {block_size}, but must be 64 or 128"
    if mask is None and block_size is not None:
        return f"block_size is {block_size}, but there is no block_mask"
    try:
        if isinstance(mask, BlockMask):
            return _from_flex(mask, block_size, sequences, heads)
        if isinstance(mask, np.ndarray):
            mask = torch.from_numpy(mask.copy())  # It may be read-only, or run backwards.
    except Exception as error:  # A mask_mod may raise anything, and the other ranks must hear.
        return f"block_mask cannot be read: {error}"
    return mask, DEFAULT_BLOCK_SIZE if block_size is None else block_size, None


def read(
    mask: torch.Tensor,
    block_size: int,
    lengths: list[int] | None,
    device: torch.device,
    over_group: bool,
) -> tuple[MaskShape, torch.Tensor]:
    """Its description, and its bytes where the library needs them.

    Only a group's plan gains from the values, and only those on the CPU cost no wait.
    """
    if mask.device != device:
        if not mask.is_cpu:
            raise InvalidInputError(f"block_mask's device is {mask.device}, but q's is {device}")
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise InvalidInputError("block_mask is on the CPU, where a CUDA graph cannot read it")
    values = mask.detach().contiguous().view(-1).view(torch.uint8)
    digest = None
    if over_group and mask.is_cpu:
        digest = hashlib.blake2b(np.packbits(values.numpy()).data, digest_size=16).hexdigest()
    else:
        values = values.to(device)
    dtype = str(mask.dtype).removeprefix("torch.")
    return MaskShape(tuple(mask.shape), dtype, block_size, tuple(lengths or ()), digest), values


def check(mask: MaskShape, job: Job) -> None:
    size, heads = mask.block_size, job.shape.heads
    if size not in (64, 128):
        raise InvalidInputError(f"block_size is {size}, but must be 64 or 128")
    queries, keys = max(job.queries.lengths), max(job.keys.lengths)
    blocks = (-(-queries // size), -(-keys // size))
    if mask.dtype not in ("bool", "uint8") or mask.shape not in ((1, *blocks), (heads, *blocks)):
        raise InvalidInputError(
            f"block_mask is {list(mask.shape)} of {mask.dtype}, but must be "
            f"[{heads} or 1, {blocks[0]}, {blocks[1]}] of bool or uint8, "
            f"for {queries} queries and {keys} keys in blocks of {size}"
        )
    if mask.lengths and (queries > mask.lengths[0] or keys > mask.lengths[1]):
        raise InvalidInputError(
            f"block_mask was made for {mask.lengths[0]} queries and {mask.lengths[1]} keys, "
            f"but there are {queries} and {keys}"
        )
