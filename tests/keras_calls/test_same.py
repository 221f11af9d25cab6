"""Each scenario goes exactly as it does with Keras left alone."""

from __future__ import annotations

import collections
import gc
import itertools
import subprocess
import sys
import threading
import time
import weakref

import numpy as np
import pytest
import tensorflow as tf

import tf_ipu_ops as ipu
from tests.keras_calls.harness import ROWS, W, Witness, X, Y, counting_pipelines, needs_known_tensorflow
from tf_ipu_ops import compat
from tf_ipu_ops.compat import keras
from tf_ipu_ops.keras_calls.batches import Batches

pytestmark = needs_known_tensorflow
SCENARIOS, WITH_PIPELINE = {}, set()
Named = collections.namedtuple("Named", "right left")


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def scenario_with_pipeline(function):
    WITH_PIPELINE.add(function.__name__)
    return scenario(function)


def all_three(witness, model, x, y=Y, **options):
    witness.call(model.fit, x, y, epochs=2, **options)
    witness.call(model.evaluate, x, y, **options)
    witness.call(model.predict, x, **options)


@scenario
def shuffled_with_validation_and_a_ragged_last_batch(witness):
    model = witness.model()
    witness.call(model.fit, X, Y, 8, 3, validation_data=(X[:9], Y[:9], W[:9]), validation_batch_size=4)
    witness.call(model.fit, X, Y, 8, 4, initial_epoch=2, validation_split=0.25, validation_freq=2)
    witness.call(model.evaluate, X, Y, return_dict=True)
    witness.call(model.predict, X, batch_size=8)
    witness.call(model.predict, X[:1])


@scenario
def whole_batches_of_several_sizes(witness):
    model = witness.model()
    for size in (11, 2, ROWS):
        all_three(witness, model, X, batch_size=size)


@scenario
def weights(witness):
    model = witness.model(weighted_metrics=["mse"])
    witness.call(model.fit, X, Y, 8, sample_weight=W, shuffle=False)
    witness.call(model.fit, X, Y, 8, 2, class_weight={0: 1.0, 1: 3.0})
    witness.call(model.evaluate, X, Y, sample_weight=W)


@scenario
def steps_that_do_not_match_the_data(witness):
    model = witness.model()
    witness.call(model.fit, X, Y, 4, 5, steps_per_epoch=4, validation_data=(X, Y), validation_steps=1)
    witness.call(model.fit, X, Y, 8, 2, steps_per_epoch=5)
    witness.call(model.fit, X, Y, steps_per_epoch=3)
    witness.call(model.evaluate, X, Y, batch_size=8, steps=4)
    witness.call(model.predict, X, batch_size=8, steps=2)


@scenario
def several_steps_per_execution(witness):
    model = witness.model(steps_per_execution=3)
    all_three(witness, model, X, batch_size=4)
    witness.call(model.fit, X, Y, 4, 3, steps_per_epoch=3)


@scenario
def a_short_last_execution(witness):
    if compat.KERAS_3 and not hasattr(keras.Model, "_make_function"):
        pytest.skip("Up to 3.6 Keras runs out of data here, and which steps have finished by then is a race.")
    model = witness.model(steps_per_execution=4)
    all_three(witness, model, X, batch_size=4)
    witness.call(model.fit, X, Y, 4, 3, steps_per_epoch=5)


@scenario
def stopping_early(witness):
    model = witness.model(optimizer=keras.optimizers.SGD(0.0))
    witness.call(model.fit, X, Y, 8, 9, shuffle=False, callbacks=[keras.callbacks.EarlyStopping("loss", patience=1)])
    stop = keras.callbacks.LambdaCallback(on_batch_end=lambda batch, logs: setattr(model, "stop_training", batch == 1))
    witness.call(model.fit, X, Y, 4, 2, callbacks=[stop])


@scenario
def data_that_a_callback_changes(witness):
    x = X.copy()
    change = keras.callbacks.LambdaCallback(on_batch_end=lambda batch, logs: x.fill(0))
    witness.call(witness.model().fit, x, Y, 8, 2, shuffle=False, callbacks=[change])


