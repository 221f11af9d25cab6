"""The option `precision`, as its users meet it."""

from __future__ import annotations

import functools
import json
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_ipu_ops as ipu
from tests.grappler.harness import Optimized, assert_same, bits, needs_the_pass, real_numbers
from tf_ipu_ops.__main__ import main
from tf_ipu_ops.compiler import target
from tf_ipu_ops.reporting import race
from tf_ipu_ops.reporting.explain import as_call

pytestmark = [needs_the_pass, pytest.mark.skipif(not target.host().is_x86, reason="needs products of bytes")]
needs_bfloat16 = pytest.mark.skipif(not target.host().has("avx512bf16"), reason="needs products of bfloat16")
NARROW = ["int8", pytest.param("bfloat16", marks=needs_bfloat16)]


def dense(rows=None, terms=256, columns=192):
    weight = tf.Variable(real_numbers((terms, columns), seed=1))
    return (lambda x: tf.nn.relu(x @ weight)), weight, real_numbers((rows or 70, terms)).numpy(), (rows, terms)


def one_row():
    return dense(1, 1024, 640)


def convolution():
    weight = tf.Variable(real_numbers((3, 3, 64, 96), seed=1))
    x = real_numbers((3, 9, 11, 64)).numpy()
    return (lambda x: tf.nn.relu(tf.nn.conv2d(x, weight, 2, "SAME"))), weight, x, (None, None, None, 64)


def narrowed(layer, precision):
    fn, weight, x, shape = layer()
    optimized = Optimized(fn, [tf.TensorSpec(shape)], precision=precision)

    def call(x):
        y = optimized(tf.constant(x)).numpy()
        assert optimized.report.narrowed and optimized.fallbacks == 0
        return y

    return call, fn, weight, x


def error(actual, expected):
    return np.linalg.norm(np.subtract(actual, expected)) / np.linalg.norm(expected)


def small_model():
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(256, "relu", name=name) for name in ("first", "first_b", "last")]
    return keras.Sequential([keras.Input((256,)), *layers])


def layers_in(report):
    return [entry["layer"] for entry in report.to_dict()["narrowed"]]


@pytest.mark.parametrize("precision", NARROW)
@pytest.mark.parametrize("layer", [dense, one_row, convolution])
def test_results_are_close_and_follow_the_variable(layer, precision):
    call, fn, weight, x = narrowed(layer, precision)
    for seed in (2, 3):
        values = real_numbers(weight.shape, seed=seed)
        weight.assign(values)
        assert 1e-4 < error(call(x), fn(x)) < (0.015 if precision == "int8" else 0.003)
        assert_same(weight.value(), values)


LAYERS = {
    "valid": (lambda: keras.layers.Conv2D(72, 3, 2), (2, 9, 9, 70)),
    "dilated": (lambda: keras.layers.Conv2D(64, 3, padding="same", dilation_rate=2), (2, 9, 9, 64)),
    "strided point": (lambda: keras.layers.Conv2D(128, 1, 2), (2, 7, 7, 128)),
    "patches": (lambda: keras.layers.Conv2D(128, 8, 8), (2, 32, 32, 3)),
    "first": (lambda: keras.layers.Conv2D(64, 7, 2, "same"), (2, 13, 12, 3)),
    "sequence": (lambda: keras.layers.Conv1D(64, 4, padding="causal"), (3, 20, 48)),
    "volume": (lambda: keras.layers.Conv3D(32, 2, padding="same"), (1, 4, 5, 6, 32)),
    "transposed": (lambda: keras.layers.Conv2DTranspose(128, 3, 2, "same"), (2, 5, 6, 128)),
    "heads": (lambda: keras.layers.EinsumDense("abc,cde->adbe", (4, None, 128)), (2, 9, 128)),
    "recurrent": (lambda: keras.layers.GRU(128), (8, 5, 128)),
}


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_each_kind_of_layer_runs_in_int8(name, is_open):
    keras.utils.set_random_seed(0)
    make, shape = LAYERS[name]
    layer, x = make(), real_numbers(shape)
    expected = layer(x)
    declared = (*[None] * (len(shape) - 1), shape[-1]) if is_open else shape
    optimized = Optimized(layer, [tf.TensorSpec(declared)], precision="int8")
    assert 1e-4 < error(optimized(x), expected) < 0.02
    assert set(optimized.report.narrowed.values()) == {"int8"} and optimized.fallbacks == 0


