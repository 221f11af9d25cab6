"""Reports say what really ran, and a kernel that falls back runs what a plain function would."""

from __future__ import annotations

import concurrent.futures
import gc
import pickle
import warnings

import numpy as np
import pytest
import tensorflow as tf

import tf_ipu_ops as ipu
from tests.grappler.harness import Optimized, assert_same, bits, needs_the_pass, real_numbers, stock_rewriting
from tf_ipu_ops.grappler import control, repeats

pytestmark = needs_the_pass
ROWS = tf.TensorSpec([None, 8])
FIVE, ONE = tf.ones([5, 8]), tf.ones([1, 8])
"""Unknown sizes that meet are expected to be equal, so a single row that broadcasts makes a kernel fall back."""


def blend(x, y):
    return tf.tanh(x * y) + x


def started(fn, *args, signature=(ROWS, ROWS)):
    """`fn` with the pass and its report, after one call."""
    function = ipu.optimize(fn, input_signature=signature)
    function(*args)
    return function, ipu.reports()[-1]


def test_calls_and_fallbacks_are_counted_as_they_happen():
    function, report = started(blend, FIVE, FIVE)
    assert (report.calls, report.fallbacks, report.fallback_causes) == (1, 0, [])
    assert "1 call, no fallback." in str(report)
    for y in (ONE, FIVE, ONE):
        assert_same(function(FIVE, y), blend(FIVE, y), 1e-6)
    (fallback,) = report.fallback_causes
    assert (report.calls, report.fallbacks, fallback.runs, fallback.node) == (4, 2, 2, report.kernels[0].node)
    assert fallback.cause == "y had the shape [1, 8] where [5, 8] was expected, as x had the shape [5, 8]"
    assert "2 of 4 calls fell back" in str(report) and "y had the shape [1, 8]" in str(report)
    assert report.to_dict().items() >= {"calls": 4, "fallbacks": 2, "fallback_causes": [fallback._asdict()]}.items()
    assert pickle.loads(pickle.dumps(report)).fallback_causes == [fallback]


def test_calls_count_whatever_kernels_run():
    def branch(x, y):
        return tf.cond(x[0, 0] > 0, lambda: tf.math.cumulative_logsumexp(x), lambda: blend(x, y))

    for fn in (branch, lambda x, y: tf.math.cumulative_logsumexp(x)):
        function, report = started(fn, FIVE, ONE)
        function(FIVE, ONE)
        assert (report.calls, report.fallbacks) == (2, 0)
    assert ipu.explain(blend, FIVE, FIVE).calls == 0


@pytest.mark.filterwarnings("ignore::tf_ipu_ops.SlowPathWarning")
def test_a_call_counts_once_however_many_kernels_fall_back_and_threads_call():
    function, report = started(lambda x, y: blend(tf.math.cumulative_logsumexp(blend(x, y)), y), FIVE, FIVE)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda y: function(FIVE, y), [ONE, FIVE] * 100))
    assert (report.calls, report.fallbacks) == (201, 100)
    assert [fallback.runs for fallback in report.fallback_causes] == [100, 100]


def test_an_empty_argument_is_named():
    _, report = started(blend, FIVE[:0], FIVE[:0])
    assert report.fallback_causes[0].cause == "x had the shape [0, 8] where at least one element was expected"


def test_a_size_that_follows_from_others_is_worked_out():
    _, report = started(lambda x, y, z: blend(tf.concat([x, y], 0), z), FIVE, FIVE, ONE, signature=[ROWS] * 3)
    assert report.fallback_causes[0].cause == (
        "z had the shape [1, 8] where [10, 8] was expected, as x had the shape [5, 8] and y had the shape [5, 8]"
    )


def test_a_size_out_of_range_names_the_op_and_the_argument():
    _, report = started(lambda x: tf.reduce_sum(blend(x, x)[2:], 0), ONE, signature=[ROWS])
    assert "x had the shape [1, 8]" in report.fallback_causes[0].cause
    assert "StridedSlice" in report.fallback_causes[0].cause


def test_an_error_is_the_cause_and_no_reason_to_warn():
    def loss(x, labels):
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x * 2, name="mine") + 1

    function, report = started(loss, FIVE, [0] * 5, signature=(ROWS, tf.TensorSpec([None], "int32")))
    with warnings.catch_warnings(record=True) as caught:
        for _ in range(8):
            with pytest.raises(tf.errors.InvalidArgumentError):
                function(FIVE, [9] * 5)
    function(FIVE, [0] * 5)
    assert (report.calls, report.fallbacks, caught) == (10, 8, [])
    assert "label value of 9" in report.fallback_causes[0].cause and "mine" in report.fallback_causes[0].cause