@scenario
def tensors_and_other_dtypes(witness):
    model = witness.model(lambda x: tf.cast(x, "float32"))
    all_three(witness, model, tf.constant(X), tf.constant(Y, "float64"), batch_size=8)
    witness.call(model.fit, np.asfortranarray(X, "float64")[::-1], Y.astype("int8"), 8)
    witness.call(model.predict, X > 0, batch_size=8)


@scenario
def structures(witness):
    model = witness.model(lambda x: tf.concat(tf.nest.flatten(x), 1))
    all_three(witness, model, {"z": X[:, :1], "a": X[:, 1:]}, batch_size=8)
    for x in ([X[:, :1], X[:, 1:]], Named(X[:, :1], X[:, 1:])):
        witness.call(witness.model(lambda x: tf.concat(tf.nest.flatten(x), 1)).fit, x, Y, 8)


@scenario
def pandas_and_text(witness):
    pandas = pytest.importorskip("pandas")
    all_three(witness, witness.model(), pandas.DataFrame(X.astype("float64")), pandas.Series(Y[:, 0]), batch_size=8)
    words = np.array([["a" * row, "b", "cc"] for row in range(ROWS)], object)
    model = witness.model(lambda x: tf.cast(tf.strings.length(x), "float32") / ROWS)
    all_three(witness, model, tf.constant(words), batch_size=8)


@scenario
def running_eagerly(witness):
    all_three(witness, witness.model(run_eagerly=True), X, batch_size=8)


@scenario
def single_batches(witness):
    model = witness.model(
        metrics=["mae", keras.metrics.RootMeanSquaredError(name="rmse"), keras.metrics.Hinge(name="hinge")]
    )
    for rows in (8, 8, 5, 3):
        witness.call(model.train_on_batch, X[:rows], Y[:rows])
        witness.call(model.test_on_batch, *(tf.constant(each[:rows]) for each in (X, Y, W)), return_dict=True)
        witness.call(model.predict_on_batch, X[:rows])
    witness.call(model.train_on_batch, X, Y, class_weight={0: 1.0, 1: 3.0})
    if compat.KERAS_3 and not hasattr(keras.Model, "_make_function"):
        witness.traces.clear()  # Up to 3.6 Keras traces again in every call.


@scenario
def outputs_that_differ_in_shape(witness):
    model = witness.model()
    model.predict_step = lambda data: {"ragged": tf.transpose(tf.nest.flatten(data)[0]), "scalar": tf.constant(1.0)}
    witness.call(model.predict, X, batch_size=11)
    witness.call(model.predict, X, batch_size=8)


@scenario
def xla(witness):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile("sgd", "mse", jit_compile=True)
    all_three(witness, model, X, batch_size=11)


@scenario
def random_numbers_in_the_step(witness):
    model = witness.model(lambda x: x + tf.random.normal(tf.shape(x)))
    all_three(witness, model, X, batch_size=8)


@scenario_with_pipeline
def shuffling_within_batches(witness):
    witness.call(witness.model().fit, X, Y, 8, 2, shuffle="batch")


@scenario_with_pipeline
def a_train_function_of_the_user_s(witness):
    model = witness.model()
    model.fit(X, Y, verbose=0)
    model.train_function = tf.function(lambda iterator: model.train_step(iterator.get_next()))
    witness.call(model.fit, X, Y, 8, 3)


@scenario_with_pipeline
def datasets(witness):
    model = witness.model()
    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(ROWS, seed=1).batch(8)
    unsized = dataset.filter(lambda x, y: True)
    witness.call(model.fit, dataset, epochs=3, validation_data=unsized, class_weight={0: 1.0, 1: 3.0})
    witness.call(model.fit, unsized, epochs=2)
    witness.call(model.fit, dataset.repeat(), epochs=2, steps_per_epoch=2)
    witness.call(model.predict, unsized)
    witness.call(witness.model(steps_per_execution=3).fit, dataset, epochs=2)


