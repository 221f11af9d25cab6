"""Stand-in for the infeed, which gives each replica data of its own."""

import numpy as np
import tensorflow as tf

from . import feeds
from .raw_ops import raw_ops


class Infeed:
    """Like Graphcore's iterators, it dequeues on the device when `next` is traced. The host fills it beforehand."""

    def __init__(self, element_spec):
        self._id, self._spec = feeds.new_id(), element_spec

    def fill(self, batches):
        for x in tf.nest.flatten(batches):
            feeds.push(self._id, np.asarray(x))

    def __next__(self):
        specs = tf.nest.flatten(self._spec)
        values = raw_ops.PopDatastreamInfeedDequeue(
            feed_id=self._id, output_types=[x.dtype for x in specs], output_shapes=[x.shape for x in specs]
        )
        return tf.nest.pack_sequence_as(self._spec, values)
