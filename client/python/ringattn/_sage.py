"""How 8-bit attention is asked for in text."""

import re

from ._errors import InvalidInputError
from ._types import Sage


def parse_sage(name: str, text: str) -> Sage:
    """`name` is what an error calls the flag or field."""
    if text == "auto":
        return "auto"
    match = re.fullmatch(",".join([r"\s*([1-9][0-9]{0,8})\s*"] * 3), text)
    if not match:
        raise InvalidInputError(
            f"{name} is {text!r:.40}, and must be auto, "
            "or three block sizes Q,K,V above 0, like 64,64,256"
        )
    return int(match[1]), int(match[2]), int(match[3])
