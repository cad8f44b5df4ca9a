"""The operator `ringattn::attention`, and the two functions that call it."""

from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.nn.attention.flex_attention import BlockMask

from .._errors import Error, InvalidInputError
from . import _block_mask
from ._call import UNBOUNDED, describe
from ._job import Options
from ._ring import Tensors, alone, ring_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Window = tuple[int | None, int | None]

_library = torch.library.Library("ringattn", "DEF")
_library.define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None, "
    "Tensor? key_mask=None, bool causal=False, float? scale=None, SymInt[]? window=None, "
    'float? softcap=None, bool sage=False, str? group=None, str strategy="auto", '
    'str layout="contiguous", bool return_lse=False, Tensor? block_mask=None, '
    f"int block_size={_block_mask.DEFAULT_BLOCK_SIZE}, SymInt[]? block_mask_lengths=None) "
    "-> (Tensor, Tensor)",
    tags=torch.Tag.pt2_compliant_tag,
)


def gradient_problem(**tensors: torch.Tensor) -> str | None:
    for name, x in tensors.items():
        if (x.requires_grad and torch.is_grad_enabled()) or forward_ad.unpack_dual(
            x
        ).tangent is not None:
            return (
                f"{name} needs a gradient, but ringattn computes none. "
                "Call it under torch.no_grad() or torch.inference_mode()"
            )
    return None


def _readable(x: torch.Tensor) -> torch.Tensor:
    """`x` itself if its rows are evenly spaced and aligned, with each one's heads side by side."""
    alignment = 16 if x.is_cuda else x.itemsize
    if x.is_contiguous():
        return x if x.data_ptr() % alignment == 0 else x.clone()
    *counts, heads, size = x.shape
    *strides, head_stride, value_stride = x.stride()
    rows = [(count, stride) for count, stride in zip(counts, strides, strict=True) if count > 1]
    row_stride = rows[-1][1] if rows else heads * size
    if (
        (size == 1 or value_stride == 1)
        and (heads == 1 or head_stride == size)
        and heads * size <= row_stride <= 1 << 30
        and (len(rows) < 2 or rows[0][1] == rows[1][0] * row_stride)
        and (x.data_ptr() | row_stride * x.itemsize) % alignment == 0
    ):
        return x
    return x.contiguous()


def _outputs(q: torch.Tensor, v: torch.Tensor, with_lse: bool) -> tuple[torch.Tensor, torch.Tensor]:
    rows = q.shape[:-1]
    lse = q.new_empty(rows if with_lse else (0,), dtype=torch.float32)
    return q.new_empty(rows + v.shape[-1:]), lse


