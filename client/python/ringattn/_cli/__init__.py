"""The `ringattn` command. Each subcommand imports what it needs when it runs, to start fast."""

import os
import signal
import sys
from typing import Annotated, NoReturn

import typer

from .. import __version__
from .._errors import Error, InvalidInputError
from . import (
    attend,
    bench,
    console,
    doctor,
    encode,
    fetch,
    gateway,
    load,
    plan,
    rerank,
    serve,
    status,
)
from .options import with_groups


def _group(text: str) -> typer.Typer:
    return typer.Typer(
        help=text,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )


app = _group("Encoders and attention over sequences that are too long for one GPU.")
for command in (serve.serve, gateway.gateway, fetch.fetch):
    app.command(context_settings={"auto_envvar_prefix": "RINGATTN"})(with_groups(command))
for job in (
    status.status,
    encode.encode,
    encode.score,
    rerank.rerank,
    attend.attend,
    plan.plan,
    doctor.doctor,
):
    app.command()(with_groups(job))

bench_app = _group("Time the service's own code on random inputs.")
for benchmark in (bench.attend, bench.encode, load.load):
    bench_app.command()(with_groups(benchmark))
app.add_typer(bench_app, name="bench")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ringattn {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def _fail(message: object, exit_status: int) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(exit_status)


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    for name in "stdout", "stderr":
        if getattr(sys, name) is None:  # The shell has closed it.
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_WRONLY), "w"))
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    console.log_to_stderr()
    console.raise_on_signals()
    try:
        app(prog_name="ringattn")
    except InvalidInputError as error:
        _fail(error, 2)
    except (Error, OSError) as error:
        _fail(error, 1)
    except MemoryError:
        _fail("out of memory", 1)
    except console.Interrupted as signalled:
        print(f"error: stopped by {signal.Signals(signalled.args[0]).name}", file=sys.stderr)
        console.exit_now(1)
