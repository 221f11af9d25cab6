"""Compares a random program under the pass with the same program run eagerly."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import random
import re
import types

import numpy as np
import tensorflow as tf

from tests.grappler import random_graphs
from tests.grappler.harness import Optimized, assert_same, bits, stock_rewriting, to_array
from tests.grappler.random_graphs import broadcasts
from tests.grappler.random_graphs.helpers import TooSmall
from tests.grappler.random_graphs.noise import Noise
from tests.grappler.random_graphs.program import Kind
from tests.grappler.random_graphs.writer import LARGEST_VALUE

_TOLERANCE = 1e-4
"""As a share of a tensor's largest element."""
_NOISE_RUNS, _NOISE_MARGIN = 4, 16
_STOCK_OPS = types.SimpleNamespace(
    **{name: getattr(tf.nn, name) for name in ("relu", "tanh", "softsign", "gelu", "silu")},
    reciprocal=tf.math.reciprocal,
    pow=tf.pow,
)
_ERRORS = (ValueError, tf.errors.OpError)
_GRAPH_ERRORS = (*_ERRORS, AssertionError)
"""TensorFlow fails an assertion of its own when it traces the gradient of some branches in loops."""


def check(seed, steps, with_grappler=False, only="", large=False, **options):
    """Returns a count of what was compared, and of each thing that was skipped or forgiven."""
    program = random_graphs.generate(seed, steps, not with_grappler, only, large)
    try:
        with stock_rewriting(with_grappler):
            return compare(program, seed, **options)
    except (AssertionError, *_ERRORS) as failure:
        call = f"check({seed}, {steps}, {with_grappler}, {only!r}, {large}, **{options})"
        raise AssertionError(f"{call}\n{program.source}") from failure


def compare(program, seed=0, **options):
    comparison = _Comparison(program, options)

    def examples(shapes):
        return [x.example(i, shape) for i, (x, shape) in enumerate(zip(program.arguments, shapes))]

    drawn, spare = _shapes(program, random.Random(seed))
    for shapes in drawn:
        comparison.call(examples(shapes))
    # A long program ties most of its sizes down, so valid calls take the place of those that were not.
    valid = filter(comparison.is_valid, map(examples, spare))
    for arguments in itertools.islice(valid, comparison.tally["calls that are invalid"]):
        comparison.call(arguments)
    return comparison.tally


def assert_thorough(tally):
    """Many programs together must have been compared, on kernels, rather than skipped or forgiven."""
    print(*(f"{count:8} {what}" for what, count in sorted(tally.items())), sep="\n")
    assert tally["calls compared"] >= 0.6 * tally["calls"] > 0, tally
    assert tally["calls on kernels"] >= 0.4 * tally["calls compared"], tally
    assert tally["calls out of range"] + tally["calls that fail as in graph mode"] <= 0.05 * tally["calls"], tally
    assert tally["values as in graph mode"] + tally["values that cancel"] <= 0.03 * tally["values"], tally


