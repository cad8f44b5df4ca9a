"""Reads a mask that was made for scaled_dot_product_attention as one flag for each key."""

import torch

from ..._errors import InvalidInputError

# Models add this or less to hide a key, and its weight then rounds to 0.
_HIDDEN = -9000


def read_key_mask(mask: torch.Tensor, batch: int) -> torch.Tensor:
    """[batch, keys] on the CPU, and True where a key is seen. It waits for the mask's device."""
    shown = f"the attention mask, {list(mask.shape)} of {mask.dtype},"
    mask = mask.reshape((1,) * (4 - mask.dim()) + mask.shape)
    if mask.dim() != 4 or len(mask) not in (1, batch):
        raise InvalidInputError(f"{shown} does not fit a batch of {batch}")
    if mask.shape[1:3] != (1, 1) and not (mask == mask[:, :1, :1]).all():
        raise InvalidInputError(
            f"{shown} differs between queries or heads, but ringattn takes only padding of keys"
        )
    keys = mask[:, 0, 0].cpu().expand(batch, -1)
    if keys.dtype == torch.bool:
        return keys
    seen = keys == 0
    hidden = torch.where(seen.any(1, keepdim=True), keys <= _HIDDEN, keys == -torch.inf)
    if not (seen | hidden).all():
        raise InvalidInputError(
            f"{shown} adds a bias to the scores, but ringattn takes only padding of keys"
        )
    return seen
