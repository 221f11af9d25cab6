"""The batches of a generator or a `PyDataset`, without the way through `tf.data` and back into Python."""

from __future__ import annotations

import queue
import sys
import threading
from typing import Any, Callable, Iterator

import numpy as np
import tensorflow as tf

from tf_ipu_ops import compat
from tf_ipu_ops.keras_calls.source import Source, SourceIterator

_AHEAD = 4
"""Batches that are loaded while a step runs."""


class Stream(Source):
    """Python's batches as tensors.

    Args:
        dataset: Keras's pipeline for them, whose elements are dense tensors.
        batches: Starts a pass over them.
        pipeline_of: Builds Keras's pipeline over the batches of another such function.
        loads_ahead: Whether to run `batches` on a thread of its own, as that pipeline would.
    """

    def __init__(
        self,
        dataset: tf.data.Dataset,
        batches: Callable[[], Iterator[Any]],
        pipeline_of: Callable[[Callable[[], Iterator[Any]]], tf.data.Dataset],
        loads_ahead: bool,
    ) -> None:
        super().__init__(lambda: dataset)
        self.element_spec = dataset.element_spec
        self._batches, self._pipeline_of, self._loads_ahead = batches, pipeline_of, loads_ahead

    def start(self) -> SourceIterator:
        return SourceIterator(self, _ahead(self._tensors()) if self._loads_ahead else self._tensors())

    def _tensors(self) -> Iterator[Any]:
        """Whatever goes wrong is put through Keras's pipeline, so that the error is the one that it raises."""
        for batch in self._caught():
            try:
                tensors = tf.nest.map_structure(_converted, batch, self.element_spec)
            except Exception:
                tensors = None
            yield next(iter(self._pipeline_of(_replay(batch)))) if tensors is None else tensors

    def _caught(self) -> Iterator[Any]:
        try:
            for batch in self._batches():  # noqa: UP028 - `yield from` would close the user's generator with this one.
                yield batch
        except Exception as error:
            yield error


def _converted(x: Any, spec: tf.TensorSpec) -> tf.Tensor:
    sizes = spec.shape.as_list()
    if len(x.shape) != len(sizes) or any(size not in (None, given) for size, given in zip(sizes, x.shape)):
        raise ValueError(f"Expected the shape {sizes}. Received: {x.shape}")
    if type(x) is np.ndarray and x.dtype == spec.dtype.as_numpy_dtype:
        return compat.eager_constant(x.copy(), None, compat.eager_context())  # Its owner may fill it again.
    return tf.convert_to_tensor(x, spec.dtype)


def _replay(batch: Any) -> Callable[[], Iterator[Any]]:
    def batches() -> Iterator[Any]:
        if isinstance(batch, Exception):
            raise batch
        yield batch

    return batches


def _ahead(batches: Iterator[Any]) -> Iterator[Any]:
    """An executor would refuse work once the main thread has ended, though another may still be training."""
    wanted: queue.SimpleQueue[None] = queue.SimpleQueue()
    loaded: queue.SimpleQueue[Any] = queue.SimpleQueue()
    is_over = False

    def load() -> None:
        try:
            while wanted.get() is None and not is_over:
                loaded.put(next(batches))
        except BaseException as end:
            loaded.put(None if isinstance(end, StopIteration) else end)

    for _ in range(_AHEAD):
        wanted.put(None)
    loader = threading.Thread(target=load, name="tf_ipu_ops batches", daemon=True)
    loader.start()
    try:
        while (batch := loaded.get()) is not None:
            if isinstance(batch, BaseException):
                raise batch
            wanted.put(None)
            yield batch
    finally:
        is_over = True
        wanted.put(None)
        # The user may go on with the generator, so wait for its load, unless the collector got here from within it.
        if loader is not threading.current_thread() and not sys.is_finalizing():
            loader.join()
