"""A training step's memory as the threads grow in number."""

from __future__ import annotations

import functools

import tensorflow as tf

from benchmarks import footprint, timing, workloads
from benchmarks.forms import FUNCTION_FORMS, seeded_step
from benchmarks.suite import VS_STOCK, Row, Suite

THREADS = (2, 8, 16, 64)


def deep_gradients() -> workloads.Step:
    """Of 24 layers whose weights are as large as a quarter of their inputs."""
    x, weights = workloads._normal(1024, 256), [tf.Variable(tf.random.normal((256, 256), 0, 0.06)) for _ in range(24)]
    return lambda: tf.gradients(functools.reduce(lambda h, w: tf.tanh(h @ w), weights, x), weights)


STEPS = {**{name: step for name, step in workloads.MODELS.items() if "inference" not in name}, "deep": deep_gradients}


def measure(name: str, threads: int, seconds: float) -> Row:
    return timing.in_new_process(_peaks, name, threads)


def _peaks(name: str, threads: int) -> Row:
    footprint.start_counting(threads)
    step = seeded_step(name, STEPS)
    return {form: footprint.peak(FUNCTION_FORMS[form](step)) for form in ("stock", "ours")}


SUITE = Suite(
    "The most megabytes that a training step adds, with that many intra-op threads, by TensorFlow's allocator. Ours "
    "also counts the scratch space that every thread would keep if it took part.",
    {f"{name} {threads}": functools.partial(measure, name, threads) for name in STEPS for threads in THREADS},
    ratios=(VS_STOCK,),
    groups=tuple(map(str, THREADS)),
)
