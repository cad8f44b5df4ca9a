"""Published checkpoints on three ranks. `pytest -s` prints what docs/models.md quotes."""

import checkpoints as tiny
import pytest

from ringattn._local.hub import find_checkpoint

TEXTS = [
    "Keys and values travel round the ring.",
    "  Spaces  on both sides, and a tab\t ",
    "A title [SEP] its abstract </s> <s> [CLS] <mask> [MASK] <extra_id_0> <|im_end|>",
    "Emoji 😀👩‍🔬🇩🇪 and Ünïcode ﬁ",
    "北京是中国的首都。東京は晴れです。",
    "",
    "A sentence that is repeated until it passes a limit. " * 70,
]
SLOW = pytest.mark.slow
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    "name",
    [
        "intfloat/e5-small-v2",
        pytest.param("sentence-transformers/all-mpnet-base-v2", marks=SLOW),
        pytest.param("distilbert/distilbert-base-uncased", marks=SLOW),
        pytest.param("google/flan-t5-small", marks=SLOW),
        pytest.param("ibm-granite/granite-embedding-small-english-r2", marks=SLOW),
        pytest.param(CHAT_MODEL, marks=SLOW),
    ],
)
def test_embeddings_match_sentence_transformers(name, tmp_path):
    import torch
    from sentence_transformers import SentenceTransformer

    folder = find_checkpoint(name)
    model = SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": torch.float32})
    if name == CHAT_MODEL:
        model.save(str(folder := tmp_path), create_model_card=False)
    with tiny.serve(folder, 3) as client:
        got = client.encode(TEXTS, truncate=True, **tiny.on(3)).values
    print(f"\n{name}: {tiny.assert_close(got, model.encode(TEXTS, batch_size=1)):.1e}")


@pytest.mark.parametrize(
    "name",
    [
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        pytest.param("distilbert/distilbert-base-uncased-finetuned-sst-2-english", marks=SLOW),
    ],
)
def test_scores_match_cross_encoder(name):
    from sentence_transformers import CrossEncoder

    folder, query = find_checkpoint(name), " What travels round the ring? 环 "
    with tiny.serve(folder, 3) as client:
        got = client.rerank(query, TEXTS, truncate=True, **tiny.on(3)).scores
    want = CrossEncoder(str(folder), device="cpu").predict(
        [(query, t) for t in TEXTS], batch_size=1
    )
    print(f"\n{name}: {tiny.assert_close(got, want):.1e}")
