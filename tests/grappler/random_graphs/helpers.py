"""What a random program can call besides `tf` and `ipu`."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from tests.grappler.harness import whole_numbers


def after(before, compute):
    with tf.control_dependencies([before]):
        return compute()


def opaque(number):
    """The pass cannot tell its value, so a loop that counts up to it is not unrolled."""
    return tf.raw_ops.DeepCopy(x=number)


def one_trip(block, types, trips):
    starts = [tf.zeros([1] * rank, dtype) for dtype, rank in types]
    shapes = [tf.TensorShape([]), *[tf.TensorShape([None] * rank) for _, rank in types]]
    return tf.while_loop(lambda i, *_: i < trips, lambda i, *_: [i + 1, *block()], [0, *starts], shapes)[1:]


def unrecorded(tape, compute):
    """Under a tape, TensorFlow traces control flow for gradients of every order, which can take minutes."""
    with tape.stop_recording():
        return compute()


def nested(block):
    return block() if tf.executing_eagerly() else tf.function(block, autograph=False)()


class TooSmall(ValueError):
    """An image has no room for one window. oneDNN then gives wrong shapes or crashes, also without the pass."""


def room_for(sides, images):
    if tf.executing_eagerly() and any(size < side for size, side in zip(images.shape[1:], sides)):
        raise TooSmall
    return images


def far_apart(dtype):
    """Magnitudes on both sides of every integer type's limits. There are enough to leave a cast no scalar tail."""
    exponents = np.linspace(0, 15 if dtype == "float16" else 66, 64)
    return tf.cast(np.concatenate([2**exponents, -(2**exponents)]), dtype)


def listed(*elements):
    """A tensor list of elements of any shapes."""
    array = tf.TensorArray(elements[0].dtype, len(elements), infer_shape=False, clear_after_read=False)
    for i, element in enumerate(elements):
        array = array.write(i, element)
    return array


def history(step, x, count, trips):
    """A list of `x`, `step(x)` and so on, which may differ in shape. A loop of `trips`, which is `count`, writes it."""
    array = tf.TensorArray(x.dtype, count, infer_shape=False, clear_after_read=False)
    shapes = [tf.TensorShape(shape) for shape in ([], None, x.shape.rank and [None] * x.shape.rank)]

    def body(i, array, h):
        return i + 1, array.write(i, h), step(h)

    return tf.while_loop(lambda i, *_: i < trips, body, (0, array, x), tuple(shapes))[1]


def recur(step, x, start, fewer):
    """The last of both states, and the first of them after each element of `x` but the last `fewer`."""
    for i in (1, 2) if tf.executing_eagerly() else ():  # Shapes count as invalid even where no iteration shows it.
        tf.ensure_shape(step(i, tf.reduce_sum(x, 0), start, start), [2, *start.shape])
    length = opaque(tf.shape(x)[0])
    rows = tf.TensorArray(x.dtype, length, element_shape=x.shape[1:], clear_after_read=False).unstack(x)
    states = tf.TensorArray(x.dtype, length, element_shape=start.shape, clear_after_read=False)

    def body(i, h, c, states):
        h, c = (tf.ensure_shape(state, start.shape) for state in step(i, rows.read(i), h, c))
        return i + 1, h, c, states.write(i, h)

    _, h, c, states = tf.while_loop(lambda i, *_: i < length - fewer, body, (0, start, start, states))
    return h, c, states.stack()


def with_slopes(compute, sources, weigh=tf.cos):
    """The result of `compute`, and a gradient for each of `sources`, from a tape of their own."""
    with tf.GradientTape() as tape:
        tape.watch(sources)
        y = compute()
    return [y, *map(tf.convert_to_tensor, tape.gradient(y, sources, weigh(y), "zero"))]


def gated(z):
    gate, value = tf.split(z, 2, 1)
    return tf.sigmoid(gate) * tf.tanh(value)


_HELPERS = (
    recur,
    with_slopes,
    gated,
    after,
    opaque,
    one_trip,
    unrecorded,
    nested,
    room_for,
    far_apart,
    listed,
    history,
    whole_numbers,
)
GLOBALS = {"tf": tf, **{helper.__name__: helper for helper in _HELPERS}}


@tf.RegisterGradient("DeepCopy")
def _copy_gradient(op, dy):
    """TensorFlow has none for this op, by which the programs cut their kernels."""
    return dy
