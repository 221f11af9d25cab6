"""Stand-in for Graphcore's strategy.

Functions are traced for /device:IPU:0 and compiled by XLA. Soft placement then runs them on the CPU.
"""

import numpy as np
import tensorflow as tf
from tensorflow.python.distribute import distribute_lib, one_device_strategy
from tensorflow.python.eager import def_function, function
from tensorflow.python.ops import control_flow_ops

from . import compiler, config, cross_replica_ops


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
                    if tf.executing_eagerly() and (executable := compiler.executable(concrete)):
                        flat = tf.nest.flatten((args, kwargs))
                        return executable(*(x for x in flat if isinstance(x, (tf.Tensor, np.ndarray))))
                is_function = isinstance(fn, (def_function.Function, function.ConcreteFunction))
                if (is_function or tf.executing_eagerly()) and not getattr(fn, "_jit_compile", False):
                    # The IPU device clusters its ops for XLA unasked.
                    return tf.function(lambda: fn(*args, **kwargs), jit_compile=True, autograph=False)()
                return fn(*args, **kwargs)
            finally:
                context.Exit()

    def _update_non_slot(self, colocate_with, fn, args, kwargs, group):
        with distribute_lib.UpdateContext(colocate_with):  # Where the step runs, and not on the host.
            result = fn(*args, **kwargs)
        return result if group else tf.nest.map_structure(self._local_results, result)

    def _reduce_to(self, reduce_op, value, destinations, options):
        return value if tf.executing_eagerly() else cross_replica_ops.cross_replica_sum(value)
