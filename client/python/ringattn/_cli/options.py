"""Flags that several subcommands share, and the service that they describe."""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from .. import _types
from .._access import Access, Tls, read_token
from .._errors import InvalidInputError
from .._sage import parse_sage

DEFAULT_ADDRESS = "127.0.0.1:50051"

Server = Annotated[
    str | None,
    Option(metavar="HOST:PORT", help="Call a running service, instead of starting ranks."),
]
Ranks = Annotated[
    int | None,
    Option(min=1, metavar="N", help="Ranks to start. By default one a GPU, or one on the CPU."),
]
Device = Annotated[_types.Device, Option(help="Where the ranks compute.")]
Transport = Annotated[_types.Transport, Option(help="What carries data between the ranks.")]
Model = Annotated[
    str | None,
    Option(metavar="NAME_OR_DIR", help="A checkpoint: a folder, or a Hugging Face hub name."),
]
Revision = Annotated[
    str | None,
    Option(metavar="REV", help="The hub's branch, tag or commit of the model. By default main."),
]
ModelDType = Annotated[
    _types.DType | None,
    Option(help="The model's precision. By default f32 on a CPU, and 16 bits on a GPU."),
]
MaxTokens = Annotated[
    int | None,
    Option(min=1, metavar="N", help="The longest sequence. By default the checkpoint's own limit."),
]
TokenFile = Annotated[
    Path | None, Option(metavar="PATH", help="Holds the service's bearer token, if it has one.")
]
TlsCa = Annotated[
    Path | None, Option(metavar="PATH", help="Connect with TLS, trusting this authority.")
]
TlsCert = Annotated[
    Path | None, Option(metavar="PATH", help="This client's certificate, for mutual TLS.")
]
TlsKey = Annotated[Path | None, Option(metavar="PATH", help="The private key of --tls-cert.")]
CpSize = Annotated[
    int | None,
    Option(min=1, metavar="N", help="Use exactly N ranks. By default the coordinator chooses."),
]
Strategy = Annotated[_types.Strategy, Option(help="How the ranks exchange data.")]
Kernel = Annotated[_types.Kernel, Option(help="The first kernel to try.")]
Sage = Annotated[
    str | None,
    Option(metavar="auto|Q,K,V", help="Attend in 8 bits where it can, with these block sizes."),
]
Causal = Annotated[bool, Option("--causal", help="A query sees no later key.")]
Window = Annotated[
    str | None, Option(metavar="L,R", help="A query sees L keys to its left and R to its right.")
]
Timeout = Annotated[
    float | None, Option(metavar="SECONDS", help="Give the job up after this long.")
]
Corpora = Annotated[
    list[Path] | None,
    Option("--jsonl", metavar="FILE.jsonl", help="One JSON record a line. May be repeated."),
]
Field = Annotated[str, Option(metavar="NAME", help="The field of each record that holds its text.")]
Truncate = Annotated[
    bool, Option("--truncate", help="Cut an input at the model's limit, and do not refuse it.")
]
Prompt = Annotated[str | None, Option(metavar="TEXT", help="Goes before each text.")]
PromptName = Annotated[
    str | None, Option(metavar="NAME", help="Use this one of the checkpoint's prompts.")
]
Encoding = Annotated[
    str | None,
    Option(metavar="NAME", help="Of the files and corpora. By default it is detected."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]


def parse_window(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*(\d{1,18})\s*,\s*(\d{1,18})\s*", text)
    if not match:
        raise InvalidInputError(f"--window is {text!r}, and must be two counts L,R, like 128,0")
    return int(match[1]), int(match[2])


def read_execution(
    cp_size: int | None, strategy: _types.Strategy, kernel: _types.Kernel, sage: str | None
) -> _types.Execution:
    blocks = None if sage is None else parse_sage("--sage", sage)
    return _types.Execution(cp_size=cp_size, strategy=strategy, kernel=kernel, sage=blocks)


def read_access(
    server: str | None,
    token_file: Path | None,
    tls_ca: Path | None,
    tls_cert: Path | None,
    tls_key: Path | None,
) -> Access:
    if tls_ca is None and (tls_cert or tls_key):
        raise InvalidInputError("--tls-cert and --tls-key need --tls-ca")
    if tls_ca and server is None:
        raise InvalidInputError("--tls-ca needs --server")
    tls = None if tls_ca is None else Tls(tls_ca, tls_cert, tls_key)
    return Access(token=read_token(token_file), tls=tls)


def check_seconds(flag: str, seconds: float | None) -> None:
    if seconds is not None and not (math.isfinite(seconds) and 0 < seconds <= 1e8):
        raise InvalidInputError(f"{flag} is {seconds:g}, and must be above 0 and at most 1e8")


@contextlib.contextmanager
def service_address(server: str | None, ranks_needed: int | None, **launch: Any) -> Iterator[str]:
    """`server`, or else the address of ranks that last as long as the block.

    `launch` holds LocalService's arguments. Without --ranks, it starts as many as the job names.
    """
    given = {name: value for name, value in launch.items() if value not in (None, False, "auto")}
    if server is not None:
        if given:
            flags = ", ".join(f"--{name.replace('_', '-')}" for name in given)
            raise InvalidInputError(
                f"{flags} cannot be used with --server: a running service has its own settings"
            )
        yield server
        return

    from .._local.service import LocalService

    if ranks_needed and given.setdefault("ranks", ranks_needed) < ranks_needed:
        raise InvalidInputError(
            f"the job's cp_size or cp_group needs {ranks_needed} ranks, "
            f"and --ranks is {given['ranks']}"
        )
    with LocalService(**given, restart=False) as service:
        try:
            yield service.address
        finally:
            service.stop(drain=False)  # Its one caller has finished or given up.
