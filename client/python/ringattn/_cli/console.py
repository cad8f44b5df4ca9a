"""The terminal: results on standard output, and all else on standard error."""

import contextlib
import dataclasses
import json
import logging
import os
import re
import signal
import sys
from collections.abc import Iterable, Iterator
from typing import NoReturn

from .._types import OnProgress, Report, Stage

log = logging.getLogger("ringattn")

_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029]")
_FORMULA = re.compile(r" *([=@]|[+-](?![\d.]*$|-text number \d+$))")


class Interrupted(BaseException):
    """A signal asked the command to stop. Unwinding removes drafts and stops the daemons."""


def raise_on_signals() -> None:
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        numbers.append(signal.SIGHUP)

    def interrupt(number: int, frame: object) -> None:
        # Launchers often signal twice, so only another Ctrl-C cuts the clean-up short.
        for other in numbers:
            signal.signal(other, signal.SIG_DFL if other == signal.SIGINT else lambda *_: None)
        raise Interrupted(number)

    for number in numbers:
        signal.signal(number, interrupt)


def exit_now(status: int) -> NoReturn:
    """After an interruption: does not wait for threads, such as a download's."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)


def one_line(text: str) -> str:
    """With line breaks and the terminal's control characters spelled out."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def cell(text: str) -> str:
    """For tab-separated output. What a spreadsheet would split or run is put in quotes."""
    return text if text.isprintable() and not _FORMULA.match(text) else repr(text)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        lines = [f"{prefix}{record.getMessage()}"]
        if record.exc_info:
            trace = logging.Formatter().formatException(record.exc_info)
            lines += [f"  {line}" for line in trace.split("\n")]
        # A daemon's output must be drained even once nobody reads ours.
        with contextlib.suppress(OSError):
            sys.stderr.write("".join(f"{one_line(line)}\n" for line in lines))


def log_to_stderr() -> None:
    log.addHandler(_Handler())
    log.propagate = False


@contextlib.contextmanager
def progress_bars() -> Iterator[OnProgress]:
    """One bar a stage on a terminal, gone when the block ends. Nothing elsewhere."""
    if not sys.stderr.isatty():
        yield lambda stage, done, total: None
        return

    from rich.console import Console
    from rich.progress import Progress, TaskID, TimeElapsedColumn

    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bars:
        waiting = bars.add_task("working", total=None)
        tasks: dict[Stage, TaskID] = {}

        def update(stage: Stage, done: int, total: int) -> None:
            if stage not in tasks:
                bars.update(waiting, visible=False)
                tasks[stage] = bars.add_task(stage, total=total or None)
                if stage != "read" and "read" in tasks:
                    bars.update(tasks["read"], visible=False)
            text = stage if total else f"{stage} {done:,}"  # A total of 0 is not known yet.
            bars.update(tasks[stage], description=text, completed=done, total=total or None)

        yield update


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def describe_precision(precision: str) -> str:
    return ", in 8 bits" if precision == "sage" else ""


def describe(report: Report) -> str:
    """What ran, as in "4 ranks (ring over nccl), hopper kernel"."""
    exchange = f" ({report.strategy} over {report.transport})" if report.cp_size > 1 else ""
    bits = describe_precision(report.precision)
    bits += ", FP8 weights" if report.weights == "fp8" else ""
    bits += f", prefix {report.prefix}" if report.prefix else ""
    bits += "" if report.density is None else f", density {report.density:.3g}"
    return f"{counted(report.cp_size, 'rank')}{exchange}, {report.kernel} kernel{bits}"


def print_json(report: Report, **more: object) -> None:
    print(json.dumps({**dataclasses.asdict(report), **more}))


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(note if note.startswith("warning: ") else f"note: {note}", file=sys.stderr)


def print_summary(work: str, report: Report) -> None:
    print(f"{work} in {report.timings.total_ms:,.1f} ms: {describe(report)}", file=sys.stderr)
