"""text-embeddings-inference's routes and gRPC methods, and Cohere's, against the references."""

import json

import checkpoints as tiny
import grpc
import numpy as np
import pytest
from checkpoints import assert_close
from front import BOTH_PORTS, Front

from harness import serve
from ringattn.v1 import tei_pb2 as tei

TEXTS = ["A first text.", "Un café 北京"]
LONG = "first " * 300 + "last " * 300
QUERY, PASSAGES = "Where is Berlin?", ["A cat.", "Berlin is in Germany.", "Berlin is big."]


def call(front, name, request):
    """`request` is a list for a method that takes a stream, and the result is if it gives one."""
    service, _, method_name = name.partition("/")
    method = tei.DESCRIPTOR.services_by_name[service].methods_by_name[method_name]
    takes, gives = (getattr(tei, each.name) for each in (method.input_type, method.output_type))
    requests = (takes(**each) for each in (request if method.client_streaming else [request]))
    with grpc.insecure_channel(front.grpc) as channel:
        stub = channel.stream_stream(f"/tei.v1.{name}", takes.SerializeToString, gives.FromString)
        replies = list(stub(requests, timeout=120))
    return replies if method.server_streaming else replies[0]


def test_embed_takes_every_form_of_input(embedder, sentences):
    want = sentences.encode(["hello"])
    for given in "hello", ["hello"], [101, 7592, 102], [[101, 7592, 102]]:
        for path in "/embed", "/":
            assert_close(embedder.result(path, {"inputs": given, "truncate": None}), want)


def test_embed_takes_its_options_in_parameters_too(embedder):
    for options in {}, {"dimensions": 8, "normalize": False}:
        want = embedder.result("/embed", {"inputs": "a", **options})
        assert_close(embedder.result("/", {"inputs": "a", "parameters": options}), np.array(want))
    both = {"inputs": "a", "dimensions": 4, "parameters": {"dimensions": 8}}
    assert "dimensions has one value" in embedder.call("/embed", both).body["error"]


def test_vectors_before_pooling_and_before_normalising(embedder, sentences):
    tokens = [rows.numpy() for rows in sentences.encode(TEXTS, output_value="token_embeddings")]
    for got, want in zip(embedder.result("/embed_all", {"inputs": TEXTS}), tokens, strict=True):
        assert_close(got, want)
    reply = call(embedder, "Embed/EmbedAll", {"inputs": TEXTS[0]})
    assert_close([list(row.embeddings) for row in reply.token_embeddings], tokens[0])
    means = np.array([rows.mean(axis=0) for rows in tokens])
    assert_close(embedder.result("/embed", {"inputs": TEXTS, "normalize": False}), means)
    reply = call(embedder, "Embed/Embed", {"inputs": TEXTS[0], "normalize": False, "dimensions": 8})
    assert_close([list(reply.embeddings)], means[:1, :8])
    assert (reply.metadata.compute_chars, reply.metadata.compute_tokens) == (13, 6)
    assert reply.metadata.inference_time_ns < reply.metadata.total_time_ns


def test_a_large_reply_comes_whole(embedder, client):
    texts = [str(number) for number in range(300)]
    want = client.encode(texts).values
    assert_close(embedder.result("/embed", {"inputs": texts}), want)
    items = embedder.result("/v1/embeddings", {"input": texts})["data"]
    assert [item["index"] for item in items] == list(range(300))
    assert_close([item["embedding"] for item in items], want)


def test_a_long_text_is_cut_at_either_end_and_counted(embedder, sentences):
    start, end = sentences.encode(["first " * 254, "last " * 254])
    before = embedder.metric("truncated_inputs_total")
    reply = embedder.call("/embed", {"inputs": ["a", LONG]})
    assert_close(reply.body[1:], [start])
    assert (reply.headers["X-Truncated-Inputs"], reply.headers["X-Compute-Tokens"]) == ("1", "259")
    assert_close(embedder.result("/embed", {"inputs": LONG, "truncation_direction": "LEFT"}), [end])
    left = {"inputs": LONG, "truncate": True, "truncation_direction": 1}
    assert_close([list(call(embedder, "Embed/Embed", left).embeddings)], [end])
    assert embedder.metric("truncated_inputs_total") == before + 3