def _run(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor | None = None,
    cu_seqlens_k: torch.Tensor | None = None,
    key_mask: torch.Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: list[int] | None = None,
    softcap: float | None = None,
    sage: bool = False,
    group: str | None = None,
    strategy: str = "auto",
    layout: str = "contiguous",
    return_lse: bool = False,
    block_mask: torch.Tensor | None = None,
    block_size: int = _block_mask.DEFAULT_BLOCK_SIZE,
    block_mask_lengths: list[int] | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    ring = None if group is None else ring_of(dist.distributed_c10d._resolve_process_group(group))
    try:
        if problem := gradient_problem(q=q, k=k, v=v):
            raise InvalidInputError(problem)
        sides = None if window is None else tuple(window)
        blocks = None
        if block_mask is not None:
            blocks, block_mask = _block_mask.read(
                block_mask, block_size, block_mask_lengths, q.device, ring is not None
            )
        options = Options(causal, scale, sides, softcap, sage, strategy, layout, blocks)
        call = describe((q, k, v), cu_seqlens_q, cu_seqlens_k, key_mask, options)
        out, lse = _outputs(q, v, return_lse)
        q, k, v = _readable(q), _readable(k), _readable(v)
        (ring or alone).run(call, Tensors(q, k, v, out, lse if return_lse else None, block_mask))
    except Exception as error:
        if ring is not None:
            ring.peers.tell(error)
        raise
    return out, lse


def _fake(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """It checks nothing, so that bad input reaches `_run`, which tells the other ranks."""
    return _outputs(q, v, len(rest) > 11 and rest[11])  # Trailing defaults are left out.


_library.impl("attention", _run, "CompositeExplicitAutograd")
_library.impl("attention", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("ringattn::attention", _fake, lib=_library)
_operator = torch.ops.ringattn.attention.default


def several(group: "ProcessGroup | None") -> "ProcessGroup | None":
    """The group, unless it has one rank."""
    if group is None:
        return None
    if not isinstance(group, dist.ProcessGroup):
        raise InvalidInputError(f"group is {group!r}, but must be a process group with this rank")
    return group if dist.get_world_size(group) > 1 else None


def refuse(problem: str, group: "ProcessGroup | None") -> NoReturn:
    """Raises here, and in the next step of each other rank."""
    error = InvalidInputError(problem)
    if group is not None:
        torch.compiler.disable(lambda: ring_of(group).peers.tell(error))()
    raise error


def _type_problem(required: dict[str, Any], given: dict[str, object]) -> str | None:
    """What would not reach the operator's own checks, and so not the other ranks."""
    for name, value in required.items():
        if not isinstance(value, torch.Tensor):
            return f"{name} is a {type(value).__name__}, but must be a tensor"
    for name, value in given.items():
        kinds, wanted = _TYPES[name]
        if not isinstance(value, kinds):
            return f"{name} is a {type(value).__name__}, but must be {wanted}"
    # One such tensor would have PyTorch call `_fake`, whose results hold nothing.
    for name, value in (required | given).items():
        if isinstance(value, torch.Tensor) and value.is_meta and not required["q"].is_meta:
            return f"{name} is on the meta device, but q is not"
    window = given["window"]
    if isinstance(window, (tuple, list)):
        for side in window:
            if side is not None and not isinstance(side, int):
                return f"window is {window}, but each side must be a whole number or None"
    return None


_NONE = type(None)
_FLAG = ((bool,), "True or False")
_NUMBER = ((float, int, _NONE), "a number or None")
_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "causal": _FLAG,
    "scale": _NUMBER,
    "window": ((tuple, list, _NONE), "(left, right) or None"),
    "softcap": _NUMBER,
    "sage": _FLAG,
    "block_mask": (
        (torch.Tensor, np.ndarray, BlockMask, _NONE),
        "a tensor, an array, a BlockMask or None",
    ),
    "block_size": ((int, _NONE), "64, 128 or None"),
    "key_mask": ((torch.Tensor, _NONE), "a tensor or None"),
    "strategy": ((str,), "a string"),
    "layout": ((str,), "a string"),
    "return_lse": _FLAG,
}


def _attend(tensors: dict[str, Any], group: "ProcessGroup | None", **given: Any) -> Any:
    group = several(group)
    if group is None or torch.compiler.is_compiling():
        return _dispatch(tensors, group, given)
    try:
        return _dispatch(tensors, group, given)
    except Exception as error:  # PyTorch itself may refuse a call before the operator sees it.
        if not isinstance(error, Error):
            ring_of(group).peers.tell(error)
        raise


def _dispatch(tensors: dict[str, Any], group: "ProcessGroup | None", given: dict[str, Any]) -> Any:
    q, k, v = tensors["q"], tensors["k"], tensors["v"]
    # In a compiled graph and under torch.func, the operator cannot tell that a gradient is wanted.
    if problem := _type_problem(tensors, given) or gradient_problem(q=q, k=k, v=v):
        refuse(problem, group)
    bounds = tensors.get("cu_seqlens_q")
    sequences = q.shape[:-3].numel() if bounds is None else max(bounds.numel() - 1, 0)
    heads = q.shape[-2:-1].numel()
    blocks = _block_mask.to_tensor(given["block_mask"], given["block_size"], sequences, heads)
    if isinstance(blocks, str):
        refuse(blocks, group)
    kind = "cuda" if q.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
        q, k, v = (
            x.to(dtype) if x.is_floating_point() and x.itemsize < 8 else x for x in (q, k, v)
        )
    window = given["window"]
    if window is not None:
        window = [UNBOUNDED if side is None else min(side, UNBOUNDED) for side in window]
    out, lse = _operator(
        *(q, k, v, tensors.get("cu_seqlens_q"), tensors.get("cu_seqlens_k"), given.get("key_mask")),
        *(given["causal"], given["scale"], window, given["softcap"], given["sage"]),
        None if group is None else group.group_name,
        *(given["strategy"], given["layout"], given["return_lse"], *blocks),
    )
    return (out, lse) if given["return_lse"] else out


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sage: bool = False,
    block_mask: torch.Tensor | np.ndarray | BlockMask | None = None,
    block_size: int | None = None,
    key_mask: torch.Tensor | None = None,
    group: "ProcessGroup | None" = None,
    strategy: str = "auto",
    layout: str = "contiguous",
    return_lse: bool = False,
) -> Any:
    """Attention over tensors of [batch, tokens, heads, size], on a GPU or the CPU.

    `causal` and `window` line the last query up with the last key. `key_mask` is [batch, keys],
    and True where a key is seen. `block_mask` is [heads or 1, query blocks, key blocks], and True
    where a square of `block_size` (128) is seen. With `group`, each rank passes its own tokens, as
    `layout` says, and the whole block mask, and gets its tokens' rows back. With `return_lse` it
    returns `(out, lse)`.
    """
    return _attend(
        {"q": q, "k": k, "v": v},
        group,
        causal=causal,
        scale=scale,
        window=window,
        softcap=softcap,
        sage=sage,
        block_mask=block_mask,
        block_size=block_size,
        key_mask=key_mask,
        strategy=strategy,
        layout=layout,
        return_lse=return_lse,
    )


def varlen_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sage: bool = False,
    block_mask: torch.Tensor | np.ndarray | BlockMask | None = None,
    block_size: int | None = None,
    group: "ProcessGroup | None" = None,
    strategy: str = "auto",
    layout: str = "contiguous",
    return_lse: bool = False,
) -> Any:
    """`attention` over sequences that lie end to end in tensors of [tokens, heads, size].

    `cu_seqlens_q` and `cu_seqlens_k` hold each sequence's start, and the last one's end. They are
    read on the host, so keep them on the CPU. With `group`, they bound either this rank's own part
    of each sequence, or the whole sequences of a packed tensor that `shard` has split.
    """
    return _attend(
        {"q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k},
        group,
        causal=causal,
        scale=scale,
        window=window,
        softcap=softcap,
        sage=sage,
        block_mask=block_mask,
        block_size=block_size,
        strategy=strategy,
        layout=layout,
        return_lse=return_lse,
    )
