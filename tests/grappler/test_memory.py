"""What optimized functions take and give back. Each case counts in a new process, with its own number of threads."""

from __future__ import annotations

import gc
from pathlib import Path

import pytest
import tensorflow as tf

from benchmarks import footprint, thread_memory, timing
from tests.grappler.harness import Optimized, needs_the_pass
from tf_ipu_ops import grappler

pytestmark = needs_the_pass


def counted(case, *args, threads=2):
    return timing.in_new_process(_counting, threads, case, *args)


def _counting(threads, case, *args):
    footprint.start_counting(threads)
    return case(*args)


def peaks(fn, signature=None, *args):
    stock, ours = tf.function(fn, input_signature=signature), Optimized(fn, signature)
    found = footprint.peak(lambda: stock(*args)), footprint.peak(lambda: ours(*args))
    assert ours.report.kernels
    assert ours.fallbacks == 0
    return found


def open_product():
    x = tf.ones((2048, 2048))
    return peaks(lambda a, b: tf.tanh(tf.matmul(a, b, transpose_a=True)), [tf.TensorSpec((None, None))] * 2, x, x)


def open_projection():
    w, signature = tf.Variable(tf.ones((384, 12, 32))), [tf.TensorSpec((None, None, 384))]
    return peaks(lambda x: tf.einsum("abc,cde->abde", x, w) + 1, signature, tf.ones((16, 128, 384)))


@pytest.mark.parametrize("case", [open_product, open_projection])
def test_open_sizes_take_about_stocks_memory(case):
    stock, ours = counted(case)
    assert 0 < ours <= 1.25 * stock


def deep_gradients():
    step, start = thread_memory.deep_gradients(), footprint.in_tensors()
    function = grappler.optimize(step)
    return footprint.peak(tf.function(step)), footprint.peak(function), footprint.in_tensors() - start


@pytest.mark.parametrize("threads", [8, 64])
def test_memory_does_not_grow_with_threads(threads):
    """The function only reads its 6 MB of weights, so it keeps one packed copy of them."""
    stock, ours, kept = counted(deep_gradients, threads=threads)
    assert kept <= 6.1
    assert 0 < ours - kept <= 1.1 * stock


def packed_copies(shape):
    """What is held beside the weight after each event, as a share of the weight."""
    w = tf.Variable(tf.ones(shape))
    start, held = footprint.in_tensors(), {}

    def note(event):
        gc.collect()
        held[event] = (footprint.in_tensors() - start) * 2**20 / (4 * w.shape.num_elements())

    def call(function, rows=4):
        function(tf.ones((rows, shape[0])))

    first, second = (grappler.optimize(lambda x, n=n: x @ w + n) for n in (1, 2))
    call(first)
    note("one trace")
    call(first, 7), call(first, 300), call(second)
    note("four traces")
    w.assign_add(tf.ones(shape)), call(first)
    note("a call after an update")
    grappler.optimize(lambda: w.assign(w * 2 + 1)[0, 0])()
    note("an update by a kernel")
    call(first)
    del first
    note("one function dropped")
    del second
    note("both dropped")
    third = grappler.optimize(lambda x: x @ w + 3)
    call(third), w.sparse_read([0]), call(third)
    note("a call after a sparse read")
    return held


def test_packed_copies_are_shared_and_freed():
    assert counted(packed_copies, (512, 512)) == pytest.approx(
        {
            "one trace": 1,
            "four traces": 1,
            "a call after an update": 1,
            "an update by a kernel": 0,
            "one function dropped": 1,
            "both dropped": 0,
            "a call after a sparse read": 0,
        },
        abs=0.02,
    )


def test_a_packed_copy_is_at_most_twice_its_weight():
    """One column past a panel is the worst case, as the last panel is padded."""
    assert 0.98 < counted(packed_copies, (4096, 65))["four traces"] <= 2


def executable_pages():
    """Those that belong to no file."""
    lines = map(str.split, Path("/proc/self/maps").read_text().splitlines())
    ranges = [fields[0].split("-") for fields in lines if "x" in fields[1] and len(fields) == 5]
    return sum(int(end, 16) - int(start, 16) for start, end in ranges) // 4096


def _run_a_model(width):
    model = tf.keras.Sequential([tf.keras.Input((width,)), tf.keras.layers.Dense(width, "tanh")])
    function = grappler.optimize(model)
    function(tf.ones((4, width)))
    return executable_pages(), footprint.in_tensors()


def dropped_models():
    """The code and the tensors: before eight models, while the last of them lives, and after."""
    counts = []
    for width in range(200, 209):
        during = _run_a_model(width)
        tf.keras.backend.clear_session()
        gc.collect()
        counts.append((executable_pages(), footprint.in_tensors()))
    return counts[0], during, counts[-1]


def test_code_and_weights_go_with_their_model():
    (code, tensors), during, after = counted(dropped_models)
    assert during[0] > code
    assert during[1] > tensors + 0.3
    assert after == (code, pytest.approx(tensors, abs=0.05))
