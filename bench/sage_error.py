"""Measures the error of 8-bit attention against float64, on random inputs and a real model's."""

import argparse
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import real_qkv
import ringattn
from common import serving
from real_qkv import Capture, Tensors
from ringattn._types import Sage

SCHEMES: dict[str, Sage | None] = {
    "exact": None,
    "auto": "auto",
    "64,64,256": (64, 64, 256),
    "64,32,32": (64, 32, 32),
}
HEAD_SIZE = 128
SHORT_HEADS, LONG_HEADS = 8, 2
MOST_ERROR = 4.2e-2  # Of auto.
MOST_GROWTH = 0.1
ROWS_AT_ONCE = 512

# Each changes normal K and V in place.
INPUTS: dict[str, Callable[[torch.Tensor, torch.Tensor], object]] = {
    "normal": lambda k, v: None,
    "offsets in K": lambda k, v: k[..., ::11].add_(20),
    "V = abs(normal)": lambda k, v: v.abs_(),
    "V uniform in 0..1": lambda k, v: v.uniform_(),
}


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(title: str, *names: str) -> None:
    print(f"\n{title}\n")
    print_row(*names)
    print_row(*["---"] * len(names))


def reference(tensors: Tensors, rows: torch.Tensor, causal: bool, device: str) -> torch.Tensor:
    """[batch, rows, heads, size], in float64."""
    q, k, v = (tensors[name].to(device).double().transpose(1, 2) for name in "qkv")
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    parts = []
    for some in rows.to(device).split(ROWS_AT_ONCE):
        scores = (q[:, :, some] / q.shape[-1] ** 0.5) @ k.mT
        if causal:
            scores.masked_fill_(torch.arange(k.shape[2], device=device) > some[:, None], -torch.inf)
        parts.append(scores.softmax(dim=-1) @ v)
    return torch.cat(parts, dim=2).transpose(1, 2)


@dataclass
class Meter:
    client: ringattn.Client
    device: str
    rank_counts: list[int]
    sampled_rows: int
    schemes: dict[str, Sage | None]
    noise: float = 0  # The greatest relative standard error that sampling rows has caused.
    fallback: str = ""  # Why a job that asked for 8 bits ran without.

    def execution(self, ranks: int, sage: Sage | None) -> ringattn.Execution:
        return ringattn.Execution(cp_size=ranks, strategy="ring", sage=sage)

    def mark(self, report: ringattn.Report, sage: Sage | None) -> str:
        if sage is None or report.precision == "sage":
            return ""
        self.fallback = "; ".join(report.notes)
        return " (exact)"

    def errors(
        self, cells: list[object], tensors: Tensors, causal: bool = False
    ) -> dict[tuple[str, int], float]:
        """By scheme and ranks. Prints a row for each number of ranks."""
        tokens = tensors["q"].shape[1]
        rows = torch.randperm(tokens)[: self.sampled_rows]
        expected = reference(tensors, rows, causal, self.device)
        options = ringattn.AttentionOptions(causal=causal)
        errors = {}
        for ranks in self.rank_counts:
            shown = []
            for scheme, sage in self.schemes.items():
                result = self.client.attend(tensors, options, execution=self.execution(ranks, sage))
                out = result.out[:, rows].to(self.device).double()
                squares = (out - expected).square().sum(dim=(0, 2, 3))
                errors[scheme, ranks] = float(squares.sum().sqrt() / expected.norm())
                share = (1 / len(rows) - 1 / tokens) ** 0.5
                self.noise = max(self.noise, float(squares.std() / squares.mean()) * share / 2)
                shown.append(f"{errors[scheme, ranks]:.2e}{self.mark(result.report, sage)}")
            print_row(*cells, ranks, *shown)
        return errors


def random_inputs(meter: Meter, short: int, long: int) -> None:
    title = f"Relative L2 error on random inputs in bf16, at size {HEAD_SIZE}"
    print_header(title, "Input", "Tokens x heads", "Ranks", *meter.schemes)
    errors = {}
    for tokens, heads in ((short, SHORT_HEADS), (long, LONG_HEADS)):
        # Ranks on this host read it in place.
        shared = ringattn.shared_array((3, 1, tokens, heads, HEAD_SIZE), torch.bfloat16)
        for name, change in INPUTS.items():
            values = torch.randn(shared.shape, device=meter.device)
            change(values[1], values[2])
            shared.copy_(values.bfloat16())
            tensors = dict(zip("qkv", shared, strict=True))
            errors[name, tokens] = meter.errors([name, f"{tokens:,} x {heads}"], tensors)
    print(f"\nSampling rows adds a standard error of at most {meter.noise:.1%} of a figure.")

    def verdict(scheme: str, met: bool) -> str:
        if scheme != "auto":
            return ""
        return ", not measured" if meter.fallback else ", met" if met else ", missed"

    one, most = meter.rank_counts[0], meter.rank_counts[-1]
    print_header(
        f"The worst of each. Auto's targets: an error of at most {MOST_ERROR:.1e}, "
        f"which grows by no more than {MOST_GROWTH:.0%}",
        *("Input", "Scheme", "Error", f"{one} to {most} ranks", f"{short:,} to {long:,} tokens"),
    )
    for name in INPUTS:
        for scheme in meter.schemes:
            table = np.array(
                [[errors[name, n][scheme, ranks] for ranks in (one, most)] for n in (short, long)]
            )
            growths = (table[:, 1] / table[:, 0]).max() - 1, (table[1] / table[0]).max() - 1
            print_row(
                *(name, scheme, f"{table.max():.2e}{verdict(scheme, table.max() <= MOST_ERROR)}"),
                *(f"{growth:+.1%}{verdict(scheme, growth <= MOST_GROWTH)}" for growth in growths),
            )


