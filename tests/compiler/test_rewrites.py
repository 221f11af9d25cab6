"""The schedule's rewrites that spare multiplications or memory, through the pass."""

from __future__ import annotations

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.grappler.harness import Optimized, assert_same, needs_the_pass, real_numbers
from tf_ipu_ops.compiler.schedule import winograd

pytestmark = needs_the_pass


@pytest.fixture
def tiles(monkeypatch):
    """The tile of each convolution that was rewritten."""
    seen, rewrite = [], winograd._rewrite

    def noting(builder, stage, axes, *rest):
        seen.append([axis.outputs for axis in axes])
        rewrite(builder, stage, axes, *rest)

    monkeypatch.setattr(winograd, "_rewrite", noting)
    return seen


def convolution(padding):
    def fn(x, kernel, dy):
        with tf.GradientTape() as tape:
            tape.watch([x, kernel])
            y = tf.nn.conv2d(x, kernel, 1, padding)
        return [y, *tape.gradient(y, [x, kernel], dy)]

    return fn


def operands(image, taps, outputs, padding):
    x, kernel = tf.nn.relu(real_numbers(image)), real_numbers((*taps, image[-1], outputs), seed=1)
    return x, kernel, real_numbers(tf.nn.conv2d(x, kernel, 1, padding).shape, seed=2)


@pytest.mark.parametrize(
    ("image", "taps", "outputs", "padding", "is_open"),
    [
        ((2, 40, 40, 64), (3, 3), 64, "SAME", False),
        ((3, 23, 18, 128), (3, 3), 80, "VALID", False),
        ((2, 19, 21, 64), (3, 3), 64, "SAME", True),
        ((2, 35, 35, 48), (5, 5), 64, "SAME", False),
        ((4, 17, 17, 128), (1, 7), 128, "SAME", False),
        ((32, 32, 32, 32), (3, 3), 32, "SAME", False),
    ],
)
def test_fewer_products_stay_within_four_times_stocks_error(image, taps, outputs, padding, is_open, tiles):
    arguments, fn = operands(image, taps, outputs, padding), convolution(padding)
    shapes = [(None, None, None, x.shape[-1]) if is_open and i != 1 else x.shape for i, x in enumerate(arguments)]
    optimized = Optimized(fn, list(map(tf.TensorSpec, shapes)))
    exact = fn(*(tf.cast(x, "float64") for x in arguments))
    for ours, stock, truth in zip(optimized(*arguments), fn(*arguments), exact):
        assert np.linalg.norm(ours.numpy() - truth.numpy()) <= 4 * np.linalg.norm(stock.numpy() - truth.numpy())
    assert tiles and optimized.fallbacks == 0


@pytest.mark.parametrize("value", [np.nan, np.inf, -3e38])
@pytest.mark.parametrize("operand", range(3))
def test_what_is_not_finite_reaches_what_it_does_in_stock(value, operand, tiles):
    arguments = [x.numpy() for x in operands((2, 40, 40, 64), (3, 3), 64, "SAME")]
    arguments[operand][1, 2, 7, 5] = value
    arguments, fn = list(map(tf.constant, arguments)), convolution("SAME")
    for ours, stock in zip(Optimized(fn)(*arguments), fn(*arguments)):
        for test in (np.isnan, np.isposinf, np.isneginf):
            np.testing.assert_array_equal(test(ours), test(stock))
    assert tiles


def test_kept_weights_take_at_most_twice_their_memory(programs, tiles):
    model = keras.Sequential(
        [keras.Input((48, 48, 64)), *(keras.layers.Conv2D(64, 3, padding="same") for _ in range(4))]
    )
    x = real_numbers((1, 48, 48, 64))
    assert_same(Optimized(model)(x), model(x), 1e-5)
    assert tiles and 0 < programs[-1].packed_bytes <= 2 * 4 * model.count_params()
