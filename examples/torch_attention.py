"""Causal attention over all ranks' GPUs, or over their CPUs on a host without one.

torchrun --nproc-per-node 2 examples/torch_attention.py
"""

import os

import torch
import torch.distributed as dist

import ringattn.torch as rt

gpus = torch.cuda.device_count()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
dtype = torch.bfloat16 if gpus else torch.float32
# PyTorch's NCCL needs a GPU for each rank.
dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
group = dist.group.WORLD

torch.manual_seed(0)  # Every rank makes the same whole sequence, and keeps its own part.
whole = torch.randn(3, 1, 2001, 8, 64).to(device, dtype)  # Each is [batch, tokens, heads, size].
q, k, v = (rt.shard(x, 1, group, "zigzag") for x in whole)
out = rt.attention(q, k, v, causal=True, group=group, layout="zigzag")

got = rt.unshard(out, 1, group, "zigzag")
want = torch.nn.functional.scaled_dot_product_attention(*whole.transpose(2, 3), is_causal=True)
torch.testing.assert_close(got, want.transpose(1, 2), rtol=0, atol=2e-2 if gpus else 1e-5)
print(f"rank {dist.get_rank()} is right, with {q.shape[1]} tokens on {device}\n", end="")
dist.destroy_process_group()