@scenario_with_pipeline
def generators_and_sequences(witness):
    class Sequence(keras.utils.Sequence):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return X[8 * index : 8 * index + 8], Y[8 * index : 8 * index + 8]

        def on_epoch_end(self):
            witness.note("end of the sequence's epoch")

    model, sequence = witness.model(), Sequence()
    witness.call(model.fit, sequence, epochs=2, validation_data=Sequence(), shuffle=False)
    witness.call(model.predict, sequence)
    if compat.KERAS_3:
        witness.call(model.predict, Sequence(workers=2))
    witness.call(model.fit, (sequence[index % 3] for index in itertools.count()), epochs=2, steps_per_epoch=4)
    witness.call(model.evaluate, (sequence[index] for index in range(3)))
    witness.call(model.fit, sequence, epochs=2, shuffle=True)
    witness.call(witness.model(steps_per_execution=3).fit, sequence, epochs=2, shuffle=False)
    witness.fail(model.evaluate, (sequence[index] if index < 2 else 1 / 0 for index in range(3)))
    witness.fail(model.evaluate, (sequence[index] if index < 2 else (X[:, :2], Y) for index in range(3)))
    witness.fail(model.evaluate, (sequence[index] if index < 2 else (X,) for index in range(3)))


@scenario_with_pipeline
def ragged_and_sparse_inputs(witness):
    witness.call(witness.model(lambda x: x.to_tensor(shape=(None, 3))).fit, tf.RaggedTensor.from_tensor(X), Y, 8)
    witness.call(witness.model(tf.sparse.to_dense).fit, tf.sparse.from_dense(X), Y, 8)


@scenario_with_pipeline
def bad_data(witness):
    model = witness.model()
    witness.fail(model.fit, X, Y[:5])
    witness.fail(model.fit, X, Y, sample_weight=W[:5])
    witness.fail(model.fit, X, Y, batch_size=-2)
    witness.fail(model.fit, X, Y, batch_size=2.5)
    witness.fail(model.fit, np.array([[object()] * 3] * ROWS), Y)
    witness.fail(model.evaluate, "data", Y)
    witness.fail(model.predict, X[:0])
    witness.fail(model.predict, X[:, :2])
    witness.fail(model.train_on_batch, X[:, :2], Y)
    model = witness.model(loss="sparse_categorical_crossentropy")
    witness.fail(model.fit, X, (np.arange(ROWS) == 20) * 7, 8, shuffle=False)


def witnessed(name, **options):
    keras.utils.set_random_seed(7)
    witness = Witness()
    try:
        # Without fusion the arithmetic is the same on both sides, so that nothing needs a tolerance.
        with ipu.enabled(fuse=False, **options), counting_pipelines() as pipelines:
            SCENARIOS[name](witness)
    finally:
        tf.random.set_seed(None)
    return witness, pipelines


@pytest.mark.parametrize("name", SCENARIOS)
def test_nothing_changes(name):
    (ours, our_pipelines), (stock, stock_pipelines) = witnessed(name), witnessed(name, keras=False)
    assert stock.events
    assert ours.batches == stock.batches
    assert ours.traces == stock.traces
    assert ours.events == stock.events
    if name not in WITH_PIPELINE:
        assert not our_pipelines
        assert stock_pipelines or name == "single_batches"


def test_an_unseeded_shuffle_has_every_row_once():
    tf.random.set_seed(None)
    witness = Witness()
    with ipu.enabled(fuse=False):
        witness.call(witness.model().fit, X, Y, 8)
    rows = [row for _, (_, _, x), _ in witness.batches for row in x]
    assert rows != X.tolist()
    assert sorted(rows) == sorted(X.tolist())


