"""Other projects' clients, unmodified, get sentence-transformers' values."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from checkpoints import assert_close

from test_grpcurl import GRPCURL, messages

LONG = "A sentence that is repeated until it passes a limit. " * 60
TEXTS = ["Keys and values travel round the ring.", "Un café, s'il vous plaît. 北京 😀", LONG]
QUERY = "What travels round the ring?"
PASSAGES = ["Berlin is a city.", "Keys and values travel round the ring.", "A ring is round.", LONG]

needs_grpcurl = pytest.mark.skipif(GRPCURL is None, reason="needs grpcurl on PATH")


def library(name):
    return pytest.importorskip(name, reason=f"needs the package of {name}")


@pytest.fixture(scope="module")
def vectors(sentences):
    return sentences.encode(TEXTS)


@pytest.fixture(scope="module")
def assert_ranked(logits):
    scores = 1 / (1 + np.exp(-logits(QUERY, PASSAGES).astype(float)))

    def check(ranked, count=None):
        best = np.argsort(-scores)[:count]
        assert [index for index, _ in ranked] == best.tolist()
        np.testing.assert_allclose([score for _, score in ranked], scores[best], rtol=1e-3)

    return check


def test_hugging_faces_client(embedder, reranker, sentences, vectors, logits):
    from huggingface_hub import InferenceClient

    client = InferenceClient(embedder.url)
    assert_close(client.feature_extraction(TEXTS), vectors)
    short = client.feature_extraction(TEXTS[0], dimensions=8, truncation_direction="left")
    assert_close(short, sentences.encode(TEXTS[:1], truncate_dim=8, normalize_embeddings=True))
    cosines = client.sentence_similarity(TEXTS[0], TEXTS)
    np.testing.assert_allclose(cosines, vectors @ vectors[0], atol=1e-5)
    (label,) = InferenceClient(reranker.url).text_classification(QUERY)
    assert (label.label, 0 < label.score < 1) == ("LABEL_0", True)


def test_openais_client(embedder, vectors):
    with library("openai").OpenAI(base_url=f"{embedder.url}/v1", api_key="none") as client:
        reply = client.embeddings.create(model="any", input=TEXTS)
    assert_close([item.embedding for item in reply.data], vectors)


def test_langchain(embedder, vectors):
    client = library("langchain_openai").OpenAIEmbeddings(
        base_url=f"{embedder.url}/v1", api_key="none", check_embedding_ctx_length=False
    )
    assert_close(client.embed_documents(TEXTS), vectors)
    assert_close([client.embed_query(TEXTS[0])], vectors[:1])


def test_llamaindexs_embedder(embedder, vectors):
    module = library("llama_index.embeddings.text_embeddings_inference")
    client = module.TextEmbeddingsInference("all-MiniLM-L6-v2", base_url=embedder.url)
    assert_close(client.get_text_embedding_batch(TEXTS), vectors)


def test_llamaindexs_reranker(reranker, assert_ranked):
    module = library("llama_index.postprocessor.tei_rerank")
    from llama_index.core.schema import NodeWithScore, TextNode

    nodes = [NodeWithScore(node=TextNode(text=text)) for text in PASSAGES]
    client = module.TextEmbeddingInference(base_url=reranker.url, top_n=3)
    best = client.postprocess_nodes(nodes, query_str=QUERY)
    assert_ranked([(PASSAGES.index(node.text), node.score) for node in best], 3)


def test_coheres_clients(reranker, assert_ranked):
    cohere = library("cohere")
    new = cohere.ClientV2(api_key="none", base_url=reranker.url)
    results = new.rerank(model="any", query=QUERY, documents=PASSAGES, top_n=2).results
    assert_ranked([(each.index, each.relevance_score) for each in results], 2)

    old = cohere.Client(api_key="none", base_url=reranker.url)
    documents = [{"text": text} for text in PASSAGES]
    results = old.rerank(query=QUERY, documents=documents, return_documents=True).results
    assert_ranked([(each.index, each.relevance_score) for each in results])
    assert [each.document.text for each in results] == [PASSAGES[each.index] for each in results]
    with pytest.raises(cohere.BadRequestError, match="max_chunks_per_doc"):
        old.rerank(query=QUERY, documents=PASSAGES, max_chunks_per_doc=3)


def grpcurl(front, verb, *requests):
    data = ["-d", "".join(map(json.dumps, requests))] if requests else []
    command = [GRPCURL, "-plaintext", "-emit-defaults", *data, front.grpc, verb]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@needs_grpcurl
def test_grpcurl(embedder, reranker, vectors, assert_ranked):
    services = {f"tei.v1.{name}" for name in ("Info", "Embed", "Predict", "Rerank", "Tokenize")}
    assert services < set(grpcurl(embedder, "list").stdout.split())
    assert messages(grpcurl(embedder, "grpc.health.v1.Health/Check")) == [{"status": "SERVING"}]
    (reply,) = messages(grpcurl(embedder, "tei.v1.Embed/Embed", {"inputs": TEXTS[0]}))
    assert_close([reply["embeddings"]], vectors[:1])
    requests = [{"inputs": text, "truncate": True} for text in TEXTS]
    replies = messages(grpcurl(embedder, "tei.v1.Embed/EmbedStream", *requests))
    assert_close([reply["embeddings"] for reply in replies], vectors)
    request = {"query": QUERY, "texts": PASSAGES, "truncate": True}
    (reply,) = messages(grpcurl(reranker, "tei.v1.Rerank/Rerank", request))
    assert_ranked([(rank["index"], rank["score"]) for rank in reply["ranks"]])


GUIDE = (Path(__file__).parents[3] / "docs/from-tei.md").read_text()


@pytest.mark.parametrize(
    "snippet",
    re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL),
    ids=lambda code: code.split()[1],
)
def test_the_guides_snippets_run(embedder, reranker, snippet):
    library(snippet.split()[1])
    names = {}
    code = snippet.replace("http://127.0.0.1:8080", embedder.url)
    exec(code.replace("http://127.0.0.1:8090", reranker.url), names)
    got = names.get("vectors", names.get("vector"))
    assert names["best"] == 1 if got is None else np.shape(got)[-1] == 384
