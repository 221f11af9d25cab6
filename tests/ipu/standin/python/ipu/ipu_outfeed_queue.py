"""Stand-in for the outfeed: a stateful op that has neither a resource nor an output."""

import numpy as np
import tensorflow as tf

from . import feeds
from .raw_ops import raw_ops


class IPUOutfeedQueue:
    def __init__(self):
        self._id = feeds.new_id()

    def enqueue(self, tensors):
        self._spec = tf.nest.map_structure(tf.TensorSpec.from_tensor, tensors)
        return raw_ops.PopDatastreamOutfeedEnqueue(inputs=tf.nest.flatten(tensors), feed_id=self._id)

    def dequeue(self):
        """All that was enqueued since the last call, along a new first axis."""
        specs = tf.nest.flatten(self._spec)
        rows = [[feeds.pop(self._id, spec) for spec in specs] for _ in range(feeds.length(self._id) // len(specs))]
        return tf.nest.pack_sequence_as(self._spec, [tf.constant(np.stack(column)) for column in zip(*rows)])
