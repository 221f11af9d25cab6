"""Cheap ways to call the `train_function`, `test_function` and `predict_function` that Keras has made."""

from __future__ import annotations

import contextlib
import inspect
import types
from typing import Any, Callable

import numpy as np
import tensorflow as tf

from tf_ipu_ops import compat, direct_call
from tf_ipu_ops.keras_calls.batches import BatchIterator
from tf_ipu_ops.keras_calls.feed import Feed, FeedSpec
from tf_ipu_ops.keras_calls.source import is_dense, is_direct

_CACHE = "_tf_ipu_ops_step"


class Step:
    """Calls one of Keras's `tf.function`s directly, and passes for it otherwise."""

    def __init__(self, function: Any) -> None:
        self.stock_function = function
        self._traces = direct_call.Traces()

    @compat.skip_autograph
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._traces.call(self.stock_function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "stock_function"), name)


class IteratorStep(Step):
    """For a `tf.function` that takes its batches from an iterator itself.

    Args:
        function: That function.
        batch_count: How many it takes in the next call, or None if it has no loop and takes one.
    """

    def __init__(self, function: Any, batch_count: Callable[[], int] | None = None) -> None:
        super().__init__(function)
        self._batch_count = batch_count
        self._spec = FeedSpec(None)

    @compat.skip_autograph
    def __call__(self, iterator: Any) -> Any:
        if is_direct(iterator) and (not self._batch_count or isinstance(iterator, BatchIterator)):
            iterator = self._feed(iterator)
        elif isinstance(iterator, types.GeneratorType) and not self._batch_count and tf.executing_eagerly():
            iterator = _feed_of_arrays(next(iterator))
        return self._traces.call(self.stock_function, (iterator,), {})

    def _feed(self, iterator: Any) -> Feed:
        spec = self._spec
        if spec.element_spec is not iterator.source.element_spec:
            spec = self._spec = FeedSpec(iterator.source.element_spec, has_several=bool(self._batch_count))
        if not self._batch_count:
            return Feed.of_one(spec, next(iterator))
        rows, sizes = iterator.take(self._batch_count())
        return Feed.of_several(spec, rows, sizes, iterator.counter)


def _feed_of_arrays(batch: Any) -> Any:
    """Keras 3.6 and older pass a generator for `*_on_batch`, which has the step traced again in every call."""
    if not all(x is None or isinstance(x, (np.ndarray, tf.Tensor)) for x in tf.nest.flatten(batch)):
        return (each for each in [batch])
    batch = tf.nest.map_structure(lambda x: None if x is None else tf.convert_to_tensor(x), batch)
    spec = tf.nest.map_structure(lambda x: None if x is None else tf.TensorSpec(x.shape, x.dtype), batch)
    return Feed.of_one(FeedSpec(spec), batch)


class BatchStep(Step):
    """For a Python function that hands each batch of an iterator to `one_step`, as in Keras 3.7 and later.

    Args:
        function: That function.
        one_step: The `tf.function` of one batch within it, or a plain function if the model runs eagerly.
        batch_count: How many batches it takes in the next call.
        sees_sizes: Whether a lone step is traced for its batch's own shape, and not for the dataset's.
    """

    def __init__(self, function: Any, one_step: Any, batch_count: Callable[[], int], sees_sizes: bool) -> None:
        super().__init__(function)
        self._batch_count, self._sees_sizes = batch_count, sees_sizes
        if compat.is_tf_function(one_step):
            self._on_batch: Callable[[Any], Any] = Step(one_step)

            def step_on_iterator(iterator: Any) -> Any:
                return one_step(next(iterator))

            self._on_iterator: Callable[[Any], Any] = IteratorStep(
                tf.function(step_on_iterator, autograph=False, reduce_retracing=True)
            )
        else:
            self._on_batch, self._on_iterator = one_step, lambda iterator: one_step(next(iterator))

    @compat.skip_autograph
    def __call__(self, iterator: Any) -> Any:
        count = self._batch_count()
        if is_direct(iterator):
            if count == 1 and self._sees_sizes:
                return self._on_batch(next(iterator))
            logs = self._on_iterator(iterator)
            with contextlib.suppress(StopIteration):
                for _ in range(count - 1):
                    logs = self._on_iterator(iterator)
            return logs
        if count == 1 and self._is_dense_pipeline(iterator):
            if not self._sees_sizes:
                return self._on_iterator(iterator)
            return self._on_batch(tf.nest.pack_sequence_as(iterator.element_spec, compat.next_tensors(iterator)))
        if count == 1 and isinstance(iterator, types.GeneratorType):
            batch = next(iterator)
            if not any(isinstance(x, tf.experimental.Optional) for x in tf.nest.flatten(batch)):
                return self._on_batch(batch)
            iterator = iter([batch])
        return self.stock_function(iterator)

    def _is_dense_pipeline(self, iterator: Any) -> bool:
        if not isinstance(iterator, compat.OwnedIterator) or not tf.executing_eagerly():
            return False
        return is_dense(iterator.element_spec) and not compat.eager_context().is_async()


def keras_source(function: Any, module: types.ModuleType) -> Any:
    """The Python function behind `function` if `module` made it, and None if the user did."""
    source = inspect.unwrap(function.python_function) if type(function) is compat.Function else function
    return source if getattr(source, "__globals__", None) is vars(module) else None


class StepAttribute:
    """Stands in a model's class for one of its step functions. The model goes on holding Keras's own.

    Args:
        name: The attribute's name.
        make: Given a model and its function, a `Step`, or None to leave that function alone.
        applies: Whether a distribution strategy is one under which calls are sped up.
    """

    def __init__(self, name: str, make: Callable[[Any, Any], Step | None], applies: Callable[[Any], bool]) -> None:
        self._name, self._make, self._applies = name, make, applies

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        if model is None or self._name not in vars(model):
            raise AttributeError(self._name)
        function = vars(model)[self._name]
        if function is None or not self._applies(model.distribute_strategy):
            return function
        step = getattr(function, _CACHE, None)
        if step is None or step.stock_function is not function:  # functools.wraps copies attributes.
            step = self._make(model, function)
            if step is None:
                return function
            setattr(function, _CACHE, step)
        return step

    def __set__(self, model: Any, function: Any) -> None:
        vars(model)[self._name] = function.stock_function if isinstance(function, Step) else function

    def __delete__(self, model: Any) -> None:
        if self._name not in vars(model):
            raise AttributeError(self._name)
        del vars(model)[self._name]
