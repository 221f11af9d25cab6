"""A suite is a set of named cases, each of which measures one row of a table."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Dict, Optional

from tabulate import tabulate

Row = Dict[str, Optional[float]]
"""None leaves the cell blank: that form cannot run the case."""


@dataclasses.dataclass(frozen=True)
class Ratio:
    """The least of the columns `rivals` over the column `ours`: above 1, we win."""

    heading: str
    rivals: tuple[str, ...]
    ours: str = "ours"

    def of(self, row: Row) -> float | None:
        if not row.keys() >= {self.ours, *self.rivals}:
            return None
        best = min((row[rival] for rival in self.rivals if row[rival] is not None), default=None)
        return best and best / row[self.ours]


VS_STOCK = Ratio("vs stock", ("stock",))
VS_BETTER = Ratio("vs better", ("stock", "XLA"))
VS_JAX = Ratio("vs JAX", ("JAX",))


@dataclasses.dataclass(frozen=True)
class Suite:
    """`cases` maps a name of one or more words to `measure(seconds) -> Row`.

    The table ends with each ratio's geometric mean and worst value: over all rows, or else for each of `groups`,
    which select rows as `matches` does.
    """

    caption: str
    cases: Mapping[str, Callable[[float], Row]]
    ratios: Sequence[Ratio] = (VS_STOCK, VS_BETTER)
    groups: Sequence[str] = ("",)
    seconds: float = 1.0
    publishes_rows: bool = True
    """If false, the manual gets only the table's last lines."""

    def table(self, rows: Mapping[str, Row], with_rows: bool = True) -> str:
        """`rows` as Markdown."""
        listed = rows if with_rows else {}
        columns = list(dict.fromkeys(column for row in listed.values() for column in row))
        ratios = [ratio for ratio in self.ratios if any(ratio.of(row) for row in rows.values())]
        lines = [
            [name, *(figure(row.get(column)) for column in columns), *(_times(ratio.of(row)) for ratio in ratios)]
            for name, row in listed.items()
        ]
        for group in self.groups:
            members = [row for name, row in rows.items() if matches(name, group)]
            values = [[value for value in map(ratio.of, members) if value] for ratio in ratios]
            if ratios and len(members) > 1:
                for label, summarize in (("geometric mean", statistics.geometric_mean), ("worst", min)):
                    cells = [_times(summarize(column) if column else None) for column in values]
                    lines.append([f"**{_joined((label, group))}**", *[""] * len(columns), *cells])
        headings = ["", *columns, *(ratio.heading for ratio in ratios)]
        alignment = ["left", *["right"] * (len(headings) - 1)]
        return tabulate(lines, headings, "pipe", disable_numparse=True, colalign=alignment)


def matches(name: str, selector: str) -> bool:
    """Whether the case `name` has every word of one of the comma-separated choices in `selector`."""
    return any(set(choice.split()) <= set(name.split()) for choice in selector.split(","))


def figure(value: float | None) -> str:
    """Three significant digits, with large numbers written out."""
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x"


def _joined(parts: Iterable[str]) -> str:
    return ", ".join(part.replace(",", " and ") for part in parts if part)
