"""Each function gets the pass once, however long that takes and however many threads wait for it."""

from __future__ import annotations

import threading
import time

import pytest
import tensorflow as tf

import tf_ipu_ops as ipu
from tests.grappler.harness import needs_the_pass
from tests.scenarios import X, at_once, chain, check, during_the_pass
from tf_ipu_ops.grappler import hook

pytestmark = needs_the_pass
THREADS = 6


def new_reports(earlier):
    return [report for report in ipu.reports() if report not in earlier]


def test_a_long_pass_is_kept():
    """The request waits before it is taken, and then takes longer than a blocked interpreter is waited for."""
    function, earlier = ipu.optimize(chain).get_concrete_function(X), ipu.reports()
    is_held = threading.Event()

    def hold():
        with hook._busy:
            is_held.set()
            time.sleep(0.5)

    with during_the_pass(lambda: time.sleep(5.5)):
        at_once(hold, lambda: (is_held.wait(), check(function(X))))
    (report,) = new_reports(earlier)
    assert report.kernels and report.calls == 1


@pytest.mark.parametrize("wrap", [ipu.optimize, tf.function])
@pytest.mark.parametrize("is_first_signature", [True, False])
def test_concurrent_first_calls_run_the_pass_once(wrap, is_first_signature):
    function = wrap(lambda x: chain(x))
    if not is_first_signature:
        function(X[0])
    passes, earlier = [], ipu.reports()
    with ipu.enabled(), during_the_pass(lambda: passes.append(time.sleep(0.2))):
        at_once(*[lambda: check(function(X))] * THREADS)
    (report,) = new_reports(earlier)
    assert (len(passes), report.calls) == (1, THREADS)


def test_equal_functions_have_a_report_each():
    class Model:
        @ipu.optimize
        def __call__(self, x):
            return chain(x)

    earlier = ipu.reports()
    functions = [ipu.optimize(chain), ipu.optimize(chain), Model(), Model()]
    for count, function in enumerate(functions, 1):
        for _ in range(count):
            function(X)
    assert [report.calls for report in new_reports(earlier)] == [1, 2, 3, 4]


def test_a_function_that_tensorflow_prepares_again_keeps_its_report():
    function, earlier = ipu.optimize(chain), ipu.reports()
    function(X)
    tf.random.set_seed(None)  # It empties TensorFlow's cache of prepared functions.
    check(function(X))
    assert [report.calls for report in new_reports(earlier)] == [2]
