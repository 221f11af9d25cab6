"""Real pretrained models, with their sizes open. The first run downloads about 1 GB."""

from __future__ import annotations

import functools

from benchmarks import answers, floor, hub_models, timing
from benchmarks.forms import called_as
from benchmarks.suite import VS_STOCK, Row, Suite
from tf_ipu_ops.custom_ops.cpu import runtime


def measure(name: str, seconds: float) -> Row:
    new_function, inputs, work = hub_models.PRETRAINED[name]()
    calls = {form: called_as(form, lambda f: list(map(f, inputs)), new_function()) for form in ("stock", "ours")}
    expected, before = calls["stock"](), runtime.fallback_runs()
    difference = answers.checked(calls["ours"](), expected)
    fallbacks = runtime.fallback_runs() - before
    totals = timing.interleaved(calls, seconds, min_rounds=3)
    totals["floor"] = sum(runs * floor.milliseconds(trace) for trace, runs in map(work, inputs))
    row = {column: total / len(inputs) for column, total in totals.items()}
    return {**row, "difference": difference, "fallbacks": fallbacks}


SUITE = Suite(
    "Milliseconds a call through keras-hub, on Keras 3.15: 16 sentences, one photograph, or a text of 48 tokens. "
    "`difference` is between our answers and stock's, relative to their largest element; texts must be equal. "
    f"`fallbacks` counts the kernels that ran their original nodes. {floor.CAPTION}",
    {name: functools.partial(measure, name) for name in hub_models.PRETRAINED},
    ratios=(VS_STOCK,),
    seconds=3,
)
