"""Times ringattn.torch on one GPU, against what PyTorch and diffusers ship. Prints tables."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Mapping

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import ringattn.torch as rt
from ringattn import masks

Call = Callable[[], torch.Tensor]

# Tokens, heads of 128, and the target: Wan 1.3B at 480p, Wan 14B at 720p, and Flux at 1024 pixels.
SHAPES = [(32_760, 12, 1.10), (75_600, 40, 1.10), (4_608, 24, 1.00)]

# These need a download, take memory for every score, or are for other devices.
LEFT_OUT = ("hub", "math", "flex", "npu", "xla")


def turn_ms(call: Call, seconds: float, wait_for_each: bool = False) -> float:
    """The mean call by the host's clock, so that all of Python's overhead counts."""
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    count = max(1, round(seconds / (time.perf_counter() - start)))
    start = time.perf_counter()
    for _ in range(count):
        call()
        if wait_for_each:
            torch.cuda.synchronize()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count * 1e3


def take_turns(
    calls: Mapping[str, Call], rounds: int, wait_for_each: bool = False
) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            times[name].append(turn_ms(call, 0.3, wait_for_each))
    return times


def lead(peer: list[float], ours: list[float]) -> str:
    ratios = [a / b for a, b in zip(peer, ours, strict=True)]
    return f"{statistics.median(ratios):.3f} ({min(ratios):.2f}-{max(ratios):.2f})"


def error(got: torch.Tensor, want: torch.Tensor) -> float:
    return float((got.float() - want.float()).norm() / want.float().norm())


def host_microseconds(call: Call) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(100):
        call()
    return (time.perf_counter() - start) * 1e4


def attention(rounds: int) -> None:
    print("| Tokens x heads | ringattn, ms | cuDNN, ms | Lead | Waiting for each | Target |")
    for tokens, heads, target in SHAPES:
        qkv = [torch.randn(1, tokens, heads, 128, device="cuda").bfloat16() for _ in range(3)]
        calls: dict[str, Call] = {
            "ours": functools.partial(rt.attention, *qkv),
            "cudnn": functools.partial(
                scaled_dot_product_attention, *(x.transpose(1, 2) for x in qkv)
            ),
        }
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            if not error(calls["ours"](), calls["cudnn"]().transpose(1, 2)) < 5e-3:
                raise SystemExit(f"the results differ at {tokens} tokens")
            queued, waited = take_turns(calls, rounds), take_turns(calls, rounds, True)
            ours, peer = (statistics.median(times) for times in queued.values())
            print(
                f"| {tokens:,} x {heads} | {ours:.3f} | {peer:.3f} "
                f"| {lead(queued['cudnn'], queued['ours'])} "
                f"| {lead(waited['cudnn'], waited['ours'])} | {target:.2f} |"
            )
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        for name, call in calls.items():
            print(f"{name}: {host_microseconds(call):.0f} us of the host's time for each call")


def random_blocks(heads: int, blocks: int, density: float) -> torch.Tensor:
    places = torch.rand(heads, blocks, blocks, device="cuda").argsort(-1)
    return places < round(density * blocks)


def to_flex(mask: torch.Tensor) -> BlockMask:
    """As full blocks, on which FlexAttention is fastest."""
    counts = mask.sum(-1, dtype=torch.int32)[None]
    order = mask.int().argsort(dim=-1, descending=True, stable=True).int()[None]
    return BlockMask.from_kv_blocks(
        torch.zeros_like(counts), torch.zeros_like(order), counts, order
    )


def sparse(rounds: int) -> None:
    """Our time includes listing the mask's blocks. FlexAttention's lists are made beforehand."""
    heads, video = 8, (74, 32, 32)
    tokens = video[0] * video[1] * video[2]
    qkv = [torch.randn(1, tokens, heads, 128, device="cuda").bfloat16() for _ in range(3)]
    by_head = [x.transpose(1, 2).contiguous() for x in qkv]
    window = torch.from_numpy(masks.window_3d(video, (8, 8, 8), tile=(2, 8, 8))).cuda()
    cases = [
        ("random", random_blocks(heads, tokens // 128, 0.1), 1.4),
        ("random", random_blocks(heads, tokens // 128, 0.3), 1.5),
        ("3D window", window, None),
    ]
    flex = torch.compile(flex_attention, dynamic=False)
    print(
        "| Mask | Density | ms | TFLOP/s | Flex, ms | Lead | Target | 8 bits, ms | Lead | Error |"
    )
    for name, mask, target in cases:
        ours = functools.partial(rt.attention, *qkv, block_mask=mask)
        lists = to_flex(mask.expand(heads, -1, -1))
        calls: dict[str, Call] = {
            "ours": ours,
            "flex": functools.partial(flex, *by_head, block_mask=lists),
            "sage": functools.partial(ours, sage=True),
        }
        want = calls["flex"]().transpose(1, 2)
        if not error(ours(), want) < 5e-3:
            raise SystemExit(f"the results differ under the {name} mask")
        sage_error = error(calls["sage"](), want)
        times = take_turns(calls, rounds)
        ms = {who: statistics.median(own) for who, own in times.items()}
        density = float(mask.float().mean())
        tflops = density * 4 * tokens**2 * heads * 128 / ms["ours"] / 1e9
        print(
            f"| {name} | {density:.3f} | {ms['ours']:.2f} | {tflops:.0f} | {ms['flex']:.2f} "
            f"| {lead(times['flex'], times['ours'])} | {target} | {ms['sage']:.2f} "
            f"| {lead(times['flex'], times['sage'])} | {sage_error:.1e} |",
            flush=True,
        )


def wan(rounds: int) -> None:
    import diffusers
    from diffusers.models.attention_dispatch import AttentionBackendName

    with torch.device("cuda"):
        model = diffusers.WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=30)
        model = model.eval().bfloat16()
        video = torch.randn(1, 16, 21, 60, 104).bfloat16()  # 32,760 tokens.
        text, step = torch.randn(1, 512, 4096).bfloat16(), torch.tensor([500])
    first: list[torch.Tensor] = []  # The output of the first block's self-attention.
    hook = model.blocks[0].attn1.register_forward_hook(lambda *given: first.append(given[-1]))
    want = model.float()(video.float(), step, text.float()).sample
    model.bfloat16()

    def run(choose: Callable[[], object]) -> torch.Tensor:
        choose()
        return model(video, step, text).sample

    def with_backend(name: str) -> None:
        model.set_attention_backend(name)

    diffusers.logging.set_verbosity_error()
    choices: dict[str, Callable[[], object]] = {
        name: functools.partial(with_backend, name)
        for name in (backend.value for backend in AttentionBackendName)
        if not any(word in name for word in LEFT_OUT)
    }
    choices["ringattn"] = functools.partial(rt.parallelize, model)
    choices["ringattn in 8 bits"] = functools.partial(rt.parallelize, model, sage=True)
    calls: dict[str, Call] = {}
    errors = {}
    for name, choose in choices.items():
        try:
            errors[name] = f"{error(run(choose), want):.2e} | {error(first.pop(), first[0]):.2e}"
            calls[name] = functools.partial(run, choose)
        except RuntimeError as reason:
            if name.startswith("ringattn"):
                raise
            print(f"{name} does not run here: {str(reason)[:80]}")
    hook.remove()
    times = take_turns(calls, rounds)
    peers = [name for name in calls if not name.startswith("ringattn")]
    best = min(peers, key=lambda name: statistics.median(times[name]))
    print(f"| Wan 1.3B, 32,760 tokens | ms | Lead over {best} | Error | Of one attention |")
    for name, own in times.items():
        ms = statistics.median(own)
        print(f"| {name} | {ms:.0f} | {lead(times[best], own)} | {errors[name]} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {"attention": attention, "sparse": sparse, "wan": wan}
    parser.add_argument("part", choices=parts)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    with torch.no_grad():
        parts[options.part](options.rounds)


if __name__ == "__main__":
    main()
