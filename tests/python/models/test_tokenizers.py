"""The tokenizer's files and settings, against sentence-transformers."""

import io
import json
import subprocess
import sys

import checkpoints as tiny
import numpy as np
import pytest
from checkpoints import LONG_TEXT, TEXTS, edit

import families
import ringattn

TEMPLATE = (
    "{% for m in messages %}{{ bos_token }}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>reply:{% endif %}"
)


@pytest.fixture
def bert(tmp_path):
    return tiny.save_bert(tmp_path)


@pytest.fixture
def chat(tmp_path):
    tiny.save_model(tmp_path, "llama", "CausalLM")
    tiny.save_bpe(tmp_path, chat_template=TEMPLATE)
    return tmp_path


@pytest.mark.parametrize(
    ("file", "fields"),
    [
        ("tokenizer_config.json", {"do_lower_case": False, "model_max_length": float("inf")}),
        ("tokenizer_config.json", {"split_special_tokens": True, "truncation_side": "left"}),
        ("special_tokens_map.json", {"cls_token": "[MASK]"}),
        ("sentence_bert_config.json", {"do_lower_case": True, "max_seq_length": 16}),
        ("sentence_bert_config.json", {"tokenizer_args": {"do_lower_case": False}}),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 16}}}),
        ("sentence_bert_config.json", {"model_args": {"attn_implementation": "eager"}}),
    ],
    ids=lambda value: "" if isinstance(value, str) else next(iter(value)),
)
def test_a_setting_is_obeyed(bert, file, fields):
    edit(bert / file, **fields)
    tiny.assert_same_embeddings(bert, [*TEXTS, LONG_TEXT * 3])


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special_tokens"),
        ({"processing_kwargs": {"common": {"truncation": "only_second"}}}, "common.truncation"),
        ({"config_args": {"num_hidden_layers": 1}}, "config_args.num_hidden_layers"),
        ({"model_kwargs": {"variant": "fp16"}}, "model_kwargs.variant"),
        ({"query_length": 8}, "query_length"),
        ({"tokenizer_name_or_path": "another"}, "tokenizer_name_or_path"),
        ({"transformer_task": "fill-mask"}, "transformer_task"),
        ({"modality_config": {"text": {"method_output_name": "pooler_output"}}}, "pooler_output"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_cannot_be_obeyed_is_refused_at_start(bert, fields, name):
    edit(bert / "sentence_bert_config.json", **fields)
    tiny.assert_refused(bert, name)


def test_a_vocabulary_alone_is_a_tokenizer(bert):
    (bert / "tokenizer.json").unlink()
    tiny.assert_same_embeddings(bert)


def test_a_bare_tokenizer_of_another_algorithm_is_taken_as_it_is(bert):
    for name in ("tokenizer_config.json", "special_tokens_map.json", "vocab.txt"):
        (bert / name).unlink(missing_ok=True)
    model = {"type": "WordLevel", "vocab": {"?": 0, "one": 1, "two": 2}, "unk_token": "?"}
    tokenizer = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (bert / "tokenizer.json").write_text(json.dumps(tokenizer))
    with tiny.serve(bert) as client:
        got, expected = (client.encode([text]).values for text in ("two one three", [2, 1, 0]))
    np.testing.assert_array_equal(got, expected)


def test_an_empty_vocabulary_is_named(bert):
    (bert / "tokenizer.json").unlink()
    (bert / "vocab.txt").write_text("")
    with tiny.serve(bert) as client, pytest.raises(ringattn.Error, match=r"broken.*UNK"):
        client.encode("a")


def test_a_sentencepiece_model_alone_is_a_tokenizer(tmp_path):
    import sentencepiece

    tiny.save_model(tmp_path, "t5")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*TEXTS, LONG_TEXT]),
        model_writer=model,
        vocab_size=42,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        hard_vocab_limit=False,
    )
    (tmp_path / "spiece.model").write_bytes(model.getvalue())
    tiny.assert_same_embeddings(tmp_path)


def test_the_end_token_that_only_the_settings_ask_for_is_kept(tmp_path):
    tiny.save_model(tmp_path, "mistral")
    tiny.save_bpe(tmp_path, add_eos_token=True, model_max_length=20)
    plain = tiny.sentence_model(tmp_path).tokenizer([TEXTS[2], LONG_TEXT])["input_ids"]
    ids = [[*each[:19], 2] for each in plain]
    with tiny.serve(tmp_path) as client:
        got = client.encode([TEXTS[2], LONG_TEXT], truncate=True, return_tokens=True)
    assert got.token_ids == ids
    tiny.assert_close(got.values, [rows[-1] for rows in families.reference(tmp_path, ids)])


@pytest.mark.parametrize(
    ("kind", "ids"), [("LlamaTokenizerFast", [0, 2, 3, 1]), ("PreTrainedTokenizerFast", [2, 3, 1])]
)
def test_both_ends_are_kept_for_a_genomes_vocabulary(kind, ids, tmp_path):
    import tokenizers

    tiny.save_model(tmp_path, "qwen2")
    words = {word: index for index, word in enumerate(["<s>", "</s>", *"ACGT"])}
    tokenizers.Tokenizer(tokenizers.models.BPE(words, [])).save(str(tmp_path / "tokenizer.json"))
    ends = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True, "add_eos_token": True}
    tiny.write(tmp_path / "tokenizer_config.json", ends | {"tokenizer_class": kind})
    with tiny.serve(tmp_path) as client:
        assert client.encode("AC", return_tokens=True).token_ids == [ids]


