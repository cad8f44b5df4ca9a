"""`ringattn encode`."""

import contextlib
import itertools
import sys
import tempfile
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .._errors import InvalidInputError
from .._files.corpus import read_corpus, read_ids
from .._files.output import check_output
from .._files.tensors import write_tensors
from .._types import EncodeOptions, Pooling
from . import console, options
from .inputs import counting, read_texts, warn_of_cuts


def encode(
    *,
    files: Annotated[
        list[Path] | None,
        Argument(metavar="[FILE]...", help="Text files, one sequence each. - is standard input."),
    ] = None,
    texts: Annotated[
        list[str] | None, Option("--text", metavar="TEXT", help="One sequence. May be repeated.")
    ] = None,
    corpora: options.Corpora = None,
    field: options.Field = "text",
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
        Option("-o", "--output", metavar="OUT.safetensors", help="By default, print the vectors."),
    ] = None,
    truncate: options.Truncate = False,
    pooling: Annotated[
        Pooling, Option(help="auto follows the checkpoint. none gives every token's hidden state.")
    ] = "auto",
    dimensions: Annotated[
        int | None, Option(min=1, metavar="N", help="Keep each vector's first N values.")
    ] = None,
    prompt: options.Prompt = None,
    prompt_name: options.PromptName = None,
    return_tokens: Annotated[
        bool, Option("--return-tokens", help="Add token ids and their offsets to -o or --json.")
    ] = False,
    encoding: options.Encoding = None,
    execution: options.Execution,
    timeout: options.Timeout = None,
    as_json: options.Json = False,
    service: options.ModelService,
) -> None:
    """Turn text or token ids into embeddings, hidden states or a classifier's scores.

    Results come in this order: the files, each --text, the records of --jsonl, then --ids.
    """
    from .._sdk.callbacks import UnwrapErrors
    from .._sdk.client import Client
    from .._sdk.retry import Retry
    from .rows import RowSpool, print_json, save_rows

    options.check_seconds("--timeout", timeout)
    how = execution.read()
    files, corpora, ids = files or [], corpora or [], ids or []
    if not (files or texts or corpora or ids):
        raise InvalidInputError("there is nothing to encode: give a FILE, --text, --jsonl or --ids")
    if not corpora and (field != "text" or spans_field is not None):
        raise InvalidInputError("--field and --spans-field need --jsonl")
    if return_tokens and output is None and not as_json:
        raise InvalidInputError("--return-tokens needs -o or --json")
    if output is not None:
        check_output(output, [*files, *corpora, *ids])
    items = itertools.chain(
        read_texts(files, texts or [], encoding),
        *(read_corpus(path, field, spans_field, encoding) for path in corpora),
        *map(read_ids, ids),
    )
    items = itertools.chain([next(items)], items)  # Most faults show before any rank starts.
    name = {"none": "hidden", "logits": "logits", "scores": "scores"}.get(pooling, "embeddings")

    with tempfile.TemporaryFile() as id_file, tempfile.TemporaryFile() as row_file:
        spool = RowSpool(row_file)
        with (
            write_tensors(output) if output else contextlib.nullcontext() as writer,
            service.open(how.cp_size) as (address, access),
            Client(address, **access) as client,
            console.progress_bars() as on_progress,
            UnwrapErrors(),
        ):
            settings = EncodeOptions(
                pooling=pooling,
                dimensions=dimensions,
                prompt=prompt,
                prompt_name=prompt_name,
                truncate=truncate,
                return_tokens=return_tokens,
                execution=how,
                timeout=timeout,
                on_progress=on_progress,
            )
            job = client._prepare(counting(items, on_progress), settings, id_file)
            warn_of_cuts(job)
            on_rows = save_rows(writer, name, job) if writer else spool.write
            result = client._run(job, on_rows, Retry(client._channel, timeout))

        console.print_notes(result.report.notes)
        if as_json:
            print_json(result, name, spool.as_json())
            return
        sys.stdout.writelines(f"{row}\n" for row in spool.as_json())
    lengths = result.input_lengths
    work = f"{console.counted(len(lengths), 'sequence')}, {console.counted(sum(lengths), 'token')}"
    console.print_summary(f"encoded {work}", result.report)