def test_each_route_names_its_own_remedy_for_a_long_text(embedder):
    fact = "input 0 has 602 tokens, and the model's limit is 256. "
    error = embedder.call("/embed", {"inputs": LONG, "truncate": False}).body["error"]
    assert error == fact + 'Send "truncate": true to cut it.'
    error = embedder.call("/v1/embeddings", {"input": LONG, "truncate": False}).body["error"]
    assert error["message"].startswith(fact)
    assert "--auto-truncate" in error["message"]
    with pytest.raises(grpc.RpcError, match=f"{fact}Set truncate"):
        call(embedder, "Embed/Embed", {"inputs": LONG})


def test_another_tokenizers_ids_get_langchains_remedy(embedder):
    def embed(ids):
        return embedder.call("/v1/embeddings", {"input": [ids]}).body

    remedy = "check_embedding_ctx_length=False"
    assert remedy in embed([9906, 100257])["error"]["message"]
    for _ in range(2):
        assert remedy in embed([9906, 1917])["notes"][0]
    assert "notes" not in embed([101, 7592, 102])
    assert embedder.log.read_text().count(remedy) == 1


def test_a_free_form_prompt(embedder, sentences):
    items = embedder.result("/v1/embeddings", {"input": TEXTS, "prompt": "query: "})["data"]
    assert_close([item["embedding"] for item in items], sentences.encode(TEXTS, prompt="query: "))


def test_tokenize_and_decode(embedder, sentences):
    (tokens,) = embedder.result("/tokenize", {"inputs": TEXTS[1]})
    ids = [token["id"] for token in tokens]
    assert ids == sentences.tokenizer(TEXTS[1])["input_ids"]
    assert tokens[0] == {"id": 101, "text": "[CLS]", "special": True, "start": None, "stop": None}
    spans = [(token["text"], token["start"], token["stop"]) for token in tokens[1:-1]]
    assert spans == [("Un", 0, 2), ("café", 3, 8), ("北", 9, 12), ("京", 12, 15)]
    bare = embedder.result("/tokenize", {"inputs": TEXTS, "add_special_tokens": False})
    assert bare[1] == tokens[1:-1]
    (reply,) = call(embedder, "Tokenize/TokenizeStream", [{"inputs": TEXTS[1]}])
    assert [(token.text, token.start, token.stop) for token in reply.tokens] == spans

    assert embedder.result("/decode", {"ids": ids}) == ["un cafe 北 京"]
    kept = embedder.result("/decode", {"ids": [ids, [101]], "skip_special_tokens": False})
    assert kept == ["[CLS] un cafe 北 京 [SEP]", "[CLS]"]
    assert call(embedder, "Tokenize/Decode", {"ids": ids}).text == kept[0]


def test_info(embedder, reranker):
    info = embedder.result("/info")
    assert (info["model_type"], info["max_input_length"]) == (
        {"embedding": {"pooling": "mean"}},
        256,
    )
    info = reranker.result("/info")
    labels = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    assert (info["model_id"], info["model_type"]) == ("marco", {"reranker": labels})
    reply = call(reranker, "Info/Info", {})
    assert (reply.model_id, reply.model_dtype) == ("marco", "float32")
    assert (reply.model_type, reply.max_input_length) == (tei.MODEL_TYPE_RERANKER, 512)


