"""A view of a known buffer has the elements that NumPy's view has."""

from __future__ import annotations

import hypothesis
import numpy as np
from hypothesis import strategies as st

from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.kernel import Buffer
from tf_ipu_ops.ir.views import View


def elements(view):
    return view.offset + sum(i * stride for i, stride in zip(np.indices(view.shape), view.strides))


@hypothesis.given(st.data(), st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=4))
def test_agrees_with_numpy(data, shape):
    array = np.arange(np.prod(shape)).reshape(shape)
    view = View.whole(Buffer("int64", array.size, array.reshape(-1)), shape)
    order = data.draw(st.permutations(range(len(shape))))
    view, array = view.transpose(order), array.transpose(order)
    cut = data.draw(st.sampled_from([slice(None), slice(None, None, -1), slice(None, None, 2), slice(-1, None)]))
    picked = range(len(array))[cut]
    view, array = view.slice(0, picked.start, len(picked), picked.step), array[cut]
    np.testing.assert_array_equal(view.known, array)
    assert view.is_whole == (array.reshape(-1).tolist() == list(range(view.buffer.size)))

    wider = (2, *(3 if size == 1 else size for size in array.shape))
    np.testing.assert_array_equal(elements(view.broadcast(wider)), np.broadcast_to(array, wider))

    first = data.draw(st.sampled_from([k for k in range(1, array.size + 1) if array.size % k == 0]))
    reshaped, expected = view.reshape((first, array.size // first)), array.reshape(first, -1)
    assert (reshaped is not None) == np.shares_memory(expected, array)
    if reshaped is not None:
        np.testing.assert_array_equal(elements(reshaped), expected)


def test_reshapes_across_unknown_sizes():
    n = sizes.symbol(0)
    view = View.new("float32", (n, 6))
    assert view.reshape((n * 2, 3)).strides == (3, 1)
    assert view.reshape((2, n * 3)).strides == (n * 3, 1)
    assert view.transpose([1, 0]).reshape((n * 6,)) is None
