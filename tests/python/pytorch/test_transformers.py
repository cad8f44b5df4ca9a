"""rt.parallelize on small transformers models with random weights."""

import types

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM

import ringattn
import ringattn.torch as rt
from ringattn.torch._models.transformers_model import MODEL_TYPES
from small_models import assert_same_output, moved

ENCODERS = {"bert", "distilbert", "modernbert", "roberta", "xlm-roberta"}
SHAPE = {
    "vocab_size": 50,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.15,  # Large enough for scores to matter.
}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 48}
SLIDING = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
# Every token takes both experts, so that rounding cannot change a choice.
EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 2}
EXTRAS = {
    "distilbert": {"hidden_dim": 48},
    "gemma": GROUPED | {"head_dim": 16},
    "gemma2": GROUPED | SLIDING | {"head_dim": 16, "attn_logit_softcapping": 0.5},
    "gemma3_text": GROUPED | SLIDING | {"head_dim": 16},
    "gpt2": {},
    "gpt_oss": GROUPED | SLIDING | EXPERTS | {"head_dim": 16},
    "mistral": GROUPED | {"sliding_window": 9},
    "mixtral": GROUPED | EXPERTS,
    "modernbert": {"local_attention": 12, "global_attn_every_n_layers": 2},
    "qwen3": GROUPED | SLIDING | {"head_dim": 32, "use_sliding_window": True},
    "qwen3_moe": GROUPED | EXPERTS | {"num_experts": 2, "moe_intermediate_size": 16},
}


def make(kind, **options):
    extras = EXTRAS.get(
        kind, {"intermediate_size": 48} if kind in {*ENCODERS, "gpt_neox"} else GROUPED
    )
    config = AutoConfig.for_model(kind, **SHAPE, **extras)
    # SDPA gives 0 to a query that sees no key, as ringattn does, but lacks sinks and a soft cap.
    options.setdefault("attn_implementation", "eager" if kind in {"gemma2", "gpt_oss"} else "sdpa")
    head = AutoModelForMaskedLM if kind in ENCODERS else AutoModelForCausalLM
    model = head.from_config(config, **options).eval()
    for name, weight in model.named_parameters():
        if kind == "modernbert" and name.endswith("Wo.weight"):
            weight.normal_(std=0.1)
    return model


def cases(kind):
    ids = torch.randint(3, 50, (3, 41))
    places = torch.arange(41)
    right = torch.stack([places < 41, places < 37, places < 35]).long()
    padded = torch.stack([places < 9, places >= 20, places % 5 != 3]).long()
    inputs = [
        {"input_ids": ids},
        {"input_ids": ids[:, :2]},
        {"input_ids": ids[:1, :1]},
        {"input_ids": ids, "attention_mask": right, "output_hidden_states": True},
    ]
    if kind not in {"gemma2", "gpt_oss"}:
        inputs.append({"input_ids": ids, "attention_mask": padded})
    if kind not in ENCODERS:
        restarting = torch.cat([places[:17], places[:1], places[:23]])[None]
        inputs.append({"input_ids": ids[:1], "position_ids": restarting})
        inputs = [one | {"use_cache": False} for one in inputs]
    return inputs


def _same_output(group, device, kind):
    assert_same_output(group, device, make(kind), cases(kind))


@pytest.mark.parametrize("kind", MODEL_TYPES)
def test_three_ranks_match_one_process(ranks, kind):
    ranks.run(_same_output, kind)


@pytest.mark.parametrize("kind", ["qwen3", "modernbert", "gpt_oss"])
def test_without_a_group_only_the_attention_changes(device, kind):
    _same_output(None, device, kind)


def _defaults(group, device):
    model = make("qwen3").to(device)
    inputs = moved(cases("qwen3")[-1], device, None)
    del inputs["use_cache"]
    ids = inputs["input_ids"]
    want, text = model(**inputs).logits, model.generate(ids, max_new_tokens=3)
    rt.parallelize(model, group)
    torch.testing.assert_close(model(**inputs).logits, want, rtol=0, atol=1e-4)
    assert torch.equal(model.generate(ids, max_new_tokens=3, use_cache=False), text)


