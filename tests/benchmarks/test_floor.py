from __future__ import annotations

import pytest
import tensorflow as tf

from benchmarks import floor


def traced(function):
    return tf.function(function).get_concrete_function()


@pytest.mark.parametrize(
    ("product", "shapes", "multiplications"),
    [
        (lambda a, b: tf.matmul(a, b, transpose_a=True), [(3, 2), (3, 5)], 2 * 3 * 5),
        (tf.matmul, [(7, 2, 3), (7, 3, 5)], 7 * 2 * 3 * 5),
        (lambda a, b: tf.einsum("...ij,jk->...ik", a, b), [(7, 2, 3), (3, 5)], 7 * 2 * 3 * 5),
        (lambda x, w: tf.nn.conv2d(x, w, 2, "SAME"), [(1, 8, 8, 2), (3, 3, 2, 5)], 4 * 4 * 9 * 2 * 5),
        (lambda x, w: tf.nn.depthwise_conv2d(x, w, [1] * 4, "SAME"), [(1, 8, 8, 2), (3, 3, 2, 1)], 8 * 8 * 9 * 2),
        (lambda x, w: tf.nn.conv3d(x, w, [1] * 5, "VALID"), [(1, 6, 6, 6, 2), (3, 3, 3, 2, 5)], 4**3 * 27 * 2 * 5),
    ],
)
def test_a_product_and_its_two_gradients(product, shapes, multiplications):
    def step():
        operands = [tf.ones(shape) for shape in shapes]
        y = product(*operands)
        return y, tf.gradients(y, operands)

    assert floor.flops(traced(step).graph) == {"float32": 3 * 2 * multiplications}


def test_loops_count_each_trip_and_dead_products_do_not_count():
    def step():
        x = tf.eye(4)
        tf.matmul(x, x)
        return tf.while_loop(lambda x: True, lambda x: [x @ x], [x], maximum_iterations=5)

    assert floor.flops(traced(step).graph) == {"float32": 5 * 2 * 4**3}


def test_updated_variables_move_twice():
    read, updated = tf.Variable(tf.ones(10)), tf.Variable(tf.ones(100))
    assert floor.unavoidable_bytes(traced(lambda: updated.assign_add(tf.tile(read, [10])))) == 40 + 2 * 400


def test_of_a_table_only_the_rows_that_are_looked_up_move():
    table = tf.Variable(tf.ones((100, 8)))
    assert floor.unavoidable_bytes(traced(lambda: tf.gather(table, [1, 2]))) == 2 * 8 * 4
    assert floor.unavoidable_bytes(traced(lambda: tf.gather(table, [1]) * table)) == 100 * 8 * 4
