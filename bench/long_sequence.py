"""Attends ever longer sequences over gRPC, checks sampled rows, and reports each rank's memory."""

import argparse

import ml_dtypes
import numpy as np
import torch

import ringattn
from common import serving, with_peak_memory

HEADS, HEAD_SIZE = 8, 128
SAMPLED_ROWS = 32
TOLERANCE = 3e-3  # Rounding to bf16 alone gives 2.3e-3.


def sample_error(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor) -> float:
    """Relative L2 error against float64, on rows that are spread over all the ranks."""
    rows = torch.linspace(0, len(q) - 1, SAMPLED_ROWS, dtype=torch.float64).long()
    heads = []
    for head in range(HEADS):
        scores = q[rows, head].double() @ k[:, head].double().T / HEAD_SIZE**0.5
        heads.append(scores.softmax(dim=1) @ v[:, head].double())
    expected = torch.stack(heads, dim=1).cpu()
    return float((out[rows].double() - expected).norm() / expected.norm())


def measure(client: ringattn.Client, tokens: int, ranks: int, idle_bytes: int) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    inputs = torch.randn(3, tokens, HEADS, HEAD_SIZE, dtype=torch.bfloat16, device=device)
    arrays = inputs.view(torch.int16).cpu().numpy().view(ml_dtypes.bfloat16)
    execution = ringattn.Execution(cp_size=ranks, strategy="ring")
    tensors = dict(zip("qkv", arrays, strict=True))
    result, peak = with_peak_memory(client, lambda: client.attend(tensors, execution=execution))
    peak = max(peak - idle_bytes, 0)
    out = torch.from_numpy(result.out.view(np.int16)).view(torch.bfloat16)
    error = sample_error(inputs[0], inputs[1], inputs[2], out)
    print(
        f"{tokens:,} tokens on {ranks} ranks over {result.report.transport}: error {error:.1e}, "
        f"{peak / 2**20:,.0f} MiB a rank, {peak * ranks / tokens:,.0f} bytes a token, "
        f"{result.report.timings.compute_ms / 1e3:.2f} s of compute",
        flush=True,
    )
    if not error <= TOLERANCE:
        raise SystemExit(f"the result is wrong: its error is above {TOLERANCE}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1 << 18, 1 << 19, 1 << 20])
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--transport", default="auto", help="peer-copy's inbox is not counted")
    options = parser.parse_args()
    torch.manual_seed(0)
    with serving(ranks=options.ranks, transport=options.transport) as client:
        idle_bytes = max(rank.memory_used_bytes for rank in client.status().ranks)
        for tokens in options.tokens:
            measure(client, tokens, options.ranks, idle_bytes)


if __name__ == "__main__":
    main()
