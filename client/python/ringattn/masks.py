"""Common block masks, as arrays of bool in [1, blocks, blocks]. See docs/block-masks.md.

A block is kept if any of its queries should see any of its keys. All of its pairs are then seen.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from ._errors import InvalidInputError

__all__ = ["chunks", "documents", "sinks_with_window", "tile_order", "window_3d"]


def _check(name: str, value: object, least: int) -> None:
    if not isinstance(value, int | np.integer) or value < least:
        raise InvalidInputError(f"{name} is {value!r}, but must be a whole number from {least} up")


def _check_axes(name: str, values: Sequence[int], least: int) -> None:
    if np.shape(values) != (3,):
        raise InvalidInputError(f"{name} is {values!r}, but must be (frames, height, width)")
    for axis, value in enumerate(values):
        _check(f"{name}[{axis}]", value, least)


def _blocks(tokens: int, block_size: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The first and the last token of each block."""
    _check("tokens", tokens, 0)
    _check("block_size", block_size, 1)
    if block_size not in (64, 128):
        raise InvalidInputError(f"block_size is {block_size!r}, but must be 64 or 128")
    firsts = np.arange(0, tokens, block_size, dtype=np.int64)
    return firsts, np.minimum(firsts + block_size, tokens) - 1


def _tiled(
    shape: Sequence[int], tile: Sequence[int]
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """Tile by tile: each token's index in rows, its three coordinates, and its tile."""
    _check_axes("shape", shape, 1)
    _check_axes("tile", tile, 1)
    places = np.indices(shape).reshape(3, -1)
    tiles = np.ravel_multi_index(tuple(places // np.array(tile, np.int64)[:, None]), tuple(shape))
    order = np.argsort(tiles, kind="stable")
    return order, places[:, order], tiles[order]


def tile_order(shape: Sequence[int], tile: Sequence[int]) -> NDArray[np.int64]:
    """The indices that take a video's tokens from row after row to tile after tile.

    `shape` and `tile` are (frames, height, width). `order.argsort()` takes them back.
    """
    return _tiled(shape, tile)[0]


def window_3d(
    shape: Sequence[int],
    window: Sequence[int],
    *,
    tile: Sequence[int] | None = None,
    text_tokens: int = 0,
    block_size: int = 128,
) -> NDArray[np.bool_]:
    """Each token of a video sees those up to `window` away along frames, height and width.

    Tokens lie row after row, or with `tile` as `tile_order` puts them. Any `text_tokens` follow
    the video. They see every token, and every token sees them.
    """
    _check_axes("shape", shape, 1)
    _check_axes("window", window, 0)
    _check("text_tokens", text_tokens, 0)
    _, places, tiles = _tiled(shape, (1, 1, shape[2]) if tile is None else tile)
    firsts, lasts = _blocks(len(tiles) + text_tokens, block_size)

    # What a block has of one tile is taken as the box round those tokens.
    starts = np.union1d(firsts[firsts < len(tiles)], np.flatnonzero(np.diff(tiles)) + 1)
    low, high = (bound.reduceat(places, starts, axis=1) for bound in (np.minimum, np.maximum))
    reach = np.minimum(window, shape)[:, None]
    blocks = starts // block_size
    kept = np.zeros((1, len(firsts), len(firsts)), bool)
    for box, block in enumerate(blocks):
        near = (low <= high[:, [box]] + reach) & (high >= low[:, [box]] - reach)
        kept[0, block, blocks[near.all(axis=0)]] = True
    has_text = lasts >= len(tiles)
    kept[0, has_text] = kept[0, :, has_text] = True
    return kept


def sinks_with_window(
    tokens: int, sinks: int, window: int, *, block_size: int = 128
) -> NDArray[np.bool_]:
    """Each token sees the first `sinks` tokens, and the `window` before it. Use it with causal."""
    _check("sinks", sinks, 0)
    _check("window", window, 0)
    firsts, lasts = _blocks(tokens, block_size)
    recent = lasts >= firsts[:, None] - min(window, tokens)
    kept: NDArray[np.bool_] = (firsts <= lasts[:, None]) & (recent | (firsts < sinks))
    return kept[None]


def _runs(ends: NDArray[np.int64], earlier: int, block_size: int) -> NDArray[np.bool_]:
    """Each run of tokens sees itself and the `earlier` runs before it."""
    first_runs, last_runs = np.searchsorted(ends, _blocks(int(ends[-1]), block_size), "right")
    kept: NDArray[np.bool_] = (first_runs <= last_runs[:, None]) & (
        last_runs >= first_runs[:, None] - earlier
    )
    return kept[None]


def documents(
    lengths: Iterable[int], *, block_size: int = 128, share_blocks: bool = False
) -> NDArray[np.bool_]:
    """Each token sees those of its own document.

    Documents that meet inside a block would see each other, which is refused unless `share_blocks`.
    """
    lengths = list(lengths)
    for index, length in enumerate(lengths):
        _check(f"lengths[{index}]", length, 0)
    ends = np.cumsum([0, *lengths])
    kept = _runs(ends, 0, block_size)
    inside = np.flatnonzero((ends % block_size != 0) & (ends < ends[-1]))
    if len(inside) > 0 and not share_blocks:
        raise InvalidInputError(
            f"document {inside[0] - 1} ends at token {ends[inside[0]]}, inside a block of "
            f"{block_size}, so it and the next would see each other. Give the documents as "
            "sequences of their own, or allow it with share_blocks=True"
        )
    return kept


def chunks(
    tokens: int, chunk: int, earlier: int | None = 0, *, block_size: int = 128
) -> NDArray[np.bool_]:
    """Each token sees its own chunk and `earlier` chunks before it, or all of those with None."""
    _check("chunk", chunk, 1)
    if earlier is not None:
        _check("earlier", earlier, 0)
    _blocks(tokens, block_size)
    if chunk % block_size != 0:
        raise InvalidInputError(
            f"chunk is {chunk}, but must be a multiple of block_size, which is {block_size}"
        )
    ends = np.append(np.arange(chunk, tokens, chunk), tokens)
    return _runs(ends, len(ends) if earlier is None else min(earlier, len(ends)), block_size)
