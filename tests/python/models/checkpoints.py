"""Tiny checkpoints with tokenizers and sentence-transformers' files, and ways to serve them."""

import contextlib
import json
import string
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors

import families
import ringattn

WIDTH = 32
TEXTS = ["Keys travel round a ring.", " Two  RANKS, [SEP] one answer ", "x"]
LONG_TEXT = "The first words matter here, and so do the last words of this text."
_LETTERS = string.ascii_letters + string.digits + ".,:[]<>/|"

_SIZES = {"vocab_size": 200, "max_position_embeddings": 256, "pad_token_id": 0}
_USUAL = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
_DECODER = {"num_key_value_heads": 1, "intermediate_size": 48}
_OWN = {
    "distilbert": {"dim": WIDTH, "n_layers": 2, "n_heads": 2, "hidden_dim": 48},
    "t5": {"d_model": WIDTH, "num_layers": 2, "num_heads": 2, "d_ff": 48, "d_kv": 16},
    "modernbert": _USUAL
    | {"intermediate_size": 48, "local_attention": 16}
    | {f"{name}_token_id": 2 for name in ("bos", "eos", "cls", "sep")},
    "gemma3_text": _USUAL
    | _DECODER
    | {"head_dim": 16, "query_pre_attn_scalar": 16}
    | {"sliding_window": 16, "sliding_window_pattern": 2},
    **dict.fromkeys(["llama", "mistral", "qwen2"], _USUAL | _DECODER),
    "qwen3": _USUAL | _DECODER | {"head_dim": 16},
    "mixtral": _USUAL | _DECODER,
    "qwen3_moe": _USUAL | _DECODER | {"moe_intermediate_size": 16, "num_experts": 12},
}


def config_of(family: str, **fields) -> dict:
    own = _OWN.get(family, _USUAL | {"intermediate_size": 48})
    return {"model_type": family} | _SIZES | own | fields


def write(file: Path, document) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(document))


def edit(file: Path, **fields) -> None:
    write(file, (json.loads(file.read_text()) if file.exists() else {}) | fields)


def save_model(folder: Path, family: str, kind: str | None = None, **fields):
    """`kind` ends the name of one of transformers' Auto classes."""
    import transformers

    loader = kind and getattr(transformers, f"AutoModelFor{kind}")
    model = families.build(config_of(family, **fields), folder, loader)
    model.save_pretrained(folder)
    return model


def save_wordpiece(folder: Path, **settings) -> None:
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words = [*special, *_LETTERS, *(f"##{letter}" for letter in _LETTERS)]
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "vocab.txt").write_text("\n".join(words))
    write(folder / "tokenizer_config.json", {"tokenizer_class": "BertTokenizer"} | settings)


def save_bpe(folder: Path, **settings) -> None:
    """As Llama's, which puts <s> first."""
    special = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    words = [*special, "▁", "\n", *_LETTERS, "yes", "no"]
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A <s> $B", special_tokens=[("<s>", 1)]
    )
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    own = {"tokenizer_class": "LlamaTokenizer", "pad_token": "<unk>"}
    write(folder / "tokenizer_config.json", own | settings)


def save_modules(folder: Path, **pooling) -> None:
    """In the form that most published checkpoints have."""
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, path) in enumerate(paths.items())
    ]
    write(folder / "modules.json", modules)
    write(folder / "1_Pooling/config.json", {"word_embedding_dimension": WIDTH} | pooling)
    write(folder / "sentence_bert_config.json", {"max_seq_length": 128})


def save_chat_modules(folder: Path) -> None:
    """As sentence-transformers saves a chat model, whose template then wraps each text."""
    save_modules(folder, pooling_mode_lasttoken=True)
    forward = {"method": "forward", "method_output_name": "last_hidden_state"}
    modalities = {"text": forward, "message": forward | {"format": "flat"}}
    write(folder / "sentence_bert_config.json", {"modality_config": modalities})


def save_bert(folder: Path, **pooling) -> Path:
    save_model(folder, "bert")
    save_wordpiece(folder)
    save_modules(folder, **pooling)
    return folder


def save_adapter(model, folder, **settings):
    """Gives the model with the adapter merged."""
    import peft
    import torch

    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **settings))
    for weight in adapted.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.2)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted.merge_and_unload()


@contextlib.contextmanager
def serve(model, ranks=1, **settings):
    with (
        ringattn.LocalService(model=model, device="cpu", ranks=ranks, **settings) as service,
        service.client() as client,
    ):
        yield client


def on(ranks: int) -> dict:
    return {"execution": ringattn.Execution(cp_size=ranks, strategy="ring")}


def sentence_model(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu")


def assert_close(got, want) -> float:
    """Each row within 1e-4, in relative L2."""
    assert len(got) == len(want)
    error = max(map(families.relative_error, np.asarray(got), np.asarray(want)))
    assert error <= 1e-4
    return error


def assert_same_embeddings(folder, texts=TEXTS, ranks=1, **options) -> None:
    with serve(folder, ranks) as client:
        got = client.encode(texts, truncate=True, **on(ranks), **options)
    assert_close(got.values, sentence_model(folder).encode(texts, **options))


def assert_refused(folder, cause: str) -> None:
    with pytest.raises(ringattn.InvalidInputError, match=cause), serve(folder):
        pass
