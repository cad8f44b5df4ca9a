"""`ringattn fetch`."""

from typing import Annotated

from typer import Argument

from . import options


def fetch(
    model: Annotated[str, Argument(metavar="NAME_OR_DIR")], revision: options.Revision = None
) -> None:
    """Download a checkpoint if need be, and print its folder, for ringattn-worker's --model."""
    from .._local.hub import find_checkpoint

    print(find_checkpoint(model, revision).absolute())
