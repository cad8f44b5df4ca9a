"""Tells the caller of a masked attention when a NaN may have spread through its result.

Kernels weigh a tile's hidden values by 0, and 0 times a NaN or an infinity is NaN. So such a value
also spoils rows that the mask hides it from.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from .._files.tensors import RawTensor
from .._types import Report
from ..v1 import ringattn_pb2 as pb

_EXPONENTS = {"F32": ("<u4", 0x7F800000), "F16": ("<u2", 0x7C00), "BF16": ("<u2", 0x7F80)}
_SMALLEST_BLOCK = 64
_NOTE = (
    "warning: the result holds NaN or infinity. Such a value in K or V also spoils nearby rows "
    "that the mask hides it from, so the first bad row may lie before the bad input"
)


def note_non_finite(
    report: Report,
    results: Mapping[str, RawTensor],
    options: pb.AttentionOptions,
    lengths: Sequence[int] = (),
) -> Report:
    """Reads only a few rows, which between them see every key that any row sees."""
    out, (*batch, tokens, _) = results["out"], results["lse"].layout.shape
    blocks = report.density is not None
    if not (options.causal or options.HasField("window") or blocks) or not out.layout.bytes:
        return report
    count = math.prod(batch) * tokens
    sizes = np.array(lengths or [tokens] * math.prod(batch))
    starts = np.arange(len(sizes)) * tokens if batch else np.cumsum(sizes) - sizes
    sample = [starts[sizes > 0], (starts + sizes - 1)[sizes > 0]]
    if options.HasField("window"):
        reach = options.window.left + (0 if options.causal else options.window.right)
        sample.append(np.arange(0, count, min(reach + 1, count)))
    if blocks:
        long = sizes > _SMALLEST_BLOCK
        for start, end in zip(starts[long], (starts + sizes)[long], strict=True):
            edges = np.arange(start + _SMALLEST_BLOCK, end, _SMALLEST_BLOCK)
            sample += [edges - 1, edges]
    word, exponent = _EXPONENTS[out.layout.dtype]
    rows, chosen = np.frombuffer(out.data, word).reshape(count, -1), np.concatenate(sample)
    step = max(1, (1 << 20) // rows[0].nbytes)
    for at in range(0, len(chosen), step):
        if (rows[chosen[at : at + step]] & exponent).max() == exponent:
            return dataclasses.replace(report, notes=[*report.notes, _NOTE])
    return report
