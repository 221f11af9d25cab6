"""Stand-in for Graphcore's strategy and Keras extension.

Functions are traced for /device:IPU:0 and compiled by XLA. Soft placement then runs them on the CPU.
"""

import keras
import tensorflow as tf
from tensorflow.python.distribute import distribute_lib, one_device_strategy
from tensorflow.python.eager import def_function, function
from tensorflow.python.ops import control_flow_ops

from . import config


class IPUStrategyV1(distribute_lib.StrategyV1):
    def __init__(
        self,
        ipu_device="/device:IPU:0",
        cpu_device="/device:CPU:0",
        enable_dataset_iterators=True,
        enable_keras_extensions=True,
    ):
        super().__init__(IPUExtendedV1(self, ipu_device, cpu_device))
        self._enable_keras_extensions = enable_keras_extensions

    def run(self, fn, args=(), kwargs=None, options=None):
        if tf.executing_eagerly() and not isinstance(fn, (def_function.Function, function.ConcreteFunction)):
            raise ValueError("IPUStrategyV1.run does not support eager execution.")
        return super().run(fn, args, kwargs, options)


IPUStrategy = IPUStrategyV1


class IPUExtendedV1(one_device_strategy.OneDeviceExtended):
    def __init__(self, strategy, ipu_device, cpu_device):
        super().__init__(strategy, cpu_device)
        self._ipu_device = ipu_device

    def _call_for_each_replica(self, fn, args, kwargs):
        config.get_ipu_config()
        context = control_flow_ops.XLAControlFlowContext()
        with distribute_lib.ReplicaContext(self._container_strategy(), 0), tf.device(self._ipu_device):
            context.Enter()
            try:
                if isinstance(fn, def_function.Function):
                    concrete = fn.get_concrete_function(*args, **kwargs)
                    if any(t.dtype == tf.float64 for t in [*concrete.inputs, *concrete.outputs]):
                        raise TypeError("Unsupported data type: float64")
                is_function = isinstance(fn, (def_function.Function, function.ConcreteFunction))
                if (is_function or tf.executing_eagerly()) and not getattr(fn, "_jit_compile", False):
                    # The IPU device clusters its ops for XLA unasked.
                    return tf.function(lambda: fn(*args, **kwargs), jit_compile=True, autograph=False)()
                return fn(*args, **kwargs)
            finally:
                context.Exit()


def _extend(mode):
    """Makes a model's steps run as Graphcore's do: in a compiled loop, passed to `strategy.run` outside any trace."""
    stock = getattr(keras.Model, f"make_{mode}_function")

    def make_function(model, force=False):
        if not getattr(model.distribute_strategy, "_enable_keras_extensions", False):
            return stock(model, force)
        if getattr(model, f"{mode}_function") and not force:
            return getattr(model, f"{mode}_function")
        step = getattr(model, f"{mode}_step")

        @tf.function(jit_compile=True)
        def loop(steps, batch):
            results = None
            for _ in tf.range(steps):
                results = step(batch)
            return results

        def run(iterator):
            if not all(spec.shape.is_fully_defined() for spec in tf.nest.flatten(iterator.element_spec)):
                raise ValueError("The dataset's shapes must be static: batch it with drop_remainder=True.")
            batches = [next(iterator) for _ in range(int(model._steps_per_execution))]
            results = [model.distribute_strategy.run(loop, args=(1, batch)) for batch in batches]
            return tf.concat(results, 0) if mode == "predict" else results[-1]

        setattr(model, f"{mode}_function", run)
        return run

    setattr(keras.Model, f"make_{mode}_function", make_function)


for _mode in ("train", "test", "predict"):
    _extend(_mode)
