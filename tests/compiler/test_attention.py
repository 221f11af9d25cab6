"""Attention stores nothing of the length's square, and multiplies nothing that its mask removes."""

from __future__ import annotations

import operator
import random

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.compiler.harness import TARGETS
from tests.compiler.test_random_kernels import compare
from tests.grappler.harness import Optimized, assert_same, needs_the_pass, real_numbers
from tf_ipu_ops import compiler
from tf_ipu_ops.compiler.schedule import wide
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.builder import Builder
from tf_ipu_ops.ir.formula import apply, select
from tf_ipu_ops.ir.kernel import Contraction
from tf_ipu_ops.ir.products import einsum

LENGTH = 1021


def causal(length):
    return tf.range(length)[:, None] >= tf.range(length)


def subtracted(scores, x):
    return scores - 1e4 * (1 - tf.linalg.band_part(tf.ones([tf.shape(x)[1]] * 2), -1, 0))


def padded(scores, x):
    return scores + tf.cast(tf.cumsum(tf.abs(x[:, None, None, :, 0]), -1) > 400, "float32") * -1e9


MASKS = {
    "none": lambda scores, x: scores,
    "subtracted": subtracted,
    "infinite": lambda scores, x: tf.where(causal(tf.shape(x)[1]), scores, -np.inf),
    "capped": lambda scores, x: tf.where(causal(tf.shape(x)[1]), 30 * tf.tanh(scores / 30), -1e30),
    "padding": padded,
}


def heads(x):
    return tf.transpose(tf.reshape(x, [tf.shape(x)[0], -1, 2, 16]), [0, 2, 1, 3])


def plain(mask, rate=0.0):
    def attend(q, k, v):
        shares = tf.nn.softmax(MASKS[mask](tf.matmul(heads(q), heads(k), transpose_b=True) / 4, q))
        return (tf.nn.experimental.stateless_dropout(shares, rate, [1, 2]) if rate else shares) @ heads(v)

    return attend


def by_keras(is_causal, rate=0.0):
    """With a rate, even one that inference ignores, the layer makes its own mask and transposes its scores."""
    keras.utils.set_random_seed(0)
    layer = keras.layers.MultiHeadAttention(2, 16, dropout=rate)
    layer(np.ones((1, 2, 32)), np.ones((1, 2, 32)))
    return lambda q, k, v: layer(q, v, k, use_causal_mask=is_causal)


def with_gradients(attend):
    def step(q, k, v, dy):
        with tf.GradientTape() as tape:
            tape.watch([q, k, v])
            y = attend(q, k, v)
        # The backward pass has to wait for all of the forward one.
        late = tf.reshape(dy, tf.shape(y)) + tf.cast(tf.reduce_any(y > 1e6), "float32")
        return [y, *tape.gradient(y, [q, k, v], late)]

    return step


def arguments(batch=1):
    return [real_numbers((batch, LENGTH, 32), seed=seed) for seed in range(4)]


def products_of_scores(program):
    steps = [step for phase in program.schedules[-1].phases for step in phase.steps]
    scores = wide.wide_values([step.stage for step in steps], ())
    products = (step for step in steps if isinstance(step.stage, Contraction))
    return [step for step in products if any(access.buffer in scores for access in step.stage.accesses)]


FORMS = {
    **{mask: (plain, mask) for mask in MASKS},
    "dropout": (plain, "none", 0.25),
    "causal dropout": (plain, "subtracted", 0.25),
    "keras": (by_keras, False),
    "causal keras": (by_keras, True),
    "causal keras by hand": (by_keras, True, 0.1),
}


@needs_the_pass
@pytest.mark.parametrize("declared", [(3, LENGTH, 32), (None, None, 32)], ids=["fixed", "open"])
@pytest.mark.parametrize("form", FORMS)
def test_it_stores_no_scores_and_skips_what_is_masked(form, declared, programs):
    make, *settings = FORMS[form]
    step, given = with_gradients(make(*settings)), arguments(declared[0] or 1)
    optimized = Optimized(step, [tf.TensorSpec(declared)] * 4)
    assert_same(optimized(*given), step(*given), 1e-5)
    assert optimized.fallbacks == 0
    (program,) = programs
    for buffer in program.schedules[-1].memory.first:
        growth = sizes.estimate(buffer.size, 1 << 15) / sizes.estimate(buffer.size, 1 << 14)
        assert buffer.size < LENGTH**2 // 2 if declared[0] else growth < 4.1  # The batch grows as well.
    is_masked = form not in ("none", "dropout", "keras")
    assert {bool(step.shortened) for step in products_of_scores(program)} == {is_masked}


def masked(scores):
    return tf.nn.softmax(tf.where(causal(LENGTH), scores, -1e4 * tf.ones((), scores.dtype)))


def grouped(q, k, v):
    q, k, v = (tf.reshape(x, (LENGTH, 2, 2, 8)) for x in (q, k, v))
    return tf.einsum("hgqk,khd->qhgd", masked(tf.einsum("qhgd,khd->hgqk", q, k[:, :, 0] / 4)), v[:, :, 0])


