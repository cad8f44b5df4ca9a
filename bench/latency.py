"""What a call through the SDK adds to the ranks' own time, from one caller on an idle service."""

import argparse

import numpy as np

import ringattn
from common import BERT_BASE, check, in_turn, median_ms, run, serving

ONE_LAYER = {
    "model_type": "bert",
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "num_attention_heads": 2,
    "intermediate_size": 64,
    "vocab_size": 128,
}
MOST_ADDED_MS = {(1, 16): 2.0, (1, 512): 2.0, (64, 512): 5.0}  # By texts and tokens.
MOST_STATUS_CALLS = 3.0


def against_bench(client: ringattn.Client, texts: int, tokens: int, rounds: int) -> None:
    ids = np.random.default_rng(0).integers(1000, 30000, (texts, tokens)).tolist()
    job = {"batch": texts, "tokens": tokens}
    rank, sdk = in_turn(
        [
            lambda: client._channel.bench(encode=job, seconds=0.3).ms,
            lambda: median_ms(lambda: client.encode(ids), 0.5),
        ],
        rounds,
    )
    most = MOST_ADDED_MS[texts, tokens]
    check(
        sdk - rank <= most,
        f"{texts} x {tokens}: bench encode {rank:.2f} ms, the SDK {sdk:.2f} ms, "
        f"which adds {sdk - rank:.2f} (at most {most:g})",
    )


def against_status(client: ringattn.Client, rounds: int) -> None:
    status, encode = in_turn(
        [
            lambda: median_ms(client.status, 0.3),
            lambda: median_ms(lambda: client.encode([[1, 2, 3, 4]]), 0.3),
        ],
        rounds,
    )
    check(
        encode / status < MOST_STATUS_CALLS,
        f"GetStatus {status:.3f} ms, a four-token Encode {encode:.3f} ms, "
        f"which is {encode / status:.2f} times (under {MOST_STATUS_CALLS:g})",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.device == "cpu":
        with serving(ONE_LAYER, ranks=1, device="cpu") as client:
            against_status(client, options.rounds)
        return
    with serving(model=BERT_BASE, ranks=1, device="cuda", random_weights=True) as client:
        for shape in MOST_ADDED_MS:
            against_bench(client, *shape, options.rounds)


if __name__ == "__main__":
    run(main)
