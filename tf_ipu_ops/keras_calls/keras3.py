"""The places in Keras 3, and what stands in for them."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from typing import Any, Callable, Iterator

import numpy as np
import tensorflow as tf

from tf_ipu_ops import compat
from tf_ipu_ops.keras_calls import shortcuts, shuffling, steps, streams
from tf_ipu_ops.keras_calls.batches import Batches, cut, is_count, snapshot
from tf_ipu_ops.keras_calls.source import is_dense

TRAINER = "keras.src.backend.tensorflow.trainer"

FINGERPRINTS = {
    "TFEpochIterator.__init__": "669a26f4 6666fe4d",
    "TFEpochIterator._get_iterator": "4f34ce53 49e00928",
    "Trainer.make_train_function": "ae7a78b0 3d572e3b",
    "Trainer.make_test_function": "11b27b08 0efc9b70",
    "Trainer._make_function": "- 60052810 1dd18268 c04e5c01",
    "trainer.potentially_ragged_concat": "5e96b0b9",
    "ArrayDataAdapter.get_tf_dataset": "224af968 248def10",
    "PyDatasetAdapter.get_tf_dataset": "90332e32 6741c359 0c8554e5 fcc05481",
    "GeneratorDataAdapter.get_tf_dataset": "bba65d3c c807473b c7bc8abf",
    "Mean.reset_state": "c103fc14",
    "Mean.result": "a922b8b7 89fff975",
}
"""Those of Keras 3.3 to 3.16, for each function whose work is done here in another way. `-` is its absence."""


def owners(trainer: Any) -> dict[str, Any]:
    """The classes and modules that `FINGERPRINTS` names."""
    adapters = sys.modules["keras.src.trainers.data_adapters"]
    return {
        "trainer": trainer,
        "Trainer": getattr(trainer, "TensorFlowTrainer", None) or trainer.Trainer,
        "TFEpochIterator": trainer.TFEpochIterator,
        "ArrayDataAdapter": adapters.ArrayDataAdapter,
        "PyDatasetAdapter": adapters.PyDatasetAdapter,
        "GeneratorDataAdapter": adapters.GeneratorDataAdapter,
        "Mean": trainer.metrics_module.Mean,
    }


def replacements(trainer: Any, applies: Callable[[Any], bool]) -> list[tuple[Any, str, Any]]:
    """An owner, an attribute's name and its new value, for each place."""
    found = owners(trainer)
    model, mean = found["Trainer"], found["Mean"]
    on_iterator = functools.partial(_step_on_iterator, trainer)
    makers: dict[str, Any] = {
        "train_function": on_iterator,
        "test_function": on_iterator,
        "predict_function": _step_on_batches,
    }
    return [
        (trainer.TFEpochIterator, "__init__", _epoch_iterator_init(trainer, applies)),
        *((model, name, steps.StepAttribute(name, make, applies)) for name, make in makers.items()),
        (trainer, "potentially_ragged_concat", shortcuts.concatenation(trainer.potentially_ragged_concat)),
        (mean, "reset_state", _mean_reset_state(mean.reset_state)),
        (mean, "result", _mean_result(mean.result)),
    ]


def _epoch_iterator_init(trainer: Any, applies: Callable[[Any], bool]) -> Callable[..., None]:
    stock = trainer.TFEpochIterator.__init__
    found = owners(trainer)
    sources: dict[type, Callable[[Any], Any]] = {
        found["ArrayDataAdapter"]: functools.partial(_batches, trainer),
        found["PyDatasetAdapter"]: _py_dataset_stream,
        found["GeneratorDataAdapter"]: _generator_stream,
    }

    @functools.wraps(stock)
    def __init__(self: Any, distribute_strategy: Any = None, *args: Any, **kwargs: Any) -> None:
        if not (applies(distribute_strategy) and tf.executing_eagerly()):
            return stock(self, distribute_strategy, *args, **kwargs)
        trainer.EpochIterator.__init__(self, *args, **kwargs)
        self._distribute_strategy, self._steps_seen = distribute_strategy, 0
        adapter = self.data_adapter
        source = sources[type(adapter)](adapter) if type(adapter) in sources else None
        self._distributed_dataset = adapter.get_tf_dataset() if source is None else source

    return __init__


