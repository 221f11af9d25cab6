"""Hands batches to a `tf.function` that expects an iterator, and calls `next` on it."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from tf_ipu_ops import compat


class FeedSpec(tf.TypeSpec):
    """It has the shapes that Keras's dataset would declare, so a step is traced as often as it is in stock Keras."""

    def __init__(self, element_spec: Any, has_several: bool = False) -> None:
        self.element_spec, self.has_several = element_spec, has_several
        self._key = repr(element_spec), has_several  # Every step compares it, which specs are slow at.

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FeedSpec) and self._key == other._key

    @property
    def value_type(self) -> type:
        return Feed

    def _serialize(self) -> tuple[Any, bool]:
        return self.element_spec, self.has_several

    @property
    def _component_specs(self) -> list[tf.TensorSpec]:
        specs = [spec for spec in tf.nest.flatten(self.element_spec) if spec is not None]
        if not self.has_several:
            return specs
        rows = [tf.TensorSpec((None, *spec.shape[1:]), spec.dtype) for spec in specs]
        return [*rows, tf.TensorSpec([None, 2], tf.int64), compat.VariableSpec([], tf.int64, trainable=False)]

    def _to_components(self, value: Feed) -> list[tf.Tensor]:
        return value.tensors

    def to_tensors(self, value: Feed) -> list[tf.Tensor]:
        return [*value.tensors[:-1], value.tensors[-1].handle] if self.has_several else value.tensors

    def _from_components(self, components: list[tf.Tensor]) -> Feed:
        return Feed(self, components)


class Feed(tf.__internal__.CompositeTensor):
    """One batch's tensors. Or the rows of several, then the span of each, then a variable that counts up to 0."""

    def __init__(self, spec: FeedSpec, tensors: list[tf.Tensor]) -> None:
        self._spec, self.tensors = spec, tensors

    @classmethod
    def of_one(cls, spec: FeedSpec, batch: Any) -> Feed:
        return cls(spec, [x for x in tf.nest.flatten(batch) if x is not None])

    @classmethod
    def of_several(cls, spec: FeedSpec, rows: Any, sizes: list[int], counter: tf.Variable) -> Feed:
        ends = np.cumsum(sizes)
        counter.assign(-len(sizes), read_value=False)
        spans = tf.constant(np.stack([ends - sizes, ends], 1))
        return cls(spec, [*cls.of_one(spec, rows).tensors, spans, counter])

    @property
    def _type_spec(self) -> FeedSpec:
        return self._spec

    def __tf_tracing_type__(self, context: Any) -> FeedSpec:
        return self._spec

    def __iter__(self) -> Feed:
        return self

    def __next__(self) -> Any:
        element_spec, tensors = self._spec.element_spec, iter(self.tensors)
        specs = tf.nest.flatten(element_spec)
        flat = [spec and next(tensors) for spec in specs]
        if self._spec.has_several:
            spans, counter = tensors
            # Past the last batch this raises OutOfRangeError, as an iterator does.
            span = spans[tf.raw_ops.ResourceCountUpTo(resource=counter.handle, limit=0, T=tf.int64)]
            flat = [spec and tf.ensure_shape(x[span[0] : span[1]], spec.shape) for x, spec in zip(flat, specs)]
        return tf.nest.pack_sequence_as(element_spec, flat)