def real_inputs(meter: Meter, captured: Capture) -> None:
    batch, tokens, heads, size = next(iter(captured.layers.values()))["q"].shape
    title = (
        f"Relative L2 error on {captured.model}'s Q, K and V in bf16: {batch} x {tokens:,} tokens, "
        f"{heads} head{'s' * (heads > 1)} of {size}{', causal' * captured.causal}"
    )
    print_header(title, "Layer", "Ranks", *meter.schemes)
    for layer, tensors in captured.layers.items():
        meter.errors([layer], tensors, captured.causal)


def embeddings(meter: Meter, texts: list[str]) -> None:
    model = meter.client.model()
    title = (
        f"Cosine with the exact embedding of {len(texts)} texts, from {model.name} in "
        f"{model.dtype} with up to {model.max_tokens:,} tokens"
    )
    print_header(title, "Scheme", "Ranks", "Mean", "Lowest")

    def encode(ranks: int, sage: Sage | None) -> tuple[torch.Tensor, str]:
        result = meter.client.encode(texts, truncate=True, execution=meter.execution(ranks, sage))
        return torch.from_numpy(result.values).double(), meter.mark(result.report, sage)

    for ranks in meter.rank_counts:
        exact, _ = encode(ranks, None)
        for scheme, sage in meter.schemes.items():
            if sage is not None:
                vectors, mark = encode(ranks, sage)
                cosines = torch.cosine_similarity(vectors, exact)
                print_row(scheme + mark, ranks, f"{cosines.mean():.6f}", f"{cosines.min():.6f}")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=("cuda", "cpu"), default="cuda")
    add("--ranks", type=int, default=8, help="each job runs on one rank, and on all")
    add("--transport", default="auto")
    add("--schemes", nargs="+", choices=list(SCHEMES), default=list(SCHEMES))
    add("--tokens", type=int, nargs=2, default=[4096, 131072], metavar=("SHORT", "LONG"))
    add("--rows", type=int, default=4096, help="the most of each sequence that are compared")
    add("--no-random", action="store_true", help="leave the random inputs out")
    add("--model", help="a folder or a hub name: measure its layers, and its embeddings")
    add("--text", type=Path, nargs="+", help="what the model reads. By default the docs")
    add("--sequences", type=int, default=8, help="that the layers are captured on")
    add("--length", type=int, default=512, help="the tokens in each of them")
    add("--qkv", type=Path, nargs="+", default=[], help="measure the layers in these files too")
    add("--save-qkv", type=Path, help="write the model's layers to this file, and measure nothing")
    add("--layers", type=int, nargs="+", help="those to save. By default all")
    add("--head", type=int, help="the one to save. By default all")
    options = parser.parse_args()
    if options.save_qkv and not options.model:
        parser.error("--save-qkv needs --model")
    if not 1 < options.tokens[0] < options.tokens[1] or options.rows < 2:
        parser.error("--tokens must be a length above 1 and a longer one, and --rows above 1")
    return options


def main() -> None:
    options = parse_options()
    torch.manual_seed(0)
    files = options.text or sorted((Path(__file__).resolve().parents[1] / "docs").glob("*.md"))
    text = "\n".join(path.read_text(encoding="utf-8") for path in files)
    saved = [real_qkv.load(path) for path in options.qkv]

    def capture() -> Capture:
        texts = real_qkv.cut(text, options.sequences)
        return real_qkv.capture(options.model, texts, options.length, options.device)

    if options.save_qkv:
        real_qkv.save(capture(), options.save_qkv, options.layers, options.head)
        return

    launch = {name: getattr(options, name) for name in ("model", "ranks", "device", "transport")}
    schemes = {name: SCHEMES[name] for name in options.schemes}
    # The model is captured in the background. If that fails, the other tables still come first.
    pool = ThreadPoolExecutor(1)
    captured = pool.submit(capture) if options.model else None
    with pool, serving(**launch, restart=False) as client:
        print(client.status().ranks[0].device_name)
        meter = Meter(client, options.device, sorted({1, options.ranks}), options.rows, schemes)
        if not options.no_random:
            random_inputs(meter, *options.tokens)
        for one in saved:
            real_inputs(meter, one)
        if captured:
            embeddings(meter, real_qkv.cut(text, 64))
            real_inputs(meter, captured.result())
    if meter.fallback:
        print(f"\nFigures marked (exact) did not run in 8 bits. {meter.fallback}")


if __name__ == "__main__":
    main()