def merged(q, k, v):
    scores = tf.matmul(tf.reshape(heads(q), (-1, 16)), k[0, :, :16] / 4, transpose_b=True)
    return tf.reshape(masked(tf.reshape(scores, (2, LENGTH, LENGTH))), (-1, LENGTH)) @ v[0, :, :16]


def head_by_head(q, k, v):
    parts = zip(*(tf.split(x, 2, -1) for x in (q, k, v)))
    return tf.concat([masked(tf.matmul(a, b, transpose_b=True) / 4) @ c for a, b, c in parts], -1)


def sharing_a_mask(q, k, v):
    mask = tf.cast(~causal(LENGTH), "float32") * -1e9
    for _ in range(2):
        q = tf.nn.softmax(tf.matmul(q, k, transpose_b=True) / 8 + mask) @ v
    return q


def multiplied(q, k, v):
    kept = tf.cast(tf.range(LENGTH) < 600, "float32")
    return tf.nn.softmax(tf.matmul(heads(q), heads(k), transpose_b=True) / 4 * kept - 1e4 * (1 - kept)) @ heads(v)


def written_out(q, k, v):
    logits = tf.where(causal(LENGTH), tf.matmul(heads(q), heads(k), transpose_b=True) / 4, -1e9)
    powers = tf.exp(logits - tf.stop_gradient(tf.reduce_max(logits, -1, True)))
    return powers / tf.reduce_sum(powers, -1, True) @ heads(v)


def in_float16(q, k, v):
    q, k, v = (heads(tf.cast(x, "float16")) for x in (q, k, v))
    return tf.cast(masked(tf.matmul(q, k, transpose_b=True) / 4) @ v, "float32")


@needs_the_pass
@pytest.mark.parametrize("attend", [grouped, merged, head_by_head, sharing_a_mask, multiplied, written_out, in_float16])
def test_other_forms_store_no_scores_and_skip_what_is_masked(attend, programs):
    step = with_gradients(attend)
    optimized = Optimized(step)
    assert_same(optimized(*arguments()), step(*arguments()), 5e-3 if attend is in_float16 else 1e-5)
    assert optimized.fallbacks == 0
    (program,) = programs
    assert max(buffer.size for buffer in program.schedules[-1].memory.first) < LENGTH**2
    assert {bool(step.shortened) for step in products_of_scores(program)} == {True}


@needs_the_pass
@pytest.mark.filterwarnings("ignore:.*keeps falling back")
@pytest.mark.parametrize("mask", ["subtracted", "infinite"])
def test_what_is_not_finite_reaches_what_it_does_in_stock(mask):
    step = with_gradients(plain(mask))
    optimized = Optimized(step)
    for operand in range(4):
        for position, value in ((3, np.nan), (LENGTH - 2, np.inf)):
            given = [x.numpy() for x in arguments()]
            given[operand][0, position, 5] = value
            given = list(map(tf.constant, given))
            for ours, stock in zip(optimized(*given), step(*given)):
                np.testing.assert_array_equal(np.isfinite(ours), np.isfinite(stock))


@needs_the_pass
def test_keys_that_are_arguments_and_outgrow_the_cache_leave_no_scores_stored(programs):
    step = with_gradients(lambda q, k, v: tf.nn.softmax(tf.matmul(q, k, transpose_b=True) / 16) @ v)
    given = [real_numbers((1, 2100, 128), seed=seed) for seed in range(4)]
    assert_same(Optimized(step)(*given), step(*given), 1e-5)
    (program,) = programs
    assert max(buffer.size for buffer in program.schedules[-1].memory.first) < 2100**2


@needs_the_pass
def test_a_score_that_outweighs_the_mask_counts():
    q, k, v = (x.numpy() for x in arguments()[:3])
    q[0, 10], k[0, 900] = 60, 60
    given, optimized = list(map(tf.constant, (q, k, v))), Optimized(plain("subtracted"))
    ours = optimized(*given)
    np.testing.assert_allclose(ours[0, 0, 10], v[0, 900, :16])
    assert_same(ours, plain("subtracted")(*given), 1e-4)
    assert optimized.fallbacks == 0


@needs_the_pass
def test_a_score_of_repeated_terms_that_outweighs_the_mask_counts():
    def attend(q, k, v):
        keys = tf.transpose(tf.broadcast_to(k[..., :1], k.shape), [0, 2, 1])
        return tf.nn.softmax(subtracted(q @ keys, q)) @ v

    q, k, v = (x.numpy() for x in arguments()[:3])
    q[0, 10], k[0, 900] = 20, 20
    np.testing.assert_allclose(Optimized(attend)(*map(tf.constant, (q, k, v)))[0, 10], v[0, 900])


