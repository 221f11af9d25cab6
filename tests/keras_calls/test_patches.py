"""When Keras is changed, and when it is left alone."""

from __future__ import annotations

import gc
import importlib.util
import subprocess
import sys

import pytest
import tensorflow as tf

import tf_ipu_ops as ipu
from tests.keras_calls.harness import X, Y, counting_pipelines, needs_known_tensorflow
from tf_ipu_ops import compat, doctor
from tf_ipu_ops.compat import keras
from tf_ipu_ops.keras_calls import keras2, keras3, patches

pytestmark = needs_known_tensorflow
KIND = keras3 if compat.KERAS_3 else keras2


@pytest.fixture(autouse=True)
def no_strategy_of_another_test(monkeypatch):
    monkeypatch.setattr(patches, "_strategies", type(patches._strategies)())
    ipu.disable()
    yield
    monkeypatch.undo()
    ipu.disable()


def owners():
    return KIND.owners(sys.modules[KIND.TRAINER])


def attributes():
    found = {(name, key): value for name, owner in owners().items() for key, value in vars(owner).items()}
    return {place: value for place, value in found.items() if place[1] != "__slotnames__"}  # `copy` caches it.


def small_model():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", metrics=["mae"])
    return model


def builds_a_pipeline(model):
    with counting_pipelines() as pipelines:
        model.predict(X, verbose=0)
    return bool(pipelines)


def test_disable_puts_everything_back():
    model = small_model()
    assert builds_a_pipeline(model)
    before, function = attributes(), model.predict_function
    ipu.enable()
    ipu.enable()
    assert attributes() != before
    assert not builds_a_pipeline(model)
    ipu.disable()
    assert attributes() == before
    assert model.predict_function is function
    assert builds_a_pipeline(model)


def test_disable_keeps_another_library_s_later_change():
    trainer = sys.modules[KIND.TRAINER]
    stock = trainer.potentially_ragged_concat
    try:
        with ipu.enabled():
            trainer.potentially_ragged_concat = print
        assert trainer.potentially_ragged_concat is print
    finally:
        trainer.potentially_ragged_concat = stock


def test_the_option_leaves_keras_alone():
    model, before = small_model(), attributes()
    with ipu.enabled():
        with ipu.enabled(keras=False):
            assert attributes() == before
        assert not builds_a_pipeline(model)
    with pytest.raises(TypeError, match="True or False for `keras`"):
        ipu.enable(keras="no")
    assert attributes() == before


def test_a_strategy_speeds_up_only_its_own_models_and_only_while_it_lives():
    other, before = small_model(), attributes()
    strategy = ipu.IPUStrategy()
    assert builds_a_pipeline(other)
    assert attributes() != before
    del strategy
    gc.collect()
    ipu.disable()
    assert attributes() == before


def test_another_strategy_gets_keras_s_own_path():
    with tf.distribute.OneDeviceStrategy("CPU:0").scope():
        model = small_model()
    with ipu.enabled():
        assert builds_a_pipeline(model)
        assert model.predict_function is vars(model)["predict_function"]


def test_later_steps_match_no_arguments_and_metrics_are_read_and_reset_directly(monkeypatch):
    model = small_model()

    def calls():
        model.fit(X, Y, 8, verbose=0, validation_data=(X, Y))
        model.predict(X, 8, verbose=0)
        model.train_on_batch(X, Y), model.test_on_batch(X, Y), model.predict_on_batch(X)

    with ipu.enabled(fuse=False):
        calls(), calls()
        monkeypatch.setattr(compat.Function, "_call", None)
        calls()
        if compat.KERAS_3:
            monkeypatch.setattr(compat.resource_variable_ops.BaseResourceVariable, "_read_variable_op", None)
        assert all(model.get_metrics_result().values())
        monkeypatch.setattr(compat.resource_variable_ops.BaseResourceVariable, "assign", None)
        model.reset_metrics()
        assert not any(model.get_metrics_result().values())


@pytest.mark.parametrize("place", KIND.FINGERPRINTS)
def test_a_place_that_is_not_as_expected_leaves_all_alone_and_doctor_says_so(place, monkeypatch):
    assert "sped up" in doctor._keras()
    owner, name = place.split(".")
    monkeypatch.setattr(owners()[owner], name, lambda *args: None, raising=False)
    before = attributes()
    with ipu.enabled():
        assert attributes() == before
    assert f"left alone, as {place} is not as expected" in doctor._keras()


def test_tensorboard_still_gets_the_graph(tmp_path):
    pytest.importorskip("tensorboard")
    with ipu.enabled(fuse=False):
        small_model().fit(X, Y, verbose=0, callbacks=[keras.callbacks.TensorBoard(tmp_path, write_graph=True)])
    assert list(tmp_path.glob("train/events*"))


SCRIPT = """
import {package} as keras
import numpy as np
import tensorflow as tf

made, stock = [], tf.data.Dataset.__init__
tf.data.Dataset.__init__ = lambda self, *args: made.append(self) or stock(self, *args)
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
model.predict(np.ones((2, 3)), verbose=0)
print("pipeline" if made else "no pipeline")
"""


@pytest.mark.parametrize(
    ("package", "flags", "expected"),
    [("keras", [], "no pipeline"), ("tf_keras", [], "no pipeline"), ("keras", ["--nokeras"], "pipeline")],
)
def test_run_reaches_the_keras_that_the_script_imports(package, flags, expected, tmp_path):
    if not importlib.util.find_spec(package):
        pytest.skip(f"Needs {package}.")
    script = tmp_path / "script.py"
    script.write_text(SCRIPT.format(package=package))
    assert output(["-m", "tf_ipu_ops", "run", *flags, str(script)]) == expected


@pytest.mark.skipif(not compat.KERAS_3, reason="Only Keras 3 has back ends.")
def test_another_back_end_is_left_alone(monkeypatch):
    monkeypatch.setattr(sys.modules["keras.src.backend.config"], "_BACKEND", "jax")
    before = attributes()
    with ipu.enabled():
        assert attributes() == before
    assert "keras are left alone, as its back end is jax" in doctor._keras()


def output(arguments):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()