def test_rerank(reranker, logits):
    want = logits(QUERY, PASSAGES)
    best = [(n, PASSAGES[n], pytest.approx(want[n], abs=1e-3)) for n in np.argsort(-want)]
    options = {"query": QUERY, "raw_scores": True, "return_text": True}
    for path in "/rerank", "/":
        ranks = reranker.result(path, options | {"texts": PASSAGES})
        assert [(rank["index"], rank["text"], rank["score"]) for rank in ranks] == best
    stream = [options | {"text": text} for text in PASSAGES]
    ranks = call(reranker, "Rerank/RerankStream", stream).ranks
    assert [(rank.index, rank.text, rank.score) for rank in ranks] == best
    with pytest.raises(grpc.RpcError, match="truncate differs"):
        call(reranker, "Rerank/RerankStream", [*stream, {"text": "a", "truncate": True}])

    request = {"query": QUERY, "documents": PASSAGES[1:2], "max_tokens_per_doc": 2}
    (result,) = reranker.result("/v2/rerank", request)["results"]
    (logit,) = logits(QUERY, ["Berlin is"])
    assert result["relevance_score"] == pytest.approx(1 / (1 + np.exp(-logit)), rel=1e-3)


def test_a_classifier(tmp_path):
    import torch
    from transformers import AutoTokenizer

    folder, labels = tmp_path / "moods", ["sad", "calm", "glad"]
    model = tiny.save_model(
        folder, "bert", "SequenceClassification", id2label=dict(enumerate(labels))
    )
    tiny.save_wordpiece(folder)

    def expected(*texts):
        with torch.no_grad():
            tokens = AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt")
            scores = model.eval()(**tokens).logits[0].softmax(0).tolist()
        ranked = sorted(zip(scores, labels, strict=True), reverse=True)
        return [{"score": pytest.approx(score, abs=1e-4), "label": name} for score, name in ranked]

    one, pair = expected("a b"), expected("a b", "c")
    with serve(tmp_path, "--model", folder, *BOTH_PORTS, "--processes", 1) as service:
        front = Front(service.process, service.log)
        assert front.result("/predict", {"inputs": "a b"}) == one
        assert front.result("/predict", {"inputs": ["a b", "c"]}) == pair
        assert front.result("/predict", {"inputs": [["a b"], ["a b", "c"]]}) == [one, pair]
        assert front.result("/", {"inputs": "a b", "parameters": {"top_k": 2}}) == [one[:2]]
        both = {"inputs": "a", "raw_scores": False, "parameters": {"function_to_apply": "none"}}
        assert "raw_scores is false, but" in front.call("/predict", both).body["error"]
        reply = call(front, "Predict/PredictPair", {"inputs": ["a b", "c"]})
        assert [{"score": each.score, "label": each.label} for each in reply.predictions] == pair
        status, body, _ = front.call("/rerank", {"query": "a", "texts": ["b"]})
        assert status == 424
        assert body["error"] == "moods is a classifier with 3 labels, not a reranker. Try /predict."


def test_normalize_false_is_refused_where_it_would_skip_a_dense_layer(tmp_path):
    from sentence_transformers.sentence_transformer import modules

    model = tiny.sentence_model(tiny.save_bert(tmp_path / "base"))
    model.extend([modules.Dense(tiny.WIDTH, tiny.WIDTH), modules.Normalize()])
    model.save(str(tmp_path / "dense"), create_model_card=False)
    flags = ["--model", tmp_path / "dense", "--http", "127.0.0.1:0", "--processes", 1]
    with serve(tmp_path, *flags) as service:
        front = Front(service.process, service.log)
        assert_close(front.result("/embed", {"inputs": TEXTS[0]}), model.encode(TEXTS[:1]))
        status, body, _ = front.call("/embed", {"inputs": "a", "normalize": False})
    assert (status, "only normalised" in body["error"]) == (422, True)