@needs_the_pass
@pytest.mark.filterwarnings("ignore:.*keeps falling back")
@pytest.mark.parametrize(
    "weigh", [lambda p, w: p * w, lambda p, w: p / (1 / w[:, None])], ids=["infinite factor", "zero divisor"]
)
def test_removed_columns_that_turn_into_nan_count(weigh):
    def attend(q, k, v, w):
        return weigh(masked(tf.matmul(heads(q), heads(k), transpose_b=True) / 4), w) @ heads(tf.abs(v))

    given = [*arguments()[:3], tf.where(tf.range(LENGTH) == 500, np.inf, 1.0)]
    np.testing.assert_array_equal(np.isnan(Optimized(attend)(*given)), np.isnan(attend(*given)))


@needs_the_pass
@pytest.mark.parametrize("low", [-1e9, -np.inf])
def test_a_row_that_is_all_masked_is_as_in_stock(low):
    def attend(q, k, v):
        scores = tf.matmul(heads(q), heads(k), transpose_b=True)
        return tf.nn.softmax(tf.where(tf.range(LENGTH)[:, None] > tf.range(LENGTH), scores, low)) @ heads(v)

    optimized, given = Optimized(attend), arguments()[:3]
    assert_same(optimized(*given), attend(*given), 1e-5)
    assert optimized.fallbacks == 0


@needs_the_pass
@pytest.mark.parametrize(
    "attend",
    [
        lambda s, v: (tf.nn.softmax(subtracted(s, v[0])) + 1e-3) @ v,
        lambda s, v: tf.nn.softmax(-subtracted(s, v[0])) @ v,
        lambda s, v: tf.nn.softmax(subtracted(s, v[0]) % 7) @ v,
        lambda s, v: tf.nn.softmax(subtracted(s - tf.reduce_mean(s, -1, True), v[0])) @ v,
        lambda s, v: tf.nn.softmax(subtracted(s, v[0]))[..., ::-1] @ v,
        lambda s, v: tf.nn.softmax(subtracted(s, v[0])) @ v + tf.reduce_mean(s * s, -1, True),
        lambda s, v: tf.nn.softmax(subtracted(s, v[0])) @ v + tf.nn.softmax(s) @ v,
        lambda s, v: tf.reduce_sum(tf.nn.softmax(subtracted(s, v[0])), -2),
        lambda s, v: tf.nn.softmax(subtracted(s, v[0])),
    ],
)
def test_other_uses_of_masked_scores_keep_their_answers(attend):
    def fn(q, k, v):
        return attend(tf.matmul(heads(q), heads(k), transpose_b=True) / 4, heads(v))

    assert_same(Optimized(fn)(*arguments()[:3]), fn(*arguments()[:3]), 2e-3)


def random_attention(rng):
    """With its gradients, under a mask that is an argument. Returns the kernel and its sizes."""
    b, known = Builder(), (rng.randint(1, 3), rng.choice([70, 128, 131]), rng.choice([64, 65, 128, 200, 256]))
    shape = [sizes.symbol(i) if rng.random() < 0.4 else size for i, size in enumerate(known)]
    n, rows, columns = shape
    q, k, v, dy = (b.argument("float32", (n, length, 5)) for length in (rows, columns, columns, rows))
    ends = b.map(operator.add, b.reshape(b.arange(rows), (rows, 1)), b.argument("int64", (rows, 1)))
    kept = b.map(operator.le, b.arange(columns), ends)
    logits = b.map(lambda m, s: select(m, s * 0.25, -1e9), kept, einsum(b, "nik,njk->nij", q, k))
    powers = b.map(lambda x: apply("exp", x), b.map(operator.sub, logits, b.reduce("maximum", logits, [2])))
    p = b.map(operator.mul, powers, b.map(lambda total: 1 / total, b.sum(powers, [2])))
    y = einsum(b, "nij,njk->nik", p, v)
    dy = b.map(lambda g, top: select(top < 1e6, g, 0), dy, b.reduce("maximum", y, [0, 1, 2]))
    dp = einsum(b, "nik,njk->nij", dy, v)
    ds = b.map(lambda g, mean, share: (g - mean) * share, dp, b.sum(b.map(operator.mul, dp, p), [2]), p)
    gradients = [einsum(b, "nij,njk->nik", ds, k), einsum(b, "nij,nik->njk", ds, q), einsum(b, "nij,nik->njk", p, dy)]
    trial = {sizes.lone_symbol(name): size for name, size in zip(shape, known) if not isinstance(name, int)}
    return b.finish([y, *gradients], {}), trial


def test_shortened_loops_touch_no_removed_column():
    """There, the launcher's memory holds NaNs."""
    shortened = 0
    for seed in range(12):
        rng = random.Random(seed)
        kernel, trial = random_attention(rng)
        machine = compiler.Machine(rng.choice(TARGETS), rng.choice([1, 2, 4]), 1024, 16 << 10)
        shortened += "shortened loop" in compare(kernel, machine, [trial], rng)
    assert shortened >= 8
