"""ringattn as a back end of diffusers' attention dispatcher."""

import dataclasses
import functools
import threading
from typing import TYPE_CHECKING

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

from ..._errors import InvalidInputError
from .._attention import attention
from .padding import read_key_mask
from .split import Split

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# During a forward pass whose layers all have the same masks, `masks` holds them by shape.
this_pass = threading.local()


@dataclasses.dataclass
class Streams:
    """The kinds of token that attention joins, in their order, as the present pass split them."""

    group: "ProcessGroup"
    strategy: str
    names: tuple[str, ...]
    splits: dict[str, Split] = dataclasses.field(default_factory=dict)

    def in_order(self) -> list[Split]:
        return [self.splits[name] for name in self.names]

    def own_keys(self, mask: torch.Tensor | None, batch: int) -> torch.Tensor | None:
        """From a mask of all keys or of this rank's, one of this rank's that hides spare tokens."""
        splits = self.in_order()
        lengths, rows = [s.length for s in splits], [s.rows for s in splits]
        if mask is None:
            if all(split.share for split in splits):
                return None
            mask = torch.ones(batch, sum(rows), dtype=torch.bool, device="cpu")
        if mask.shape[1] == sum(rows):
            parts = mask.split(rows, 1)
        elif mask.shape[1] == sum(lengths):
            parts = [s.take(x, 1) for s, x in zip(splits, mask.split(lengths, 1), strict=True)]
        else:
            raise InvalidInputError(f"the mask has {mask.shape[1]} keys, and not {sum(lengths)}")
        return torch.cat([x & (s.share > 0) for s, x in zip(splits, parts, strict=True)], 1)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _key_mask(mask: torch.Tensor, batch: int) -> torch.Tensor:
    known = getattr(this_pass, "masks", None)
    if known is None:
        known = {}
    if mask.shape not in known:
        # diffusers reads two dimensions as [batch, keys].
        flat = mask.dim() == 2 and len(mask) == batch
        known[mask.shape] = read_key_mask(mask[:, None, None] if flat else mask, batch)
    return known[mask.shape]


def _register(name: str, sage: bool) -> AttentionBackendName:
    def attend(
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        _parallel_config: Streams | None = None,
    ) -> torch.Tensor:
        if dropout_p != 0:
            raise InvalidInputError(f"dropout_p is {dropout_p}, but ringattn has no dropout")
        if is_causal and (_parallel_config is not None or query.shape[1] != key.shape[1]):
            raise InvalidInputError("is_causal needs as many queries as keys, in their own order")
        mask = None if attn_mask is None else _key_mask(attn_mask, query.shape[0])
        group, strategy = None, "auto"
        if _parallel_config is not None:
            group, strategy = _parallel_config.group, _parallel_config.strategy
            rows = sum([split.rows for split in _parallel_config.in_order()])
            if (query.shape[1], key.shape[1]) != (rows, rows):
                raise InvalidInputError(
                    f"attention has {query.shape[1]} queries and {key.shape[1]} keys, "
                    f"but this rank's share of the input is {rows} tokens"
                )
            mask = _parallel_config.own_keys(mask, query.shape[0])
        return attention(
            query,
            key,
            value,
            causal=is_causal,
            scale=scale,
            sage=sage,
            key_mask=mask,
            group=group,
            strategy=strategy,
        )

    # The dispatcher takes only members of its enum, and an enum has no public way to gain one.
    backend = str.__new__(AttentionBackendName, name)
    backend._name_, backend._value_ = name.upper(), name
    AttentionBackendName._value2member_map_[name] = backend
    AttentionBackendName._member_map_[name.upper()] = backend
    _AttentionBackendRegistry.register(backend)(attend)
    return backend


@functools.cache
def backend(sage: bool) -> AttentionBackendName:
    return _register("ringattn_sage" if sage else "ringattn", sage)
