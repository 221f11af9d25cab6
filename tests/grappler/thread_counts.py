"""`python -m tests.grappler.thread_counts COUNT` checks that many large random programs, on 1 to 64 threads.

A process normally keeps its first pool of threads. Here each eager context has its own, so one process serves for all.
"""

from __future__ import annotations

import collections
import itertools
import os
import sys
import warnings
from unittest import mock

import tensorflow as tf
from tensorflow.python.eager import context

from tests.grappler import differential
from tf_ipu_ops import PassFailedWarning
from tf_ipu_ops.grappler import pipeline

_FIRST = (1, 64, 3, 16, 7, 48, 2, 33, 4, 63, 12, 5, 32, 8, 24)
THREAD_COUNTS = (*_FIRST, *(n for n in range(1, 65) if n not in _FIRST))
_STEPS = "binary transcendental reduce row_op matmul einsum convolution lookup transpose cut join gradient assign"


def check(seed, threads):
    context._reset_context()
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    with mock.patch.object(pipeline, "run", wraps=pipeline.run) as run, warnings.catch_warnings(record=True) as caught:
        try:
            tally = differential.check(seed, 6, only=_STEPS, large=True)
        except AssertionError as failure:
            raise AssertionError(f"With TF_NUM_INTRAOP_THREADS={threads}") from failure
    assert not [warning.message for warning in caught if warning.category is PassFailedWarning]
    assert {call.args[0].threads for call in run.call_args_list} == {threads}
    return tally


if __name__ == "__main__":
    os.environ["TF_OVERRIDE_GLOBAL_THREADPOOL"] = "true"
    tallies = map(check, range(int(sys.argv[1])), itertools.cycle(THREAD_COUNTS))
    differential.assert_thorough(sum(tallies, collections.Counter()))
