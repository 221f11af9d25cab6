"""Compares a random program under the pass with the same program run eagerly."""

from __future__ import annotations

import contextlib
import random
import types

import numpy as np
import tensorflow as tf

from tests.grappler import random_graphs
from tests.grappler.harness import Optimized, assert_same, bits, stock_rewriting, to_array
from tests.grappler.random_graphs import Kind

_TOLERANCE = 1e-3
_STOCK_OPS = types.SimpleNamespace(
    **{name: getattr(tf.nn, name) for name in ("relu", "tanh", "softsign", "gelu", "silu")},
    reciprocal=tf.math.reciprocal,
    pow=tf.pow,
)
_FAILURES = (AssertionError, ValueError, tf.errors.OpError)


def check(seed, steps, with_grappler=False, **options):
    """Returns the number of kernels that ran on the shapes for which the program was written."""
    program = random_graphs.generate(seed, steps, rounds_as_written=not with_grappler)
    with stock_rewriting(with_grappler):
        try:
            return _compare(program, program.compile(), seed, options)
        except _FAILURES as failure:
            if _fails_without_the_pass(program, seed):
                return 0
            call = f"check({seed}, {steps}, {with_grappler}, **{options})"
            raise AssertionError(f"{call}\n{program.source}") from failure


def _fails_without_the_pass(program, seed):
    """Stock graph mode has faults of its own, and its gradients differ where eager ops return their operand."""
    try:
        _compare(program, program.compile(_STOCK_OPS), seed, {"decorator": tf.function})
    except _FAILURES:
        return True
    return False


def _compare(program, function, seed, options):
    starts = program.starts
    variables = [tf.Variable(start) for start in starts]

    def fetch(values):
        return [values[x.name] for x in program.fetched]

    def run(fn, arguments, own_memory=True):
        for variable, start in zip(variables, starts):
            variable.assign(tf.raw_ops.DeepCopy(x=start) if own_memory else start)
        return fn(*arguments), [tf.raw_ops.DeepCopy(x=variable) for variable in variables]

    optimized = Optimized(lambda *args: fetch(function(*variables, *args)), program.signature, **options)
    kernels = None
    for shapes in _shapes(program, random.Random(seed)):
        arguments = [x.example(i, shape) for i, (x, shape) in enumerate(zip(program.arguments, shapes))]
        before = bits([arguments, starts])
        try:
            values, state = run(lambda *args: function(*variables, *args), arguments)
        except (tf.errors.OpError, ValueError):
            with contextlib.suppress(tf.errors.OpError):  # The line that cannot take these shapes may be pruned.
                run(optimized, arguments)
            continue
        results = run(optimized, arguments)
        if kernels is None:
            kernels = len(optimized.report.kernels) - optimized.fallbacks if optimized.report else 0
        first = bits(results)
        assert bits(run(optimized, arguments, own_memory=False)) == first, "A second run differs."
        assert bits(results) == first, "The second run changed the results of the first."
        assert bits([arguments, starts]) == before, "An argument changed."
        if all(_is_in_range(x) for x in values.values() if isinstance(x, tf.Tensor)):
            everything = zip(program.fetched + program.variables, tf.nest.flatten(results), fetch(values) + state)
            for x, actual, expected in everything:
                assert_same(actual, expected, _TOLERANCE * (x.kind is Kind.CLOSE), f"{x} for the shapes {shapes}")
    return kernels


def _shapes(program, rng):
    """The arguments' shapes as written; with other unknown sizes; and with one of those 1 or 0 in some arguments."""
    written = [x.shape for x in program.arguments]
    yield written
    declared = [spec.shape if spec.shape.rank is not None else shape for spec, shape in zip(program.signature, written)]
    unknown = sorted({n for shape, own in zip(written, declared) for n, size in zip(shape, own) if size is None})
    if not unknown:
        return
    fewest = int("conv2d" in program.source)  # Eager oneDNN gives an empty batch's convolution the wrong shape.
    for new, share in ((rng.choice([1, 2, 3, 9, 37]), 1), (rng.choice([fewest, 1, 1]), rng.choice([0.5, 1]))):
        old = rng.choice(unknown)
        changes = [rng.random() < share for _ in written]
        new = min(new, 2 * old + 1)
        yield [
            tuple(new if changed and size is None and n == old else n for n, size in zip(shape, own))
            for shape, own, changed in zip(written, declared, changes)
        ]


def _is_in_range(x):
    """With other shapes, a value can outgrow the range in which its kind holds."""
    return np.all(np.abs(to_array(x).astype("float64")) <= 4 * random_graphs.LARGEST_VALUE)
