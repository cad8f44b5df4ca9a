"""transformers on random weights, for encoders.py. A process holds one model."""

from collections.abc import Callable

import torch
from transformers import AttentionInterface, AutoConfig, AutoModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from common import median_ms

TORCH_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
WARM_UP_SECONDS = 0.3  # As in the service's own timing.

# While a graph is captured, transformers builds a mask that needs none, and so slows SDPA down.
# Under a name of its own it builds no mask, and SDPA is still causal where the model is.
AttentionInterface.register("unmasked", sdpa_attention_forward)

_call: Callable[[], object]


def _captured(forward: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        vectors = forward()

    def replay() -> torch.Tensor:
        graph.replay()
        return vectors

    return replay


def prepare(folder: str, batch: int, tokens: int, dtype: str, mode: str, device: str) -> str:
    """Gives the device's name. A call takes ids from the host, and brings it their mean states."""
    global _call
    torch.set_grad_enabled(False)
    config = AutoConfig.from_pretrained(folder)
    attention = "unmasked" if mode == "graph" else "sdpa"
    host_ids = torch.randint(config.vocab_size, (batch, tokens))
    with torch.device(device):
        model = AutoModel.from_config(
            config, dtype=TORCH_TYPES[dtype], attn_implementation=attention
        ).eval()
    ids = host_ids.to(device)
    if mode != "eager":  # Layer by layer, so that alike layers compile once.
        for layer in next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList)):
            layer.compile(dynamic=False)

    def forward() -> torch.Tensor:
        return torch.mean(model(input_ids=ids).last_hidden_state, dim=1)

    forward().cpu()  # It must end before any other case is timed.
    run = _captured(forward) if mode == "graph" and device == "cuda" else forward

    def call() -> object:
        ids.copy_(host_ids, non_blocking=True)
        return run().cpu(), model  # A graph does not keep its weights alive.

    _call = call
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    return f"{name}, PyTorch {torch.__version__}"


def milliseconds(seconds: float) -> float:
    median_ms(_call, WARM_UP_SECONDS)
    return median_ms(_call, seconds)
