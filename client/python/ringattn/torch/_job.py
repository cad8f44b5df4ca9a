"""From what each rank says that it holds, to one job with every token's place. Pure."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._errors import InvalidInputError

# In the order of the library's enums.
DTYPES = ("float32", "float16", "bfloat16")
STRATEGIES = ("auto", "ring", "ulysses", "hybrid")
LAYOUTS = ("contiguous", "zigzag")

Run = tuple[int, int]  # A start and a length.


class MaskShape(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    block_size: int
    lengths: tuple[int, ...]  # The most queries and keys that it is for, if it says so.
    digest: str | None  # Of its values, if the plan holds them.


class Options(NamedTuple):
    causal: bool
    scale: float | None
    window: tuple[int, ...] | None
    softcap: float | None
    sage: bool
    strategy: str
    layout: str
    block_mask: MaskShape | None


class Shape(NamedTuple):
    """All ranks must give it alike, and their options too."""

    device: str
    dtype: str
    packed: bool
    sequences: int
    heads: int
    kv_heads: int
    head_size: int
    v_head_size: int


class Part(NamedTuple):
    """One rank's queries or keys."""

    rows: int
    lengths: Sequence[int]  # By sequence: of its own parts, or of packed sequences as a whole.
    seen: Sequence[Sequence[Run]] | None = None  # By sequence, what a mask leaves of its own part.


class Tokens(NamedTuple):
    lengths: list[int]
    ranges: list[tuple[int, int, int, int]]  # A rank, a sequence, a position and a length.


class Job(NamedTuple):
    shape: Shape
    options: Options
    queries: Tokens
    keys: Tokens


def even_sizes(length: int, ranks: int) -> list[int]:
    return [length // ranks + (rank < length % ranks) for rank in range(ranks)]


def place(sizes: Sequence[int], layout: str) -> list[list[Run]]:
    """For each rank, the runs of a sequence that its `sizes[rank]` tokens are.

    In zigzag, the first halves of the ranks' parts come in rank order, and the second halves
    follow in reverse. A first half has the odd token.
    """
    runs = []
    start, end = 0, sum(sizes)
    for size in sizes:
        late = size // 2 if layout == "zigzag" else 0
        end -= late
        runs.append([run for run in ((start, size - late), (end, late)) if run[1] > 0])
        start += size - late
    return runs


def _overlaps(run: Run, others: Sequence[Run]) -> Iterator[tuple[int, int, int]]:
    """The index, start and length of each overlap with `others`, which are in order."""
    start, end = run[0], sum(run)
    for index in range(bisect.bisect_right(others, start, key=sum), len(others)):
        first, last = max(others[index][0], start), min(sum(others[index]), end)
        if first >= end:
            return
        if first < last:
            yield index, first, last - first


def _join_own_parts(parts: Sequence[Part], layout: str) -> Tokens:
    tokens = Tokens([], [])
    for sequence, sizes in enumerate(zip(*(part.lengths for part in parts), strict=True)):
        tokens.lengths.append(sum(sizes))
        for rank, runs in enumerate(place(sizes, layout)):
            masked = parts[rank].seen
            seen = [(0, sizes[rank])] if masked is None else masked[sequence]
            row = 0
            for position, length in runs:
                for _, first, count in _overlaps((row, length), seen):
                    tokens.ranges.append((rank, sequence, position + first - row, count))
                row += length
    return tokens


def _cut_packed_whole(parts: Sequence[Part], layout: str) -> Tokens:
    tokens = Tokens(list(parts[0].lengths), [])
    starts = itertools.accumulate(tokens.lengths, initial=0)
    sequences = list(zip(starts, tokens.lengths, strict=False))
    for rank, runs in enumerate(place([part.rows for part in parts], layout)):
        for run in runs:
            for sequence, first, count in _overlaps(run, sequences):
                tokens.ranges.append((rank, sequence, first - sequences[sequence][0], count))
    return tokens


def join(parts: Sequence[Part], layout: str, name: str) -> Tokens:
    """Places all the ranks' parts. `name` is that of the argument which gave their lengths."""
    rows = sum(part.rows for part in parts)
    misfit = next((i for i, part in enumerate(parts) if sum(part.lengths) != part.rows), None)
    if misfit is None:
        tokens = _join_own_parts(parts, layout)
    elif sum(parts[0].lengths) == rows and all(p.lengths == parts[0].lengths for p in parts):
        tokens = _cut_packed_whole(parts, layout)
    else:
        part = parts[misfit]
        problem = f"{name} ends at {sum(part.lengths)}, but there are {part.rows} tokens"
        if len(parts) > 1:
            problem += f" on rank {misfit}, and {rows} on all ranks together"
        raise InvalidInputError(problem)
    return Tokens(tokens.lengths or [0], tokens.ranges)