@pytest.mark.parametrize("prompt", [None, "Be brief."])
def test_a_chat_model_wraps_each_text_and_a_cut_keeps_the_ending(chat, tmp_path_factory, prompt):
    saved = tmp_path_factory.mktemp("saved")
    tiny.sentence_model(chat).save(str(saved), create_model_card=False)
    arguments = {"chat_template": {"add_generation_prompt": True}}
    edit(saved / "sentence_bert_config.json", max_seq_length=60, processing_kwargs=arguments)
    tiny.assert_same_embeddings(saved, [*TEXTS, LONG_TEXT], prompt=prompt)


def test_a_plain_chat_model_wraps_only_pairs(chat):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(chat)
    with tiny.serve(chat) as client:
        inputs = [TEXTS[0], ringattn.Pair("a", "b"), TEXTS[2]]
        got = client.encode(inputs, prompt="p: ")
    singles = tokenizer(["p: " + TEXTS[0], "p: " + TEXTS[2]]).input_ids
    pair = tokenizer(
        "<s>system: p: </s><s>query: a</s><s>document: b</s>", add_special_tokens=False
    )
    ids = [singles[0], pair.input_ids, singles[1]]
    assert got.input_lengths == list(map(len, ids))
    tiny.assert_close(got.values, [rows[-1] for rows in families.reference(chat, ids)])


def test_older_modules_leave_a_chat_template_out(chat):
    tiny.save_modules(chat, pooling_mode_lasttoken=True)
    tiny.assert_same_embeddings(chat)


def test_offsets_and_spans_point_into_the_text_itself(chat):
    tiny.save_chat_modules(chat)
    text = "ring of four"
    with tiny.serve(chat) as client:
        rows = client.encode([text, [5, 6]], pooling="none", return_tokens=True)
        pooled = client.encode([text], pooling="mean", spans=[[(5, 7)]]).values
    offsets = rows.token_offsets[0]
    assert "".join(text[begin:end] for begin, end in offsets) == text
    assert (rows.token_ids[1], rows.token_offsets[1]) == ([5, 6], None)
    assert sum(map(len, rows.token_ids)) == len(rows.values)
    first = offsets.index((5, 6))
    tiny.assert_close(pooled, [rows.values[first : first + 2].mean(axis=0)])


def test_the_command_lines_tokens_up_with_rows(service, tmp_path):
    from safetensors.numpy import load_file

    command = [
        "encode",
        "--text",
        "Hi there",
        "--text",
        "ok",
        "--pooling",
        "none",
        "--return-tokens",
    ]
    printed = service.run_json(*command)
    assert printed["token_ids"] == [[101, 7632, 2045, 102], [101, 7929, 102]]
    assert printed["token_offsets"][0] == [[0, 0], [0, 2], [3, 8], [0, 0]]
    service.run(*command, "-o", tmp_path / "out.safetensors")
    saved = load_file(tmp_path / "out.safetensors")
    for name in ("token_ids", "token_offsets"):
        np.testing.assert_array_equal(saved[name], np.concatenate(printed[name]))
    assert len(saved["hidden"]) == 7


def test_a_cut_on_the_left_keeps_the_end_of_a_huge_text(bert):
    edit(bert / "tokenizer_config.json", split_special_tokens=True, truncation_side="left")
    text = "a b " * 100_000 + "x y z"
    with tiny.serve(bert) as client:
        got = client.encode([text], truncate=True, return_tokens=True, prompt="query: ")
        assert [text[slice(*span)] for span in got.token_offsets[0][-4:]] == [*"xyz", ""]
        rows = client.encode([text], truncate=True, pooling="none").values
        last = client.encode([text], truncate=True, spans=[[(len(text) - 1, len(text))]]).values
        with pytest.raises(ringattn.InvalidInputError, match="passes the cut"):
            client.encode([text], truncate=True, spans=[[(len(text) - 1000, len(text))]])
    tiny.assert_close(got.values, tiny.sentence_model(bert).encode([text[-2000:]]))
    np.testing.assert_allclose(last[0], rows[-2], atol=1e-6)


def test_a_client_loads_neither_pytorch_nor_transformers_and_keeps_the_outcome(
    bert, tmp_path_factory, monkeypatch
):
    cache = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    script = "import sys, ringattn; ringattn.Client(sys.argv[1]).encode('a');"
    script += "assert not {'torch', 'transformers'} & set(sys.modules)"
    with ringattn.LocalService(model=bert, device="cpu") as service:
        subprocess.run([sys.executable, "-c", script, service.address], check=True)
        assert len(list(cache.rglob("*.json"))) == 1
        monkeypatch.setattr(subprocess, "run", None)
        with service.client() as client:
            assert client.encode("a").input_lengths == [3]


@pytest.mark.parametrize("character", [" ", "a"])
def test_a_huge_text_with_few_tokens_is_refused_from_its_first_part(client, character):
    with pytest.raises(ringattn.InvalidInputError, match="50,000,000 characters, and the limit"):
        client.encode(character * 50_000_000, truncate=True)