def test_one_pixel_narrows_only_the_weight():
    weight, x = tf.Variable(real_numbers((3, 3, 131, 256), seed=1)), real_numbers((1, 2, 2, 131))
    optimized = Optimized(lambda x: tf.nn.conv2d(x, weight, 1, "SAME"), precision="int8")
    assert 1e-4 < error(optimized(x), tf.nn.conv2d(x, weight, 1, "SAME")) < 0.015
    assert list(optimized.report.narrowed.values()) == ["int8 weights"]


@pytest.mark.parametrize(("precision", "terms"), [("int8", 4), ("bfloat16", 2)])
def test_a_sum_of_very_few_terms_is_right(precision, terms):
    weight, x = tf.Variable(real_numbers((terms, 200_000))), real_numbers((1, terms))
    optimized = Optimized(lambda x: x @ weight, precision=precision)
    assert error(optimized(x), x @ weight) < 0.005


def pooled():
    fn, weight, x, shape = convolution()
    return (lambda x: tf.nn.max_pool2d(fn(x), 2, 2, "SAME")), weight, x, shape


def after_winograds_form():
    """The first convolution stays in float32, as it goes into a logarithm."""
    fn, weight, _, _ = convolution()
    first, x = tf.Variable(real_numbers((3, 3, 64, 64), seed=2)), real_numbers((3, 28, 28, 64)).numpy()
    return (lambda x: fn(tf.math.log1p(abs(tf.nn.conv2d(x, first, 1, "SAME"))))), weight, x, (None, 28, 28, 64)


@pytest.mark.parametrize("layer", [dense, convolution, pooled, after_winograds_form])
def test_a_row_does_not_depend_on_the_others(layer):
    call, _, _, x = narrowed(layer, "int8")
    expected = call(x)[1]
    x[0], x[2:] = np.nan, x[2:] * 1e6
    np.testing.assert_array_equal(call(x)[1], expected)
    np.testing.assert_array_equal(call(x[1:2])[0], expected)


