"""Markdown tables, and the targets that Outlay is held to."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from benchmarks.bench import FRAMEWORKS, NAMES

ABSENT = "not measured"


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n")
    for row in (columns, ["---"] * len(columns), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


@dataclass(frozen=True)
class Target:
    """Each contender's figure in each pass, where less is better. Their medians are compared."""

    measure: str
    unit: str
    """A format string for one figure."""
    passes: Mapping[str, Sequence[float]]
    times_better: float | None = None
    """Than the best framework. With None, Outlay's own figure must be at most 1."""

    def row(self) -> list[str]:
        figures = {name: median(each) for name, each in self.passes.items()}
        best = min(figures.keys() & FRAMEWORKS, key=lambda name: figures[name], default="")
        shown = {name: self.unit.format(figure) for name, figure in figures.items()}
        ratio = figures.get("outlay")
        if ratio is not None and self.times_better:
            ratio = ratio / figures[best] if best else None
        most = 1 / (self.times_better or 1)
        return [
            self.measure,
            shown.get("outlay", ABSENT),
            f"{shown[best]} ({NAMES[best]})" if best else ABSENT,
            shown.get("bare", ABSENT),
            ABSENT if ratio is None else f"{ratio:.3f}{self._spread(best)}",
            f"at most {most:.2f} of the {'best framework' if self.times_better else 'cap'}",
            ABSENT if ratio is None else verdict(ratio <= most),
        ]

    def _spread(self, rival: str) -> str:
        pairs = zip(self.passes["outlay"], self.passes.get(rival, ()), strict=False)
        ratios = [ours / theirs for ours, theirs in pairs]
        return f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""


def print_targets(targets: Sequence[Target]) -> None:
    columns = ["Measure", "Outlay", "Best framework", "Bare SDK loop", "Ratio", "Target", "Result"]
    print_table("Targets", columns, [target.row() for target in targets])