@pytest.mark.skipif(not compat.KERAS_3, reason="tf_keras keeps its pipeline for generators.")
def test_a_slow_generator_is_loaded_beside_the_steps_and_can_be_used_again():
    threads = set()

    def batches():
        while True:
            threads.add(threading.current_thread().name)
            time.sleep(0.01)
            yield X, Y

    model, generator = Witness().model(), batches()
    with ipu.enabled(fuse=False):
        for _ in range(3):
            model.fit(generator, steps_per_epoch=4, shuffle=False, verbose=0)
    assert int(model.optimizer.iterations.numpy()) == 12
    assert next(generator)[0] is X
    assert threads == {threading.current_thread().name, "tf_ipu_ops batches"}


LATE_TRAINING = """
import itertools, threading
import keras, numpy as np, tf_ipu_ops as ipu

def train():
    threading.main_thread().join()
    model.fit((batch for _ in itertools.count()), steps_per_epoch=9, shuffle=False, verbose=0)
    print(int(model.optimizer.iterations.numpy()))

ipu.enable(fuse=False)
model, batch = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]), (np.ones((2, 1)),) * 2
model.compile("sgd", "mse")
threading.Thread(target=train).start()
"""


@pytest.mark.skipif(not compat.KERAS_3, reason="tf_keras keeps its pipeline for generators.")
def test_a_thread_trains_on_a_generator_after_the_main_one_has_ended():
    result = subprocess.run([sys.executable, "-c", LATE_TRAINING], capture_output=True, text=True, check=True)
    assert result.stdout == "9\n", result.stderr


def test_the_copy_of_the_data_is_freed_when_the_call_returns(monkeypatch):
    model, copies, stock = Witness().model(), [], Batches.__init__

    def note(self, data, *args):
        copies.extend(map(weakref.ref, tf.nest.flatten(data)))
        stock(self, data, *args)

    with ipu.enabled(fuse=False):
        for is_noted in (False, True):  # Tracing makes cycles.
            monkeypatch.setattr(Batches, "__init__", note if is_noted else stock)
            gc.disable()
            try:
                model.fit(X, Y, 8, verbose=0)
                model.predict(X, 8, verbose=0)
                assert [copy() for copy in copies] == [None] * 3 * is_noted
            finally:
                gc.enable()


def test_disabling_in_the_middle_of_an_epoch_loses_no_batch():
    witnesses = Witness(), Witness()
    for witness, option in zip(witnesses, (True, False)):
        off = keras.callbacks.LambdaCallback(on_batch_end=lambda batch, logs: ipu.disable())
        with ipu.enabled(fuse=False, keras=option):
            witness.call(witness.model().fit, X, Y, 8, 2, shuffle=False, callbacks=[off])
    assert witnesses[0].batches == witnesses[1].batches
    assert witnesses[0].events == witnesses[1].events


def test_under_the_host_s_strategy_a_model_has_no_pipeline_outside_the_scope():
    witnesses = Witness(), Witness()
    for witness, option in zip(witnesses, (True, False)):
        with ipu.IPUStrategy(fuse=False, keras=option).scope():
            model = witness.model()
        with counting_pipelines() as pipelines:
            witness.call(model.fit, X, Y, 8, 2, shuffle=False, validation_data=(X, Y))
            witness.call(model.predict, X)
        assert bool(pipelines) != option
    assert witnesses[0].batches == witnesses[1].batches
    assert witnesses[0].events == witnesses[1].events


def test_a_model_that_has_run_is_saved_and_exported(tmp_path):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with ipu.enabled():
        model.fit(X, Y, verbose=0)
        expected = model.predict(X, verbose=0)
        model.save(tmp_path / "model.keras")
        tf.train.Checkpoint(model).save(tmp_path / "checkpoint")
        model.export(str(tmp_path / "export"))
        loaded = keras.models.load_model(tmp_path / "model.keras")
        np.testing.assert_allclose(loaded.predict(X, verbose=0), expected)
        assert model.predict_function.experimental_get_tracing_count() == 1
    export = tf.saved_model.load(str(tmp_path / "export"))
    np.testing.assert_allclose(export.serve(X), expected, atol=1e-6)
    np.testing.assert_allclose(model.predict(X, verbose=0), expected, atol=1e-6)
