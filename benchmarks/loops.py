"""Recurrent layers, decoding, solvers and samplers: work that is mostly a loop."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable

import tensorflow as tf

from benchmarks import everyday, iterations, steps, timing
from benchmarks.first_call import cache_without_kernels
from benchmarks.forms import seeded_step
from benchmarks.suite import VS_BETTER, VS_STOCK, Ratio, Row, Suite


def measure(name: str, seconds: float) -> Row:
    with cache_without_kernels() as home:
        return timing.in_new_process(_compare, home, name, seconds)


def _compare(cache_home: str, name: str, seconds: float) -> Row:
    os.environ["XDG_CACHE_HOME"] = cache_home
    tf.function(lambda x: x @ x)(tf.eye(64))  # Starts what only a process's first function pays for.
    row, first = steps.compare(seeded_step(name, {**everyday.LOOPS, **iterations.WORKLOADS}), seconds)
    return {**row, **{f"first {form}": milliseconds for form, milliseconds in first.items()}}


def suite(names: Iterable[str]) -> Suite:
    return Suite(
        f"Milliseconds a call, and for the `first` call, with tracing and with no kernels cached. {steps.CAPTION}",
        {name: functools.partial(measure, name) for name in names},
        ratios=(VS_STOCK, VS_BETTER, Ratio("first vs XLA", ("first XLA",), "first ours")),
        seconds=2,
    )


SUITE = suite(everyday.LOOPS)
