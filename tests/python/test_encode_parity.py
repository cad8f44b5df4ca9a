"""Real checkpoints on real text, against transformers and sentence-transformers.

`pytest -s` prints the errors that docs/models.md quotes.
"""

import os
from pathlib import Path

import numpy as np
import pytest

import harness
import ringattn
from ringattn._local.hub import find_checkpoint

RANKS = [1, 2, 3, 4]
POSITIONS = 512
MAX_ERROR = 1e-4
MIN_COSINE = 0.99999

_LICENCE = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())
TEXTS = [
    _LICENCE,  # Longer than any limit.
    _LICENCE[5000:5600],
    "",  # Two tokens, which leaves some ranks with none.
    "Der Zug nach Zürich fährt um 7:45 ab. 東京は晴れです。",
    "Each rank keeps its queries, while keys and values travel round the ring.",
]


def bert_base():
    """An offline host names its own copy in RINGATTN_TEST_BERT."""
    return find_checkpoint(os.environ.get("RINGATTN_TEST_BERT", "google-bert/bert-base-uncased"))


def reference_hidden_states(folder):
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModel.from_pretrained(folder, dtype=torch.float32)
    batches = [
        tokenizer(text, truncation=True, max_length=POSITIONS, return_tensors="pt")
        for text in TEXTS
    ]
    with torch.inference_mode():
        return [model(**batch).last_hidden_state[0].numpy() for batch in batches]


def encode(client, ranks, **options):
    result = client.encode(
        TEXTS, truncate=True, execution=ringattn.Execution(cp_size=ranks), **options
    )
    assert result.report.cp_size == ranks
    return result


@pytest.mark.parametrize("name", ["minilm", "bert-base"])
def test_hidden_states_match_transformers(name, minilm, tmp_path):
    folder = minilm if name == "minilm" else bert_base()
    expected = reference_hidden_states(folder)
    assert len(expected[0]) == POSITIONS

    flags = ["--model", folder, "--ranks", max(RANKS), "--max-tokens", POSITIONS]
    with harness.serve(tmp_path, *flags) as service, ringattn.Client(service.address) as client:
        for ranks in RANKS:
            result = encode(client, ranks, pooling="none")
            assert result.input_lengths == [len(states) for states in expected]
            sequences = np.split(result.values, np.cumsum(result.input_lengths)[:-1])
            errors = [
                np.linalg.norm(got - want) / np.linalg.norm(want)
                for got, want in zip(sequences, expected, strict=True)
            ]
            print(f"{name} on {ranks} ranks: relative L2 error at most {np.max(errors):.1e}")
            assert np.max(errors) <= MAX_ERROR


def test_embeddings_match_sentence_transformers(minilm, tmp_path):
    from sentence_transformers import SentenceTransformer

    expected = SentenceTransformer(str(minilm), device="cpu").encode(TEXTS).astype(np.float64)
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)

    flags = ["--model", minilm, "--ranks", max(RANKS)]
    with harness.serve(tmp_path, *flags) as service, ringattn.Client(service.address) as client:
        for ranks in RANKS:
            values = encode(client, ranks).values.astype(np.float64)
            lengths = np.linalg.norm(values, axis=1)
            np.testing.assert_allclose(lengths, 1, atol=1e-6)
            cosine = np.min(np.sum(values * expected, axis=1) / lengths)
            print(f"minilm on {ranks} ranks: 1 - cosine at most {1 - cosine:.1e}")
            assert cosine >= MIN_COSINE
