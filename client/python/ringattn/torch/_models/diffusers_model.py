"""Splits a diffusers transformer where its `_cp_plan` says, at any number of tokens."""

import copy
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from diffusers.models._modeling_parallel import ContextParallelInput

from ..._errors import InvalidInputError
from .diffusers_attention import Streams, backend, this_pass
from .split import Arguments, Forward, Split, keep_in_step, wrap_forward

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class _Family(NamedTuple):
    # Joint: text and image attend to each other as one sequence, text first, and both are split.
    # Otherwise every rank keeps all the text, and cross attention to it, in `attn2`, moves nothing.
    joint: bool
    processors: tuple[str, ...]


# A plan says where to split, but not what attention then sees. So only tested models are split.
_FAMILIES = {
    "FluxTransformer2DModel": _Family(True, ("FluxAttnProcessor",)),
    "Flux2Transformer2DModel": _Family(
        True, ("Flux2AttnProcessor", "Flux2ParallelSelfAttnProcessor")
    ),
    "LTXVideoTransformer3DModel": _Family(False, ("LTXVideoAttnProcessor",)),
    "QwenImageTransformer2DModel": _Family(True, ("QwenDoubleStreamAttnProcessor2_0",)),
    "WanTransformer3DModel": _Family(False, ("WanAttnProcessor",)),
}

# Inputs that may have a row for each token, which some plans leave out.
_PER_TOKEN = {
    "timestep": ContextParallelInput(split_dim=1, expected_dims=2),
    "controlnet_block_samples": ContextParallelInput(split_dim=1, expected_dims=3),
    "controlnet_single_block_samples": ContextParallelInput(split_dim=1, expected_dims=3),
}


def _attention_modules(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "processor")}


def _check_processors(model: torch.nn.Module, known: tuple[str, ...] | None) -> None:
    modules = _attention_modules(model)
    if not modules:
        raise InvalidInputError(f"{type(model).__name__} has no attention processor to replace")
    for name, module in modules.items():
        kind = type(module.processor).__name__
        if not hasattr(module.processor, "_attention_backend"):
            raise InvalidInputError(f"{name} has {kind}, which bypasses diffusers' dispatcher")
        if getattr(module.processor, "_parallel_config", None) is not None:
            raise InvalidInputError(f"{name} is already split by diffusers' enable_parallelism")
        if known is not None and kind not in known:
            raise InvalidInputError(
                f"{name} has {kind}, but only {' or '.join(known)} can be split"
            )


def _find(module: torch.nn.Module, path: str) -> list[torch.nn.Module]:
    before, star, after = path.partition("*")
    found = module.get_submodule(before.rstrip("."))
    return [one.get_submodule(after.lstrip(".")) for one in found] if star else [found]


def _take(streams: Streams, name: str | int, x: Any, rule: ContextParallelInput) -> Any:
    if isinstance(x, (list, tuple)):
        return [_take(streams, name, one, rule) for one in x]
    if rule.expected_dims not in (None, x.dim()):
        if name == "timestep":  # One for each sample.
            return x
        raise InvalidInputError(
            f"{name} is {list(x.shape)}, but can be split only with {rule.expected_dims} dimensions"
        )
    split = Split(streams.group, x.shape[rule.split_dim])
    if name in streams.names:
        streams.splits[str(name)] = split
    return split.take(x, rule.split_dim)


def _split_around(
    streams: Streams, rules: dict[Any, ContextParallelInput], forward: Forward, given: Arguments
) -> Any:
    for name, rule in rules.items():
        if not rule.split_output and given[name] is not None:
            given[name] = _take(streams, name, given[name], rule)
    output = forward(*given.args, **given.kwargs)
    if not any(rule.split_output for rule in rules.values()):
        return output
    return tuple(_take(streams, i, x, rules[i]) if i in rules else x for i, x in enumerate(output))


def _gather_after(streams: Streams, dim: int, forward: Forward, given: Arguments) -> torch.Tensor:
    return streams.splits["hidden_states"].gather(forward(*given.args, **given.kwargs), dim)


def _apply_plan(model: torch.nn.Module, streams: Streams, joint: bool) -> None:
    plan = {"": {}} | model._cp_plan
    plan[""] = _PER_TOKEN | plan[""]
    for path, entry in plan.items():
        if isinstance(entry, dict):
            rules = {n: r for n, r in entry.items() if joint or not str(n).startswith("encoder_")}
            around = functools.partial(_split_around, streams, rules)
        else:
            around = functools.partial(_gather_after, streams, entry.gather_dim)
        for module in _find(model, path):
            wrap_forward(module, around)


def _guard_processors(model: torch.nn.Module) -> None:
    """Any other attention would see this rank's keys alone, and nothing would show it."""
    installed = [
        (name, module, module.processor, module.processor._attention_backend)
        for name, module in _attention_modules(model).items()
    ]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def check() -> None:
        for name, module, processor, chosen in installed:
            if module.processor is not processor or processor._attention_backend is not chosen:
                raise InvalidInputError(
                    f"the processor or back end of {name} has changed since parallelize"
                )

    def around(forward: Forward, given: Arguments) -> Any:
        check()
        return forward(*given.args, **given.kwargs)

    wrap_forward(model, around)


def _read_masks_once(forward: Forward, given: Arguments) -> Any:
    """Reading a mask waits for the GPU, and the layers of these families all have the same."""
    if torch.compiler.is_compiling():
        return forward(*given.args, **given.kwargs)
    this_pass.masks = {}
    try:
        return forward(*given.args, **given.kwargs)
    finally:
        this_pass.masks = None


def parallelize(
    model: torch.nn.Module, group: "ProcessGroup | None", sage: bool, strategy: str
) -> None:
    family = _FAMILIES.get(type(model).__name__)
    streams = None
    if group is None:
        _check_processors(model, None)
    elif family is None or not getattr(model, "_cp_plan", None):
        raise InvalidInputError(
            f"{type(model).__name__} cannot be split over a group. "
            f"These can: {', '.join(_FAMILIES)}"
        )
    else:
        _check_processors(model, family.processors)
        streams = Streams(
            group, strategy, ("encoder_hidden_states",) * family.joint + ("hidden_states",)
        )

    modules = _attention_modules(model)
    for name, module in modules.items():
        cross = family is not None and not family.joint and name.endswith("attn2")
        module.processor = copy.copy(module.processor)  # Modules may share one.
        # Over a few hundred keys of text, 8 bits would be slower.
        module.processor._attention_backend = backend(sage and not cross)
        module.processor._parallel_config = None if cross else streams
    if family is None:
        return
    if all(type(module.processor).__name__ in family.processors for module in modules.values()):
        wrap_forward(model, _read_masks_once)
    if streams is not None:
        _apply_plan(model, streams, family.joint)
        _guard_processors(model)
        keep_in_step(model, streams.group)
