"""Turns the masks that transformers describes into ringattn's options, with no dense tensor."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from transformers import masking_utils

from ..._errors import InvalidInputError


class _NoTensorError(InvalidInputError, AttributeError):
    """As an AttributeError, it lets `hasattr` say no."""


@dataclasses.dataclass
class Mask:
    """What a model hands to its attention in place of a tensor."""

    queries: int
    keys: int
    causal: bool = False
    window: tuple[int, int | None] | None = None
    seen: torch.Tensor | None = None  # [batch, keys] on the CPU, if there is padding.
    bounds: list[int] | None = None  # Of the sequences that are packed into one row.
    unfilled: int = 0  # Keys at the end of a static cache, which `seen` leaves out.

    ndim = 4  # So transformers takes it as finished, if it is passed to a model again.

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        raise _NoTensorError("this model computes on its attention mask, which ringattn cannot")

    def __getattr__(self, name: object) -> NoReturn:
        self.__torch_function__()

    __getitem__ = __getattr__


def _unpack(mask: Mask, ids: torch.Tensor) -> None:
    rows, ends = (ids.diff() != 0).nonzero().cpu().T
    if len(rows) > 0 and len(ids) > 1:
        raise InvalidInputError(
            "position_ids start again within a row, but packed sequences need a batch of 1"
        )
    if len(rows) > 0:
        mask.bounds = [0, *(ends + 1).tolist(), ids.shape[1]]


def _apply(mask: Mask, function: Callable[..., object]) -> None:
    """A mask function is a tree of closures. Each must be one whose meaning is known."""
    name = getattr(function, "__qualname__", repr(function)).partition(".<locals>")[0]
    ours = getattr(function, "__module__", None) == masking_utils.__name__
    values = inspect.getclosurevars(function).nonlocals if ours else {}
    match name if ours else None:
        case "and_masks":
            for part in values["mask_functions"]:
                _apply(mask, part)
        case "causal_mask_function":
            mask.causal = True
        case "bidirectional_mask_function":
            pass
        case "sliding_window_overlay" if mask.window is None:
            mask.window = (values["sliding_window"] - 1, None)
        case "sliding_window_bidirectional_overlay" if mask.window is None:
            mask.window = (values["sliding_window"], values["sliding_window"])
        case "packed_sequence_mask_function" if mask.bounds is None:
            _unpack(mask, values["packed_sequence_mask"])
        case "remap_positions_for_packed_sequence":  # It keeps distances within a sequence.
            _apply(mask, values["mask_function"])
        case _:
            raise InvalidInputError(
                f"the model's attention mask uses {name}, but ringattn takes only causal and "
                "sliding-window masks, padding and packed sequences"
            )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def make_mask(
    *,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., object],
    q_offset: int = 0,
    kv_offset: int = 0,
    attention_mask: Any = None,
    **_: object,
) -> Mask:
    if isinstance(attention_mask, Mask):
        return attention_mask
    mask = Mask(q_length, kv_length)
    _apply(mask, mask_function)
    if mask.causal or mask.window is not None:
        mask.unfilled = int(kv_offset + kv_length - q_offset - q_length)
        if mask.unfilled < 0 or (mask.unfilled > 0 and not mask.causal):
            raise InvalidInputError(
                f"the {q_length} queries start at {int(q_offset)} and the {kv_length} keys at "
                f"{kv_offset}, but ringattn lines the last query up with the last key"
            )
    if attention_mask is not None:
        if attention_mask.dim() != 2:
            raise InvalidInputError(
                f"attention_mask is {list(attention_mask.shape)}, but must be [batch, tokens]"
            )
        keys = kv_length - mask.unfilled
        given = attention_mask[:, kv_offset : kv_offset + keys].bool().cpu()
        seen = torch.nn.functional.pad(given, (0, keys - given.shape[1]))
        mask.seen = None if seen.all() else seen
    return mask
