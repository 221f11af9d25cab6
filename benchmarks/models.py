"""One step of each whole model, as a tf.function."""

from __future__ import annotations

import functools

from benchmarks import floor, timing, workloads
from benchmarks.forms import FUNCTION_FORMS, seeded_step
from benchmarks.suite import Row, Suite


def measure(name: str, seconds: float) -> Row:
    step = seeded_step(name)
    forms = {form: wrap(step) for form, wrap in FUNCTION_FORMS.items()}
    return {**timing.interleaved(forms, seconds), "floor": floor.milliseconds(forms["stock"].get_concrete_function())}


SUITE = Suite(
    f"Milliseconds a step. {floor.CAPTION}",
    {name: functools.partial(measure, name) for name in workloads.MODELS},
    seconds=3,
)
