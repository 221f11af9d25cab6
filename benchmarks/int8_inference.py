"""Everyday inference in int8, beside the runtimes' float32 and their int8 without calibration."""

from __future__ import annotations

import functools

from benchmarks import everyday, runtimes, timing
from benchmarks.forms import seeded_step
from benchmarks.suite import Ratio, Row, Suite
from tf_ipu_ops import grappler

_RIVALS = {**runtimes.RUNTIMES, **runtimes.INT8_RUNTIMES}


def measure(name: str, seconds: float) -> Row:
    model, x = seeded_step(name, everyday.INFERENCE)
    ours = {own: grappler.optimize(lambda x: model(x, training=False), precision=own) for own in ("float32", "int8")}
    calls = {own: lambda function=function: function(x).numpy() for own, function in ours.items()}
    calls.update(runtimes.calls(_RIVALS, model, x))
    times = timing.interleaved(calls, seconds, min_rounds=3, pause=runtimes.PAUSE_SECONDS)
    return {form: times.get(form) for form in (*_RIVALS, *ours)}


SUITE = Suite(
    "Milliseconds a call, from an array to an array. `float32` and `int8` are ours. The weights are random, so "
    "answers are not compared. A runtime is blank where it refuses the model.",
    {name: functools.partial(measure, name) for name in everyday.INFERENCE},
    ratios=(
        Ratio("vs our float32", ("float32",), "int8"),
        Ratio("vs best float32", tuple(runtimes.RUNTIMES), "int8"),
        Ratio("vs best int8", tuple(runtimes.INT8_RUNTIMES), "int8"),
    ),
    seconds=5,
)
