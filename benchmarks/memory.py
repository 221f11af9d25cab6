"""Peak resident memory of a training step at a large batch, each form in a process of its own."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from unittest import mock

from benchmarks import timing, workloads
from benchmarks.forms import FUNCTION_FORMS, KERAS_TRAINING, seeded_step
from benchmarks.suite import VS_STOCK, Ratio, Row, Suite

BATCHES = {
    "mlp": 65_536,
    "transformer": 1024,
    "pinn": 400_000,
    "recommender": 262_144,
    "lstm": 8192,
    "separable_cnn": 512,
}


def measure(name: str, seconds: float) -> Row:
    # A forked process would not count the libraries that its parent had loaded.
    stock, ours = (timing.in_new_process(_before_and_peak, name, form, start="spawn") for form in ("stock", "ours"))
    return {"stock": stock[1], "ours": ours[1], "stock step": stock[1] - stock[0], "our step": ours[1] - ours[0]}


def _before_and_peak(name: str, form: str) -> tuple[float, float]:
    training_step, normal, rows = workloads.training_step, workloads._normal, BATCHES[name]
    if name in KERAS_TRAINING:
        larger = {"training_step": lambda model, _, optimizer: training_step(model, rows, optimizer)}
    else:
        larger = {"_normal": lambda _, *shape, **options: normal(rows, *shape, **options)}
    with mock.patch.multiple(workloads, **larger):
        step = seeded_step(name)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak, which making the data has raised.
    before = _megabytes("VmRSS")
    function = FUNCTION_FORMS[form](step)
    function()
    function()
    return before, _megabytes("VmHWM")


def _megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) / 1024


SUITE = Suite(
    "Peak resident megabytes over two training steps: of the whole process, and of what the steps add to it.",
    {f"{name} {rows}": functools.partial(measure, name) for name, rows in BATCHES.items()},
    ratios=(VS_STOCK, Ratio("step vs stock", ("stock step",), "our step")),
)
