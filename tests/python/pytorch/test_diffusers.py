"""rt.parallelize on small diffusers transformers with random weights."""

import copy
import pickle

import pytest
import torch

import oracle
import ringattn
import ringattn.torch as rt
from ringattn.torch import _library
from small_models import assert_same_output, moved

diffusers = pytest.importorskip("diffusers")

# Image tokens as a grid, and text tokens. Three divides none, and some leave a rank with nothing.
SIZES = [((5, 7), 11), ((4, 4), 2), ((1, 2), 7), ((1, 1), 1)]
HEADS = {"num_attention_heads": 4, "attention_head_dim": 32, "num_layers": 2}


def padding(text):
    return torch.arange(text) < torch.tensor([[text], [(text + 2) // 3]])


def wan(**extra):
    model = diffusers.WanTransformer3DModel(
        in_channels=4, out_channels=4, text_dim=24, freq_dim=16, ffn_dim=48, **HEADS, **extra
    )
    cases = [
        {
            "hidden_states": torch.randn(2, 4, 1, 2 * height, 2 * width),
            "encoder_hidden_states": torch.randn(2, text, 24),
            "timestep": torch.tensor([300, 700]),
        }
        for (height, width), text in SIZES
    ]
    return model, [*cases, cases[0] | {"timestep": torch.randint(1000, (2, 35))}]


def wan_from_an_image():
    model, cases = wan(image_dim=20, added_kv_proj_dim=128)
    context = {
        "encoder_hidden_states": torch.randn(2, 512, 24),
        "encoder_hidden_states_image": torch.randn(2, 5, 20),
    }
    return model, [cases[0] | context]


def flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=8,
        num_single_layers=2,
        joint_attention_dim=24,
        pooled_projection_dim=16,
        axes_dims_rope=(8, 12, 12),
        **HEADS,
    )
    cases = [
        {
            "hidden_states": torch.randn(2, height * width, 8),
            "encoder_hidden_states": torch.randn(2, text, 24),
            "pooled_projections": torch.randn(2, 16),
            "timestep": torch.tensor([0.25, 0.5]),
            "img_ids": torch.randint(9, (height * width, 3)).float(),
            "txt_ids": torch.zeros(text, 3),
        }
        for (height, width), text in SIZES
    ]
    mask = torch.cat([padding(11), torch.ones(2, 35, dtype=torch.bool)], 1)[:, None, None]
    return model, [
        *cases,
        cases[0] | {"joint_attention_kwargs": {"attention_mask": mask}},
        cases[0] | {"controlnet_block_samples": [torch.randn(2, 35, 128)]},
    ]


def flux2():
    model = diffusers.Flux2Transformer2DModel(
        in_channels=8, num_single_layers=2, joint_attention_dim=24, axes_dims_rope=(8,) * 4, **HEADS
    )
    return model, [
        {
            "hidden_states": torch.randn(1, height * width, 8),
            "encoder_hidden_states": torch.randn(1, text, 24),
            "timestep": torch.tensor([0.25]),
            "guidance": torch.tensor([0.5]),
            "img_ids": torch.randint(9, (1, height * width, 4)).float(),
            "txt_ids": torch.randint(9, (1, text, 4)).float(),
        }
        for (height, width), text in SIZES
    ]


def qwen_image(**extra):
    model = diffusers.QwenImageTransformer2DModel(
        in_channels=8, joint_attention_dim=24, axes_dims_rope=(8, 12, 12), **HEADS, **extra
    )
    return model, [
        {
            "hidden_states": torch.randn(2, height * width, 8),
            "encoder_hidden_states": torch.randn(2, text, 24),
            "encoder_hidden_states_mask": mask,
            "timestep": torch.tensor([0.25, 0.5]),
            "img_shapes": [[(1, height, width)]] * 2,
        }
        for (height, width), text in SIZES
        for mask in (None, padding(text).long(), padding(text).flip(1))
    ]


def qwen_image_edit():
    model, cases = qwen_image(zero_cond_t=True)
    return model, [cases[1] | {"img_shapes": [[(1, 5, 4), (1, 5, 3)]] * 2}]


def ltx():
    model = diffusers.LTXVideoTransformer3DModel(
        in_channels=8, out_channels=8, cross_attention_dim=128, caption_channels=24, **HEADS
    )
    cases = [
        {
            "hidden_states": torch.randn(2, height * width, 8),
            "encoder_hidden_states": torch.randn(2, text, 24),
            "encoder_attention_mask": padding(text).long(),
            "timestep": torch.tensor([300, 700]),
            "num_frames": 1,
            "height": height,
            "width": width,
        }
        for (height, width), text in SIZES
    ]
    return model, [*cases, cases[0] | {"timestep": torch.randint(1000, (2, 35))}]


MODELS = [wan, wan_from_an_image, flux, flux2, qwen_image, qwen_image_edit, ltx]


def _same_output(group, device, make):
    assert_same_output(group, device, *make())


@pytest.mark.parametrize("make", MODELS)
def test_three_ranks_match_one_process(ranks, make):
    ranks.run(_same_output, make)


@pytest.mark.parametrize("make", [wan, flux, qwen_image])
def test_without_a_group_only_the_attention_changes(device, make):
    _same_output(None, device, make)


def test_a_copy_of_the_model_runs_on_its_own_weights():
    model, cases = wan()
    twin = copy.deepcopy(rt.parallelize(model))
    want = model(**cases[0]).sample
    model.proj_out.weight.zero_()
    assert torch.equal(twin(**cases[0]).sample, want)


def _planned_jobs(group, device):
    model, cases = wan()
    model = rt.parallelize(model.to(device), group, strategy="ulysses")
    jobs, prepare = [], _library.Rank.prepare
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_library.Rank, "prepare", lambda *a: jobs.append(a[1]) or prepare(*a))
        inputs = {"hidden_states": torch.randn(2, 4, 1, 2, 62), "timestep": cases[0]["timestep"]}
        model(**moved(inputs | {"encoder_hidden_states": torch.randn(2, 19, 24)}, device, None))
    return [
        (job.options.strategy, job.keys.lengths, {held[0] for held in job.keys.ranges})
        for job in jobs
    ]


def test_cross_attention_to_text_moves_nothing(ranks):
    assert ranks.run(_planned_jobs)[1] == [
        ("ulysses", [31, 31], {0, 1, 2}),
        ("auto", [19, 19], {0}),
    ]


def _compiled(group, device):
    model, cases = flux()
    model = rt.parallelize(model.to(device, oracle.dtype_on(device)), group)
    inputs = moved(cases[0], device, model.dtype)
    want = model(**inputs).sample
    if device == "cuda":  # This is slow.
        whole = torch.compile(model, fullgraph=group is None, backend="eager")
        assert torch.equal(whole(**inputs).sample, want)
    model.single_transformer_blocks[0].compile(fullgraph=True, backend="eager")
    assert torch.equal(model(**inputs).sample, want)


def test_a_model_still_compiles(ranks):
    _compiled(None, ranks.device)
    ranks.run(_compiled)


def _changed_later(group, device, make):
    import peft

    lora = peft.LoraConfig(r=2, target_modules=["proj_out"], init_lora_weights=False)
    model, cases = make()
    inputs = moved(cases[0], device, None)
    whole = copy.deepcopy(model.to(device))
    for step in (lambda: rt.parallelize(model, group), lambda: model(**inputs)):
        model.enable_cache(diffusers.FirstBlockCacheConfig())
        with pytest.raises(ringattn.InvalidInputError, match="FBCHeadBlockHook cannot be split"):
            step()
        model.disable_cache()
        step()
    for change in (lambda m: m.add_adapter(lora), lambda m: (m.fuse_lora(), m.unload_lora())):
        for each in (whole, model):
            torch.manual_seed(0)
            change(each)
        torch.testing.assert_close(
            model(**inputs).sample, whole(**inputs).sample, atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("make", [wan, flux])
def test_a_lora_or_a_cache_may_come_and_go(ranks, make):
    pytest.importorskip("peft")
    ranks.run(_changed_later, make)


def test_skipped_attention_scores_are_refused():
    model, cases = qwen_image()
    skip = diffusers.LayerSkipConfig([1], skip_attention=False, skip_attention_scores=True)
    twin = pickle.loads(pickle.dumps(rt.parallelize(model)))
    diffusers.apply_layer_skip(twin, skip)
    assert model(**cases[0]).sample.isfinite().all()
    for form in (twin, torch.compile(twin, backend="eager")):
        with pytest.raises(ringattn.InvalidInputError, match="skip_attention_scores"):
            form(**cases[0])


def _refusals(group, device):
    def refused(cause):
        return pytest.raises(ringattn.Error, match=cause)

    model, cases = flux()
    model = rt.parallelize(model.to(device), group)
    inputs = moved(cases[0], device, None)
    want = model(**inputs).sample
    for mask, cause in [
        (torch.ones(46, 46, dtype=torch.bool).tril(), "differs between queries"),
        (torch.rand(2, 1, 1, 46), "adds a bias"),
        (torch.ones(2, 1, 1, 45, dtype=torch.bool), "has 45 keys, and not 46"),
    ]:
        with refused(cause):
            model(**inputs, joint_attention_kwargs={"attention_mask": mask.to(device)})
    with torch.enable_grad(), refused("needs a gradient"):
        model(**inputs)
    with refused(r"the shape of hidden_states is \[2, 35, 8\] on rank 0, but \[2, 16, 8\]"):
        model(**moved(cases[group.rank()], device, None))

    def fail(*_):
        raise ringattn.Error("a fault in one layer")

    hook = model.single_transformer_blocks[0].register_forward_hook(fail)
    if group.rank() != 2:
        hook.remove()
    with refused("a fault in one layer"):
        model(**inputs)
    hook.remove()
    assert torch.equal(model(**inputs).sample, want)

    with refused("already split"):
        rt.parallelize(model, group)
    model.set_attn_processor(type(model.transformer_blocks[0].attn.processor)())
    with refused("has changed since parallelize"):
        model(**inputs)
    unet = diffusers.UNet2DModel(block_out_channels=(32,) * 4, layers_per_block=1)
    with refused("UNet2DModel cannot be split"):
        rt.parallelize(unet, group)
    with refused("bypasses diffusers' dispatcher"):
        rt.parallelize(unet)
    with refused("model is a Linear"):
        rt.parallelize(torch.nn.Linear(1, 1), group)


def test_what_it_cannot_handle_raises_on_every_rank(ranks):
    ranks.run(_refusals)
