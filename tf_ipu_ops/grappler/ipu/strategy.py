"""Graphcore's strategy with the pass. This module needs Graphcore's TensorFlow."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable

import tensorflow as tf

from tf_ipu_ops import compat
from tf_ipu_ops.custom_ops.poplar import replicas
from tf_ipu_ops.grappler import control
from tf_ipu_ops.grappler.ipu.rewriting import trace_with_pass
from tf_ipu_ops.grappler.options import Options

ipu = compat.graphcore()


class GraphcoreStrategy(ipu.ipu_strategy.IPUStrategyV1):  # type: ignore[name-defined]
    """Applies the pass to what `run` is given, which includes the loops of Keras's `fit`, `evaluate` and `predict`."""

    def __init__(self, options: Options, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.options = options
        self._with_pass = functools.partial(trace_with_pass, options, control.remember)
        self._clones: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._is_configured = False

    @compat.skip_autograph
    def scope(self) -> Any:
        if not self._is_configured:
            _configure_one_ipu_if_none_is()
            self._is_configured = True
        return super().scope()

    @compat.skip_autograph
    def run(self, fn: Callable[..., Any], args: Any = (), kwargs: Any = None, options: Any = None) -> Any:
        # A tape needs the ops' own gradients, which fusion would hide. They become Poplar calls without the pass.
        if compat.nothing_records() and not compat.is_saving():
            fn = self._optimized(fn)
        return super().run(fn, args, kwargs, options)

    def _optimized(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        if compat.is_tf_function(fn):
            if fn not in self._clones:
                self._clones[fn] = compat.clone_function(fn, self._with_pass)
            return self._clones[fn]
        if not tf.executing_eagerly():
            return compat.decorate(fn, self._with_pass)
        if isinstance(fn, tf.types.experimental.ConcreteFunction):
            if fn not in self._clones:
                self._clones[fn] = tf.function(functools.partial(self._with_pass, weakref.proxy(fn)), autograph=False)
            return self._clones[fn]
        return fn  # Graphcore's `run` refuses it.


def _configure_one_ipu_if_none_is() -> None:
    if replicas.ipu_count() is None:
        with tf.init_scope():
            config = ipu.config.IPUConfig()
            config.auto_select_ipus = 1
            config.configure_ipu_system()
