"""A function that signals another thread, and waits for its answer, returns under the pass as it does without."""

from __future__ import annotations

import concurrent.futures
import itertools
import threading
import time

import numpy as np
import pytest
import tensorflow as tf

from tests.grappler.harness import Optimized, assert_same, needs_the_pass, stock_copy, whole_numbers
from tests.grappler.test_unrolling import loops_left, repeat
from tf_ipu_ops import explain, grappler, reports

pytestmark = needs_the_pass
PATIENCE = 60
"""Seconds. Only a test that fails waits this long."""
X = np.arange(64, dtype="float32")
_keys = itertools.count(7000)


class Queue:
    """Like the other channels, it has a `send` and a `receive`, which work in graphs and eagerly."""

    def __init__(self):
        self.queue = tf.queue.FIFOQueue(4, "float32")
        self.send, self.receive = self.queue.enqueue, self.queue.dequeue


class Python:
    def __init__(self):
        self.future = concurrent.futures.Future()

    def send(self, x):
        tf.py_function(self.future.set_result, [x], [])

    def receive(self):
        return tf.py_function(self.future.result, [], "float32")


class StatelessPython(Python):
    def __init__(self):
        super().__init__()
        self.operand = tf.Variable(0)  # With none, TensorFlow would call the function while it folds constants.

    def receive(self):
        return tf.numpy_function(lambda _: self.future.result().numpy(), [self.operand], "float32", stateful=False)


class Iterator(Python):
    def __init__(self):
        super().__init__()
        elements = tf.data.Dataset.from_generator(lambda: [self.future.result()], output_signature=tf.TensorSpec(None))
        self.receive = iter(elements).get_next


class Variable:
    def __init__(self):
        self.value = tf.Variable(tf.zeros([64]))
        self.send = self.value.assign

    def receive(self):
        def poll(_):
            time.sleep(0.01)
            return [self.value.read_value()]

        return tf.while_loop(lambda x: tf.reduce_max(x) <= 0, poll, [tf.zeros([64])])[0]


class Mutex:
    """It is locked until something is sent."""

    def __init__(self):
        self.mutex, self.value = tf.raw_ops.MutexV2(shared_name=f"mutex{next(_keys)}"), tf.Variable(tf.zeros([64]))
        self.held = [tf.raw_ops.MutexLock(mutex=self.mutex)]

    def send(self, x):
        self.value.assign(x)
        self.held.clear()

    def receive(self):
        with tf.control_dependencies([tf.raw_ops.MutexLock(mutex=self.mutex)]):
            return self.value.read_value()


def converse(program, question, answer, **options):
    """Runs `program(x, send, receive)` while a thread echoes. If that hangs, an answer out of turn frees it."""
    optimized = Optimized(
        lambda x: program(x, question.send, lambda: tf.ensure_shape(answer.receive(), [64])), **options
    )
    threading.Thread(target=lambda: answer.send(question.receive()), daemon=True).start()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        call = pool.submit(optimized, tf.constant(X))
        if not concurrent.futures.wait([call], PATIENCE).done:
            answer.send(tf.ones([64]))
            pytest.fail("The function hangs.")
    assert (bool(optimized.report.kernels), optimized.fallbacks) == (True, 0)
    return optimized, call.result()


def late(x):
    """`x` after several kernels, so that what reads it is ready no sooner than the answer seems to be."""
    for _ in range(4):
        x = stock_copy(-x)
    return x


def plain(x, send, receive):
    x = late(x)
    send(x * 2 + 1)
    return tf.reduce_sum(receive() * x)


def through_other_nodes(x, send, receive):
    send(stock_copy(stock_copy(x * 2 + 1)))
    return tf.reduce_sum(tf.reverse(tf.sort(receive(), direction="DESCENDING"), [0]) * x)


def through_an_ordering_edge(x, send, receive):
    send(x * 2 + 1)
    with tf.control_dependencies([receive()]):
        return tf.reduce_sum((x + x + 1) * x)


def in_a_branch(x, send, receive):
    return tf.cond(x[1] > 0, lambda: plain(x, send, receive), lambda: x[0])


def in_a_loop(x, send, receive):
    return repeat(1, lambda i, total: total + plain(x, send, receive), 0.0)


