"""Splits a diffusers transformer where its `_cp_plan` says, at any number of tokens.

Inside the model this uses PyTorch's hooks. Those run outside diffusers' own, which replace a
module's `forward`, so a cache sees this rank's tokens both going in and coming out.
"""

import functools
from typing import Any

import torch
from diffusers.models._modeling_parallel import ContextParallelInput
from torch.utils.hooks import RemovableHandle

from ..._errors import InvalidInputError
from .diffusers_attention import Streams
from .split import Arguments, Forward, Split, parameter_names, wrap_forward

_Rules = dict[Any, ContextParallelInput]

# Inputs that may have a row for each token, which some plans leave out.
_PER_TOKEN = {
    "timestep": ContextParallelInput(split_dim=1, expected_dims=2),
    "controlnet_block_samples": ContextParallelInput(split_dim=1, expected_dims=3),
    "controlnet_single_block_samples": ContextParallelInput(split_dim=1, expected_dims=3),
}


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


def _take_inputs(streams: Streams, rules: _Rules, given: Arguments) -> None:
    for name, rule in rules.items():
        if not rule.split_output and given[name] is not None:
            given[name] = _take(streams, name, given[name], rule)


def _split_at(module: torch.nn.Module, streams: Streams, rules: _Rules) -> None:
    names = parameter_names(module)

    def before(_: object, args: Any, kwargs: Any) -> tuple[Any, Any]:
        given = Arguments(names, args, kwargs)
        _take_inputs(streams, rules, given)
        return tuple(given.args), given.kwargs

    def after(_: object, __: object, output: Any) -> Any:
        return tuple(
            _take(streams, i, x, rules[i]) if i in rules else x for i, x in enumerate(output)
        )

    module.register_forward_pre_hook(before, with_kwargs=True)
    if any(rule.split_output for rule in rules.values()):
        module.register_forward_hook(after)


class _Gather:
    """Follows the module at `path`, which loading or unloading a LoRA replaces."""

    def __init__(self, model: torch.nn.Module, path: str, streams: Streams, dim: int) -> None:
        self._find = functools.partial(model.get_submodule, path)
        self._streams, self._dim = streams, dim
        self._module = self._find()
        self._handle: RemovableHandle = self._module.register_forward_hook(self._gather)

    def _gather(self, _: object, __: object, output: torch.Tensor) -> torch.Tensor:
        return self._streams.splits["hidden_states"].gather(output, self._dim)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def follow(self) -> None:
        if (module := self._find()) is not self._module:
            self._handle.remove()
            self._module, self._handle = module, module.register_forward_hook(self._gather)


def apply_plan(model: torch.nn.Module, streams: Streams, joint: bool) -> None:
    own, gathers = dict(_PER_TOKEN), []
    for path, entry in model._cp_plan.items():
        if not isinstance(entry, dict):
            gathers.append(_Gather(model, path, streams, entry.gather_dim))
            continue
        rules = {n: r for n, r in entry.items() if joint or not str(n).startswith("encoder_")}
        if not path:
            own |= rules
        for module in _find(model, path) if path else ():
            _split_at(module, streams, rules)

    def around(forward: Forward, given: Arguments) -> Any:
        for gather in gathers:
            gather.follow()
        _take_inputs(streams, own, given)
        return forward(*given.args, **given.kwargs)

    wrap_forward(model, around)
