"""The places in `tf_keras`, and what stands in for them."""

from __future__ import annotations

import functools
import inspect
import math
from typing import Any, Callable, Iterator

import numpy as np
import tensorflow as tf

from tf_ipu_ops.keras_calls import shortcuts, shuffling, steps
from tf_ipu_ops.keras_calls.batches import Batches, cut, is_count, snapshot

TRAINER = "tf_keras.src.engine.training"

FINGERPRINTS = {
    "TensorLikeDataAdapter.__init__": "fd6f65d5",
    "TensorLikeDataAdapter.slice_inputs": "9a4cf187",
    "DataHandler._configure_dataset_and_inferred_steps": "f5eaed67",
    "data_adapter.single_batch_iterator": "024cb0e5",
    "data_adapter._make_class_weight_map_fn": "010827c3",
    "Model.make_train_function": "5a5f3519",
    "Model.make_test_function": "555a00e2",
    "Model.make_predict_function": "59fa403c",
    "training.potentially_ragged_concat": "c9df7f9a",
    "Metric.reset_state": "7d52b177",
}
"""Those of tf_keras 2.16 to 2.22, for each function whose work is done here in another way."""


def owners(trainer: Any) -> dict[str, Any]:
    """The classes and modules that `FINGERPRINTS` names."""
    return {
        "training": trainer,
        "data_adapter": trainer.data_adapter,
        "Model": trainer.Model,
        "DataHandler": trainer.data_adapter.DataHandler,
        "TensorLikeDataAdapter": trainer.data_adapter.TensorLikeDataAdapter,
        "Metric": trainer.base_metric.Metric,
    }


def replacements(trainer: Any, applies: Callable[[Any], bool]) -> list[tuple[Any, str, Any]]:
    """An owner, an attribute's name and its new value, for each place."""
    adapters, metric = trainer.data_adapter, owners(trainer)["Metric"]
    make, names = functools.partial(_step, trainer), ("train_function", "test_function", "predict_function")
    return [
        (adapters.TensorLikeDataAdapter, "__init__", _adapter_init(adapters, applies)),
        (adapters, "single_batch_iterator", _single_batch_iterator(adapters, applies)),
        *((trainer.Model, name, steps.StepAttribute(name, make, applies)) for name in names),
        (trainer, "potentially_ragged_concat", shortcuts.concatenation(trainer.potentially_ragged_concat)),
        (metric, "reset_state", _reset_state(metric)),
    ]


class _Dataset(Batches):
    """`tf_keras` also maps its dataset, and hands it to other libraries."""

    def map(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        def pipeline() -> tf.data.Dataset:
            return self.build_pipeline().map(function, *args, **kwargs)

        if getattr(function, "__name__", "") != "_class_weights_map_fn":
            return pipeline()
        try:
            data = snapshot(function(*self.data))  # It weighs each row by itself.
        except Exception:  # The pipeline raises it, at the batch that has the bad label.
            data = None
        return pipeline() if data is None else _Dataset(data, self.batch_size, self.order, pipeline)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.build_pipeline(), name)


def _adapter_init(adapters: Any, applies: Callable[[Any], bool]) -> Callable[..., None]:
    stock = adapters.TensorLikeDataAdapter.__init__

    @functools.wraps(stock)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        def pipeline() -> tf.data.Dataset:
            stock(other := object.__new__(adapters.TensorLikeDataAdapter), *args, **kwargs)
            return other._dataset

        is_for_a_model = type(self) is adapters.TensorLikeDataAdapter and kwargs.get("model") is not None
        is_ours = is_for_a_model and applies(kwargs.get("distribution_strategy")) and tf.executing_eagerly()
        if not (is_ours and _hold_batches(adapters, self, pipeline, *args, **kwargs)):
            stock(self, *args, **kwargs)

    return __init__


def _hold_batches(
    adapters: Any,
    adapter: Any,
    pipeline: Callable[[], tf.data.Dataset],
    x: Any,
    y: Any = None,
    sample_weights: Any = None,
    sample_weight_modes: Any = None,
    batch_size: Any = None,
    epochs: Any = 1,
    steps: Any = None,
    shuffle: Any = False,
    **_: Any,
) -> bool:
    """Sets `adapter` up. False for what only Keras's pipeline can take, or refuse in its own words."""
    if isinstance(shuffle, str) or not is_count(epochs):
        return False
    x, y, sample_weights = adapters._process_tensorlike((x, y, sample_weights))
    modes = adapters.broadcast_sample_weight_modes(sample_weights, sample_weight_modes)
    weights, _, _ = adapters.training_utils.handle_partial_sample_weights(y, sample_weights, modes, check_all_flat=True)
    data = snapshot(adapters.pack_x_y_sample_weight(x, y, weights))
    row_count = _row_count(data)
    if not row_count:
        return False
    size = batch_size or (math.ceil(row_count / steps) if steps else 32)
    if not is_count(size):
        return False
    start_shuffle = shuffling.pipeline_shuffles() if shuffle else lambda: lambda rows: rows

    def order() -> Iterator[np.ndarray]:
        permute = start_shuffle()
        for _ in range(epochs):
            yield from cut(permute(np.arange(row_count)), size)

    adapter._size, adapter._partial_batch_size = math.ceil(row_count / size), row_count % size
    adapter._batch_size, adapter._shuffle = size, shuffle
    adapter._dataset = _Dataset(data, size, order if shuffle or epochs != 1 else None, pipeline)
    return True


def _single_batch_iterator(adapters: Any, applies: Callable[[Any], bool]) -> Callable[..., Any]:
    stock = adapters.single_batch_iterator

    @functools.wraps(stock)
    def single_batch_iterator(
        strategy: Any, x: Any, y: Any = None, sample_weight: Any = None, class_weight: Any = None
    ) -> Any:
        if applies(strategy) and tf.executing_eagerly():
            parts = adapters._process_tensorlike((x, y, sample_weight))
            data = snapshot(parts[: 1 if y is None else 2 if sample_weight is None else 3])
            if row_count := _row_count(data):
                batch = _Dataset(data, row_count, None, lambda: tf.data.Dataset.from_tensors(data))
                return iter(batch.map(adapters._make_class_weight_map_fn(class_weight)) if class_weight else batch)
        return stock(strategy, x, y, sample_weight, class_weight)

    return single_batch_iterator


def _row_count(data: Any) -> int:
    """0 unless all parts of `data` are tensors that agree on it."""
    counts = {x.shape[0] if x is not None and x.shape.rank else 0 for x in tf.nest.flatten(data)}
    return counts.pop() if len(counts) == 1 else 0


def _step(trainer: Any, model: Any, function: Any) -> steps.Step | None:
    source = steps.keras_source(function, trainer)
    if source is None or source is function or "step_function" not in inspect.getclosurevars(source).nonlocals:
        return None
    if "range" not in source.__code__.co_names:
        return steps.IteratorStep(function)
    if model.autotune_steps_per_execution:  # Another thread may change the count at any moment.
        return None
    count = model._steps_per_execution
    return steps.IteratorStep(function, lambda: int(count.numpy()))


def _reset_state(metric: Any) -> Callable[[Any], None]:
    stock = metric.reset_state

    @functools.wraps(stock)
    def reset_state(self: Any) -> None:
        has_old_override = getattr(self.reset_states, "__func__", None) is not metric.reset_states
        if has_old_override or not shortcuts.zero(self.variables):
            stock(self)

    return reset_state
