"""Markdown tables, and the targets that Outlay is held to."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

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
    """A figure for each contender, where less is better."""

    measure: str
    unit: str
    """A format string for one figure."""
    figures: Mapping[str, float]
    times_better: float | None = None
    """Than the best framework. With None, Outlay's own figure must be at most 1."""

    def row(self) -> list[str]:
        rivals = {name: self.figures[name] for name in FRAMEWORKS if name in self.figures}
        best = min(rivals, key=lambda name: rivals[name], default="")
        shown = {name: self.unit.format(figure) for name, figure in self.figures.items()}
        ratio = self.figures.get("outlay")
        if ratio is not None and self.times_better:
            ratio = ratio / rivals[best] if best else None
        most = 1 / (self.times_better or 1)
        return [
            self.measure,
            shown.get("outlay", ABSENT),
            f"{shown[best]} ({NAMES[best]})" if best else ABSENT,
            shown.get("bare", ABSENT),
            ABSENT if ratio is None else f"{ratio:.2f}",
            f"at most {most:.2f} of the {'best framework' if self.times_better else 'cap'}",
            ABSENT if ratio is None else verdict(ratio <= most),
        ]


def print_targets(targets: Sequence[Target]) -> None:
    columns = ["Measure", "Outlay", "Best framework", "Bare SDK loop", "Ratio", "Target", "Result"]
    print_table("Targets", columns, [target.row() for target in targets])
