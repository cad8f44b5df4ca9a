"""`ringattn encode`."""

import contextlib
import itertools
import sys
import tempfile
from pathlib import Path
from typing import Annotated

from typer import Option

from .._errors import InvalidInputError
from .._files.corpus import read_ids
from .._files.output import check_output
from .._types import Pooling
from . import console, options
from .inputs import Reading, Skipped, Texts, counting, started, with_ids


def encode(
    *,
    given: Texts,
    spans_field: Annotated[
        str | None,
        Option(metavar="NAME", help="The field with [begin, end] pairs, each pooled by itself."),
    ] = None,
    ids: Annotated[
        list[Path] | None,
        Option(metavar="FILE.jsonl", help="One JSON array of token ids a line. May be repeated."),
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
    resume: Annotated[
        bool, Option("--resume", help="Continue a run with this -o that was cut short, if any.")
    ] = False,
    skip_bad: Annotated[
        bool, Option("--skip-bad", help="List each bad input and leave it out, and do not stop.")
    ] = False,
    pooling: Annotated[
        Pooling, Option(help="auto follows the checkpoint. none gives every token's hidden state.")
    ] = "auto",
    dimensions: Annotated[
        int | None, Option(min=1, metavar="N", help="Keep each vector's first N values.")
    ] = None,
    reading: Reading,
    return_tokens: Annotated[
        bool, Option("--return-tokens", help="Add token ids and their offsets to -o or --json.")
    ] = False,
    execution: options.Execution,
    timeout: options.Timeout = None,
    as_json: options.Json = False,
    service: options.ModelService,
) -> None:
    """Turn text or token ids into embeddings, hidden states or a classifier's scores.

    Results come in this order: the files, each --text, the records of --corpus, then --ids.
    """
    from .._files.embeddings import sidecar_path
    from .._files.progress import keep_progress, progress_path
    from .._sdk.corpus import CorpusJob
    from . import rows

    how = execution.read()
    ids, skipped = ids or [], Skipped()
    if not (given.paths or given.texts or ids):
        raise InvalidInputError(
            "there is nothing to encode: give --corpus, a FILE, --text, --jsonl or --ids"
        )
    _check_flags(output, resume, return_tokens, as_json, given.id_field)
    for path in [output, sidecar_path(output), progress_path(output)] if output else []:
        check_output(path, [*given.paths, *ids])
    on_unread = skipped.add_unread if skip_bad else None
    id_files = (read_ids(path, on_unread) for path in ids)
    inputs = itertools.chain(given.read(spans_field, on_unread), *id_files)
    items = started(with_ids(inputs, skipped, by_name=given.has_names))
    name = {"none": "hidden", "logits": "logits", "scores": "scores"}.get(pooling, "embeddings")
    needs_ids = given.has_names or skip_bad
    settings = reading.options(
        pooling=pooling,
        dimensions=dimensions,
        return_tokens=return_tokens,
        execution=how,
        timeout=timeout,
    )

    with contextlib.ExitStack() as stack:
        spool = rows.RowSpool(stack.enter_context(tempfile.TemporaryFile()))
        with keep_progress(output, resume) if output else contextlib.nullcontext() as progress:
            with (
                service.connect(how.cp_size) as client,
                console.progress_bars() as on_progress,
            ):
                job = CorpusJob(client, settings, skipped.add if skip_bad else None)
                stack.enter_context(job)
                items = counting(items, on_progress)
                if progress:
                    progress.is_resumable = not return_tokens
                    flags = rows.deciding_flags(settings, skip_bad)
                    report = rows.encode_into(progress, job, items, flags, on_progress)
                else:
                    rows.prepare(job, items)
                    report = job.run(spool.write, on_progress)
            if output and progress:
                rows.save(output, progress, job, name, needs_ids)

        console.print_notes(report.notes)
        if as_json:
            rows.print_json(job, report, name, spool.as_json(), skipped.causes, needs_ids)
            return
        sys.stdout.writelines(f"{row}\n" for row in spool.as_json())
    work = f"{console.counted(job.sequences, 'sequence')}, {console.counted(job.tokens, 'token')}"
    left_out = f"skipped {console.counted(len(skipped.causes), 'input')} and " * bool(
        skipped.causes
    )
    console.print_summary(f"{left_out}encoded {work}", report)


def _check_flags(
    output: Path | None, resume: bool, return_tokens: bool, as_json: bool, id_field: str | None
) -> None:
    from .._files.embeddings import kind_of

    kind = output and kind_of(output)
    if return_tokens and not as_json and kind != "safetensors":
        raise InvalidInputError("--return-tokens needs -o OUT.safetensors or --json")
    if id_field is not None and not (output or as_json):
        raise InvalidInputError("--id-field needs -o or --json")
    if resume and output is None:
        raise InvalidInputError("--resume needs -o")
    if resume and return_tokens:
        raise InvalidInputError("--resume cannot be used with --return-tokens")
