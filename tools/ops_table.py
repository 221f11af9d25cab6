"""Measures every op beside stock TensorFlow: `python -m tools.ops_table` rewrites the table in docs/ops.md.

With names, as in `python -m tools.ops_table gelu`, the other rows stay as they are.
"""

from __future__ import annotations

import re
import sys
from pathlib import Path
from typing import Sequence

import numpy as np
import tensorflow as tf

from tests.ops import accuracy, modes
from tests.ops.reference import CASES, Case
from tf_ipu_ops import compat, functions, ops
from tf_ipu_ops.ir import dtypes

PAGE = Path(__file__).parents[1] / "docs/ops.md"
SWEEP, MPMATH_SWEEP = 1_000_000, 30_000
COLUMNS = {"float32": ("float32",), "float64": ("float64",), "halves": dtypes.HALVES}
DTYPE_GROUPS = {dtypes.FLOATS: "floats", (*dtypes.FLOATS, *dtypes.SIGNED): "signed", dtypes.NUMBERS: "all"}

# Stock forms that go by another name, or by none.
STOCK = {
    "clip": lambda x, min_value, max_value: compat.keras.ops.clip(x, min_value or -np.inf, max_value or np.inf),
    "fmod": tf.truncatemod,
    "prelu": lambda x, alpha: tf.nn.relu(x) - alpha * tf.nn.relu(-x),
    "scale": lambda x, factor: x * factor,
    "shrink": lambda x, lambd, bias: tf.where(tf.abs(x) > lambd, x - tf.sign(x) * bias, 0),
    "thresholded_relu": lambda x, theta: compat.keras.activations.relu(x, threshold=theta),
}


def stock_function(op: ops.Op):
    name = op.python_name
    function = STOCK.get(name) or getattr(compat.keras.activations, name, None) or getattr(tf.math, name)
    return lambda *xs: function(*xs, **op.parameters)


def worst_errors(case: Case, dtype: str) -> np.ndarray:
    """Ours and stock's, for the value and the gradients. Stock is spared infinities, NaN and subnormal numbers."""
    xs = accuracy.inputs(case.op.arity, dtype, MPMATH_SWEEP if case.needs_mpmath and dtype == "float64" else SWEEP)
    exact = accuracy.expected(case, xs, dtype)
    ordinary = np.all(
        [np.isfinite(x) & (np.abs(x) >= accuracy.smallest_normal(dtype)) for x in (*xs, exact[0])], axis=0
    )
    worst = np.full((2, 2), np.nan)
    for row, function, counted in zip(worst, (modes.as_function(case.op), stock_function(case.op)), (True, ordinary)):
        try:
            results = modes.run(modes.derivatives(function, 1), xs, dtype)
        except (LookupError, tf.errors.NotFoundError):  # Stock has no gradient, or no kernel for this type.
            continue
        value, *gradients = np.where(counted, accuracy.errors(case, xs, dtype, results, exact), 0)
        row[:] = np.max(value), np.max(gradients)
    return worst


def number(error: float) -> str:
    if np.isnan(error) or np.isinf(error):
        return "none" if np.isnan(error) else "NaN"
    return f"{np.ceil(error * 10) / 10:g}" if error < 10 else f"{error:.0f}" if error < 1000 else ">999"


def description(op: ops.Op) -> list[str]:
    """The cells that need no measuring."""
    aliases = [f"`{name}`" for name, other in ops.FUNCTIONS.items() if other is op and name != op.python_name]
    call = ", ".join([f"`{op.python_name}{functions.signature(op)}`", *aliases])
    formula = op.doc.splitlines()[0].replace("|", r"\|")
    return [call, formula, DTYPE_GROUPS[op.dtypes], op.inplace.variant if op.inplace else ""]


def row(op: ops.Op) -> list[str]:
    cases = [case for case in CASES.values() if case.op.name == op.name]
    cells = description(op)
    for group in COLUMNS.values():
        ours, stock = np.fmax.reduce([worst_errors(case, dtype) for case in cases for dtype in group])
        cells += [
            f"{number(ours[0])} / {number(ours[1])}{'*' if cases[0].absolute else ''}",
            " / ".join(map(number, stock)),
        ]
    return cells


def line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |\n"


def main(names: Sequence[str]) -> None:
    page = PAGE.read_text(encoding="utf-8")
    kept = {match[1]: match[0] for match in re.finditer(r"^\| `(\w+)\(.*\n", page, re.MULTILINE)} if names else {}
    header = ["Function", "Formula", "Types", "In place", *(title for name in COLUMNS for title in (name, "stock"))]
    lines = [line(header), line(["---"] * len(header))]
    for name in sorted({op.python_name for op in ops.FUNCTIONS.values()}):
        lines.append(kept[name] if name in kept and name not in names else line(row(ops.FUNCTIONS[name])))
    page = re.sub(r"^\| Function .*\n(\|.*\n)*", lambda _: "".join(lines), page, flags=re.MULTILINE)
    PAGE.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    assert "cpu" in modes.MODES, "The table is about the CPU back end, which is not available."
    main(sys.argv[1:])
