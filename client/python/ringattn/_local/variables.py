"""Which of the RINGATTN_ variables in the environment no program would read."""

import os
import re
import subprocess
from collections.abc import Iterable

from .daemon import WITHHELD, find_program

_OF_THE_COMMAND = {"RINGATTN_BIN_DIR", "RINGATTN_PYTHON"}


def _variables(flags: Iterable[str]) -> set[str]:
    return {f"RINGATTN_{flag.upper().replace('-', '_')}" for flag in flags}


def unread_variables(own_flags: Iterable[str]) -> list[str]:
    """Those that stand for none of a command's `own_flags`, nor for one that its daemons take."""
    names = {name for name, value in os.environ.items() if name.startswith("RINGATTN_") and value}
    names -= _OF_THE_COMMAND | _variables(own_flags)
    for daemon in ("ringattn-coordinator", "ringattn-worker"):
        if names:
            reply = subprocess.run([find_program(daemon), "--help"], capture_output=True, text=True)
            taken = _variables(re.findall(r"^  --([\w-]+)", reply.stdout, re.MULTILINE))
            names -= {name for name in taken if not WITHHELD.fullmatch(name)}
    return sorted(names)
