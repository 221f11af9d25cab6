"""The elements of a tensor list need not have one shape, and keep their own when the pass takes the list apart."""

from __future__ import annotations

import pytest
import tensorflow as tf

from tests.grappler.harness import Optimized, assert_same, needs_the_pass, whole_numbers
from tests.grappler.random_graphs.helpers import history
from tests.grappler.test_unrolling import loops_left, repeat

pytestmark = needs_the_pass
raw = tf.raw_ops


def ragged_array(size, dtype="float32"):
    return tf.TensorArray(dtype, size, infer_shape=False, clear_after_read=False)


def doubled_twice(x):
    """Lists are taken apart only in a function that has an unrolled loop."""
    return repeat(2, lambda i, h: h * 2, x)


def lists_left(optimized):
    return [node.op for node in optimized.report.graph_def.node if "TensorList" in node.op]


@pytest.mark.parametrize("declared", [None, [None]])
def test_the_gradient_of_an_element_that_is_not_read_has_its_shape(declared):
    def fn(u, v):
        with tf.GradientTape() as tape:
            tape.watch([u, v])
            y = doubled_twice(ragged_array(2).write(0, u).write(1, v).read(0))
        return tape.gradient(y, [u, v])

    optimized = Optimized(fn, declared and [tf.TensorSpec(declared)] * 2)
    assert_same(optimized(tf.ones([1]), tf.ones([4])), [tf.constant([4.0]), tf.zeros([4])])
    assert (loops_left(optimized), lists_left(optimized), optimized.fallbacks) == (0, [], 0)


@pytest.mark.parametrize(("index", "right"), [(0, 2.0), (1, 10.0), (2, 50.0)])
def test_the_gradient_through_elements_that_grow(index, right):
    def body(i, array, x):
        return i + 1, array.write(i, x), tf.concat([x, x * 2], 0)

    def fn(x):
        shapes = (tf.TensorShape([]), tf.TensorShape(None), tf.TensorShape([None]))
        with tf.GradientTape() as tape:
            tape.watch(x)
            array = tf.while_loop(lambda i, *_: i < 3, body, (0, ragged_array(3), x), shapes)[1]
            y = tf.reduce_sum(array.read(index) ** 2)
        return tape.gradient(y, x)

    optimized = Optimized(fn)
    assert_same(optimized(tf.ones([4])), tf.fill([4], right))
    assert (loops_left(optimized), optimized.fallbacks) == (0, 0)


def test_the_iterations_and_the_elements_are_not_expected_to_share_their_unknown_sizes():
    def fn(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.ensure_shape(history(lambda h: tf.pad(-h, [[1, 0]]), x, 2, 2).read(0), [None])
        return tape.gradient(y, x, tf.ones([5]))

    optimized, x = Optimized(fn, [tf.TensorSpec([None])]), whole_numbers((5,))
    assert_same(optimized(x), fn(x))
    assert (bool(optimized.report.kernels), loops_left(optimized), optimized.fallbacks) == (True, 0, 0)


def two_of_three(u, v):
    handle = raw.TensorListReserve(element_shape=-1, num_elements=3, element_dtype=u.dtype)
    for i, item in enumerate((u, v)):
        handle = raw.TensorListSetItem(input_handle=handle, index=i, item=item)
    return handle


def item(handle, index, shape=-1):
    return raw.TensorListGetItem(input_handle=handle, index=index, element_shape=shape, element_dtype="float32")


READS = {
    "unset, in a constant shape": lambda handle, v: item(handle, 2, [2, 3]),
    "unset, in a tensor's shape": lambda handle, v: item(handle, 2, tf.shape(v)),
    "unset, in a computed shape": lambda handle, v: item(handle, 2, tf.shape(v) + 1),
    "zeros": lambda handle, v: item(
        raw.TensorListSetItem(input_handle=raw.ZerosLike(x=handle), index=0, item=v[1:]), 1
    ),
    "a sum of zeros": lambda handle, v: item(raw.AddN(inputs=[raw.ZerosLike(x=handle)] * 2), 1),
    "a sum with zeros": lambda handle, v: item(raw.AddN(inputs=[raw.ZerosLike(x=handle), handle, handle]), 1),
}


@pytest.mark.parametrize("name", READS)
def test_zeros_do_not_take_the_shape_of_another_element(name):
    def fn(u, v):
        return doubled_twice(u), READS[name](two_of_three(u, v), v)

    optimized, arguments = Optimized(fn, [tf.TensorSpec([None])] * 2), (whole_numbers((1,)), whole_numbers((4,)))
    assert_same(optimized(*arguments), fn(*arguments))
    assert (loops_left(optimized), optimized.fallbacks) == (0, 0)


def test_an_unset_element_of_no_clear_shape_is_an_error():
    def fn(u, v):
        return doubled_twice(u), item(two_of_three(u, v), 2)

    optimized = Optimized(fn, [tf.TensorSpec([None])] * 2)
    assert_same(optimized(tf.ones([4]), tf.ones([4]))[1], tf.zeros([4]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="Incompatible shapes"):
        optimized(tf.ones([1]), tf.ones([4]))


def test_a_list_still_refuses_an_element_of_another_shape_than_it_declares():
    def fn(x):
        return doubled_twice(tf.TensorArray(x.dtype, 1, element_shape=[4]).write(0, x).read(0))

    optimized = Optimized(fn, [tf.TensorSpec([None])])
    assert_same(optimized(tf.ones([4])), tf.fill([4], 4.0))
    with pytest.raises(tf.errors.InvalidArgumentError):
        optimized(tf.ones([3]))


def test_a_popped_element_is_not_expected_to_be_like_the_last_one_pushed():
    def fn(u, v):
        handle, results = raw.EmptyTensorList(element_shape=-1, max_num_elements=-1, element_dtype=u.dtype), []
        for x in (u, v):
            handle = raw.TensorListPushBack(input_handle=handle, tensor=x)
        for _ in range(2):
            handle, x = raw.TensorListPopBack(input_handle=handle, element_shape=-1, element_dtype=u.dtype)
            results.append(x * x + 1)
        return results

    optimized, arguments = Optimized(fn), (whole_numbers((3,)), whole_numbers((2, 4)))
    assert_same(optimized(*arguments), fn(*arguments))
    assert optimized.fallbacks == 0
