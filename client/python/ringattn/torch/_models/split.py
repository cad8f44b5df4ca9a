"""What every split model needs: a rank's share of the tokens, and a forward pass in step."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from ..._errors import InvalidInputError
from .._job import even_sizes
from .._peers import Message
from .._ring import ring_of
from .._split import shard, unshard

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Forward = Callable[..., Any]


@dataclasses.dataclass
class Split:
    """One rank's share of `length` tokens.

    Layers often cannot take 0 tokens. So a rank whose share is empty computes on a spare copy of
    the first token, whose key is masked and whose result is dropped.
    """

    group: "ProcessGroup"
    length: int
    layout: str = "contiguous"

    def __post_init__(self) -> None:
        if self.length == 0:
            raise InvalidInputError("the input has 0 tokens, which cannot be split")
        self.ranks = dist.get_world_size(self.group)
        self.share = even_sizes(self.length, self.ranks)[dist.get_rank(self.group)]
        self.rows = max(self.share, 1)

    def take(self, x: torch.Tensor, dim: int) -> torch.Tensor:
        return shard(x, dim, self.group, self.layout) if self.share else x.narrow(dim, 0, 1)

    def gather(self, x: torch.Tensor, dim: int) -> torch.Tensor:
        if x.shape[dim] != self.rows:
            raise InvalidInputError(
                f"{self.rows} tokens went into the layers, but not {x.shape[dim]}"
            )
        return unshard(x.narrow(dim, 0, self.share), dim, self.group, self.layout)


class Arguments:
    """Reads and replaces a call's arguments by name, however they were passed."""

    def __init__(self, names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._names = names[: len(args)]
        self.args, self.kwargs = list(args), dict(kwargs)

    def __getitem__(self, name: str) -> Any:
        return self.args[self._names.index(name)] if name in self._names else self.kwargs.get(name)

    def __setitem__(self, name: str, value: object) -> None:
        if name in self._names:
            self.args[self._names.index(name)] = value
        else:
            self.kwargs[name] = value

    def given(self) -> dict[str, Any]:
        return dict(zip(self._names, self.args, strict=False)) | self.kwargs


Around = Callable[[Forward, Arguments], Any]


def _call(around: Around, forward: Forward, names: list[str], /, *args: Any, **kwargs: Any) -> Any:
    return around(forward, Arguments(names, args, kwargs))


def parameter_names(module: torch.nn.Module) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]


def wrap_forward(module: torch.nn.Module, around: Around) -> None:
    """Hooks that others put on `module` still see its arguments and its output as they were."""
    # Unlike a closure, this follows a deep copy of the module to its own weights.
    wrapper = functools.partial(_call, around, module.forward, parameter_names(module))
    module.forward = functools.update_wrapper(wrapper, module.forward)


def keep_in_step(module: torch.nn.Module, group: "ProcessGroup") -> None:
    """Ranks check that their inputs have one shape. If the pass raises on one, it raises on all."""

    def around(forward: Forward, arguments: Arguments) -> Any:
        peers = ring_of(group).peers
        shapes = {
            f"the shape of {name}": list(value.shape)
            for name, value in arguments.given().items()
            if isinstance(value, torch.Tensor)
        }
        peers.share(Message.of("the start of a forward pass", shapes))
        with peers.together("the end of a forward pass"):
            return forward(*arguments.args, **arguments.kwargs)

    wrap_forward(module, torch.compiler.disable(around, recursive=False))
