"""The comparison, as a Markdown table and as a plot."""

import statistics
from dataclasses import dataclass, field
from pathlib import Path

from cases import Case

_PEER_NAMES = {
    "cudnn": "cuDNN",
    "flash-2": "FlashAttention-2",
    "cudnn-ring": "cuDNN and a fused merge",
    "torch-cpu": "PyTorch",
}


@dataclass
class Result:
    """TFLOP/s, round by round, or why the case could not run."""

    case: Case
    ours: list[float] = field(default_factory=list)
    theirs: list[float] = field(default_factory=list)
    failure: str = ""

    @property
    def ratios(self) -> list[float]:
        return [ours / theirs for ours, theirs in zip(self.ours, self.theirs, strict=True)]

    @property
    def against(self) -> str:
        baseline = self.case.baseline
        return _PEER_NAMES[baseline] if isinstance(baseline, str) else self.case.baseline_name


HEADER = (
    "| Case | ringattn | Against | Its rate | Ratio | Range | Target |\n"
    "| --- | ---: | --- | ---: | ---: | --- | --- |"
)


def _rate(rates: list[float]) -> str:
    median = statistics.median(rates)
    return f"{median:,.0f}" if median >= 100 else f"{median:.3g}"


def row(result: Result) -> str:
    if result.failure:
        return f"| {result.case.name} | | {result.against} | | | | failed: {result.failure} |"
    ratio, target = statistics.median(result.ratios), result.case.target
    verdict = "" if target is None else f"{target:.2f}{'' if ratio >= target else ', missed'}"
    cells = (
        result.case.name,
        _rate(result.ours),
        result.against,
        _rate(result.theirs),
        f"{ratio:.3f}",
        f"{min(result.ratios):.2f}-{max(result.ratios):.2f}",
        verdict,
    )
    return f"| {' | '.join(cells)} |"


def plot(results: list[Result], title: str, path: Path) -> None:
    """Draws the GPU cases that have an outside peer."""
    from matplotlib.figure import Figure

    shown = [
        r
        for r in results
        if isinstance(r.case.baseline, str) and r.case.jobs[0].device == "cuda" and not r.failure
    ]
    if not shown:
        return
    figure = Figure(figsize=(9, 1 + 0.45 * len(shown)), layout="constrained")
    axes = figure.subplots()
    places = range(len(shown))
    ours = [statistics.median(r.ours) for r in shown]
    theirs = [statistics.median(r.theirs) for r in shown]
    bars = axes.barh([y - 0.2 for y in places], ours, 0.4, color="#1f6feb")
    axes.bar_label(bars, [f"{rate:.0f} ringattn" for rate in ours], padding=3, fontsize=8)
    bars = axes.barh([y + 0.2 for y in places], theirs, 0.4, color="#afb8c1")
    labels = [f"{rate:.0f} {r.against}" for rate, r in zip(theirs, shown, strict=True)]
    axes.bar_label(bars, labels, padding=3, fontsize=8)
    axes.set_yticks(places, [r.case.name for r in shown])
    axes.invert_yaxis()
    axes.set(xlabel="TFLOP/s", title=title, xlim=(0, 1.3 * max(ours + theirs)))
    figure.savefig(path, dpi=100)
