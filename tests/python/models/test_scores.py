"""Rerankers and classifiers, against transformers and sentence-transformers' CrossEncoder."""

import json

import checkpoints as tiny
import numpy as np
import pytest
from checkpoints import LONG_TEXT, TEXTS, WIDTH, edit

import families
import harness
import ringattn

QUERY = "Which ring?"
DOCUMENTS = [*TEXTS, "", LONG_TEXT]
PAIRS = [(QUERY, document) for document in DOCUMENTS]
ROLES = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}\n{% endfor %}Answer:"
USER_ONLY = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"


def cross_encoder(folder):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(folder), device="cpu")


def assert_same_scores(folder, query=QUERY, **options):
    with tiny.serve(folder, 3) as client:
        got = client.rerank(query, DOCUMENTS, truncate=True, **tiny.on(3), **options).scores
    want = cross_encoder(folder).predict([(query, text) for text in DOCUMENTS], **options)
    assert np.ptp(want) > 1e-2
    tiny.assert_close([got], [want])


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranker")
    tiny.save_model(folder, "bert", "SequenceClassification", num_labels=1)
    tiny.save_wordpiece(folder)
    with harness.serve(folder, "--model", folder, "--ranks", 3) as service:
        yield folder, service.address


@pytest.mark.parametrize("name", families.HEADS)
def test_each_head(name, tmp_path):
    sequences = families.save_head(name, tmp_path)
    with tiny.serve(tmp_path, 3) as client:
        got = client.encode(sequences, pooling="logits", **tiny.on(3)).values
    tiny.assert_close([got], [families.reference_logits(tmp_path, sequences)])


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_cut_takes_from_the_longer_text(side, tmp_path):
    tiny.save_model(tmp_path, "bert", "SequenceClassification", num_labels=3)
    tiny.save_wordpiece(tmp_path, truncation_side=side, model_max_length=24)
    assert_same_scores(tmp_path, query="A query of fair length", prompt="q: ")
    assert_same_scores(tmp_path, prompt="q: " * 40)


def test_the_checkpoint_names_its_activation_and_labels(tmp_path):
    tiny.save_model(tmp_path, "bert", "SequenceClassification", id2label={1: "yes", 0: "no"})
    tiny.save_wordpiece(tmp_path)
    edit(tmp_path / "config.json", sbert_ce_default_activation_function="torch.nn.Tanh")
    assert_same_scores(tmp_path)
    with tiny.serve(tmp_path) as client:
        assert (client.model().labels, client.model().classifier) == (["no", "yes"], True)
    cross_encoder(tmp_path).save(str(tmp_path), create_model_card=False)
    edit(tmp_path / "config_sentence_transformers.json", activation_fn="torch.nn.Sigmoid")
    assert_same_scores(tmp_path)
    edit(tmp_path / "config_sentence_transformers.json", activation_fn="own.Activation")
    tiny.assert_refused(tmp_path, "activation_fn")


def test_a_head_may_be_made_of_modules(tmp_path):
    import torch
    from sentence_transformers import CrossEncoder
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    first = list(tiny.sentence_model(tiny.save_bert(tmp_path / "base")))
    last = modules.Dense(WIDTH, 1, activation_function=None, module_output_name="scores")
    model = CrossEncoder(modules=[*first, modules.LayerNorm(WIDTH), last], device="cpu")
    model.save(str(tmp_path), create_model_card=False)
    assert_same_scores(tmp_path)


@pytest.mark.parametrize("saved", [False, True])
def test_a_language_model_answers_yes_or_no(saved, tmp_path):
    tiny.save_model(tmp_path, "qwen3", "CausalLM", max_position_embeddings=80)
    tiny.save_bpe(tmp_path, chat_template=ROLES)
    if saved:
        cross_encoder(tmp_path).save(str(tmp_path), create_model_card=False)
    assert_same_scores(tmp_path, prompt="Be fair.")
    with (
        tiny.serve(tmp_path) as client,
        pytest.raises(ringattn.InvalidInputError, match="leaves no room"),
    ):
        client.rerank(QUERY, DOCUMENTS, prompt="Be fair. " * 40, truncate=True)


def test_qwen3_reranker_gets_the_question_of_its_model_card(tmp_path):
    import torch
    from transformers import AutoTokenizer

    model = tiny.save_model(tmp_path, "qwen3", "CausalLM", max_position_embeddings=512)
    tiny.save_bpe(tmp_path, chat_template=USER_ONLY)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    question = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
        'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
        f"answer the query\n<Query>: {QUERY}\n<Document>: {LONG_TEXT * 5}"
    )
    ending = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    start, end = tokenizer([question, ending], add_special_tokens=False)["input_ids"]
    with torch.inference_mode():
        logits = model(torch.tensor([start[: 512 - len(end)] + end])).logits[0, -1]
    want = logits[tokenizer.convert_tokens_to_ids(["no", "yes"])].softmax(0)[1]
    with tiny.serve(tmp_path, 3) as client:
        got = client.rerank(QUERY, LONG_TEXT * 5, truncate=True, **tiny.on(3))
    assert got.input_lengths == [512]
    tiny.assert_close(got.scores, [want])


def test_a_template_that_drops_a_pair_is_refused(tmp_path):
    tiny.save_model(tmp_path, "llama", "SequenceClassification")
    tiny.save_bpe(tmp_path, chat_template=USER_ONLY)
    with tiny.serve(tmp_path) as client, pytest.raises(ringattn.Error, match="chat_template"):
        client.rerank(QUERY, DOCUMENTS)


