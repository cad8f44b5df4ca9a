"""sentence-transformers' modules and settings, against the library itself."""

import checkpoints as tiny
import numpy as np
import pytest
from checkpoints import TEXTS, WIDTH, edit

import ringattn

MODES = {"max": "max", "weighted_mean": "weightedmean", "sqrt_mean": "mean_sqrt_len_tokens"}


def save_with(folder, *later):
    model = tiny.sentence_model(tiny.save_bert(folder / "base"))
    for module in later:
        model.append(module)
    model.save(str(folder), create_model_card=False)


def test_each_pooling_on_three_ranks(tmp_path):
    tiny.save_bert(tmp_path, pooling_mode=list(MODES.values()))
    want = np.split(tiny.sentence_model(tmp_path).encode(TEXTS), len(MODES), axis=1)
    with tiny.serve(tmp_path, 3) as client:
        tiny.assert_close(client.encode(TEXTS, **tiny.on(3)).values, np.hstack(want))
        for pooling, vectors in zip(MODES, want, strict=True):
            tiny.assert_close(client.encode(TEXTS, pooling=pooling, **tiny.on(3)).values, vectors)


def test_all_the_older_flags_together_without_the_prompt(tmp_path):
    modes = ["lasttoken", "cls_token", "weightedmean_tokens", "mean_sqrt_len_tokens", "max_tokens"]
    tiny.save_bert(tmp_path, include_prompt=False, **{f"pooling_mode_{m}": True for m in modes})
    tiny.assert_same_embeddings(tmp_path, ranks=3, prompt="query: ")


def test_later_modules_run_in_their_order(tmp_path):
    import torch
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    norm = modules.LayerNorm(24)
    for weight in norm.parameters():
        torch.nn.init.normal_(weight)
    save_with(
        tmp_path,
        *(modules.Normalize(), modules.Dense(WIDTH, 24, activation_function=torch.nn.GELU())),
        *(norm, modules.Dropout(), modules.Dense(24, 12, activation_function=torch.nn.ReLU())),
        modules.Normalize(module_input_name="token_embeddings"),
    )
    tiny.assert_same_embeddings(tmp_path)


def test_truncate_dim_cuts_after_normalising(tmp_path):
    from sentence_transformers.sentence_transformer import modules

    save_with(tmp_path, modules.Normalize())
    edit(tmp_path / "config_sentence_transformers.json", truncate_dim=8)
    model = tiny.sentence_model(tmp_path)
    with tiny.serve(tmp_path) as client:
        assert client.model().embedding_width == 8
        tiny.assert_close(client.encode(TEXTS).values, model.encode(TEXTS))
        want = model.encode(TEXTS, truncate_dim=4, normalize_embeddings=True)
        tiny.assert_close(client.encode(TEXTS, dimensions=4).values, want)


def test_any_model_takes_the_prompt_names_query_and_document(tmp_path):
    tiny.save_bert(tmp_path)
    settings = {"prompts": {"query": "q: "}, "default_prompt_name": "document"}
    edit(tmp_path / "config_sentence_transformers.json", **settings)
    model = tiny.sentence_model(tmp_path)
    with tiny.serve(tmp_path) as client:
        for name in ("query", "document", None):
            got = client.encode(TEXTS, prompt_name=name).values
            tiny.assert_close(got, model.encode(TEXTS, prompt_name=name))
        with pytest.raises(ringattn.InvalidInputError, match="passage"):
            client.encode(TEXTS, prompt_name="passage")


def test_the_modules_limit_may_pass_that_of_rotary_positions(tmp_path):
    tiny.save_model(tmp_path, "nomic_bert", max_position_embeddings=16)
    tiny.save_wordpiece(tmp_path)
    tiny.save_modules(tmp_path)
    (tmp_path / "sentence_bert_config.json").rename(tmp_path / "sentence_roberta_config.json")
    tiny.assert_same_embeddings(tmp_path, [tiny.LONG_TEXT * 3])


def test_a_sparse_encoder_is_refused(tmp_path):
    edit(tiny.save_bert(tmp_path) / "config_sentence_transformers.json", model_type="SparseEncoder")
    tiny.assert_refused(tmp_path, 'model_type is "SparseEncoder"')
