"""`IPUStrategy`: Graphcore's strategy where it is installed, and the host elsewhere. Both apply the pass."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, Callable, Iterator

import tensorflow as tf

from tf_ipu_ops import compat, grappler, keras_calls, switch
from tf_ipu_ops.grappler.options import Options

_GRAPHCORE_ARGUMENTS = ("ipu_device", "cpu_device", "enable_dataset_iterators", "enable_keras_extensions")


class IPUStrategy(tf.distribute.Strategy):
    """A strategy of one replica that applies the pass.

    On the host, the pass takes the functions first run within `scope()` or by `run`, and those that read a variable
    made within the scope. So a Keras model built there gets it in `fit`, `evaluate` and `predict`, wherever they run.

    Args:
        require_ipu: Raise RuntimeError without Graphcore's TensorFlow, instead of running on the host.
        **options: The pass's options, and the arguments of Graphcore's strategy, which the host ignores.
    """

    def __new__(cls, *, require_ipu: bool = False, **options: Any) -> Any:
        if compat.graphcore():
            from tf_ipu_ops.grappler.ipu.strategy import GraphcoreStrategy

            theirs = {name: options.pop(name) for name in _GRAPHCORE_ARGUMENTS if name in options}
            return GraphcoreStrategy(Options.parse("IPUStrategy", options), **theirs)
        if require_ipu:
            raise RuntimeError(
                f"IPUStrategy(require_ipu=True) needs Graphcore's TensorFlow, but found the stock {tf.__version__}. "
                "Enable the Poplar SDK and install the TensorFlow and Keras wheels that come with it."
            )
        return super().__new__(cls)

    def __init__(self, *, require_ipu: bool = False, **options: Any) -> None:
        self._pass_arguments = {name: value for name, value in options.items() if name not in _GRAPHCORE_ARGUMENTS}
        self.options = Options.parse("IPUStrategy", self._pass_arguments)
        super().__init__(_HostExtended(self))
        if self.options.keras:
            keras_calls.add_strategy(self)

    @contextlib.contextmanager
    def scope(self) -> Iterator[IPUStrategy]:
        with super().scope(), switch.enabled(**self._pass_arguments):
            yield self


class _HostExtended(compat.SingleReplicaExtended):
    """Hooks the pass into the traces that the strategy takes part in. No hook runs when a step does."""

    def __init__(self, strategy: IPUStrategy) -> None:
        super().__init__(strategy)
        self._options = strategy.options
        self._marked: weakref.WeakSet[tf.Graph] = weakref.WeakSet()

    def _mark_trace(self) -> None:
        if tf.inside_function() and tf.compat.v1.get_default_graph() not in self._marked:
            self._marked.add(tf.compat.v1.get_default_graph())
            grappler.mark_trace(self._options)

    def _call_for_each_replica(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._mark_trace()
        return super()._call_for_each_replica(fn, args, kwargs)

    def _create_variable(self, next_creator: Callable[..., Any], **kwargs: Any) -> Any:
        # Keras 3's `predict` never calls its strategy, so only the variables can tell that its trace belongs here.
        return compat.call_when_read(next_creator(**kwargs), self._mark_trace)