class _Comparison:
    def __init__(self, program, options):
        self.program, self.options = program, options
        self.function = program.compile()
        self.variables = [tf.Variable(start) for start in program.starts]
        self.tally = collections.Counter(programs=1)

    @functools.cached_property
    def optimized(self):
        return self._traced(self.function, **self.options)

    @functools.cached_property
    def stock(self):
        """Graph mode has faults of its own, and its gradients differ where eager ops return their operand."""
        return self._traced(self.program.compile(_STOCK_OPS), decorator=tf.function)

    def _traced(self, function, **options):
        return Optimized(lambda *args: self._fetch(function(*self.variables, *args)), self.program.signature, **options)

    def _fetch(self, values):
        return [values[x.name] for x in self.program.fetched]

    def _run(self, fn, arguments, own_memory=True):
        """What `fn` returns, and then the variables' values."""
        for variable, start in zip(self.variables, self.program.starts):
            variable.assign(tf.raw_ops.DeepCopy(x=start) if own_memory else start)
        return [*fn(*arguments), *(tf.raw_ops.DeepCopy(x=variable) for variable in self.variables)]

    def _eager(self, function, arguments):
        """Every value by name, and then what `_run` gives for a traced function."""

        def fn(*args):
            values = function(*self.variables, *args)
            return values, *self._fetch(values)

        values, *results = self._run(fn, arguments)
        return [x for x in values.values() if isinstance(x, tf.Tensor)], results

    def is_valid(self, arguments):
        with contextlib.suppress(TooSmall, *_ERRORS):
            self._eager(self.function, arguments)
            return True
        return False

    def call(self, arguments):
        tally, what = self.tally, f"for the shapes {[tuple(x.shape) for x in arguments]}"
        tally["calls"] += 1
        before = bits([arguments, self.program.starts])
        try:
            values, expected = self._eager(self.function, arguments)
        except TooSmall:
            tally["calls that are invalid"] += 1
            return
        except _ERRORS:
            assert tally["calls"] > 1, "The program fails for the shapes that it was written for."
            tally["calls that are invalid"] += 1
            with contextlib.suppress(*_GRAPH_ERRORS):  # It must not crash. The line that is at fault may be pruned.
                self._run(self.optimized, arguments)
            return
        try:
            results = self._run(self.optimized, arguments)
        except _GRAPH_ERRORS as error:
            if not self._fails_alike(error, arguments):
                raise
            tally["calls that fail as in graph mode"] += 1
            return
        self._check_fallbacks(arguments, values, what)
        first = bits(results)
        assert bits(self._run(self.optimized, arguments, own_memory=False)) == first, "A second run differs."
        assert bits(results) == first, "The second run changed the results of the first."
        assert bits([arguments, self.program.starts]) == before, "An argument changed."
        if all(map(_is_in_range, values)):
            tally["calls compared"] += 1
            self._check_values(arguments, results, expected, what)
        else:
            tally["calls out of range"] += 1

    def _fails_alike(self, error, arguments):
        try:
            self._run(self.stock, arguments)
        except _GRAPH_ERRORS as stock_error:
            return _cause(stock_error) == _cause(error)
        return False

    def _check_fallbacks(self, arguments, values, what):
        report, fallbacks = self.optimized.report, self.optimized.fallbacks
        if not fallbacks:
            self.tally["calls on kernels"] += bool(report and report.kernels)
        elif any(0 in x.shape for x in values):
            self.tally["fallbacks for an empty tensor"] += 1
        else:
            stretched = broadcasts.stretched_to(
                lambda: self._traced(self.function, decorator=tf.function),
                lambda: self._eager(self.function, arguments),
            )
            assert stretched, f"{fallbacks} kernels fell back {what}."
            self.tally[f"fallbacks for a 1 stretched to {'an unknown' if None in stretched else 'a known'} size"] += 1

    def _check_values(self, arguments, results, expected, what):
        """A value that differs must be within the reach of rounding, or the very value that graph mode gives."""
        for i, x in enumerate(self.program.fetched + self.program.variables):
            self.tally["values"] += 1
            tolerance = _TOLERANCE * (x.kind is Kind.CLOSE)
            try:
                assert_same(results[i], expected[i], tolerance, f"{x} {what}")
            except AssertionError:
                if tolerance and self._is_within_noise(arguments, i, results[i], expected[i]):
                    self.tally["values that cancel"] += 1
                elif self._is_as_in_graph_mode(arguments, i, results[i], tolerance):
                    self.tally["values as in graph mode"] += 1
                else:
                    raise

    def _is_within_noise(self, arguments, i, actual, expected):
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            return False
        noisy = [self._eager(self.program.compile(noise=Noise(seed)), arguments)[1][i] for seed in range(_NOISE_RUNS)]
        error, *spread = (np.abs(to_array(x) - to_array(expected)).max() for x in (actual, *noisy))
        return error <= _NOISE_MARGIN * max(spread)

    def _is_as_in_graph_mode(self, arguments, i, actual, tolerance):
        try:
            assert_same(actual, self._run(self.stock, arguments)[i], tolerance)
        except (AssertionError, *_ERRORS):
            return False
        return True


def _cause(error):
    """An error's type and its last line, without the names of nodes and functions, which differ between traces."""
    lines = [line for line in str(error).splitlines() if line.strip() and "[[" not in line]
    return type(error), re.sub(r"\{\{.*?\}\}|'.*?'|`.*?`|\w+Error:", "", lines[-1] if lines else "").strip()


def _shapes(program, rng):
    """The arguments' shapes as written; with one, and with all unknown sizes changed; and with sizes of 1 or 0.

    Then spare ones, in each of which one size is larger.
    """
    written = [x.shape for x in program.arguments]
    declared = [spec.shape if spec.shape.rank is not None else shape for spec, shape in zip(program.signature, written)]
    unknown = sorted({n for shape, own in zip(written, declared) for n, size in zip(shape, own) if size is None})

    def changed(sizes, share=1):
        """`sizes` maps written sizes to new ones, for that `share` of the arguments."""
        taking = [rng.random() < share for _ in written]
        return [
            tuple(min(sizes.get(n, n), 2 * n + 1) if takes and size is None else n for n, size in zip(shape, own))
            for shape, own, takes in zip(written, declared, taking)
        ]

    found = [written]
    if unknown:
        fewest = int("2d(" in program.source)  # Eager oneDNN gives an empty batch's convolution the wrong shape.
        found += [
            changed({rng.choice(unknown): rng.choice([1, 2, 3, 9, 37])}),
            changed({n: rng.choice([1, 2, 3, 4, 9, 37, n + 1]) for n in unknown}),
            changed(dict.fromkeys(unknown, 1)),
            changed({rng.choice(unknown): rng.choice([fewest, 1, 1])}, rng.choice([0.5, 1])),
        ]
    drawn = dict.fromkeys(map(tuple, found))
    return drawn, [shapes for shapes in (tuple(changed({n: n + 1})) for n in unknown) if shapes not in drawn]


def _is_in_range(x):
    """With other shapes, a value can outgrow the range in which its kind holds."""
    return np.all(np.abs(to_array(x).astype("float64")) <= 4 * LARGEST_VALUE)
