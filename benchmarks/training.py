"""One training step of each everyday model."""

from __future__ import annotations

import functools

import tensorflow as tf

from benchmarks import everyday, floor, steps
from benchmarks.forms import seeded_step
from benchmarks.suite import Row, Suite


def measure(name: str, seconds: float) -> Row:
    step = seeded_step(name, everyday.TRAINING)
    row, _ = steps.compare(step, seconds)
    return {**row, "floor": floor.milliseconds(tf.function(step).get_concrete_function())}


SUITE = Suite(
    f"Milliseconds a step. {steps.CAPTION} {floor.CAPTION}",
    {name: functools.partial(measure, name) for name in everyday.TRAINING},
    seconds=3,
)