def _batches(trainer: Any, adapter: Any) -> Batches | None:
    """None for what only Keras's pipeline can take, or refuse in its own words."""
    size, row_count = adapter._batch_size, adapter._num_samples
    is_sharded = getattr(adapter, "_num_data_shards", 1) > 1
    if is_sharded or not (is_count(size) and row_count):
        return None
    arrays = trainer.array_slicing.convert_to_sliceable(adapter._inputs, target_backend="tensorflow")
    data = snapshot(trainer.tree.lists_to_tuples(arrays))
    if data is None:
        return None
    start_shuffle = _shuffles(adapter) if adapter._shuffle else None

    def order() -> Iterator[np.ndarray]:
        rows, shuffle = np.arange(row_count), start_shuffle()  # type: ignore[misc]
        return map(shuffle, cut(rows, size)) if adapter._shuffle == "batch" else cut(shuffle(rows), size)

    return Batches(data, size, start_shuffle and order, copy.copy(adapter).get_tf_dataset)


def _shuffles(adapter: Any) -> Callable[[], shuffling.Shuffle]:
    if not hasattr(adapter, "_tf_shuffle"):
        return shuffling.pipeline_shuffles()
    # Keras 3.16 seeds its shuffle with the epoch in which the pipeline was built.
    shuffle = copy.copy(adapter)._tf_shuffle
    permutation = functools.lru_cache(maxsize=2)(lambda size: shuffle(np.arange(size)).numpy())
    return lambda: lambda indices: indices[permutation(len(indices))]


def _py_dataset_stream(adapter: Any) -> Any:
    dataset = adapter.get_tf_dataset()
    shuffles_again = adapter.shuffle and "shuffle" in adapter.get_tf_dataset.__code__.co_names  # Up to Keras 3.5.
    if shuffles_again or not is_dense(dataset.element_spec):
        return dataset
    pipeline_of = functools.partial(_pipeline_with, adapter, "_get_iterator")
    return streams.Stream(dataset, adapter._get_iterator, pipeline_of, loads_ahead=adapter.enqueuer is None)


def _generator_stream(adapter: Any) -> Any:
    dataset = adapter.get_tf_dataset()
    if not is_dense(dataset.element_spec):
        return dataset
    pipeline_of = functools.partial(_pipeline_with, adapter, "generator")
    if callable(adapter.generator):
        return streams.Stream(dataset, adapter.generator, pipeline_of, loads_ahead=True)
    return streams.Stream(dataset, lambda: adapter.generator, lambda start: pipeline_of(start()), loads_ahead=True)


def _pipeline_with(adapter: Any, name: str, batches: Any) -> tf.data.Dataset:
    other = copy.copy(adapter)
    setattr(other, name, batches)
    return other.get_tf_dataset()


def _step_on_iterator(trainer: Any, model: Any, function: Any) -> steps.Step | None:
    source = steps.keras_source(function, trainer)
    if source is None:
        return None
    if source is not function:  # Up to Keras 3.6.
        has_loop = "range" in source.__code__.co_names
        return steps.IteratorStep(function, (lambda: model.steps_per_execution) if has_loop else None)
    one_step = inspect.getclosurevars(function).nonlocals["one_step_on_data"]
    traced = inspect.unwrap(one_step, stop=compat.is_tf_function)
    one_step = traced if compat.is_tf_function(traced) else one_step
    sees_sizes = "get_next_as_optional" in function.__code__.co_names  # From Keras 3.16.
    return steps.BatchStep(function, one_step, lambda: model.steps_per_execution, sees_sizes)


def _step_on_batches(model: Any, function: Any) -> steps.Step | None:
    return steps.Step(function) if type(function) is compat.Function else None


def _mean_reset_state(stock: Callable[[Any], None]) -> Callable[[Any], None]:
    in_stateless_scope = sys.modules["keras.src.backend.common.stateless_scope"].in_stateless_scope

    @functools.wraps(stock)
    def reset_state(self: Any) -> None:
        if in_stateless_scope() or not shortcuts.zero([getattr(v, "_value", None) for v in (self.total, self.count)]):
            stock(self)

    return reset_state


def _mean_result(stock: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(stock)
    def result(self: Any) -> Any:
        total, count = (getattr(variable, "value", None) for variable in (self.total, self.count))
        mean = shortcuts.quotient(total, count) if self.dtype == "float32" else None
        return stock(self) if mean is None else mean

    return result
