"""With sizes left open, the same ops fuse, and their kernels run at every size."""

from __future__ import annotations

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.grappler.harness import Optimized, assert_same, needs_the_pass, real_numbers, stock_copy, whole_numbers
from tests.grappler.lowering.cases import with_gradients, with_neighbours
from tf_ipu_ops.compiler import jit

pytestmark = needs_the_pass
TABLE = whole_numbers((512, 8), seed=9)


def length(x):
    return tf.shape(x)[0]


def check(fn, declared, calls, make=whole_numbers, tolerance=0.0):
    """One kernel holds all the work, and new sizes neither compile nor fall back."""
    optimized = Optimized(with_neighbours(fn), [tf.TensorSpec(shape) for shape in declared])
    compiled = None
    for shapes in calls:
        arguments = [make(shape, seed=i) for i, shape in enumerate(shapes)]
        assert_same(optimized(*arguments)[0], fn(*arguments), tolerance, f"for {shapes}")
        assert not [refusal for refusal in optimized.report.declined if not refusal.variant]
        assert (len(optimized.report.kernels), optimized.fallbacks) == (1, 0), shapes
        assert compiled in (None, vars(jit.counters))
        compiled = dict(vars(jit.counters))


ROWS = {
    "a table's first rows": (lambda x: x + tf.slice(TABLE, [0, 0], [length(x), -1]), (1, 5, 512)),
    "the same by index": (lambda x: x * TABLE[: length(x)], (1, 5, 512)),
    "more rows than the table has": (lambda x: TABLE[: length(x)] * 2, (3, 600)),
    "from the end": (lambda x: x + TABLE[-length(x) :], (1, 7, 512)),
    "differences": (lambda x: x[1:] - x[:-1], (2, 3, 100)),
    "steps": (lambda x: tf.concat([x[::2], x[::-3], x[-2:], x[:3]], 0), (1, 2, 3, 4, 50)),
    "one row": (lambda x: x[2] * x[length(x) - 1], (3, 9)),
    "padding": (lambda x: tf.pad(x, [[1, 2], [0, 1]]), (1, 40)),
    "padding to a multiple": (lambda x: tf.reshape(tf.pad(x, [[0, -length(x) % 4], [0, 0]]), [-1, 4, 8]), (1, 4, 6)),
    "halves": (lambda x: tf.subtract(*tf.split(x, 2)), (2, 30)),
    "pairs": (lambda x: tf.reshape(x, [-1, 16]), (2, 30)),
    "a range": (lambda x: x[1:] * tf.cast(tf.range(length(x) - 1, 0, -1), "float32")[:, None], (2, 70)),
}


@pytest.mark.parametrize("name", ROWS)
def test_slices_and_their_gradients(name):
    fn, lengths = ROWS[name]
    check(fn if "more" in name else with_gradients(fn), [(None, 8)], [[(n, 8)] for n in lengths])


def test_the_gradient_of_a_concatenation():
    fn = with_gradients(lambda x, y: tf.concat([x * x, y * 2], 0))
    check(fn, [(None, 64)] * 2, [[(m, 64), (n, 64)] for m, n in ((50, 70), (1, 1), (70, 50))])


def test_random_numbers_of_any_count():
    check(lambda x: x + tf.random.stateless_uniform(tf.shape(x), [1, 2]), [(None, 3)], [[(n, 3)] for n in (1, 4, 99)])


def test_what_one_branch_needs_is_not_assumed_outside_it():
    def fn(x):
        return tf.cond(length(x) == 4, lambda: tf.reduce_sum(x[:, 0] * [1, 2, 3, 4]), lambda: 0.0) + tf.tanh(x * x + 1)

    optimized = Optimized(fn, [tf.TensorSpec((None, 8))])
    for rows in (4, 9):
        assert_same(optimized(real_numbers((rows, 8))), fn(real_numbers((rows, 8))), 1e-6)
        assert optimized.fallbacks == 0 and "Tanh" in optimized.fused_ops


@pytest.mark.parametrize(
    "fn", [lambda x: x[2] * 2 + 1, lambda x: tf.split(x * 2, 3), lambda x: tf.reshape(-x, [-1, 24])]
)
def test_a_size_that_does_not_fit_gets_tensorflows_error(fn):
    optimized = Optimized(with_neighbours(fn), [tf.TensorSpec((None, 8))])
    optimized(whole_numbers((3, 8)))
    with pytest.raises(tf.errors.InvalidArgumentError):
        optimized(whole_numbers((2, 8)))


def test_an_empty_slice_is_empty():
    optimized = Optimized(lambda x: (x[1:] * 2 + 1, x[3:] - 1), [tf.TensorSpec((None, 8))])
    assert [x.shape[0] for x in optimized(whole_numbers((2, 8)))] == [1, 0]


COUNTS = {
    "of a tensor that may be empty": lambda x: tf.maximum(length(x[1:]), 1),
    "of a broadcast": lambda x: tf.maximum(tf.broadcast_dynamic_shape([length(x) - 1], [1])[0], 1),
    "that wraps": lambda x: length(x) * 1_000_003 // 7 % 97,
}