def test_a_split_decoder_keeps_no_cache_but_gives_the_same_logits(ranks):
    ranks.run(_defaults)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_the_attention_implementation_generates_with_a_cache(cache):
    own, ours = make("qwen3"), make("qwen3", attn_implementation="ringattn")
    ours.load_state_dict(own.state_dict())
    ids = torch.randint(3, 50, (2, 14))
    inputs = {"attention_mask": (torch.arange(14) >= torch.tensor([[0], [8]])).long()}
    inputs |= {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    got, want = (m.generate(ids, cache_implementation=cache, **inputs).logits for m in (ours, own))
    torch.testing.assert_close(got, want, rtol=0, atol=1e-4)


def test_a_vision_model_needs_no_mask():
    config = transformers.ViTConfig(**SHAPE, intermediate_size=48, image_size=20, patch_size=4)
    pixels = {"pixel_values": torch.randn(2, 3, 20, 20)}
    assert_same_output(None, "cpu", AutoModel.from_config(config), [pixels])


def _packed_encoder(group, device):
    model = make("bert").to(device)
    ids, places = torch.randint(50, (1, 11), device=device), torch.arange(11, device=device) % 6
    want = model(ids, position_ids=places[None])[0]
    got = rt.parallelize(model, group)(ids, position_ids=places[None])[0]
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)


def test_an_encoder_packs_whatever_use_cache_says(ranks):
    ranks.run(_packed_encoder)


def test_a_model_that_reads_its_mask_is_named():
    config = AutoConfig.for_model("xglm", vocab_size=9, d_model=16, ffn_dim=8, num_layers=1)
    model = AutoModel.from_config(config, attn_implementation="ringattn").eval()
    with pytest.raises(ringattn.InvalidInputError, match="computes on its attention mask"):
        model(torch.tensor([[3, 4, 5]]))


def _refusals(group, device):
    def refused(cause):
        return pytest.raises(ringattn.InvalidInputError, match=cause)

    model = rt.parallelize(make("qwen3").to(device), group)
    ids = torch.randint(50, (2, 10), device=device)
    dense = torch.ones(2, 1, 10, 10, dtype=torch.bool, device=device).tril()
    with refused("differs between queries" if group is None else r"of \[batch, tokens\]"):
        model(ids, attention_mask=dense)
    with refused("output_attentions"):
        model(ids, output_attentions=True)
    with refused("need a batch of 1"):
        model(ids, position_ids=torch.arange(10, device=device)[None] % 4, use_cache=False)
    with torch.enable_grad(), refused("needs a gradient"):
        model(ids)
    with refused("dropout is 0.1"):
        rt.parallelize(make("bert").to(device), group).train()(ids)
    with refused("uses or_masks"):
        transformers.masking_utils.create_causal_mask(
            model.config, torch.zeros(1, 4, 8), None, None, or_mask_function=lambda *i: i[3] < 2
        )
    with refused("cannot be split" if group else "does not call attention through"):
        rt.parallelize(AutoModel.from_config(AutoConfig.for_model("bloom", vocab_size=9)), group)
    if group is None:
        return
    with refused("use_cache=False"):
        model.generate(ids, max_new_tokens=2)
    model.peft_config = {"default": types.SimpleNamespace(alora_invocation_tokens=[3])}
    with refused("alora_invocation_tokens"):
        model(ids)
    model.peft_config.clear()
    del model.base_model.layers[-1]
    with refused("last layer has changed"):
        model(ids)
    model.set_attn_implementation("sdpa")
    with refused("has changed since parallelize"):
        model(ids)


def test_what_it_cannot_handle_raises_on_every_rank(ranks):
    _refusals(None, ranks.device)
    ranks.run(_refusals)
