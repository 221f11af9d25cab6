"""Imports run one way."""

from __future__ import annotations

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "tf_ipu_ops"


def imported_by(path):
    """Each name that a file imports, in functions and for type checking too, with its module in front."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            yield from (f"{getattr(node, 'module', '')}.{alias.name}.".lstrip(".") for alias in node.names)


@pytest.mark.parametrize(
    ("lower", "higher"),
    [
        ("grappler/**/*.py", "reporting"),
        ("layers/*.py", "functions"),
        ("reporting/summary.py", "reporting.report"),
        ("reporting/drawing.py", "reporting.report"),
    ],
)
def test_a_lower_part_does_not_import_a_higher_one(lower, higher):
    names = [name for path in PACKAGE.glob(lower) for name in imported_by(path)]
    assert names
    assert [name for name in names if name.startswith(f"tf_ipu_ops.{higher}.")] == []