@pytest.mark.parametrize("precision", NARROW)
@pytest.mark.parametrize("layer", [dense, one_row, convolution])
def test_what_is_not_finite_is_passed_on(layer, precision):
    call, fn, weight, x = narrowed(layer, precision)
    values = weight.numpy()
    for special in (np.nan, np.inf, -np.inf):
        for operand in range(2):
            operands = [x.copy(), values.copy()]
            operands[operand].flat[operands[operand].size // 2 + 5] = special
            weight.assign(operands[1])
            actual, expected = np.isfinite(call(operands[0])), np.isfinite(fn(operands[0]))
            assert not (actual & ~expected).any()
            if operand:
                assert (~actual).reshape(-1, actual.shape[-1]).any(0).sum() <= 1  # Only the weight's own column.
            else:
                assert (~actual).reshape(len(x), -1).any(1).sum() == 1


@pytest.mark.parametrize("precision", NARROW)
def test_long_masked_attention_is_close_and_keeps_its_examples_apart(precision):
    keras.utils.set_random_seed(0)
    layer, x = keras.layers.MultiHeadAttention(2, 64), real_numbers((2, 1024, 128)).numpy()
    expected = layer(x, x, use_causal_mask=True)
    optimized = Optimized(lambda x: layer(x, x, use_causal_mask=True), precision=precision)
    actual = optimized(tf.constant(x))
    assert 1e-4 < error(actual, expected) < 0.025
    x[0, 700, 5] = np.nan
    first, second = optimized(tf.constant(x)).numpy()
    assert np.isnan(first[700:]).all()
    np.testing.assert_array_equal(second, actual[1])


@pytest.mark.parametrize("scale", [0, 1e-25, 1e25])
def test_any_magnitude_is_quantized(scale):
    call, fn, _, x = narrowed(dense, "int8")
    assert_same(tf.constant(call(x * scale)), fn(x * scale), 0.02)


@pytest.mark.parametrize("rows", [None, 1])
@pytest.mark.parametrize("factor", [60, 1 / 60])
def test_outlying_channels_spare_the_rest(rows, factor):
    """One channel is large in one factor and small in the other, so the rest still make the result."""
    call, fn, weight, x = narrowed(lambda: dense(rows, 1024, 640), "int8")
    values = weight.numpy()
    x[:, 300] *= factor
    values[300] /= factor
    values[:, 7] *= 1000
    weight.assign(values)
    actual, expected = (np.delete(y, 7, 1) for y in (call(x), fn(x)))

    def rounded(values, axis):
        step = np.abs(values).max(axis, keepdims=True) / 127
        return np.round(values / step) * step

    with_one_scale = np.delete(np.maximum(rounded(x, 1) @ rounded(values, 0), 0), 7, 1)
    assert error(actual, expected) < 0.4 * error(with_one_scale, expected)


def test_the_default_changes_no_code():
    model = small_model()
    reports = [
        ipu.explain(model, **options)
        for options in ({}, {"precision": "float32"}, {"precision": "int8", "keep_float32": ["*"]})
    ]
    assert len({report.kernels[0].source for report in reports}) == 1
    assert [report.narrowed for report in reports] == [{}] * 3
    assert ["Nothing runs in" in str(report) for report in reports] == [False, False, True]


def test_products_that_would_not_gain_stay_in_float32():
    small, thin = tf.Variable(tf.ones((8, 256))), tf.Variable(tf.ones((256, 10)))
    report = ipu.explain(
        lambda x: tf.matmul(y := x @ small, y, transpose_a=True) @ thin, tf.ones((64, 8)), precision="int8"
    )
    assert report.kernels and report.narrowed == {}


@pytest.mark.parametrize("columns", [(70,), (None,), (3,)])
def test_a_weight_may_be_the_left_factor(columns):
    weight, x = tf.Variable(real_numbers((640, 512), seed=1)), real_numbers((512, columns[0] or 9))
    optimized = Optimized(lambda x: weight @ x, [tf.TensorSpec((512, *columns))], precision="int8")
    assert 1e-4 < error(optimized(x), weight @ x) < 0.015


@pytest.mark.parametrize("precision", NARROW)
def test_what_goes_into_a_logarithm_stays_in_float32(precision):
    """The quiet bands of a spectrogram would drown in the error of the loud ones."""
    bands = tf.signal.linear_to_mel_weight_matrix(128, 129, 16000, 80, 7600).numpy()
    fourier, head = keras.layers.STFTSpectrogram("psd", 256, 32), keras.layers.Dense(256, name="head")

    def fn(x):
        return tf.math.log(tf.nn.softmax(head(tf.math.log(fourier(x) @ bands + 1e-9)) / 100))

    tone = tf.sin(tf.range(4000.0) / 8)[None, :, None] + 1e-3 * real_numbers((2, 4000, 1))
    fn(tone)
    assert [node.split("/")[0] for node in ipu.explain(fn, tone, precision=precision).narrowed] == ["head"]


def test_products_that_share_a_weight_share_its_narrow_copy():
    layer, _, x, _ = dense(columns=256)

    def kept(count):
        return ipu.explain(
            lambda x: functools.reduce(lambda y, _: layer(y), range(count), x), x, precision="int8"
        ).packed_bytes

    assert 0 < kept(1) == kept(8) < 0.3 * 4 * 256 * 256


def test_without_vnni_winograds_form_stays(monkeypatch):
    monkeypatch.setenv("TF_IPU_OPS_CPU", "haswell")
    layers = [keras.layers.Conv2D(128, 3, strides, "same", name=f"by{strides}") for strides in (1, 2)]
    report = ipu.explain(keras.Sequential([keras.Input((28, 28, 128)), *layers]), precision="int8")
    assert layers_in(report) == ["by2"]


def test_scores_for_a_vocabulary_keep_sixteen_bits():
    fn, _, x, _ = dense(1, 64, 20_000)
    assert list(ipu.explain(fn, x, precision="int8").narrowed.values()) == ["bfloat16 weights"]
    assert "int8" not in ipu.explain(fn, tf.ones((70, 64)), precision="int8").narrowed.values()


@pytest.mark.parametrize(
    ("kept", "expected"),
    [([], ["first", "first_b", "last"]), (["first"], ["first_b", "last"]), ("first*", ["last"])],
)
def test_the_report_names_the_layers_that_are_not_excluded(kept, expected):
    report = ipu.explain(small_model(), precision="int8", keep_float32=kept)
    assert layers_in(report) == expected
    assert re.search(rf"int8 +{len(expected)} +{', '.join(expected)}\n", str(report))


def test_the_report_names_an_exclusion_that_matches_nothing():
    report = ipu.explain(small_model(), precision="int8", keep_float32=["first", "lsat"])
    assert "no layer here matches: lsat\n" in str(report)


@pytest.mark.parametrize(
    ("scopes", "kept", "expected"),
    [
        (["dense", "dense_1", "dense_2"], "dense", ["dense_1", "dense_2"]),
        (["dense_1", "dense_1_2", "dense_2_1"], "dense", ["dense_1_2", "dense_2_1"]),
        (["dense_1", "dense_1_2", "dense_2_1"], "dense_2", ["dense_1", "dense_1_2"]),
    ],
)
def test_a_layer_is_found_if_keras_numbers_its_scope(scopes, kept, expected):
    layer, _, x, _ = dense(columns=256)

    def fn(x):
        for scope in scopes:
            with tf.name_scope(scope):
                x = layer(x)
        return x

    assert [node.split("/")[0] for node in ipu.explain(fn, x, precision="int8", keep_float32=kept).narrowed] == expected


def test_every_way_of_turning_the_pass_on_takes_it():
    x = real_numbers((64, 256))
    expected = ipu.optimize(small_model(), precision="int8")(x)
    assert 1e-3 < error(expected, small_model()(x)) < 0.03
    with ipu.enabled(precision="int8"):
        assert bits(tf.function(small_model())(x)) == bits(expected)
    with ipu.IPUStrategy(precision="int8").scope():
        model = small_model()
    np.testing.assert_array_equal(model.predict(x, batch_size=64, verbose=0), expected)


@pytest.mark.parametrize("has_strategy", [True, False])
def test_an_export_stays_in_float32(has_strategy, tmp_path):
    x = real_numbers((64, 256))
    if has_strategy:
        with ipu.IPUStrategy(precision="int8").scope():
            model = small_model()
        model.export(str(tmp_path), verbose=False)
    else:
        model = tf.Module()
        model.weights = (inner := small_model()).weights
        model.serve = ipu.optimize(lambda x: inner(x), input_signature=[tf.TensorSpec(x.shape)], precision="int8")
        tf.saved_model.save(model, str(tmp_path), model.serve)
    export, expected = tf.saved_model.load(str(tmp_path)), small_model()(x)
    for call in (export.serve, export.signatures["serving_default"], tf.function(lambda x: export.serve(x))):
        assert_same(call(x), expected, 1e-5)
    assert error(model.predict(x, batch_size=64, verbose=0) if has_strategy else model.serve(x), expected) > 1e-3


def test_int8_leaves_alone_whatever_trains():
    fn, weight, x, _ = dense()
    x = tf.constant(x)

    def gradient(forward):
        with tf.GradientTape() as tape:
            y = forward(x)
        return y, tape.gradient(y, weight)

    inside = Optimized(lambda: gradient(fn), precision="int8")
    assert_same(inside(), gradient(fn), 1e-5)
    assert_same(gradient(ipu.optimize(fn, precision="int8")), gradient(fn), 1e-5)
    assert ipu.explain(lambda x: tf.gradients(fn(x), x, name="slope"), x, precision="int8").narrowed == {}
    frozen = small_model()
    frozen.layers[0].trainable = False
    frozen.compile("sgd", "mse")
    assert ipu.explain(frozen, x, x, precision="int8").narrowed == {}


@needs_bfloat16
def test_bfloat16_rounds_the_factors_of_gradients_too():
    x, weight, dy = (real_numbers((128, 128), seed=seed) for seed in range(3))

    def step(x, weight, dy):
        with tf.GradientTape() as tape:
            tape.watch([x, weight])
            y = x @ weight
        return [y, *tape.gradient(y, [x, weight], dy)]

    optimized = Optimized(step, precision="bfloat16")
    rounded = (tf.cast(tf.cast(t, "bfloat16"), "float32") for t in (x, weight, dy))
    assert_same(optimized(x, weight, dy), step(*rounded), 1e-5)
    assert len(optimized.report.narrowed) == 3


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"precision": "int4"}, ValueError, "knows the precisions 'float32', 'bfloat16', 'int8'. Received: 'int4'"),
        ({"precision": tf.int8}, ValueError, "knows the precisions"),
        ({"precision": "int8", "fuse": False}, ValueError, "needs fuse=True"),
        ({"keep_float32": [3]}, TypeError, "list of layers' names"),
    ],
)
def test_bad_options_are_refused(options, kind, message):
    with pytest.raises(kind, match=message):
        ipu.optimize(tf.tanh, **options)


