"""`ringattn encode` and `ringattn score`."""

import contextlib
import dataclasses
import itertools
import sys
import tempfile
from pathlib import Path
from typing import Annotated

from typer import Option

from .._errors import InvalidInputError
from .._files.corpus import read_ids
from .._files.output import check_output
from .._types import EncodeOptions, Pooling
from . import console, options
from .inputs import Prefix, Reading, Skipped, Texts, counting, started, with_ids

_NAMES = {"none": "hidden", "logits": "logits", "scores": "scores", "logprobs": "logprobs"}


@dataclasses.dataclass
class Run:
    """The flags that the two commands share, beside those of their texts."""

    ids: Annotated[
        list[Path] | None,
        Option(metavar="FILE.jsonl", help="One JSON array of token ids a line. May be repeated."),
    ] = None
    resume: Annotated[
        bool, Option("--resume", help="Continue a run with this -o that was cut short, if any.")
    ] = False
    skip_bad: Annotated[
        bool, Option("--skip-bad", help="List each bad input and leave it out, and do not stop.")
    ] = False
    return_tokens: Annotated[
        bool, Option("--return-tokens", help="Add token ids and their offsets to -o or --json.")
    ] = False
    as_json: options.Json = False


def encode(
    *,
    given: Texts,
    spans_field: Annotated[
        str | None,
        Option(metavar="NAME", help="The field with [begin, end] pairs, each pooled by itself."),
    ] = None,
    output: Annotated[
        Path | None,
        Option(
            "-o",
            "--output",
            metavar="OUT",
            help="A .safetensors, .parquet, .npy or .jsonl file. By default, print the vectors.",
        ),
    ] = None,
    run: Run,
    pooling: Annotated[
        Pooling, Option(help="auto follows the checkpoint. none gives every token's hidden state.")
    ] = "auto",
    dimensions: Annotated[
        int | None, Option(min=1, metavar="N", help="Keep each vector's first N values.")
    ] = None,
    layers: Annotated[
        list[int] | None,
        Option(
            "--layer",
            metavar="N",
            help="Read this hidden state: 0 is the embeddings, and -1 the last. May be repeated.",
        ),
    ] = None,
    reading: Reading,
    shared: Prefix,
    execution: options.Execution,
    timeout: options.Timeout = None,
    service: options.ModelService,
) -> None:
    """Turn text or token ids into embeddings, hidden states or a classifier's scores.

    Results come in this order: the files, each --text, the records of --corpus, then --ids.
    """
    settings = reading.options(
        pooling=pooling,
        dimensions=dimensions,
        layers=layers or None,
        execution=execution.read(),
        timeout=timeout,
    )
    _run(given, spans_field, output, run, shared, settings, service)


def score(
    *,
    given: Texts,
    output: Annotated[
        Path | None,
        Option(
            "-o",
            "--output",
            metavar="OUT",
            help="A .safetensors or .npy file. By default, print a line for each input.",
        ),
    ] = None,
    run: Run,
    reading: Reading,
    shared: Prefix,
    execution: options.Execution,
    timeout: options.Timeout = None,
    service: options.ModelService,
) -> None:
    """Give each token's log-probability under a causal language model.

    Results come in this order: the files, each --text, the records of --corpus, then --ids.
    """
    settings = reading.options(pooling="logprobs", execution=execution.read(), timeout=timeout)
    _run(given, None, output, run, shared, settings, service)


def _run(
    given: Texts,
    spans_field: str | None,
    output: Path | None,
    run: Run,
    shared: Prefix,
    settings: EncodeOptions,
    service: options.ModelService,
) -> None:
    from .._files.embeddings import Naming, sidecar_path
    from .._files.progress import keep_progress, progress_path
    from .._sdk.corpus import CorpusJob
    from . import rows

    ids, skipped, how = run.ids or [], Skipped(), settings["execution"]
    naming = Naming(_NAMES.get(settings["pooling"], "embeddings"), settings.get("layers") or ())
    verb, done = ("score", "scored") if naming.is_flat else ("encode", "encoded")
    if not (given.paths or given.texts or ids):
        raise InvalidInputError(
            f"there is nothing to {verb}: give --corpus, a FILE, --text, --jsonl or --ids"
        )
    _check_flags(output, naming.kind_of(output) if output else None, run, given.id_field)
    for path in [output, sidecar_path(output), progress_path(output)] if output else []:
        check_output(path, [*given.paths, *ids, *shared.paths, *service.paths])
    if Path("-") in shared.paths and Path("-") in [*given.paths, *ids]:
        raise InvalidInputError("standard input cannot hold both the prefix and the inputs")
    settings["prefix"] = shared.read(given.encoding)
    on_unread = skipped.add_unread if run.skip_bad else None
    id_files = (read_ids(path, on_unread) for path in ids)
    inputs = itertools.chain(given.read(spans_field, on_unread), *id_files)
    items = started(with_ids(inputs, skipped, by_name=given.has_names))
    needs_ids = given.has_names or run.skip_bad
    settings["return_tokens"] = run.return_tokens

    with contextlib.ExitStack() as stack:
        spool = rows.RowSpool(stack.enter_context(tempfile.TemporaryFile()), naming)
        with keep_progress(output, run.resume) if output else contextlib.nullcontext() as progress:
            with (
                service.connect(how.cp_size if how else None) as client,
                console.progress_bars() as on_progress,
            ):
                job = CorpusJob(client, settings, skipped.add if run.skip_bad else None)
                stack.enter_context(job)
                items = counting(items, on_progress)
                if progress:
                    progress.is_resumable = not run.return_tokens
                    flags = rows.deciding_flags(settings, run.skip_bad)
                    report = rows.encode_into(progress, job, items, flags, on_progress)
                else:
                    rows.prepare(job, items)
                    report = job.run(spool.write, on_progress)
            if output and progress:
                rows.save(output, progress, job, naming, needs_ids)

        console.print_notes(report.notes)
        if run.as_json:
            rows.print_json(job, report, None if output else spool, skipped.causes, needs_ids)
            return
        if not output:
            sys.stdout.writelines(f"{line}\n" for line in spool.lines(job.lengths()))
    work = f"{console.counted(job.sequences, 'sequence')}, {console.counted(job.tokens, 'token')}"
    left_out = f"skipped {console.counted(len(skipped.causes), 'input')} and " * bool(
        skipped.causes
    )
    console.print_summary(f"{left_out}{done} {work}", report)


def _check_flags(output: Path | None, kind: str | None, run: Run, id_field: str | None) -> None:
    if run.return_tokens and not run.as_json and kind != "safetensors":
        raise InvalidInputError("--return-tokens needs -o OUT.safetensors or --json")
    if id_field is not None and not (output or run.as_json):
        raise InvalidInputError("--id-field needs -o or --json")
    if run.resume and output is None:
        raise InvalidInputError("--resume needs -o")
    if run.resume and run.return_tokens:
        raise InvalidInputError("--resume cannot be used with --return-tokens")
