"""Batches of data in memory, which stand in for the `tf.data` pipeline that Keras would build."""

from __future__ import annotations

import functools
import itertools
from typing import Any, Callable, Iterable, Iterator

import numpy as np
import tensorflow as tf

from tf_ipu_ops import compat
from tf_ipu_ops.keras_calls.source import Source, SourceIterator

_HOST = "/device:CPU:0"
_INT64 = tf.int64.as_datatype_enum


def snapshot(data: Any) -> Any:
    """`data` as dense tensors on the host, or None if it has other parts. Keras's pipeline then takes or refuses it."""

    def dense(x: Any) -> Any:
        if x is None:
            return None
        if isinstance(x, tf.__internal__.CompositeTensor):
            raise TypeError
        if isinstance(x, tf.Tensor) and x.device.endswith(_HOST):
            return x
        if type(x) is np.ndarray and not compat.eager_context().device_name:
            return tf.constant(x)
        with tf.device(_HOST):
            return tf.identity(tf.convert_to_tensor(x))

    try:
        return tf.nest.map_structure(dense, data)
    except (TypeError, ValueError):
        return None


class Batches(Source):
    """Rows of tensors, a batch at a time.

    Args:
        data: A `snapshot`, whose tensors all have the same number of rows.
        batch_size: The rows of each batch but the last.
        order: Gives the rows of each batch in turn, anew for each iterator. None is one pass in the given order.
        pipeline: Builds the dataset that Keras would have used.
    """

    def __init__(
        self,
        data: Any,
        batch_size: int,
        order: Callable[[], Iterable[np.ndarray]] | None,
        pipeline: Callable[[], tf.data.Dataset],
    ) -> None:
        super().__init__(pipeline)
        self.data = data
        self.row_count = next(compat.shape_tuple(x)[0] for x in tf.nest.flatten(data) if x is not None)
        self.batch_size = batch_size
        self.order = order

    def start(self) -> BatchIterator:
        return BatchIterator(self)

    @functools.cached_property
    def element_spec(self) -> Any:
        size = None if self.row_count % self.batch_size else self.batch_size
        return tf.nest.map_structure(
            lambda x: None if x is None else tf.TensorSpec((size, *compat.shape_tuple(x)[1:]), x.dtype), self.data
        )

    def rows(self, indices: np.ndarray) -> Any:
        if self.order is None and len(indices) == self.row_count:
            return self.data
        ctx = compat.eager_context()
        return _gather(self.data, compat.EagerTensor(indices, _HOST, _INT64), _first_axis(ctx), ctx)


def is_count(value: object) -> bool:
    return isinstance(value, (int, np.integer)) and bool(value > 0)


def cut(indices: np.ndarray, batch_size: int) -> Iterator[np.ndarray]:
    return (indices[start : start + batch_size] for start in range(0, len(indices), batch_size))


def _gather(data: Any, indices: tf.Tensor, axis: tf.Tensor, ctx: Any) -> Any:
    if type(data) is compat.EagerTensor:
        types = ("Tparams", compat.dtype_number(data), "Tindices", _INT64, "Taxis", _INT64, "batch_dims", 0)
        return compat.execute_unrecorded("GatherV2", [data, indices, axis], types, ctx, _HOST)
    if type(data) is tuple:
        return tuple([_gather(part, indices, axis, ctx) for part in data])
    return None if data is None else tf.nest.map_structure(lambda x: _gather(x, indices, axis, ctx), data)


@functools.lru_cache(maxsize=1)
def _first_axis(ctx: Any) -> tf.Tensor:
    return compat.EagerTensor(0, _HOST, _INT64)


class BatchIterator(SourceIterator):
    """Gathers each batch when it is asked for."""

    source: Batches

    def __init__(self, batches: Batches) -> None:
        self._indices = _indices(batches)
        super().__init__(batches, map(batches.rows, self._indices))

    def take(self, count: int) -> tuple[Any, list[int]]:
        """The rows of the next `count` batches, or of all that remain, and the size of each."""
        self._has_started = True
        taken = list(itertools.islice(self._indices, count))
        if not taken:
            raise StopIteration
        return self.source.rows(np.concatenate(taken)), [len(indices) for indices in taken]

    @functools.cached_property
    def counter(self) -> tf.Variable:
        """For a function to count the batches that it has read of those taken."""
        with tf.device(_HOST):
            return tf.Variable(0, trainable=False, dtype=tf.int64)


def _indices(batches: Batches) -> Iterator[np.ndarray]:
    """A generator, so that an iterator which Keras makes and never uses costs nothing."""
    yield from batches.order() if batches.order else cut(np.arange(batches.row_count), batches.batch_size)
