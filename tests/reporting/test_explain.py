from __future__ import annotations

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.small_model import small_model
from tf_ipu_ops import grappler
from tf_ipu_ops.custom_ops.cpu import runtime
from tf_ipu_ops.reporting.explain import as_call, explain
from tf_ipu_ops.reporting.report import reports

X, Y = np.ones((64, 16), "float32"), np.zeros(64, "int32")


def fused_layers(report) -> set[str]:
    layers = report.layers()
    return {str(layers[name]) for kernel in report.kernels for name, _ in kernel.members}


def chain(x):
    return tf.tanh(x * x) + x


@pytest.mark.parametrize("argument", [X, tf.constant(X), tf.TensorSpec((None, 16))], ids=["array", "tensor", "spec"])
def test_function(argument):
    report = explain(chain, argument)
    (kernel,) = report.kernels
    assert report.title == "chain"
    assert {op for _, op in kernel.members} >= {"Mul", "Tanh", "AddV2"}
    assert "define void @stage" in kernel.source


def test_input_signature_stands_in_for_arguments():
    assert explain(tf.function(chain, input_signature=[tf.TensorSpec((None, 500))])).kernels


def test_options_apply():
    assert not explain(chain, X, fuse=False).kernels


@pytest.mark.parametrize("args", [(), (X,)], ids=["declared", "given"])
def test_model_inference(args):
    report = explain(small_model(), *args)
    assert report.title == "small"
    assert fused_layers(report) - {"", "small"} == {"hidden", "head"}


def test_training_step_changes_no_variable():
    model = small_model()
    model.compile(keras.optimizers.Adam(name="adam"), "sparse_categorical_crossentropy")
    weights = model.get_weights()
    report = explain(model, X, Y)
    assert fused_layers(report) >= {"hidden", "hidden gradient"}
    assert model.optimizer.iterations.numpy() == 0
    np.testing.assert_equal(model.get_weights(), weights)
    model.train_on_batch(X, Y)
    assert model.optimizer.iterations.numpy() == 1


def test_model_with_named_inputs_of_two_types():
    ids, dense = keras.Input((None,), dtype="int32", name="ids"), keras.Input((8,), name="dense")
    pooled = keras.layers.GlobalAveragePooling1D()(keras.layers.Embedding(10, 8)(ids))
    model = keras.Model({"ids": ids, "dense": dense}, keras.layers.Dense(8, "tanh", name="mix")(pooled * dense))
    (inputs,) = as_call(model).examples(batch=5)
    assert {name: tuple(x.shape) for name, x in inputs.items()} == {"ids": (5, 32), "dense": (5, 8)}
    assert "mix" in fused_layers(explain(model))


def test_keras_file(tmp_path):
    small_model().save(tmp_path / "small.keras")
    assert fused_layers(explain(tmp_path / "small.keras")) >= {"hidden", "head"}


def test_keras_file_with_a_layer_that_this_process_lacks(tmp_path):
    class Private(keras.layers.Dense):
        pass

    keras.Sequential([keras.Input((4,)), Private(3)]).save(tmp_path / "private.keras")
    with pytest.raises(ValueError, match=r"(?s)Could not locate class 'Private'.*model\.export"):
        explain(tmp_path / "private.keras")


def test_export(tmp_path):
    small_model().export(str(tmp_path), verbose=False)
    loaded = tf.saved_model.load(str(tmp_path))
    for args in ([str(tmp_path)], [tmp_path, X.astype("float64")], [loaded, {"features": X}]):
        assert fused_layers(explain(*args)) >= {"hidden", "head"}
    with pytest.raises(ValueError, match=r"needs the inputs \['features'\].*\['x'\]"):
        explain(loaded, {"x": X})