def test_the_command_line_gives_the_speed_and_the_difference(tmp_path, capsys):
    model, x = small_model(), real_numbers((40, 256))
    saved, inputs, record = (str(tmp_path / name) for name in ("model.keras", "x.npz", "report.json"))
    model.save(saved)
    np.savez(inputs, x.numpy().astype(float))
    flags = ["--precision=int8", "--keep_float32=last", "--time", "--seconds=0", "--inputs", inputs, "--json", record]
    assert main(["explain", saved, *flags]) == 0
    output = capsys.readouterr().out
    assert re.search(r"^int8 +[\d.]+ ms.*int8 runs at [\d.]+x the pass's float32. On your inputs", output, re.M | re.S)
    narrow = ipu.optimize(model, precision="int8", keep_float32=["last"])(x)
    assert float(re.findall(r"at most ([\d.]+),", output)[0]) == pytest.approx(np.abs(narrow - model(x)).max(), 0.01)
    assert [entry["layer"] for entry in json.loads((tmp_path / "report.json").read_text())["narrowed"]] == [
        "first",
        "first_b",
    ]


def test_stored_inputs_go_by_name_and_must_fit(tmp_path):
    inputs = {"b": keras.Input((2,), name="b"), "a": keras.Input((3,), dtype="int32", name="a")}
    call, path = as_call(keras.Model(inputs, inputs["b"] * 2)), str(tmp_path / "x.npz")
    good = {"b": np.ones((1, 2)), "a": np.ones((1, 3), int)}
    np.savez(path, **good)
    assert_same(race.stored_inputs(call, path), {"a": tf.ones((1, 3), "int32"), "b": tf.ones((1, 2))})
    for change, message in (
        ({"c": 1}, "needs the arrays"),
        ({"b": np.ones(2)}, "shape"),
        ({"a": np.ones((1, 3))}, "int32"),
    ):
        np.savez(path, **{**good, **change})
        with pytest.raises(ValueError, match=message):
            race.stored_inputs(call, path)
    with pytest.raises(ValueError, match=r"no \.npz file"):
        race.stored_inputs(call, str(tmp_path / "none.npz"))