@pytest.mark.slow
def test_a_document_of_32k_tokens_is_reranked_whole(tmp_path):
    fields = {"num_labels": 1, "max_position_embeddings": 1 << 15}
    tiny.save_model(tmp_path, "gte", "SequenceClassification", type_vocab_size=2, **fields)
    tiny.save_wordpiece(tmp_path)
    document = " ".join(np.random.default_rng(0).choice(list("abcdefgh"), (1 << 15) - 13))
    with tiny.serve(tmp_path, 3) as client:
        got = client.rerank(QUERY, document, **tiny.on(3))
    assert (got.input_lengths, got.truncated) == ([1 << 15], {})
    tiny.assert_close(got.scores, cross_encoder(tmp_path).predict([(QUERY, document)]))


def test_the_command(reranker, tmp_path):
    folder, address = reranker
    want = cross_encoder(folder).predict(PAIRS)
    (tmp_path / "first.txt").write_text(DOCUMENTS[0])
    (tmp_path / "rest.jsonl").write_text("\n".join(json.dumps({"text": t}) for t in DOCUMENTS[2:]))
    command = ["rerank", "--server", address, "--query", QUERY, tmp_path / "first.txt"]
    command += ["--jsonl", tmp_path / "rest.jsonl", "--text", DOCUMENTS[1]]
    tiny.assert_close(json.loads(harness.run(*command, "--json").stdout)["scores"], want)
    lines = harness.run(*command, "--raw-scores").stdout.splitlines()
    logits = np.array([float(line.split("\t")[0]) for line in lines])
    tiny.assert_close(1 / (1 + np.exp(-logits)), np.sort(want)[::-1])
    assert lines[list(np.argsort(-want)).index(0)].endswith("first.txt")


def test_calls_that_share_a_batch_keep_their_token_types(reranker):
    import asyncio

    async def call_all():
        async with ringattn.AsyncClient(reranker[1]) as client:
            calls = [client.encode(TEXTS[0], pooling="scores")]
            calls += [client.rerank(*pair) for pair in PAIRS]
            return await asyncio.gather(*calls)

    _, *results = asyncio.run(call_all())
    tiny.assert_close([r.scores[0] for r in results], cross_encoder(reranker[0]).predict(PAIRS))


def test_kserve_takes_token_types_and_gives_logits(reranker):
    import torch
    import tritonclient.grpc as triton

    folder, address = reranker
    model = cross_encoder(folder)
    batch = model.tokenizer(PAIRS, padding=True, padding_side="left", return_tensors="np")
    inputs = [
        triton.InferInput(k, v.shape, "INT64").set_data_from_numpy(v) for k, v in batch.items()
    ]
    with triton.InferenceServerClient(address) as server:
        got = server.infer("encoder", inputs, parameters={"pooling": "logits"}).as_numpy("logits")
        named = server.infer("encoder", inputs, outputs=[triton.InferRequestedOutput("scores")])
        tiny.assert_close(named.as_numpy("scores")[:, 0], model.predict(PAIRS))
        inputs[1].set_data_from_numpy(batch["token_type_ids"] + 1)
        with pytest.raises(triton.InferenceServerException, match=r"token_types.* is 2"):
            server.infer("encoder", inputs)
    tiny.assert_close([got[:, 0]], [model.predict(PAIRS, activation_fn=torch.nn.Identity())])


def test_embedding_with_a_classifier_warns(reranker):
    reply = harness.run("encode", "--server", reranker[1], "--text", "a")
    assert reply.returncode == 0
    assert "warning: " in reply.stderr
    assert "classifier" in reply.stderr


@pytest.mark.parametrize(
    ("inputs", "options", "cause"),
    [
        (["a"], {"dimensions": 1}, "dimensions"),
        (["a"], {"spans": [[(0, 1)]]}, "under pooling scores"),
        ([ringattn.Pair("a", 7)], {}, "not a text"),
        ([ringattn.Pair("a", "b " * 300)], {}, "304 tokens, and the model's limit is 256"),
    ],
)
def test_bad_input_is_named(reranker, inputs, options, cause):
    with ringattn.Client(reranker[1]) as client, pytest.raises(ringattn.Error, match=cause):
        client.encode(inputs, pooling="scores", **options)


@pytest.mark.parametrize(
    ("kind", "fields"), [(None, {}), ("SequenceClassification", {"num_labels": 5})]
)
def test_weights_without_the_named_head_still_give_embeddings(kind, fields, tmp_path, caplog):
    tiny.save_model(tmp_path, "bert", kind, **fields)
    edit(
        tmp_path / "config.json", architectures=["BertForSequenceClassification"], id2label={0: ""}
    )
    tiny.save_wordpiece(tmp_path)
    with tiny.serve(tmp_path) as client:
        got = client.encode(TEXTS).values
        with pytest.raises(ringattn.InvalidInputError, match="gives no scores"):
            client.rerank(QUERY, DOCUMENTS)
    assert "classifier.weight" in caplog.text
    tiny.assert_close(got, tiny.sentence_model(tmp_path).encode(TEXTS))


def test_an_embedding_model_gives_no_scores(client):
    with pytest.raises(ringattn.InvalidInputError, match="gives no scores"):
        client.rerank(QUERY, DOCUMENTS)
