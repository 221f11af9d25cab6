"""Trains a classifier of digits as a pipeline over two IPUs, with gradient accumulation and the add-ons' Adam.

Without Graphcore's TensorFlow, the same model and updates run on the host, with Keras 3's Adam.
"""

from __future__ import annotations

import numpy as np
import tensorflow as tf
from absl import app, flags
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tf_ipu_ops as ipu
from tf_ipu_ops import addons

keras = tf.keras

EPOCHS = flags.DEFINE_integer("epochs", 20, "Passes over the training set.", lower_bound=1)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 16, "Images in a stage at a time.", lower_bound=1)
ACCUMULATION = flags.DEFINE_integer("accumulation", 4, "Batches an update: a multiple of 4.", lower_bound=4)
WIDTH = flags.DEFINE_integer("width", 64, "Units in each hidden layer.", lower_bound=1)
IPUS = flags.DEFINE_integer("ipus", 2, "Each pair of IPUs runs a replica of the pipeline.", lower_bound=2)
REQUIRE_IPU = flags.DEFINE_bool("require_ipu", False, "Fail without Graphcore's TensorFlow, instead of using the host.")

flags.register_validator("accumulation", lambda count: count % 4 == 0, "Two stages need a multiple of 4.")
flags.register_validator("ipus", lambda count: count & (count - 1) == 0, "It must be a power of 2.")

LEARNING_RATE = 5e-3


def stages() -> list[list[keras.layers.Layer]]:
    """The pass makes one Poplar call of each activation and the stock scaling after it."""

    def block(activation: keras.layers.Layer, seed: int) -> list[keras.layers.Layer]:
        dense = keras.layers.Dense(WIDTH.value, kernel_initializer=keras.initializers.HeNormal(seed))
        return [dense, activation, keras.layers.Rescaling(1.5)]

    head = keras.layers.Dense(10, kernel_initializer="zeros")
    return [block(ipu.layers.Gelu(), 1), [*block(ipu.layers.Softsign(), 2), head]]


def configure_ipus() -> None:
    from tensorflow.python.ipu.config import IPUConfig

    config = IPUConfig()
    config.auto_select_ipus = IPUS.value
    config.configure_ipu_system()


def make_model(graphcore, steps: int) -> keras.Model:
    """`graphcore` holds the add-ons' layers and optimizers, or is None on the host."""
    layers = [(index, layer) for index, stage in enumerate(stages()) for layer in stage]
    model = keras.Sequential([keras.Input((64,)), *(layer for _, layer in layers)])
    if graphcore:
        model.set_pipeline_stage_assignment([index for index, _ in layers])
        model.set_pipelining_options(
            gradient_accumulation_steps_per_replica=ACCUMULATION.value, gradient_accumulation_reduction_method="mean"
        )
        adam = graphcore.optimizers.AdamIpuOptimizer(LEARNING_RATE)
    else:
        adam = keras.optimizers.Adam(LEARNING_RATE, gradient_accumulation_steps=ACCUMULATION.value)
    model.compile(adam, keras.losses.SparseCategoricalCrossentropy(from_logits=True), steps_per_execution=steps)
    return model


def main(argv: list[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments: {argv[1:]}")
    images, labels = load_digits(return_X_y=True)
    images, labels = images.astype("float32") / 16, labels.astype("int32")
    x, test_x, y, test_y = train_test_split(images, labels, test_size=0.25, random_state=0, stratify=labels)

    graphcore = addons.load()
    replicas = IPUS.value // 2 if graphcore else 1
    steps = len(x) // (BATCH_SIZE.value * ACCUMULATION.value * replicas) * ACCUMULATION.value  # For each replica.
    if not steps:
        raise app.UsageError(f"One update would take more than all {len(x)} images.")
    batches = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x), seed=0)
    batches = batches.batch(BATCH_SIZE.value, drop_remainder=True).take(steps * replicas)

    if graphcore:
        configure_ipus()
    with ipu.IPUStrategy(require_ipu=REQUIRE_IPU.value).scope():
        model = make_model(graphcore, steps)
        model.fit(batches, epochs=EPOCHS.value, shuffle=False, verbose=2)

    reports = [report for report in ipu.reports() if report.kernels]
    print(max(reports, key=lambda report: len(report.kernels)) if reports else "No kernels were generated.")
    print(f"Test accuracy: {np.mean(np.argmax(model(test_x), axis=1) == test_y):.1%}")


if __name__ == "__main__":
    app.run(main)
