"""Stand-in for Graphcore's Keras: steps run in a compiled loop between an infeed and an outfeed.

As there, training calls `optimizer.get_gradients` and never `train_step`, a pipeline is an op around an op for each
stage, and accumulated gradients are applied in a ResourceUpdate. Unlike there, only Sequential models train as
pipelines, their stages take turns, and the accumulators are variables.
"""

import functools

import keras
import tensorflow as tf
from keras.engine import data_adapter

from .functional_ops import call
from .ipu_infeed_queue import Infeed
from .ipu_outfeed_queue import IPUOutfeedQueue
from .raw_ops import raw_ops


def install():
    for mode in ("train", "test", "predict"):
        _extend(mode)
    keras.Model._accumulation = keras.Model._stages = None
    keras.Model.set_gradient_accumulation_options = keras.Model.set_pipelining_options = _set_accumulation
    keras.Sequential.set_pipeline_stage_assignment = _set_stages


def _set_accumulation(model, gradient_accumulation_steps_per_replica, gradient_accumulation_reduction_method="sum"):
    steps = gradient_accumulation_steps_per_replica
    model._accumulation = steps, {"sum": 1, "mean": 1 / steps}[gradient_accumulation_reduction_method]


def _set_stages(model, pipeline_stage_assignment):
    if len(pipeline_stage_assignment) != len(model.layers):
        raise ValueError("Each layer needs a pipeline stage.")
    model._stages = tuple(pipeline_stage_assignment)


def _extend(mode):
    stock = getattr(keras.Model, f"make_{mode}_function")

    def make_function(model, force=False):
        if not getattr(model.distribute_strategy, "_enable_keras_extensions", False):
            return stock(model, force)
        if force or not getattr(model, f"{mode}_function"):
            setattr(model, f"{mode}_function", _execution(model, mode))
        return getattr(model, f"{mode}_function")

    setattr(keras.Model, f"make_{mode}_function", make_function)


def _execution(model, mode):
    outfeed, infeeds = IPUOutfeedQueue(), {}
    if mode == "train":
        step = _training_step(model, outfeed)
    else:

        def step(infeed):
            outfeed.enqueue(getattr(model, f"{mode}_step")(next(infeed)))

    @tf.function(jit_compile=True)
    def loop(steps, infeed):
        for _ in tf.range(steps):
            step(infeed)

    def run(iterator):
        spec, steps = iterator.element_spec, int(model._steps_per_execution)
        if not all(each.shape.is_fully_defined() for each in tf.nest.flatten(spec)):
            raise ValueError("The dataset's shapes must be static: batch it with drop_remainder=True.")
        if mode == "train" and model._accumulation and steps % model._accumulation[0]:
            raise RuntimeError("`steps_per_execution` is not divisible by `gradient_accumulation_steps_per_replica`.")
        infeed = infeeds.setdefault(repr(spec), Infeed(spec))
        infeed.fill([next(iterator) for _ in range(steps)])
        model.distribute_strategy.run(loop, args=(steps, infeed))
        merge = (lambda y: tf.concat(tf.unstack(y), 0)) if mode == "predict" else (lambda y: y[-1])
        return tf.nest.map_structure(merge, outfeed.dequeue())

    return run


def _training_step(model, outfeed):
    if type(model).train_step is not keras.Model.train_step:
        raise RuntimeError(f"The function `train_step` for the model {model.name} has been overridden.")
    if model._stages and not model._accumulation:
        raise ValueError("A pipelined model needs `gradient_accumulation_steps_per_replica`.")
    apply = _Accumulator(model) if model._accumulation else model.optimizer.apply_gradients

    def measure(prediction, y):
        loss = model.compiled_loss(y, prediction, regularization_losses=model.losses)
        model.compiled_metrics.update_state(y, prediction)
        return loss, {metric.name: metric.result() for metric in model.metrics}

    def stage(index, infeed, *values):
        x, y = values or data_adapter.expand_1d(next(infeed))
        for layer in (layer for layer, assigned in zip(model.layers, model._stages) if assigned == index):
            x = layer(x, training=True)
        return measure(x, y) if index == max(model._stages) else (x, y)

    def step(infeed):
        values = ()
        if model._stages:
            for index in range(max(model._stages) + 1):
                values = call(raw_ops.PipelineStage, functools.partial(stage, index, infeed), values)
        else:
            x, y = data_adapter.expand_1d(next(infeed))
            values = measure(model(x, training=True), y)
        loss, metrics = values
        apply(zip(model.optimizer.get_gradients(loss, model.trainable_weights), model.trainable_weights))
        outfeed.enqueue(metrics)

    step = tf.autograph.experimental.do_not_convert(step)
    return (lambda infeed: call(raw_ops.Pipeline, lambda: step(infeed))) if model._stages else step


class _Accumulator:
    def __init__(self, model):
        self.optimizer, self.weights = model.optimizer, model.trainable_weights
        self.steps, self.scale = model._accumulation
        self.count, self.sums = tf.Variable(0), [tf.Variable(tf.zeros_like(weight)) for weight in self.weights]

    def __call__(self, gradients_and_weights):
        for total, (gradient, _) in zip(self.sums, gradients_and_weights):
            total.assign_add(gradient * self.scale)
        is_due = self.count.assign_add(1) % self.steps == 0
        tf.cond(is_due, lambda: call(raw_ops.ResourceUpdate, self._update), lambda: ())

    def _update(self):
        self.optimizer.apply_gradients(zip([total.read_value() for total in self.sums], self.weights))
        for total in self.sums:
            total.assign(tf.zeros_like(total))
        return ()
