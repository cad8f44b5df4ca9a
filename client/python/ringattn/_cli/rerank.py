"""`ringattn rerank`."""

import dataclasses
import itertools
import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .._errors import InvalidInputError
from .._files.corpus import read_corpus
from .._types import EncodeOptions, Item, Pair
from . import console, options
from .inputs import counting, read_texts, warn_of_cuts


def _pairs(query: str, documents: Iterable[Item], names: list[str]) -> Iterator[Item]:
    for label, content, _ in documents:
        if not isinstance(content, str):
            raise InvalidInputError(f"{label} is token ids, and a document must be a text")
        names.append(label)
        yield Item(label, Pair(query, content))


def rerank(
    *,
    query: Annotated[str, Option(metavar="TEXT", help="What the documents are scored against.")],
    files: Annotated[
        list[Path] | None,
        Argument(metavar="[FILE]...", help="Text files, one document each. - is standard input."),
    ] = None,
    texts: Annotated[
        list[str] | None, Option("--text", metavar="TEXT", help="One document. May be repeated.")
    ] = None,
    corpora: options.Corpora = None,
    field: options.Field = "text",
    raw_scores: Annotated[
        bool, Option("--raw-scores", help="Give logits, without the checkpoint's activation.")
    ] = False,
    truncate: options.Truncate = False,
    prompt: options.Prompt = None,
    prompt_name: options.PromptName = None,
    encoding: options.Encoding = None,
    execution: options.Execution,
    timeout: options.Timeout = None,
    as_json: options.Json = False,
    service: options.ModelService,
) -> None:
    """Score documents against a query, and list them with the best first.

    With --json the scores come in this order: the files, each --text, then the records of --jsonl.
    """
    from .._sdk.callbacks import UnwrapErrors
    from .._sdk.client import Client
    from .._sdk.rerank import to_rerank_result
    from .._sdk.retry import Retry

    options.check_seconds("--timeout", timeout)
    how = execution.read()
    if not (files or texts or corpora):
        raise InvalidInputError("there is nothing to rerank: give a FILE, --text or --jsonl")
    if not corpora and field != "text":
        raise InvalidInputError("--field needs --jsonl")
    documents = itertools.chain(
        read_texts(files or [], texts or [], encoding),
        *(read_corpus(path, field, None, encoding) for path in corpora or []),
    )
    names: list[str] = []
    pairs = _pairs(query, documents, names)
    pairs = itertools.chain([next(pairs)], pairs)  # Most faults show before any rank starts.

    with (
        tempfile.TemporaryFile() as id_file,
        service.open(how.cp_size) as (address, access),
        Client(address, **access) as client,
        console.progress_bars() as on_progress,
        UnwrapErrors(),
    ):
        settings = EncodeOptions(
            pooling="logits" if raw_scores else "scores",
            prompt=prompt,
            prompt_name=prompt_name,
            truncate=truncate,
            execution=how,
            timeout=timeout,
            on_progress=on_progress,
        )
        job = client._prepare(counting(pairs, on_progress), settings, id_file)
        warn_of_cuts(job)
        result = to_rerank_result(client._run(job, None, Retry(client._channel, timeout)))

    console.print_notes(result.report.notes)
    lengths = result.input_lengths
    if as_json:
        fields = {"tokens": sum(lengths), "input_lengths": lengths, "truncated": result.truncated}
        scores = result.scores.astype(str).astype(float).tolist()  # With fp32's fewest digits.
        print(json.dumps(dataclasses.asdict(result.report) | fields | {"scores": scores}))
        return
    rows = result.scores.reshape(len(names), -1)
    # With several labels no order is the best, so the inputs' stays.
    for index in (-rows[:, 0]).argsort(kind="stable") if job.width == 1 else range(len(names)):
        name = names[index] if names[index].isprintable() else repr(names[index])
        print(*map(str, rows[index]), name, sep="\t")
    work = f"{console.counted(len(lengths), 'document')}, {console.counted(sum(lengths), 'token')}"
    console.print_summary(f"scored {work}", result.report)
