"""What the first call costs, with an empty kernel cache and in a second process."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Iterator
from unittest import mock

import tensorflow as tf

from benchmarks import timing, workloads
from benchmarks.forms import FUNCTION_FORMS, seeded_step
from benchmarks.suite import Ratio, Row, Suite
from tf_ipu_ops import cache
from tf_ipu_ops.custom_ops.cpu import build


@contextlib.contextmanager
def cache_without_kernels() -> Iterator[str]:
    """A folder to be another process's XDG_CACHE_HOME, which holds only the shim."""
    shim = build.shim_path()
    with tempfile.TemporaryDirectory() as home:
        with mock.patch.dict(os.environ, XDG_CACHE_HOME=home):
            cache.built_file(shim.name, lambda path: shutil.copyfile(shim, path))
        yield home


def measure(name: str, seconds: float) -> Row:
    with cache_without_kernels() as home:
        cold = timing.in_new_process(_first_calls, home, name, tuple(FUNCTION_FORMS))
        warm = timing.in_new_process(_first_calls, home, name, ("ours",))
    return {
        "stock": cold["stock"],
        "XLA": cold["XLA"],
        "cold": cold["ours"],
        "warm": warm["ours"],
        "compiled cold": cold["compiled"],
        "compiled warm": warm["compiled"],
    }


def _first_calls(cache_home: str, name: str, forms: tuple[str, ...]) -> Row:
    os.environ["XDG_CACHE_HOME"] = cache_home
    step = seeded_step(name)
    tf.function(step)()  # Pays for what only a process's first function pays: AutoGraph, thread pools, oneDNN.
    row = {form: timing.elapsed(lambda form=form: FUNCTION_FORMS[form](step)()) for form in forms}
    from tf_ipu_ops.compiler import jit

    return {**row, "compiled": jit.counters.compiled}


SUITE = Suite(
    "Milliseconds for the first call, tracing included, and the number of functions compiled. `cold` starts with no "
    "kernels cached, and `warm` is the next process. The shim, built once for each TensorFlow version, is there.",
    {name: functools.partial(measure, name) for name in workloads.MODELS},
    ratios=(Ratio("cold vs XLA", ("XLA",), "cold"), Ratio("warm vs XLA", ("XLA",), "warm")),
)
