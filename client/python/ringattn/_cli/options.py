"""Flags that several subcommands share, alone or in groups."""

import contextlib
import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import CallbackParam, Option

from .. import _types
from .._access import Access, Tls, read_token
from .._errors import InvalidInputError
from .._sage import parse_sage

if TYPE_CHECKING:
    from .._sdk.client import Client

DEFAULT_ADDRESS = "127.0.0.1:50051"


def _check_seconds(flag: CallbackParam, seconds: float | None) -> float | None:
    if seconds is not None and not 0 < seconds <= 1e8:
        raise InvalidInputError(
            f"--{flag.name} is {seconds:g}, and must be above 0 and at most 1e8"
        )
    return seconds


def seconds_option(metavar: str, text: str) -> object:
    return Option(metavar=metavar, help=text, callback=_check_seconds)


def path_option(text: str) -> object:
    return Option(metavar="PATH", help=text)


Device = Annotated[_types.Device, Option(help="Where the ranks compute.")]
Transport = Annotated[_types.Transport, Option(help="What carries data between the ranks.")]
Revision = Annotated[
    str | None,
    Option(metavar="REV", help="The hub's branch, tag or commit of the model. By default main."),
]
TlsKey = Annotated[Path | None, path_option("The private key of --tls-cert.")]
CpSize = Annotated[
    int | None,
    Option(min=1, metavar="N", help="Use exactly N ranks. By default the coordinator chooses."),
]
Strategy = Annotated[_types.Strategy, Option(help="How the ranks exchange data.")]
Sage = Annotated[
    str | None,
    Option(metavar="auto|Q,K,V", help="Attend in 8 bits where it can, with these block sizes."),
]
Causal = Annotated[bool, Option("--causal", help="A query sees no later key.")]
Window = Annotated[
    str | None, Option(metavar="L,R", help="A query sees L keys to its left and R to its right.")
]
BlockSize = Annotated[
    int | None, Option(min=1, metavar="B", help="Of the block mask: 128, the default, or 64.")
]
Timeout = Annotated[float | None, seconds_option("SECONDS", "Give the job up after this long.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]


def parse_window(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*(\d{1,18})\s*,\s*(\d{1,18})\s*", text)
    if not match:
        raise InvalidInputError(f"--window is {text!r}, and must be two counts L,R, like 128,0")
    return int(match[1]), int(match[2])


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Lets a command's parameter be a dataclass, each of whose fields is a flag."""
    groups, flags = {}, list[inspect.Parameter]()
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(group := parameter.annotation, type) and dataclasses.is_dataclass(group):
            groups[name] = group
        flags += inspect.signature(group).parameters.values() if name in groups else [parameter]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{f.name: values.pop(f.name) for f in dataclasses.fields(group)})
        command(**values)

    signature = inspect.Signature([flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags])
    run.__dict__["__signature__"] = signature
    run.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return run


@dataclasses.dataclass
class Execution:
    cp_size: CpSize = None
    strategy: Strategy = "auto"
    kernel: Annotated[_types.Kernel, Option(help="The first kernel to try.")] = "auto"
    sage: Sage = None
    priority: Annotated[
        _types.Priority, Option(help="The job's claim on a busy service's time.")
    ] = "normal"

    def read(self) -> _types.Execution:
        blocks = None if self.sage is None else parse_sage("--sage", self.sage)
        return _types.Execution(
            cp_size=self.cp_size,
            strategy=self.strategy,
            kernel=self.kernel,
            sage=blocks,
            priority=self.priority,
        )


@dataclasses.dataclass
class Credentials:
    token_file: Annotated[
        Path | None, path_option("Holds the service's bearer token, if it has one.")
    ] = None
    tls_ca: Annotated[Path | None, path_option("Connect with TLS, trusting this authority.")] = None
    tls_cert: Annotated[Path | None, path_option("This client's certificate, for mutual TLS.")] = (
        None
    )
    tls_key: TlsKey = None

    @property
    def paths(self) -> list[Path | None]:
        """The files that the command reads, which an output must not replace."""
        return [self.token_file, self.tls_ca, self.tls_cert, self.tls_key]

    def access(self, server: str | None) -> Access:
        if self.tls_ca is None and (self.tls_cert or self.tls_key):
            raise InvalidInputError("--tls-cert and --tls-key need --tls-ca")
        if self.tls_ca and server is None:
            raise InvalidInputError("--tls-ca needs --server")
        tls = None if self.tls_ca is None else Tls(self.tls_ca, self.tls_cert, self.tls_key)
        return Access(token=read_token(self.token_file), tls=tls)


@dataclasses.dataclass
class Ranks:
    ranks: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Ranks to start. By default one a GPU, or one on the CPU."),
    ] = None
    device: Device = "auto"
    transport: Transport = "auto"
    memory_budget: Annotated[
        str | None,
        Option(
            metavar="BYTES",
            help="Each rank's device memory, such as 8GiB. Weights that do not fit are streamed.",
        ),
    ] = None


@dataclasses.dataclass
class Checkpoint:
    model: Annotated[
        str | None,
        Option(metavar="NAME_OR_DIR", help="A checkpoint: a folder, or a Hugging Face hub name."),
    ] = None
    revision: Revision = None
    dtype: Annotated[
        _types.DType | None,
        Option(help="The model's precision. By default f32 on a CPU, and 16 bits on a GPU."),
    ] = None
    max_tokens: Annotated[
        int | None,
        Option(
            min=1, metavar="N", help="The longest sequence. By default the checkpoint's own limit."
        ),
    ] = None
    quantize: Annotated[
        _types.Quantize | None,
        Option(help="Multiply the model's matrices in 8 bits, on a GPU that can."),
    ] = None
    batch_invariant: Annotated[
        bool, Option("--batch-invariant", help="Give a text the same bits alone and in any batch.")
    ] = False


@dataclasses.dataclass
class Service(Ranks, Credentials):
    """A running service, or the arguments of a LocalService."""

    server: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Call a running service, instead of starting ranks."),
    ] = None

    @contextlib.contextmanager
    def connect(self, ranks_needed: int | None = None, **more: Any) -> "Iterator[Client]":
        from .._sdk.client import Client

        with (
            self.open(ranks_needed, **more) as (address, access),
            Client(address, **access) as client,
        ):
            yield client

    @contextlib.contextmanager
    def open(self, ranks_needed: int | None = None, **more: Any) -> Iterator[tuple[str, Access]]:
        """Ranks that it starts last as long as the block. By default there are `ranks_needed`."""
        access = self.access(self.server)
        given = {
            name: value
            for name, value in (vars(self) | more).items()
            if name not in ("server", *vars(Credentials())) and value not in (None, False, "auto")
        }
        if self.server is not None:
            if given:
                flags = ", ".join(f"--{name.replace('_', '-')}" for name in given)
                raise InvalidInputError(
                    f"{flags} cannot be used with --server: a running service has its own settings"
                )
            yield self.server, access
            return

        from .._local.service import LocalService

        if ranks_needed and given.setdefault("ranks", ranks_needed) < ranks_needed:
            raise InvalidInputError(
                f"the job's cp_size or cp_group needs {ranks_needed} ranks, "
                f"and --ranks is {given['ranks']}"
            )
        with LocalService(**given, restart=False) as service:
            access["retry_seconds"] = 1  # Nothing restarts these daemons.
            try:
                yield service.address, access
            finally:
                service.stop(drain=False)  # Its one caller has finished or given up.


@dataclasses.dataclass
class ModelService(Checkpoint, Service):
    def __post_init__(self) -> None:
        if self.server is None and self.model is None:
            raise InvalidInputError("give --model to start ranks, or --server to call a service")

    @property
    def paths(self) -> list[Path | None]:
        patterns = ["model", "model-*-of-*", "adapter_model", "*/model"] if self.model else []
        folder = Path(self.model or "").expanduser()
        weights = (path for name in patterns for path in folder.glob(f"{name}.safetensors"))
        return [*super().paths, *weights]

    def is_weightless(self) -> bool:
        folder = Path(self.model).expanduser() if self.model and not self.server else None
        return folder is not None and folder.is_dir() and not any(folder.glob("*.safetensors"))
