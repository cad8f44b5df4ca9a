"""Gives a diffusers transformer ringattn's attention, and splits it if there is a group."""

import copy
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ..._errors import InvalidInputError
from .diffusers_attention import Streams, backend, this_pass
from .diffusers_plan import apply_plan
from .split import Arguments, Forward, keep_in_step, wrap_forward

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

# These read all the tokens outside attention, where a split model has only a share of them.
_HOOKS_OF_ALL_TOKENS = ("FBCHeadBlockHook", "SeaCacheRootHook", "SmoothedEnergyGuidanceHook")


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


def _check_hooks(modules: dict[str, torch.nn.Module], is_split: bool) -> None:
    for name, module in modules.items():
        registry = vars(module).get("_diffusers_hook")
        for hook in () if registry is None else registry.hooks.values():
            if getattr(hook, "skip_attention_scores", False):
                raise InvalidInputError(f"{name} has skip_attention_scores, which needs SDPA")
            if is_split and type(hook).__name__ in _HOOKS_OF_ALL_TOKENS:
                raise InvalidInputError(f"a model with {type(hook).__name__} cannot be split")


def _guard_hooks(
    modules: dict[str, torch.nn.Module], is_split: bool, forward: Forward, given: Arguments
) -> Any:
    """A pipeline adds diffusers' hooks at any time, for its caches and its guidance."""
    (torch.compiler.disable(_check_hooks) if is_split else _check_hooks)(modules, is_split)
    return forward(*given.args, **given.kwargs)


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
    hooked = modules if group is None else dict(model.named_modules())
    _check_hooks(hooked, group is not None)
    for name, module in modules.items():
        cross = family is not None and not family.joint and name.endswith("attn2")
        module.processor = copy.copy(module.processor)  # Modules may share one.
        # Over a few hundred keys of text, 8 bits would be slower.
        module.processor._attention_backend = backend(sage and not cross)
        module.processor._parallel_config = None if cross else streams
    wrap_forward(model, functools.partial(_guard_hooks, hooked, group is not None))
    if family is None:
        return
    if all(type(module.processor).__name__ in family.processors for module in modules.values()):
        wrap_forward(model, _read_masks_once)
    if streams is not None:
        apply_plan(model, streams, family.joint)
        _guard_processors(model)
        keep_in_step(model, streams.group)
