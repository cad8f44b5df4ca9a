"""Short attention, and attention with unusual scores, against cuDNN. Prints a table.

Both sides run back to back in a CUDA graph, so that neither waits for the host.
"""

import argparse
import dataclasses
import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import ringattn.torch as rt
from in_pytorch import error, lead

Call = Callable[[], torch.Tensor]

HEADS, SIZE = 32, 128
GRAPH_TOKENS = 32_768  # A graph has calls for about this many.


@dataclasses.dataclass(frozen=True)
class Row:
    tokens: int
    target: float
    causal: bool = False
    negative: bool = False
    sage: bool = False

    @property
    def name(self) -> str:
        notes = {"causal": self.causal, "negative scores": self.negative, "8 bits": self.sage}
        return ", ".join([f"{self.tokens:,}", *(note for note, holds in notes.items() if holds)])


ROWS = [
    *(Row(512 << n, target) for n, target in enumerate([1.0, 1.05, 1.05, 1.08])),
    *(Row(512 << n, target, causal=True) for n, target in enumerate([1.0, 1.3, 1.2, 1.2])),
    Row(32_768, 1.05, negative=True),
    Row(4096, 0.95, sage=True),
]


def make_inputs(row: Row) -> list[torch.Tensor]:
    q, k, v = torch.randn(3, 1, row.tokens, HEADS, SIZE, device="cuda", dtype=torch.bfloat16)
    if row.negative:  # Takes about 23 from every score.
        q[..., 0], k[..., 0] = 16, -16
    return [q, k, v]


def cudnn_bf16(qkv: list[torch.Tensor], causal: bool) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        q, k, v = (tensor.transpose(1, 2) for tensor in qkv)
        return scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2)


def cudnn_fp8(qkv: list[torch.Tensor]) -> Call:
    """PyTorch does not offer it. The inputs are cast here, and so outside the timing."""
    import cudnn

    handle, types = cudnn.create_handle(), cudnn.data_type
    graph = cudnn.pygraph(
        io_data_type=types.FP8_E4M3,
        intermediate_data_type=types.FLOAT,
        compute_data_type=types.FLOAT,
        handle=handle,
    )
    tensors: dict[Any, torch.Tensor] = {}

    def given(tensor: torch.Tensor, kind: Any) -> Any:
        node = graph.tensor(dim=list(tensor.shape), stride=list(tensor.stride()), data_type=kind)
        tensors[node] = tensor
        return node

    def scalar(value: float) -> torch.Tensor:
        return torch.full((1, 1, 1, 1), value, device="cuda")

    q, k, v = (tensor.to(torch.float8_e4m3fn).transpose(1, 2) for tensor in qkv)
    out_scale = 256.0
    scales = {"descale_q": 1.0, "descale_k": 1.0, "descale_v": 1.0, "descale_s": 1 / 256}
    scales |= {"scale_s": 256.0, "scale_o": out_scale}
    out, _, *largest = graph.sdpa_fp8(
        *(given(tensor, types.FP8_E4M3) for tensor in (q, k, v)),
        **{name: given(scalar(value), types.FLOAT) for name, value in scales.items()},
        attn_scale=SIZE**-0.5,
        generate_stats=False,
    )
    tensors |= {out: torch.empty_like(q)} | {node: scalar(0.0) for node in largest}
    for node in (out, *largest):
        node.set_output(True).set_data_type(types.FP8_E4M3 if node is out else types.FLOAT)
        node.set_dim(list(tensors[node].shape)).set_stride(list(tensors[node].stride()))
    graph.build([cudnn.heur_mode.A])
    workspace = torch.empty(graph.get_workspace_size() + 1, dtype=torch.uint8, device="cuda")

    def call() -> torch.Tensor:
        cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
        graph.execute(tensors, workspace, handle=handle)
        return tensors[out]

    got = call().transpose(1, 2).float() / out_scale
    if not error(got, cudnn_bf16(qkv, False)) < 0.1:
        raise RuntimeError("cuDNN's FP8 result is wrong")
    return call


class Graph:
    def __init__(self, call: Call, calls: int) -> None:
        call()
        self._calls, self._graph = calls, torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            for _ in range(calls):
                self.result = call()
        self._replay_ms = min(self._time(2))

    def _time(self, replays: int) -> list[float]:
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        marks[0].record()
        for mark in marks[1:]:
            self._graph.replay()
            mark.record()
        torch.cuda.synchronize()
        return [marks[n].elapsed_time(marks[n + 1]) for n in range(replays)]

    def call_ms(self, seconds: float) -> float:
        """The first half of the time is a warm-up."""
        half = max(1, round(seconds * 500 / self._replay_ms))
        return statistics.median(self._time(2 * half)[half:]) / self._calls


def measure(row: Row, rounds: int, seconds: float) -> str:
    qkv = make_inputs(row)
    exact = functools.partial(cudnn_bf16, qkv, row.causal)
    calls = max(1, GRAPH_TOKENS // row.tokens)
    peer_call = cudnn_fp8(qkv) if row.sage else exact
    peer = Graph(peer_call, calls)
    ours = Graph(lambda: rt.attention(*qkv, causal=row.causal, sage=row.sage), calls)
    times: dict[Graph, list[float]] = {ours: [], peer: []}
    for number in range(rounds):
        for graph in (ours, peer) if number % 2 else (peer, ours):
            times[graph].append(graph.call_ms(seconds))
    if not error(ours.result, exact()) < (6e-2 if row.sage else 6e-3):
        raise RuntimeError(f"{row.name}: the result is wrong")
    own, theirs = (f"{1000 * statistics.median(each):,.1f}" for each in times.values())
    return f"| {row.name} | {own} | {theirs} | {lead(times[peer], times[ours])} | {row.target} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.3, help="of each turn")
    options = parser.parse_args()
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}")
    print("| Tokens | ringattn, us | cuDNN, us | Lead | Target |")
    for row in ROWS:
        print(measure(row, options.rounds, options.seconds), flush=True)


if __name__ == "__main__":
    main()