@pytest.mark.parametrize(
    ("path", "body", "status", "kind", "cause"),
    [
        ("/embed", {"inputs": []}, 400, "Empty", "inputs is missing or empty"),
        ("/embed", {"inputs": ["a", ""]}, 400, "Empty", "input 1 is empty"),
        ("/embed", b"{", 422, "Validation", "not valid JSON"),
        ("/embed", {"input": "a"}, 422, "Validation", "Did you mean 'inputs'?"),
        ("/embed", {"inputs": "a", "\ud800": 1}, 422, "Validation", "unknown field"),
        ("/embed", {"inputs": ["a"] * 2049}, 422, "Validation", "limit is 2048"),
        ("/embed", {"inputs": [-1]}, 422, "Validation", "outside the vocabulary"),
        ("/embed", {"inputs": "a", "prompt_name": "x"}, 422, "Validation", "unknown prompt"),
        ("/embed", {"inputs": "a", "truncation_direction": "up"}, 422, "Validation", '"Left" or'),
        ("/", {"inputs": "a", "raw_scores": True}, 422, "Validation", "'raw_scores'"),
        ("/embed_all", {"inputs": "a", "dimensions": 2}, 422, "Validation", "'dimensions'"),
        ("/similarity", {"inputs": {"sentences": ["a"]}}, 422, "Validation", "source_sentence"),
        ("/tokenize", {"inputs": "\ud800"}, 422, "Validation", "not UTF-8"),
        ("/decode", {"ids": [2**40]}, 422, "Validation", "outside the vocabulary"),
        ("/predict", {"inputs": ["a", "b", "c"]}, 422, "Validation", "one string or a pair"),
        ("/predict", {"inputs": "a"}, 424, "Backend", "is an embedding model, not a classifier"),
        (
            "/similarity",
            {"inputs": {"source_sentence": "", "sentences": ["a"]}},
            400,
            "Empty",
            "source_sentence is empty",
        ),
        ("/rerank", {"query": "a", "texts": ["b"]}, 424, "Backend", "not a reranker"),
        ("/embed_sparse", {"inputs": "a"}, 424, "Backend", "sparse embeddings"),
    ],
)
def test_errors_have_teis_shape(embedder, path, body, status, kind, cause):
    reply = embedder.call(path, body)
    assert (reply.status, reply.body["error_type"]) == (status, kind)
    assert cause in reply.body["error"]


def test_a_stream_keeps_its_order_up_to_its_first_fault(embedder, reranker):
    requests = [{"inputs": "a " * (count % 7 * 9 + 1)} for count in range(150)]
    replies = call(embedder, "Tokenize/TokenizeStream", requests)
    assert [len(reply.tokens) for reply in replies] == [count % 7 * 9 + 1 for count in range(150)]

    with grpc.insecure_channel(embedder.grpc) as channel:
        codecs = tei.EmbedRequest.SerializeToString, tei.EmbedResponse.FromString
        stub = channel.stream_stream("/tei.v1.Embed/EmbedStream", *codecs)
        replies = stub((tei.EmbedRequest(inputs=text) for text in ["a b", "", "a"]), timeout=120)
        assert next(replies).metadata.compute_tokens == 4
        with pytest.raises(grpc.RpcError, match=r"INVALID_ARGUMENT\s+details = .input 0 is empty"):
            next(replies)
    with pytest.raises(grpc.RpcError, match="sparse embeddings"):
        call(embedder, "Embed/EmbedSparse", {"inputs": "a"})
    with pytest.raises(grpc.RpcError, match="FAILED_PRECONDITION"):
        call(reranker, "Embed/Embed", {"inputs": "a"})


def test_every_described_route_and_field_exists(embedder):
    paths = embedder.result("/openapi.json")["paths"]
    assert {"/embed", "/v1/embeddings", "/v2/rerank", "/info", "/health"} < paths.keys()
    for path, operations in paths.items():
        if "get" in operations:
            name = embedder.result("/info")["model_id"]
            assert embedder.call(path.format(name=name)).status == 200
            continue
        schema = operations["post"]["requestBody"]["content"]["application/json"]["schema"]
        for field in schema["properties"] if path != "/" else ():
            assert f"{field} is 0.5" in json.dumps(embedder.call(path, {field: 0.5}).body)
