"""`ringattn rerank`."""

import dataclasses
import json
from collections.abc import Iterable, Iterator
from typing import Annotated

from typer import Option

from .._errors import InvalidInputError
from .._types import Item, Pair, Pooling
from . import console, options
from .inputs import Reading, Texts, counting, started, warn_of_cuts


def _pairs(query: str, documents: Iterable[Item], names: list[int | str]) -> Iterator[Item]:
    for label, content, _, key in documents:
        if not isinstance(content, str):
            raise InvalidInputError(f"{label} is token ids, and a document must be a text")
        names.append(label if key is None else key)
        yield Item(label, Pair(query, content))


def rerank(
    *,
    queries: Annotated[
        list[str], Option("--query", metavar="TEXT", help="What the documents are scored against.")
    ],
    given: Texts,
    raw_scores: Annotated[
        bool, Option("--raw-scores", help="Give logits, without the checkpoint's activation.")
    ] = False,
    reading: Reading,
    execution: options.Execution,
    timeout: options.Timeout = None,
    as_json: options.Json = False,
    service: options.ModelService,
) -> None:
    """Score documents against a query, and list them with the best first.

    With --json the scores come in this order: the files, each --text, then the records of --corpus.
    """
    import numpy as np

    from .._sdk.corpus import CorpusJob
    from .._sdk.rerank import to_rerank_result

    how = execution.read()
    if len(queries) > 1:
        raise InvalidInputError("give --query only once")
    if not (given.paths or given.texts):
        raise InvalidInputError(
            "there is nothing to rerank: give --corpus, a FILE, --text or --jsonl"
        )
    names: list[int | str] = []
    pairs = started(_pairs(queries[0], given.read(), names))
    pooling: Pooling = "logits" if raw_scores else "scores"
    settings = reading.options(pooling=pooling, execution=how, timeout=timeout)

    with (
        service.connect(how.cp_size) as client,
        console.progress_bars() as on_progress,
        CorpusJob(client, settings) as job,
    ):
        job.prepare(counting(pairs, on_progress))
        warn_of_cuts(job)
        values = np.empty((job.rows, job.width), np.float32)
        report = job.run(lambda at, rows: np.copyto(values[at : at + len(rows)], rows), on_progress)
        result = to_rerank_result(dataclasses.replace(job.result(report), values=values))

    console.print_notes(result.report.notes)
    lengths = result.input_lengths
    if as_json:
        fields = {"tokens": sum(lengths), "input_lengths": lengths, "truncated": result.truncated}
        scores = result.scores.astype(str).astype(float).tolist()  # With fp32's fewest digits.
        ids = {"ids": names} if given.has_names else {}
        print(json.dumps(dataclasses.asdict(result.report) | fields | ids | {"scores": scores}))
        return
    rows = result.scores.reshape(len(names), -1)
    # With several labels no order is the best, so the inputs' stays.
    for index in (-rows[:, 0]).argsort(kind="stable") if job.width == 1 else range(len(names)):
        print(*map(str, rows[index]), console.cell(str(names[index])), sep="\t")
    work = f"{console.counted(len(lengths), 'document')}, {console.counted(sum(lengths), 'token')}"
    console.print_summary(f"scored {work}", result.report)
