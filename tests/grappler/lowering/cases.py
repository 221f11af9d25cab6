"""How a table of cases is run: against eager TensorFlow, with known and unknown sizes, in kernels that really ran."""

from __future__ import annotations

import math
from typing import Callable, NamedTuple

import pytest
import tensorflow as tf

from tests.grappler.harness import Optimized, assert_same, real_numbers, whole_numbers
from tf_ipu_ops.ir.dtypes import HALVES

N = None
"""The batch size, which is tried both as a known and as an unknown size."""
WIDE = ("float32", "float64")
FLOATS = (*WIDE, *HALVES)
_LARGE_ELEMENTS = 150_000
_TOLERANCES = {"float64": 1e-14, "float32": 2e-6, "float16": 1e-3, "bfloat16": 8e-3}


class Labels(NamedTuple):
    """An integer argument."""

    shape: tuple
    low: int
    high: int
    dtype: str = "int32"


class Case(NamedTuple):
    ops: str
    """The ops that must be in a kernel."""
    fn: Callable
    arguments: list
    """Shapes, or `Labels`."""
    dtypes: tuple = ("float32",)
    exact: bool = True
    """Whether its results are exact for whole numbers. If not, it gets real ones, and a tolerance of a few ULP."""

    @property
    def shapes(self):
        return [x.shape if isinstance(x, Labels) else x for x in self.arguments]

    def tensors(self, dtype, batch):
        def tensor(seed, x, declared):
            shape = [batch if size is N else size for size in declared]
            if isinstance(x, Labels):
                return whole_numbers(shape, x.dtype, seed, x.low, x.high)
            return (whole_numbers if self.exact else real_numbers)(shape, dtype, seed)

        return [tensor(i, x, shape) for i, (x, shape) in enumerate(zip(self.arguments, self.shapes))]


def every_variant(cases):
    """Parametrizes a test by `case`, `dtype` and `known`. Only a case's first dtype is tried both ways."""
    variants = [
        pytest.param(case, dtype, known, id=f"{i}-{case.ops.split()[0]}-{dtype}-{'known' if known else 'unknown'}")
        for i, case in enumerate(cases)
        for dtype in case.dtypes
        for known in (True, False)
        if (dtype == case.dtypes[0] or not known if any(N in shape for shape in case.shapes) else known)
    ]
    return pytest.mark.parametrize(("case", "dtype", "known"), variants)


def with_neighbours(fn):
    """`fn`'s results, and exact functions of them, since an op with nothing to fuse with stays with TensorFlow."""

    def extended(*args):
        results = tf.nest.flatten(fn(*args))
        return results, [1 - 2 * -tf.cast(x, "float64") for x in results]

    return extended


def check(case, dtype, known):
    large = _LARGE_ELEMENTS // max(
        math.prod(size or 1 for size in shape) for shape in case.shapes if N in shape or known
    )
    signature = [tf.TensorSpec(shape, x.dtype) for shape, x in zip(case.shapes, case.tensors(dtype, 1))]
    optimized = Optimized(with_neighbours(case.fn), None if known else signature)
    for batch in (5,) if known else (1, 3, large + 1):
        arguments = case.tensors(dtype, batch)
        results, neighbours = optimized(*arguments)
        assert set(case.ops.split()) <= optimized.fused_ops, optimized.report.declined
        assert optimized.fallbacks == 0
        tolerance = 0 if case.exact else _TOLERANCES[dtype]
        assert_same(results, _reference(case, arguments, dtype), tolerance, f"for a batch of {batch}")
        assert_same(neighbours, with_neighbours(lambda x: x)(results)[1])


def _reference(case, arguments, dtype):
    """Eager TensorFlow rounds its sums at every step, so where that shows it is given a wider type."""
    wide = "float64" if not case.exact else "float32" if dtype in HALVES else dtype
    results = case.fn(*(tf.cast(x, wide) if x.dtype == dtype else x for x in arguments))
    return [tf.cast(x, dtype) if x.dtype == wide else x for x in tf.nest.flatten(results)]


def with_gradients(fn):
    """`fn`, and the gradient of a weighted sum of its results for each float argument."""

    def differentiated(*args):
        sources = [x for x in args if x.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            y = fn(*args)
        weights = tf.cast(tf.reshape(tf.range(tf.size(y)) % 7 - 3, tf.shape(y)), y.dtype)
        return y, [tf.convert_to_tensor(dx) for dx in tape.gradient(y, sources, weights)]

    return differentiated


def check_declined(fn, arguments, reason, signature=None):
    """The pass says why it leaves a node alone, and the results are right."""
    optimized = Optimized(with_neighbours(fn), signature)
    assert_same(optimized(*arguments), with_neighbours(fn)(*arguments))
    assert any(reason in refusal.reason for refusal in optimized.report.declined), optimized.report.declined


def check_raises(fn, calls, message):
    """Each of `calls` is arguments that eager TensorFlow rejects, and so must the pass, for known and unknown sizes."""
    for signature in (None, [tf.TensorSpec([None] * x.shape.rank, x.dtype) for x in calls[0]]):
        optimized = Optimized(with_neighbours(fn), signature)
        for arguments in calls:
            for function in (fn, optimized):
                with pytest.raises((tf.errors.OpError, ValueError), match=message):
                    function(*arguments)


def check_open(ops, fn, shapes, tolerance=0.0):
    """`fn` of one tensor, of which only the last size is fixed."""
    optimized = Optimized(with_neighbours(fn), [tf.TensorSpec([*[None] * (len(shapes[0]) - 1), shapes[0][-1]])])
    for x in map(whole_numbers, shapes):
        assert_same(optimized(x), with_neighbours(fn)(x), tolerance)
        assert set(ops.split()) <= optimized.fused_ops, optimized.report.declined
        assert optimized.fallbacks == 0
