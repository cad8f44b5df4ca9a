"""Splits a tensor's tokens over the ranks of a group, and puts them together again."""

from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from .._errors import InvalidInputError
from ._attention import gradient_problem, several
from ._call import check_choice
from ._job import LAYOUTS, even_sizes, place
from ._peers import Message
from ._ring import ring_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def _check(x: torch.Tensor, dim: int, layout: str) -> None:
    check_choice("layout", layout, LAYOUTS)
    if not isinstance(x, torch.Tensor):
        raise InvalidInputError(f"x is a {type(x).__name__}, but must be a tensor")
    if not isinstance(dim, int) or not -x.dim() <= dim < x.dim():
        raise InvalidInputError(f"dim is {dim!r}, but x has {x.dim()} dimensions")


def shard(
    x: torch.Tensor, dim: int, group: "ProcessGroup | None", layout: str = "contiguous"
) -> torch.Tensor:
    """This rank's part of `x`, which every rank holds whole. Parts differ by at most one token."""
    _check(x, dim, layout)
    if several(group) is None:
        return x
    sizes = even_sizes(x.shape[dim], dist.get_world_size(group))
    runs = place(sizes, layout)[dist.get_rank(group)] or [(0, 0)]
    parts = [x.narrow(dim, start, length) for start, length in runs]
    # A view would leave gaps between the rows of a batch, which attention would have to copy.
    return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts, dim)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def unshard(
    x: torch.Tensor, dim: int, group: "ProcessGroup | None", layout: str = "contiguous"
) -> torch.Tensor:
    """Collective. The whole tensor, from each rank's part `x`. Parts may have any lengths."""
    if group is None or several(group) is None:
        _check(x, dim, layout)
        return x
    peers = ring_of(group).peers
    try:
        _check(x, dim, layout)
        if problem := gradient_problem(x=x):
            raise InvalidInputError(problem)
    except InvalidInputError as error:
        peers.tell(error)
        raise
    rows = x.movedim(dim, 0)
    alike = {
        "dim": dim % x.dim(),
        "the shape without dim": list(rows.shape[1:]),
        "dtype": str(x.dtype),
        "device": x.device.type,
        "layout": layout,
    }
    sizes = peers.share(Message.of("unshard", alike, len(rows)))
    with peers.all_or_nothing():
        parts = x.new_empty(len(sizes), max(sizes), *rows.shape[1:])
        parts[peers.rank, : len(rows)] = rows
        if parts.numel() > 0:
            raw = parts.view(len(sizes), -1).view(torch.uint8)  # Back ends lack some types.
            dist.all_gather(list(raw), raw[peers.rank].clone(), group)
    whole = x.new_empty(*x.shape[: dim % x.dim()], sum(sizes), *x.shape[dim % x.dim() + 1 :])
    for part, runs in zip(parts, place(sizes, layout), strict=True):
        row = 0
        for start, length in runs:
            whole.movedim(dim, 0)[start : start + length] = part[row : row + length]
            row += length
    return whole