@pytest.mark.parametrize(
    ("make_args", "error", "message"),
    [
        (lambda folder: [3], TypeError, "Received: 3"),
        (lambda folder: [folder / "absent"], FileNotFoundError, "absent"),
        (lambda folder: [folder], ValueError, "saved_model.pb"),
        (lambda folder: [small_model(), X, Y], ValueError, "not compiled"),
        (lambda folder: [keras.Sequential([keras.layers.Dense(1)])], ValueError, "example input"),
        (lambda folder: [lambda x: x.numpy(), X], ValueError, r"cannot trace <lambda>.*numpy.*reports\(\)"),
        (lambda folder: [small_model().predict, X], ValueError, r"cannot trace predict.*reports\(\)"),
        (lambda folder: [lambda x: object(), X], ValueError, r"cannot trace <lambda>.*reports\(\)"),
        (lambda folder: [tf.function(chain).get_concrete_function(X), X[:, :3]], ValueError, r"needs the shape"),
    ],
)
def test_bad_input(tmp_path, make_args, error, message):
    with pytest.raises(error, match=message):
        explain(*make_args(tmp_path))


def test_says_why_when_the_back_end_is_off(monkeypatch):
    monkeypatch.setattr(grappler.control, "_start", lambda: False)
    monkeypatch.setattr(runtime, "unavailable_reason", lambda: "No compiler.")
    assert str(explain(chain, X)) == "chain: unchanged. No compiler."


def test_reports_cover_functions_that_a_library_hides():
    with grappler.enabled():
        small_model().predict_on_batch(X)
    assert fused_layers(reports()[-1]) >= {"hidden", "head"}


def test_a_call_that_xla_compiles_is_declined_with_that_reason():
    report = explain(tf.function(lambda x: tf.tanh(x) * x, jit_compile=True), tf.ones(8))
    assert not report.kernels
    assert ["jit_compile=True" in refusal.reason for refusal in report.declined] == [True]


def test_an_input_of_unknown_rank_cannot_be_made_up():
    with pytest.raises(ValueError, match="unknown rank"):
        as_call(chain, [tf.TensorSpec(None)]).examples()


def outline(report):
    return (
        sorted(op for kernel in report.kernels for _, op in kernel.members if op not in ("Identity", "NoOp")),
        sorted(refusal.reason.split()[-1] for refusal in report.declined),
        [node.attr["_output_shapes"] for node in report.original_graph_def.node if node.op == "_Arg"],
        pytest.approx(report.stock_share),
    )


@pytest.mark.parametrize(
    "form", ["function", "spec", "concrete", "restored", "signature", "folder", "folder and input"]
)
def test_it_describes_the_graph_that_is_served_with_its_sizes_open(form, tmp_path):
    def serve(x):
        """The rank of what is squeezed is known only if the sizes are."""
        return chain(tf.squeeze(chain(x)))

    module, spec = tf.Module(), tf.TensorSpec((None, None), name="x")
    module.serve = tf.function(serve, input_signature=[spec])
    tf.saved_model.save(module, str(tmp_path), module.serve)
    loaded = tf.saved_model.load(str(tmp_path))
    with grappler.enabled():
        loaded.signatures["serving_default"](x=tf.constant(X))
    served = outline(reports()[-1])
    args = {
        "function": [module.serve, X],
        "spec": [serve, spec],
        "concrete": [module.serve.get_concrete_function(), X],
        "restored": [loaded.serve, X],
        "signature": [loaded.signatures["serving_default"], X],
        "folder": [tmp_path],
        "folder and input": [tmp_path, X],
    }[form]
    assert outline(explain(*args)) == served
    assert outline(explain(serve, X))[0] != served[0]


def test_a_model_keeps_its_open_sizes():
    (argument, *_) = (node for node in explain(small_model()).original_graph_def.node if node.op == "_Arg")
    assert [dim.size for dim in argument.attr["_output_shapes"].list.shape[0].dim] == [-1, 16]


class Centred(tf.Module):
    """Makes its variables on its first call, one of them from the data and the other."""

    mean = None

    def __init__(self):
        self.calls = tf.Variable(0.0)

    def __call__(self, x):
        self.calls.assign_add(1.0)
        if self.mean is None:
            self.scale = tf.Variable(tf.random.uniform([], 1, 2))
            self.mean = tf.Variable(tf.reduce_mean(x * self.scale, 0) + self.calls * 0)
        return tf.tanh(x * self.scale - self.mean) * x


