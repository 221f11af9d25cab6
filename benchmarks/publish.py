"""Writes measured results into a Markdown page, between `<!-- benchmark NAME -->` and `<!-- end -->`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from benchmarks.suite import Row

_SLOT = re.compile(r"(<!-- benchmark (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def fill(page: str, sections: Mapping[str, str]) -> str:
    """`page` with each slot that `sections` has text for replaced by it."""
    return _SLOT.sub(lambda slot: f"{slot[1]}{sections[slot[2]]}\n{slot[3]}" if slot[2] in sections else slot[0], page)


def chart(models: Mapping[str, Row], path: Path) -> None:
    """Draws each model's speed under XLA and with the pass, relative to stock."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 0.5 * len(models) + 1), layout="constrained")
    axes = figure.subplots()
    for offset, form, label, color in ((-0.2, "ours", "tf_ipu_ops", "#1f6fb2"), (0.2, "XLA", "XLA", "#b8bec6")):
        speeds = [row["stock"] / row[form] for row in models.values()]
        bars = axes.barh([index + offset for index in range(len(models))], speeds, 0.38, label=label, color=color)
        axes.bar_label(bars, fmt="%.1fx", padding=3, fontsize=9)
    axes.axvline(1, color="#444444", linewidth=0.8, linestyle="--", label="stock TensorFlow", zorder=0)
    axes.set_yticks(range(len(models)), list(models))
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.set_xlabel("Steps a second, relative to stock TensorFlow")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=130)
