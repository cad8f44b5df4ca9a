"""Registers `attn_implementation="ringattn"` with transformers."""

import dataclasses
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from ..._errors import InvalidInputError
from .._attention import attention, varlen_attention
from .padding import read_key_mask
from .split import Split
from .transformers_masks import Mask, make_mask

NAME = "ringattn"

# Tensors that reach every attention function, and that change no score.
_HARMLESS = {
    *("position_ids", "cache_position", "token_type_ids", "labels", "shift_labels"),
    *("num_items_in_batch", "seq_idx", "logits_to_keep", "input_ids", "special_tokens_mask"),
}


@dataclasses.dataclass
class Settings:
    """What `parallelize` leaves on each of a model's modules."""

    sage: bool = False
    strategy: str = "auto"
    is_split: bool = False
    split: Split | None = None  # Of the present forward pass.


def _as_mask(given: object, queries: torch.Tensor, keys: int, causal: bool) -> Mask:
    """As transformers' SDPA function reads them: a tensor stands for the causal flag too."""
    batch, _, length, _ = queries.shape
    if isinstance(given, torch.Tensor):
        return Mask(length, keys, seen=torch.compiler.disable(read_key_mask)(given, batch))
    if given is not None:
        raise InvalidInputError(f"the attention mask is a {type(given).__name__}, not a tensor")
    if causal and length not in (1, keys):
        raise InvalidInputError(f"{length} causal queries of {keys} keys need a mask to place them")
    return Mask(length, keys, causal)


def _check_extras(mask: Mask, dropout: float, extras: dict[str, Any]) -> None:
    if dropout != 0:
        raise InvalidInputError(f"dropout is {dropout}, but ringattn has none. Call model.eval()")
    if extras.get("output_attentions"):
        raise InvalidInputError("output_attentions is set, but ringattn never holds the weights")
    for name, value in extras.items():
        if isinstance(value, torch.Tensor) and name not in _HARMLESS:
            if name.startswith("cu_seq_lens") and value.tolist() == (mask.bounds or [0, mask.keys]):
                continue
            remedy = ". For packed sequences, pass use_cache=False" * name.startswith("cu_seq_lens")
            raise InvalidInputError(
                f"the model gives attention {name}, which ringattn cannot take{remedy}"
            )


def _own_part(mask: Mask, split: Split, batch: int) -> Mask:
    """Spare tokens follow the last real one."""
    if (mask.queries, mask.keys) != (split.length, split.length):
        raise InvalidInputError(f"the mask has {mask.keys} keys, but the input has {split.length}")
    own = dataclasses.replace(mask, queries=split.rows, keys=split.rows)
    if mask.bounds is not None:
        own.bounds = [*mask.bounds, max(split.length, split.ranks)]
    elif split.share == 0:
        own.seen = torch.zeros(batch, 1, dtype=torch.bool, device="cpu")
    elif mask.seen is not None:
        own.seen = split.take(mask.seen, 1)
    return own


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    s_aux: torch.Tensor | None = None,
    **extras: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [batch, heads, tokens, size], and returns [batch, tokens, heads, size]."""
    settings: Settings = getattr(module, "_ringattn", None) or Settings()
    split = settings.split
    if settings.is_split and (split is None or not isinstance(attention_mask, Mask)):
        raise InvalidInputError(
            "a split model must be called as a whole, with an attention_mask of [batch, tokens] "
            "or none"
        )
    if isinstance(attention_mask, Mask):
        mask = attention_mask
    elif attention_mask is None and extras.get("sliding_window") is not None:
        raise InvalidInputError("the model gives attention a sliding_window, but no mask for it")
    else:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        mask = _as_mask(attention_mask, query, key.shape[2], causal)
    _check_extras(mask, dropout, extras)

    options: dict[str, Any] = {"causal": mask.causal, "window": mask.window, "sage": settings.sage}
    options |= {"scale": scaling, "softcap": softcap, "return_lse": s_aux is not None}
    if split is not None:
        mask = _own_part(mask, split, query.shape[0])
        options |= {"group": split.group, "layout": split.layout, "strategy": settings.strategy}
    if (query.shape[2], key.shape[2]) != (mask.queries, mask.keys):
        raise InvalidInputError(
            f"attention has {query.shape[2]} queries and {key.shape[2]} keys, "
            f"but its mask was made for {mask.queries} and {mask.keys}"
        )
    q = query.transpose(1, 2)
    k, v = (x.transpose(1, 2)[:, : mask.keys - mask.unfilled] for x in (key, value))
    if mask.bounds is None:
        result = attention(q, k, v, key_mask=mask.seen, **options)
    else:
        bounds = torch.tensor(mask.bounds, device="cpu")
        result = varlen_attention(q[0], k[0], v[0], bounds, bounds, **options)
    if s_aux is not None:  # A sink is one more score for each head, whose value is 0.
        out, lse = result
        result = (out * torch.sigmoid(lse - s_aux.float()).unsqueeze(-1)).to(out.dtype)
    return result.view(*q.shape[:3], v.shape[3]), None


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)
