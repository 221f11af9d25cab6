"""Times a step of no arguments in each form, having run each twice from the same state."""

from __future__ import annotations

import gc
import textwrap

import tensorflow as tf

from benchmarks import answers, timing, workloads
from benchmarks.forms import FUNCTION_FORMS
from benchmarks.suite import Row

CAPTION = (
    "XLA is blank where it refuses the step. `difference` is between the results of our second call and stock's, from "
    "the same state, relative to their largest element."
)


def compare(step: workloads.Step, seconds: float) -> tuple[Row, Row]:
    """Each form's milliseconds a call, with the `difference`, and each form's milliseconds for its first call."""
    trace = tf.function(step).get_concrete_function()  # Also spares the first form the cost of AutoGraph.
    state = [(variable, variable.numpy()) for variable in trace.variables]
    functions, first, results = {}, dict.fromkeys(FUNCTION_FORMS), {}
    for form, wrap in FUNCTION_FORMS.items():
        for variable, value in state:
            variable.assign(value)
        function = wrap(step)
        gc.collect()  # A full collection takes longer than some first calls, and could fall in any form's.
        try:
            first[form] = timing.elapsed(function)
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
            if form != "XLA":
                raise
            print(f"XLA refuses the step: {textwrap.shorten(error.message, 200)}")
            continue
        functions[form], results[form] = function, form != "XLA" and function()
    times = timing.interleaved(functions, seconds, min_rounds=3)
    row = {form: times.get(form) for form in FUNCTION_FORMS}
    return {**row, "difference": answers.difference(results["ours"], results["stock"])}, first