@pytest.mark.parametrize("name", COUNTS)
def test_arithmetic_on_a_count_is_right_at_its_extremes(name):
    def fn(x):
        return x * tf.cast(COUNTS[name](x), "float32") + 1

    optimized = Optimized(fn, [tf.TensorSpec((None, 8))])
    for rows in (5, 1, 3000):
        assert_same(optimized(whole_numbers((rows, 8))), fn(whole_numbers((rows, 8))))
        assert rows != 5 or (optimized.report.kernels and not optimized.fallbacks)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_loop_s_variable_that_grows_from_a_shape_which_tensorflow_has_lost(axis):
    def fn(x):
        def body(i, h):
            return i + 1, tf.concat([h, h * 2 + 1], axis)

        shapes = tf.TensorShape([]), tf.TensorShape([None, None])
        return tf.while_loop(lambda i, _: i < length(x), body, (0, x + TABLE[-length(x) :]), shapes)[1]

    optimized = Optimized(fn, [tf.TensorSpec((None, 8))])
    assert_same(optimized(whole_numbers((3, 8))), fn(whole_numbers((3, 8))))
    assert "ConcatV2" in optimized.fused_ops and optimized.fallbacks == 0


def convolution(taps, stride, padding, channels=17, op=tf.nn.conv2d, outputs=20):
    fn = with_gradients(lambda x, kernel: op(x, kernel, [1, stride, stride, 1], padding))
    return fn, channels, [(taps, taps, channels, outputs)]


def pooling(op, *settings):
    return with_gradients(lambda x: op(x * 36, *settings)), 5, []


IMAGES = {
    "same": convolution(3, 1, "SAME"),
    "strided": convolution(3, 2, "SAME"),
    "valid": convolution(3, 2, "VALID"),
    "thin": convolution(5, 2, "SAME", channels=3),
    "skipping": convolution(1, 2, "SAME"),
    "depthwise": convolution(3, 1, "SAME", op=tf.nn.depthwise_conv2d, outputs=1),
    "strided depthwise": convolution(5, 2, "SAME", channels=40, op=tf.nn.depthwise_conv2d, outputs=1),
    "maximum": pooling(tf.nn.max_pool2d, 2, 2, "VALID"),
    "overlapping maximum": pooling(tf.nn.max_pool2d, 3, 2, "SAME"),
    "average": pooling(tf.nn.avg_pool2d, 2, 2, "SAME"),
}


@pytest.mark.parametrize("name", IMAGES)
def test_windows_and_their_gradients(name):
    fn, channels, kernels = IMAGES[name]
    sides = [
        (2, 3, 4),
        (1, 8, 7),
        (3, 4, 13),
        (1, 61, 70),
        *[(1, 1, 1), (5, 2, 1)] * (name not in ("valid", "maximum")),
    ]
    check(fn, [(None, None, None, channels), *kernels], [[(*side, channels), *kernels] for side in sides])


def test_a_network_that_halves_an_image_and_joins_it_again():
    keras.utils.set_random_seed(0)
    image = keras.Input((None, None, 3))
    fine = layers.Conv2D(16, 3, padding="same", activation="relu")(image)
    coarse = layers.Conv2D(16, 3, 2)(layers.ZeroPadding2D()(fine)) + layers.MaxPooling2D()(fine)
    coarse = layers.Conv2DTranspose(16, 2, 2)(coarse)
    model = keras.Model(image, layers.Conv2D(2, 1)(layers.Concatenate()([fine, coarse])))
    calls = [[(n, h, w, 3)] for n, h, w in ((1, 2, 2), (9, 8, 12), (1, 150, 90))]
    check(model, [(None, None, None, 3)], calls, real_numbers, 1e-5)


def test_attention_at_any_batch_and_length():
    keras.utils.set_random_seed(0)
    layer = layers.MultiHeadAttention(3, 8)
    layer(np.ones((1, 2, 24)), np.ones((1, 2, 24)))
    calls = [[(n, tokens, 24)] for n, tokens in ((1, 1), (16, 9), (3, 70), (1, 700))]
    check(with_gradients(lambda x: layer(x, x)), [(None, None, 24)], calls, real_numbers, 1e-5)


def test_a_kernel_that_is_given_only_a_size_that_follows_from_another():
    def fn(x):
        part = x[-2 : tf.shape(x)[0] // 2 : -2]
        return stock_copy(part), tf.cond(part[0] > 0, lambda: 1 - part * 2, lambda: -part * 3)

    optimized = Optimized(fn, [tf.TensorSpec([None])])
    for length in (9, 17, 40):
        x = whole_numbers((length,))
        assert_same(optimized(x), fn(x))
        assert optimized.fallbacks == 0


@pytest.mark.parametrize("switch", ["cond", "case"])
def test_a_size_that_only_an_arm_fixes_stays_open_wherever_it_comes_from(switch):
    def fn(x):
        kept = tf.gather_nd(x, tf.where(x > 0))
        arms = [lambda: tf.reduce_sum(tf.add_n([kept, TABLE[:5, 0]])), lambda: tf.reduce_sum(kept * kept + 1)]
        is_five = length(kept) == 5
        chosen = tf.cond(is_five, *arms) if switch == "cond" else tf.switch_case(1 - tf.cast(is_five, "int32"), arms)
        return chosen + kept * (kept + 2)

    optimized = Optimized(fn)
    for count in (5, 3, 9):
        x = tf.cast(tf.range(9) < count, "float32") * 3
        assert_same(optimized(x), fn(x))
        assert optimized.report.kernels and optimized.fallbacks == 0
