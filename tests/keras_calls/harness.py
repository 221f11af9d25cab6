"""Runs calls of Keras's and notes all that a user could see of them."""

from __future__ import annotations

import contextlib
import warnings

import numpy as np
import pytest
import tensorflow as tf

from tf_ipu_ops import compat
from tf_ipu_ops.compat import keras

needs_known_tensorflow = pytest.mark.skipif(not compat.HAS_FUNCTION_TYPES, reason="This Keras is left alone.")

ROWS = 22
X = np.random.default_rng(0).normal(size=(ROWS, 3)).astype("float32")
Y = (np.arange(ROWS) % 3 == 0).astype("float32")[:, None]
W = np.linspace(0.5, 2, ROWS)
_HOOKS = [f"on_{mode}_{part}" for mode in ("train", "test", "predict") for part in ("begin", "end")]
_HOOKS += [hook.replace("_begin", "_batch_begin").replace("_end", "_batch_end") for hook in _HOOKS]
_HOOKS += ["on_epoch_begin", "on_epoch_end"]


def plain(value):
    """`value` in a form that `==` compares whole: with its types, its shapes and the order of its keys."""
    if isinstance(value, dict):
        return [type(value).__name__, *((key, plain(each)) for key, each in value.items())]
    if isinstance(value, (list, tuple)):
        return [type(value).__name__, *map(plain, value)]
    if isinstance(value, tf.RaggedTensor):
        return value.to_list()
    if isinstance(value, keras.callbacks.History):
        return plain([value.history, value.epoch, value.params])
    if hasattr(value, "__array__"):
        return type(value).__name__, str(np.asarray(value).dtype), np.asarray(value).tolist()
    return value


class Witness:
    """Has the steps' batches, their traces, the callbacks, and the results, warnings and errors of calls."""

    def __init__(self):
        self.batches, self.traces, self.events = [], [], []
        self.callback = keras.callbacks.Callback()
        for hook in _HOOKS:
            setattr(self.callback, hook, lambda *args, hook=hook, **kwargs: self.note(hook, args, kwargs))

    def note(self, *values):
        self.events.append(plain(values))

    def see(self, data, values=True):
        self.traces.append(plain(tf.nest.map_structure(lambda x: x if x is None else f"{x.dtype} {x.shape}", data)))
        dense = [x for x in tf.nest.flatten(data) if isinstance(x, tf.Tensor)]
        if values:
            tf.numpy_function(lambda *values: self.batches.append(plain(values)), dense, [])

    def model(self, features=lambda x: x, **compiling):
        """A model with custom steps. `features` makes three columns of its input."""
        see = tf.autograph.experimental.do_not_convert(lambda *args: self.see(*args))

        class Model(keras.Model):
            def __init__(self):
                super().__init__(name="model")
                self.dense = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(0.1), name="dense")
                self.dense.build((None, 3))

            def call(self, x):
                return self.dense(features(x))

            def train_step(self, data):
                see(data)
                return super().train_step(data)

            def test_step(self, data):
                see(data)
                return super().test_step(data)

            def predict_step(self, data):
                see(data, False)  # The result shows them.
                return super().predict_step(data)

        model = Model()
        model.compile(**{"optimizer": "sgd", "loss": "mse", "metrics": ["mae"], "weighted_metrics": [], **compiling})
        return model

    def call(self, method, *args, **kwargs):
        if not method.__name__.endswith("on_batch"):
            kwargs = {"verbose": 0, **kwargs, "callbacks": [self.callback, *kwargs.get("callbacks", ())]}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            self.note(method(*args, **kwargs))
        self.note([str(warning.message) for warning in caught if warning.category is UserWarning])

    def fail(self, method, *args, **kwargs):
        with pytest.raises(Exception) as raised:
            self.call(method, *args, **kwargs)
        is_placed = isinstance(raised.value, tf.errors.OpError) or "in user code" in str(raised.value)
        self.note(raised.type, "" if is_placed else str(raised.value))


@contextlib.contextmanager
def counting_pipelines():
    """A list that gets each `tf.data` dataset that is made meanwhile."""
    made, stock = [], tf.data.Dataset.__init__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tf.data.Dataset, "__init__", lambda self, *args: made.append(self) or stock(self, *args))
        yield made
