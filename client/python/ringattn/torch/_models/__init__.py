"""Puts ringattn's attention into models of diffusers and transformers."""

import sys
from typing import TYPE_CHECKING, TypeVar

import torch

from ..._errors import Error, InvalidInputError
from .._attention import several
from .._call import check_choice
from .._job import STRATEGIES

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_Model = TypeVar("_Model", bound=torch.nn.Module)


def _require(package: str, oldest: tuple[int, int]) -> None:
    version = sys.modules[package].__version__
    if tuple(map(int, version.split(".")[:2])) < oldest:
        raise Error(f"{package} is {version}, but ringattn needs {oldest[0]}.{oldest[1]} or later")


def _is_a(model: object, package: str, name: str) -> bool:
    return package in sys.modules and isinstance(model, getattr(sys.modules[package], name))


def parallelize(
    model: _Model,
    group: "ProcessGroup | None" = None,
    sage: bool = False,
    *,
    strategy: str = "auto",
) -> _Model:
    """Makes a diffusers transformer or a transformers model context-parallel, and returns it.

    Every rank of `group` then calls the model with the same whole input, and gets the whole output.
    Without `group` it only swaps the attention. `sage` and `strategy` are `attention`'s.
    """
    group = several(group)
    if not isinstance(sage, bool):
        raise InvalidInputError(f"sage is {sage!r}, but must be True or False")
    check_choice("strategy", strategy, STRATEGIES)
    if getattr(model, "_ringattn_is_split", False):
        raise InvalidInputError(f"this {type(model).__name__} is already split over a group")
    if _is_a(model, "diffusers", "ModelMixin"):
        _require("diffusers", (0, 37))
        from .diffusers_model import parallelize as adapt
    elif _is_a(model, "transformers", "PreTrainedModel"):
        _require("transformers", (5, 17))
        from .transformers_model import parallelize as adapt
    else:
        raise InvalidInputError(
            f"model is a {type(model).__name__}, but must be a diffusers transformer, such as "
            "pipeline.transformer, or a transformers model. Compile or wrap it afterwards"
        )
    adapt(model, group, sage, strategy)
    model._ringattn_is_split = group is not None
    return model
