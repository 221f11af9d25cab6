"""Everyday inference beside the free CPU runtimes."""

from __future__ import annotations

import functools

from benchmarks import answers, everyday, floor, runtimes, timing
from benchmarks.forms import FUNCTION_FORMS, seeded_step
from benchmarks.suite import VS_STOCK, Ratio, Row, Suite


def measure(name: str, seconds: float) -> Row:
    model, x = seeded_step(name, everyday.INFERENCE)
    stock, ours = (FUNCTION_FORMS[form](lambda x: model(x, training=False)) for form in ("stock", "ours"))
    calls = {"stock": lambda: stock(x).numpy(), "ours": lambda: ours(x).numpy()}
    expected = calls["stock"]()
    difference = answers.checked(calls["ours"](), expected)
    least = floor.milliseconds(stock.get_concrete_function(x))
    calls.update(runtimes.calls(runtimes.RUNTIMES, model, x, lambda y: answers.checked(y, expected)))
    times = timing.interleaved(calls, seconds, min_rounds=3, pause=runtimes.PAUSE_SECONDS)
    row = {form: times.get(form) for form in ("stock", *runtimes.RUNTIMES, "ours")}
    return {**row, "floor": least, "difference": difference}


SUITE = Suite(
    "Milliseconds a call in float32, from an array to an array. A runtime is blank where it refuses the model or gives "
    f"another answer. `difference` is between our answer and stock's, relative to its largest element. {floor.CAPTION}",
    {name: functools.partial(measure, name) for name in everyday.INFERENCE},
    ratios=(VS_STOCK, Ratio("vs best runtime", tuple(runtimes.RUNTIMES))),
    seconds=6,
)
