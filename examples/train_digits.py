"""Trains a classifier of scikit-learn's digits on five of the package's ops, and times it beside stock Keras."""

from __future__ import annotations

import statistics
import time

import numpy as np
import tensorflow as tf
from absl import app, flags
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import tf_ipu_ops as ipu
from tf_ipu_ops import addons

keras = tf.keras

EPOCHS = flags.DEFINE_integer("epochs", 40, "Passes over the training set.", lower_bound=1)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 128, "Images a step.", lower_bound=1, upper_bound=1347)
WIDTH = flags.DEFINE_integer("width", 128, "Units in each hidden layer.", lower_bound=1)
SEED = flags.DEFINE_integer("seed", 0, "Seeds the weights and the order of the images.")
PRECISION = flags.DEFINE_enum("precision", "float32", ["float32", "bfloat16"], "Of large products, on the host.")
REQUIRE_IPU = flags.DEFINE_bool("require_ipu", False, "Fail without Graphcore's TensorFlow, instead of using the host.")


def our_activations() -> list[list[keras.layers.Layer]]:
    bump = [ipu.layers.Pow(exponent=2.0), keras.layers.Rescaling(1.0, offset=1.0), ipu.layers.Reciprocal()]
    return [[ipu.layers.Relu()], [ipu.layers.Tanh(), *bump], [ipu.layers.Softsign()]]


def stock_activations() -> list[list[keras.layers.Layer]]:
    bump = keras.layers.Activation(lambda x: tf.math.reciprocal(tf.pow(x, 2.0) + 1.0))
    return [[keras.layers.ReLU()], [keras.layers.Activation("tanh"), bump], [keras.layers.Activation("softsign")]]


def make_model(activations: list[list[keras.layers.Layer]], steps: int, graphcore=None) -> keras.Model:
    """`graphcore` is `ipu_tensorflow_addons.keras`, whose layers and optimizer are used if it is given."""
    dense = (graphcore or keras).layers.Dense
    adam = graphcore.optimizers.AdamIpuOptimizer if graphcore else keras.optimizers.Adam
    layers = [keras.Input((64,))]
    for i, activation in enumerate(activations):
        layers += [dense(WIDTH.value, kernel_initializer=keras.initializers.HeNormal(SEED.value + i)), *activation]
    model = keras.Sequential([*layers, dense(10, kernel_initializer="zeros")])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(adam(3e-3), loss, steps_per_execution=steps)
    return model


class StepTimer(keras.callbacks.Callback):
    """Milliseconds a step. Each of Keras's "batches" here is one execution of `steps` steps."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps, self.samples = steps, []

    def on_train_batch_begin(self, batch, logs=None) -> None:
        self.start = time.perf_counter()

    def on_train_batch_end(self, batch, logs=None) -> None:
        self.samples.append((time.perf_counter() - self.start) * 1e3 / self.steps)


def accuracy(model: keras.Model, images: np.ndarray, labels: np.ndarray) -> float:
    return float(np.mean(np.argmax(model(images), axis=1) == labels))


def main(argv: list[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments: {argv[1:]}")
    images, labels = load_digits(return_X_y=True)
    images, labels = images.astype("float32") / 16, labels.astype("int32")
    x, test_x, y, test_y = train_test_split(images, labels, test_size=0.25, random_state=0, stratify=labels)
    steps = len(x) // BATCH_SIZE.value

    strategy = ipu.IPUStrategy(require_ipu=REQUIRE_IPU.value, precision=PRECISION.value)
    with strategy.scope():
        ours = make_model(our_activations(), steps, addons.load())
    models = {"tf_ipu_ops": ours, "stock Keras": make_model(stock_activations(), steps)}
    timers = {name: StepTimer(steps) for name in models}

    # The models take turns on the same batches, so that a busy machine slows both alike.
    random = np.random.default_rng(SEED.value)
    progress = trange(EPOCHS.value, unit="epoch")
    for _ in progress:
        order = random.permutation(len(x))
        batches = tf.data.Dataset.from_tensor_slices((x[order], y[order])).batch(BATCH_SIZE.value, drop_remainder=True)
        losses = {
            name: model.fit(batches, shuffle=False, verbose=0, callbacks=[timers[name]]).history["loss"][0]
            for name, model in models.items()
        }
        progress.set_postfix(loss=f"{losses['tf_ipu_ops']:.4f}")

    reports = [report for report in ipu.reports() if report.kernels]
    print(max(reports, key=lambda report: len(report.kernels)) if reports else "No kernels were generated.")
    print(f"\n{'':12}  test accuracy  ms a step")
    for name, model in models.items():
        print(f"{name:12}  {accuracy(model, test_x, test_y):13.1%}  {statistics.median(timers[name].samples):9.3f}")


if __name__ == "__main__":
    app.run(main)
