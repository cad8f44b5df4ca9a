"""ringattn's kernels and its ring, inside your own PyTorch process. See docs/pytorch.md.

import ringattn.torch as rt

out = rt.attention(q, k, v, causal=True, group=torch.distributed.group.WORLD)
rt.parallelize(model, torch.distributed.group.WORLD)
"""

import contextlib

from ._attention import attention, varlen_attention
from ._models import parallelize
from ._split import shard, unshard

__all__ = ["attention", "parallelize", "shard", "unshard", "varlen_attention"]

# This registers attn_implementation="ringattn". transformers is optional.
with contextlib.suppress(ImportError):
    from ._models import transformers_attention  # noqa: F401
