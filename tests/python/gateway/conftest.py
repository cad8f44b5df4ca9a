"""Gateways that tests share: one before the common MiniLM service, and a reranker's."""

import pytest
from front import BOTH_PORTS, Front, gateway

import harness
from ringattn._local.hub import find_checkpoint


@pytest.fixture(scope="session")
def embedder(service, tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    with gateway(folder, service.address, RINGATTN_AUTO_TRUNCATE="1") as front:
        yield front


@pytest.fixture(scope="session")
def cross_encoder():
    return find_checkpoint("cross-encoder/ms-marco-MiniLM-L6-v2")


@pytest.fixture(scope="session")
def reranker(cross_encoder, tmp_path_factory):
    flags = ["--model", cross_encoder, "--model-name", "marco", *BOTH_PORTS, "--processes", 1]
    with harness.serve(tmp_path_factory.mktemp("reranker"), *flags) as one:
        yield Front(one.process, one.log)


@pytest.fixture(scope="session")
def sentences(minilm):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(minilm), device="cpu")


@pytest.fixture(scope="session")
def logits(cross_encoder):
    """CrossEncoder's, for a query and some texts."""
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(str(cross_encoder), device="cpu")
    return lambda query, texts: model.predict([(query, text) for text in texts])


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
