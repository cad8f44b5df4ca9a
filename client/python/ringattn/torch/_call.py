"""Checks one rank's arguments, and describes them without their data."""

import functools
import hashlib
import math
from typing import NamedTuple

import numpy as np
import torch

from .._errors import InvalidInputError
from ._job import DTYPES, LAYOUTS, STRATEGIES, Options, Part, Run, Shape
from ._peers import Message

UNBOUNDED = 1 << 62  # A side of a window.


class Call(NamedTuple):
    shape: Shape
    options: Options
    queries: Part
    keys: Part
    key_mask: bytes | None  # A byte for each row of k. None if every key is seen.
    message: Message


class _Kind(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def check_choice(name: str, value: object, known: tuple[str, ...]) -> None:
    if value not in known:
        raise InvalidInputError(f"{name} is {value!r}, but must be one of {', '.join(known)}")


def _check_options(options: Options) -> None:
    check_choice("strategy", options.strategy, STRATEGIES)
    check_choice("layout", options.layout, LAYOUTS)
    if options.scale is not None and not 1e-30 < options.scale < 1e30:
        raise InvalidInputError(f"scale is {options.scale}, but must be between 1e-30 and 1e30")
    if options.window is not None and (len(options.window) != 2 or min(options.window) < 0):
        shown = tuple(None if side == UNBOUNDED else side for side in options.window)
        raise InvalidInputError(
            f"window is {shown}, but must be (left, right), each at least 0, or None for no limit"
        )


def _check_tensors(q: _Kind, k: _Kind, v: _Kind, packed: bool) -> None:
    form = "[tokens, heads, size]" if packed else "[batch, tokens, heads, size]"
    check_choice("q's dtype", str(q.dtype).removeprefix("torch."), DTYPES)
    check_choice("q's device", q.device.type, ("cpu", "cuda"))
    for name, (shape, dtype, device) in zip("qkv", (q, k, v), strict=True):
        if len(shape) != (3 if packed else 4) or 0 in shape[-2:]:
            raise InvalidInputError(f"{name} is {list(shape)}, but must be {form}, with some heads")
        if dtype != q.dtype:
            raise InvalidInputError(f"{name}'s dtype is {dtype}, but q's is {q.dtype}")
        if device != q.device:
            raise InvalidInputError(f"{name}'s device is {device}, but q's is {q.device}")
    if k.shape[:-1] != v.shape[:-1]:
        raise InvalidInputError(
            f"k is {list(k.shape)} and v is {list(v.shape)}, but they may differ in size alone"
        )
    if q.shape[:-3] != k.shape[:-3] or q.shape[-1] != k.shape[-1] or q.shape[-2] % k.shape[-2]:
        raise InvalidInputError(
            f"q is {list(q.shape)} and k is {list(k.shape)}, but as {form} they must differ only "
            "in their tokens and heads, and k's heads must divide q's"
        )


def _read_bounds(name: str, bounds: torch.Tensor | None) -> bytes:
    if bounds is None or bounds.dim() != 1 or bounds.dtype not in (torch.int32, torch.int64):
        raise InvalidInputError(f"{name} must be a tensor of int32 or int64 with one dimension")
    return _read(name, bounds).astype(np.int64).tobytes()


def _read_mask(mask: torch.Tensor, k: torch.Tensor) -> bytes:
    if mask.dtype != torch.bool or k.dim() != 4 or mask.shape != k.shape[:2]:
        raise InvalidInputError(
            f"key_mask is {list(mask.shape)} of {mask.dtype}, but must be [batch, keys] of "
            f"torch.bool, for k of {list(k.shape)}"
        )
    return _read("key_mask", mask).tobytes()


def _read(name: str, tensor: torch.Tensor) -> np.ndarray:
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise InvalidInputError(
            f"{name} decides the plan, so in a CUDA graph it must be on the CPU"
        )
    return np.asarray(tensor.cpu().numpy())


def _packed_part(name: str, rows: int, raw: bytes) -> Part:
    bounds = np.frombuffer(raw, np.int64)
    lengths = np.diff(bounds)
    if len(bounds) == 0 or bounds[0] != 0 or (lengths < 0).any():
        raise InvalidInputError(f"{name} is {bounds}, but must start at 0 and never fall")
    return Part(rows, lengths.tolist())


def _runs(seen: np.ndarray) -> list[Run]:
    edges = np.flatnonzero(np.diff(seen, prepend=False, append=False)).reshape(-1, 2)
    return [(start, end - start) for start, end in edges.tolist()]


def _masked_part(mask: np.ndarray, options: Options) -> Part:
    if options.causal or options.window is not None or options.block_mask is not None:
        return Part(mask.size, [mask.shape[1]] * len(mask), [_runs(row) for row in mask])
    # Positions do not matter, so the keys that are left can close up.
    return Part(int(mask.sum()), mask.sum(axis=1).tolist())


@functools.lru_cache(maxsize=128)
def _describe(
    kinds: tuple[tuple[tuple[int, ...], torch.dtype, torch.device], ...],
    bounds: tuple[bytes, bytes] | None,
    mask: bytes | None,
    options: Options,
) -> Call:
    q, k, v = (_Kind(*kind) for kind in kinds)
    _check_options(options)
    _check_tensors(q, k, v, bounds is not None)
    if bounds is not None:
        queries = _packed_part("cu_seqlens_q", q.shape[0], bounds[0])
        keys = _packed_part("cu_seqlens_k", k.shape[0], bounds[1])
        if len(queries.lengths) != len(keys.lengths):
            raise InvalidInputError(
                f"cu_seqlens_q bounds {len(queries.lengths)} sequences, "
                f"but cu_seqlens_k bounds {len(keys.lengths)}"
            )
    else:
        queries, keys = (Part(math.prod(x.shape[:2]), [x.shape[1]] * x.shape[0]) for x in (q, k))
    if mask is not None and 0 in mask:
        keys = _masked_part(np.frombuffer(mask, bool).reshape(k.shape[:2]), options)
    else:
        mask = None
    shape = Shape(
        device=q.device.type,
        dtype=str(q.dtype).removeprefix("torch."),
        packed=bounds is not None,
        sequences=len(queries.lengths),
        heads=q.shape[-2],
        kv_heads=k.shape[-2],
        head_size=q.shape[-1],
        v_head_size=v.shape[-1],
    )
    # Masks that leave as many keys still differ in the rows that they leave.
    own = [queries, keys, q.device.index, mask and hashlib.blake2b(mask).hexdigest()]
    message = Message.of("attention", shape._asdict() | options._asdict(), own)
    return Call(shape, options, queries, keys, mask, message)


def describe(
    tensors: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    cu_seqlens_q: torch.Tensor | None,
    cu_seqlens_k: torch.Tensor | None,
    key_mask: torch.Tensor | None,
    options: Options,
) -> Call:
    """Arguments that it has seen lately cost one look-up."""
    bounds = None
    if cu_seqlens_q is not None or cu_seqlens_k is not None:
        bounds = (
            _read_bounds("cu_seqlens_q", cu_seqlens_q),
            _read_bounds("cu_seqlens_k", cu_seqlens_k),
        )
    mask = None if key_mask is None else _read_mask(key_mask, tensors[1])
    kinds = tuple([(x.shape, x.dtype, x.device) for x in tensors])
    return _describe(kinds, bounds, mask, options)
