"""The host's side of the queues in src/user_op.cpp."""

import ctypes
import itertools

import numpy as np

from tests.ipu.standin import sdk

new_id = map(str, itertools.count()).__next__

_library = ctypes.CDLL(str(sdk.user_op_path()))


def push(feed_id, array):
    _library.feed_push(feed_id.encode(), array.tobytes(), ctypes.c_size_t(array.nbytes))


def pop(feed_id, spec):
    array = np.empty(spec.shape, spec.dtype.as_numpy_dtype)
    _library.feed_pop(feed_id.encode(), ctypes.c_void_p(array.ctypes.data))
    return array


def length(feed_id):
    return _library.feed_length(feed_id.encode())