@pytest.mark.parametrize("wrap", [ipu.optimize, tf.function], ids=["with the pass", "package ops alone"])
def test_a_function_that_keeps_falling_back_warns_once_by_name(wrap):
    def restless(x, y):
        return ipu.tanh(ipu.pow(x, y))

    function = wrap(restless, input_signature=(ROWS, ROWS))
    function(FIVE, FIVE)
    control._records.clear()
    repeats._recent.clear()
    gc.collect()
    with pytest.warns(ipu.SlowPathWarning, match=r"^restless keeps falling back.*y had the shape \[1, 8\]") as caught:
        warnings.simplefilter("always")
        for _ in range(30):
            function(FIVE, ONE)
    assert len(caught) == 1


def test_a_rare_fallback_does_not_warn():
    function, report = started(blend, FIVE, FIVE)
    with warnings.catch_warnings(record=True) as caught:
        for y in [FIVE, FIVE, FIVE, ONE] * 10:
            function(FIVE, y)
    assert (report.fallbacks, caught) == (10, [])


def guarded(x):
    """Grappler adds the constants first, which gives infinity at 1."""
    return -tf.math.log((1 - x) + 1e-9)


@pytest.mark.filterwarnings("ignore::tf_ipu_ops.SlowPathWarning")
@pytest.mark.parametrize("rewriting", [True, False])
def test_a_fallback_has_grapplers_rewrites_as_configured_from_the_first_call(rewriting):
    def fn(x, y):
        """Grappler multiplies by a third instead, which rounds differently."""
        return (x + y) / 3

    x = real_numbers((5, 8))
    with stock_rewriting(rewriting):
        optimized, stock = Optimized(fn, [ROWS, ROWS]), tf.function(fn, input_signature=[ROWS, ROWS])
        assert (bits(stock(x, ONE)) != bits(fn(x, ONE))) == rewriting
        for _ in range(10):
            assert_same(optimized(x, ONE), stock(x, ONE))
        assert_same(optimized(x, FIVE), fn(x, FIVE))
    assert (optimized.report.calls, optimized.report.fallbacks) == (11, 10)


@pytest.mark.parametrize("body", [guarded, lambda x: tf.maximum(x, 2 * x)])
def test_a_fallback_has_none_of_grapplers_wrong_rewrites(body):
    optimized = Optimized(lambda x, y: body(x * y), [ROWS, ROWS])
    assert_same(optimized(FIVE, ONE), body(FIVE), 1e-6)
    assert optimized.fallbacks == 1


@pytest.mark.filterwarnings("ignore::tf_ipu_ops.SlowPathWarning")
def test_a_plan_whose_check_keeps_failing_rests_and_returns_with_the_same_results():
    def fn(x):
        return guarded(tf.nn.max_pool2d(x * 1.0, 2, 2, "VALID", name="pool"))

    good, bad = tf.ones([1, 4, 4, 8]), tf.fill([1, 4, 4, 8], -np.inf)
    optimized = Optimized(fn)
    for _ in range(9):
        optimized(bad)
    (fallback,) = optimized.report.fallback_causes
    assert fallback.cause == "the check of the values that reach pool (MaxPool) failed"
    history = []
    for _ in range(10):
        assert_same(optimized(good), fn(good), 1e-6)
        history.append(optimized.fallbacks)
    assert history == [1] * 7 + [0] * 3


def test_a_fallback_overwrites_no_tensor_that_is_held_and_orders_its_updates():
    total = tf.Variable(tf.zeros([8]))

    def fn(x, y):
        before, z = total + 0.5, tf.math.cumulative_logsumexp(x)
        total.assign_add(tf.reduce_sum(tf.tanh(z) * y + x, 0))
        return before, total * 2, z

    x, y = real_numbers((5, 8)), real_numbers((1, 8), seed=1)
    expected, optimized = fn(x, y), Optimized(fn, [ROWS, ROWS])
    total.assign(tf.zeros([8]))
    assert_same(optimized(x, y), expected, 1e-6)
    assert_same(x, real_numbers((5, 8)))
    assert optimized.fallbacks
