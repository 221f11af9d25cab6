"""What stands where Keras keeps a dataset and its iterator."""

from __future__ import annotations

from typing import Any, Callable, Iterator

import tensorflow as tf

from tf_ipu_ops import compat

_ITERATOR_STATE = ("_iterator_resource", "_element_spec", "_flat_output_types", "_get_next_call_count", "_dataset")


class Source:
    """An iterable of batches. `pipeline` builds the dataset that Keras would have used for them."""

    element_spec: Any

    def __init__(self, pipeline: Callable[[], tf.data.Dataset]) -> None:
        self.build_pipeline = pipeline
        self.pipeline: tf.data.Dataset | None = None

    def __iter__(self) -> Any:
        return self.start() if self.pipeline is None else iter(self.pipeline)

    def start(self) -> SourceIterator:
        raise NotImplementedError


class SourceIterator(compat.OwnedIterator):
    """Gives the batches of a Python iterator.

    Code that needs a real `tf.data` iterator, such as a `train_function` of the user's, gets one: this becomes an
    iterator over the remaining batches as soon as the state of one is read.
    """

    def __init__(self, source: Source, batches: Iterator[Any]) -> None:
        self.source, self._batches = source, batches
        self.is_pipeline = self._has_started = False

    def __next__(self) -> Any:
        if self.is_pipeline or not tf.executing_eagerly():
            return super().__next__()
        self._has_started = True
        return next(self._batches)

    def __getattr__(self, name: str) -> Any:
        if name not in _ITERATOR_STATE or self.is_pipeline:
            raise AttributeError(name)
        source, batches = self.source, self._batches
        with tf.init_scope():
            if self._has_started:
                specs = tf.nest.map_structure(lambda spec: spec or tf.type_spec_from_value(None), source.element_spec)
                dataset = tf.data.Dataset.from_generator(lambda: batches, output_signature=specs)
            else:
                dataset = source.pipeline = source.build_pipeline()
            super().__init__(dataset)
        self.is_pipeline = True
        return getattr(self, name)


def is_direct(iterator: Any) -> bool:
    """Whether `iterator` hands over its batches with no pipeline."""
    return isinstance(iterator, SourceIterator) and not iterator.is_pipeline and tf.executing_eagerly()


def is_dense(element_spec: Any) -> bool:
    return all(type(spec) is tf.TensorSpec for spec in tf.nest.flatten(element_spec))