def from_a_branch(x, send, receive):
    test, x = x[1] > 0, late(x)
    send(x * 2 + 1)
    return tf.reduce_sum(tf.cond(test, receive, lambda: X) * x)


def from_a_loop(x, send, receive):
    x = late(x)
    send(x * 2 + 1)
    return tf.reduce_sum(repeat(1, lambda i, _: receive(), X) * x)


def around_unrolled_loops(x, send, receive):
    send(repeat(2, lambda i, h: h + x, tf.ones_like(x)))
    return tf.reduce_sum(repeat(2, lambda i, h: -h, receive()) * x)


RIGHT = tf.constant(np.sum((X * 2 + 1) * X))


@pytest.mark.parametrize(
    "program",
    [
        *(plain, through_other_nodes, through_an_ordering_edge, around_unrolled_loops),
        *(in_a_branch, in_a_loop, from_a_branch, from_a_loop),
    ],
)
def test_a_kernel_does_not_span_a_wait(program):
    assert_same(converse(program, Queue(), Queue())[1], RIGHT)


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        *((Queue, answer) for answer in (Python, StatelessPython, Iterator, Mutex, Variable)),
        *((question, Queue) for question in (Python, Variable)),
    ],
)
def test_each_way_to_signal_and_to_wait(question, answer):
    assert_same(converse(plain, question(), answer())[1], RIGHT)


def test_a_kernel_does_not_span_a_collective():
    """It would need a second worker to run, so the function is only explained."""
    question, keys = Queue(), {"group_size": 2, "group_key": 1, "instance_key": 1, "ordering_token": []}

    def receive():
        return tf.raw_ops.CollectiveReduceV2(input=X, merge_op="Add", final_op="Id", **keys)

    report = explain(lambda x: plain(x, question.send, receive), tf.constant(X))
    found = sorted(sorted(op for _, op in kernel.members) for kernel in report.kernels)
    assert found == [["AddV2", "Mul"], ["Mul", "Sum"]]


def test_a_reader_that_waits_is_not_ordered_before_a_kernel_that_signals():
    def program(x, send, receive):
        shared = stock_copy(x)
        send(shared * 2 + 1)
        return tf.reduce_sum(receive() * shared)

    optimized, result = converse(program, Queue(), Queue())
    assert_same(result, RIGHT)
    assert any("may keep it or not run first" in refusal.reason for refusal in optimized.report.declined)


def test_an_edge_from_an_unrolled_loop_still_orders_what_the_loop_waited_for():
    first, second = Queue(), Queue()

    def fn():
        with tf.control_dependencies([repeat(2, lambda i, h: h * 2, tf.ensure_shape(first.receive(), [64]))]):
            second.send(tf.ones([64]))

    first.send(tf.ones([64]))
    optimized = Optimized(fn)
    optimized()
    nodes = {node.name: node for node in optimized.report.graph_def.node}

    def upstream(node):
        return {node.op}.union(*(upstream(nodes[name.lstrip("^").partition(":")[0]]) for name in node.input))

    (enqueue,) = (node for node in nodes.values() if node.op == "QueueEnqueueV2")
    assert ("QueueDequeueV2" in upstream(enqueue), loops_left(optimized)) == (True, 0)


def test_a_wait_that_everything_follows_cuts_nothing():
    source, sink, weight = Queue(), Queue(), tf.Variable(whole_numbers((64,)))

    def fn(x):
        sink.send(tf.ensure_shape(source.receive(), [64]) * (x * 2 + weight))

    optimized = Optimized(fn)
    source.send(X)
    optimized(tf.constant(X))
    assert_same(sink.receive(), X * (X * 2 + weight))
    assert len(optimized.report.kernels) == 1


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_an_input_pipeline_does_not_cut_a_training_step(steps_per_execution):
    model = tf.keras.Sequential([tf.keras.Input((8,)), tf.keras.layers.Dense(8, "tanh"), tf.keras.layers.Dense(1)])
    model.compile("adamw", "mse", steps_per_execution=steps_per_execution, jit_compile=False)
    grappler.enable()
    try:
        model.fit(np.ones((64, 8)), np.ones((64, 1)), batch_size=16, verbose=0)
    finally:
        grappler.disable()
    assert not [node.name for node in reports()[-1].graph_def.node if node.op.startswith("Assign")]
