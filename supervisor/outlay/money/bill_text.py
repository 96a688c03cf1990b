"""The bill as text. Others choose the names in it, so those must stay text wherever they go."""

import csv
import io
from collections.abc import Iterable

from outlay.money.bill import AMOUNTS, Grouping, UsageRow, labels
from outlay_protocol.text import printable

_FORMULA_STARTS = ("=", "+", "-", "@")


def cells(row: UsageRow, by: Iterable[Grouping]) -> list[str]:
    """Its labels, each on one line and with no control character."""
    names = (printable(getattr(row, label) or "") for label in labels(by))
    return [name.replace("\n", r"\n").replace("\t", r"\t") for name in names]


def as_csv(rows: Iterable[UsageRow], by: list[Grouping]) -> str:
    writer = csv.writer(text := io.StringIO())
    writer.writerow([*labels(by), *AMOUNTS])
    for row in rows:
        amounts = (f"{getattr(row, amount):.9f}" for amount in AMOUNTS)
        writer.writerow([*map(_no_formula, cells(row, by)), *amounts])
    return text.getvalue()


def _no_formula(cell: str) -> str:
    return f"'{cell}" if cell.lstrip().startswith(_FORMULA_STARTS) else cell
