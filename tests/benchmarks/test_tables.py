from __future__ import annotations

import pytest

from benchmarks import publish
from benchmarks.suite import Suite, matches


def cells(table: str) -> dict[str, list[str]]:
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()]
    return {row[0]: row[1:] for row in rows}


def test_ratios_and_their_summary():
    rows = {"a": {"stock": 8, "XLA": 4, "ours": 2}, "b": {"stock": 9, "XLA": 90, "ours": 1}, "c": {"ours": 1234.5}}
    table = cells(Suite("", {}).table(rows))
    assert table[""] == ["stock", "XLA", "ours", "vs stock", "vs better"]
    assert table["a"] == ["8", "4", "2", "4.00x", "2.00x"]
    assert table["c"] == ["", "", "1,234", "", ""]
    assert table["**geometric mean**"][3:] == ["6.00x", "4.24x"]
    assert table["**worst**"][3:] == ["4.00x", "2.00x"]


def test_groups_are_summarized_apart():
    rows = {f"{name} {size}": {"stock": time, "ours": 1} for name in "ab" for size, time in (("1K", 1), ("1M", 5))}
    table = cells(Suite("", {}, groups=("1K", "1M")).table(rows))
    assert (table["**worst, 1K**"][-1], table["**worst, 1M**"][-1]) == ("1.00x", "5.00x")


@pytest.mark.parametrize(
    ("selector", "expected"), [("", True), ("1M gelu", True), ("mish,gelu", True), ("gelu 16M", False), ("gel", False)]
)
def test_selection_is_by_whole_words(selector, expected):
    assert matches("gelu float32 1M", selector) == expected


def test_only_measured_slots_are_filled():
    page = "a\n<!-- benchmark fit -->\n<!-- end -->\nb\n<!-- benchmark models -->\nold\n<!-- end -->\n"
    filled = publish.fill(page, {"fit": "new"})
    assert filled == page.replace("fit -->\n", "fit -->\nnew\n")
    assert publish.fill(filled, {"fit": "new"}) == filled


def test_a_rival_that_cannot_run_is_blank_and_does_not_count():
    assert cells(Suite("", {}).table({"a": {"stock": 6, "XLA": None, "ours": 2}}))["a"] == [
        "6",
        "",
        "2",
        "3.00x",
        "3.00x",
    ]