class TracedCentred(Centred):
    @tf.function
    def __call__(self, x):
        return super().__call__(x)


FORMS_OF_CENTRED = {
    "Python": (Centred, lambda module: module),
    "tf.function": (Centred, tf.function),
    "optimize": (Centred, grappler.optimize),
    "traced module": (TracedCentred, lambda module: module),
    "traced method": (TracedCentred, lambda module: module.__call__),
}
DATA = np.random.default_rng(0).normal(size=(64, 16)).astype("float32")


def assert_works(function, module):
    result, scaled = function(tf.constant(DATA)), DATA * module.scale.numpy()
    np.testing.assert_allclose(result, np.tanh(scaled - scaled.mean(0)) * DATA, atol=1e-5)
    assert module.calls == 1


@pytest.mark.parametrize(("kind", "wrap"), FORMS_OF_CENTRED.values(), ids=FORMS_OF_CENTRED)
def test_a_variable_made_from_the_arguments_gets_its_value(kind, wrap):
    module = kind()
    function = wrap(module)
    assert explain(function, DATA).kernels
    assert_works(function, module)


@pytest.mark.parametrize("case", ["spec", "nested"])
def test_a_variable_whose_value_cannot_be_known_is_not_made(case):
    def fn(x):
        if not made:
            made.append(tf.Variable(tf.reduce_mean(x, 0)))
        return x - made[0]

    made, function = [], tf.function(fn)
    args = [function, tf.TensorSpec(X.shape)] if case == "spec" else [lambda x: function(x * 2), X]
    with pytest.raises(ValueError, match=r"only a real call can give.*reports\(\)"):
        explain(*args)
    np.testing.assert_allclose(function(DATA), DATA - DATA.mean(0), atol=1e-6)


def test_work_of_unknown_rank_counts_as_staying_stock():
    report = explain(lambda x: chain(tf.squeeze(chain(x))), tf.TensorSpec((None, None)))
    assert 0.2 < report.stock_share < 0.8


def resnet18():
    """A quarter as wide as the original."""

    def normalized(x, filters, taps, stride):
        x = keras.layers.Conv2D(filters, taps, stride, use_bias=False)(keras.layers.ZeroPadding2D(taps // 2)(x))
        return keras.layers.BatchNormalization()(x)

    image, relu = keras.Input((None, None, 3), name="image"), keras.ops.relu
    x = keras.layers.MaxPooling2D(3, 2, "same")(relu(normalized(image, 16, 7, 2)))
    for filters in (16, 16, 32, 32, 64, 64, 128, 128):
        stride = filters // x.shape[-1]
        shortcut = x if stride == 1 else normalized(x, filters, 1, stride)
        x = relu(shortcut + normalized(relu(normalized(x, filters, 3, stride)), filters, 3, 1))
    return keras.Model(image, keras.layers.Dense(10)(keras.layers.GlobalAveragePooling2D()(x)))


def test_an_exported_resnet_with_open_sizes_is_served_as_it_is_explained(tmp_path):
    keras.utils.set_random_seed(0)
    model = resnet18()
    model.export(str(tmp_path), verbose=False)
    loaded, explained = tf.saved_model.load(str(tmp_path)), explain(tmp_path)
    for shape in ((1, 64, 64, 3), (3, 37, 50, 3), (2, 1, 1, 3)):
        image = tf.random.normal(shape)
        with grappler.enabled():
            (result,) = loaded.signatures["serving_default"](image=image).values()
        np.testing.assert_allclose(result, model(image), atol=1e-4 * np.abs(result).max())
    served = reports()[-1]
    assert (served.calls, served.fallbacks) == (3, 0)
    assert outline(explained) == outline(served)
    assert explained.stock_share < 0.01
