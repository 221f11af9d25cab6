"""The two sides of each row in the table of cycles do the same work. The cycles themselves need the SDK."""

from __future__ import annotations

import numpy as np
import pytest

import tf_ipu_ops
from tests.ipu import cycles

WORKLOADS = dict(cycles.workloads())


@pytest.mark.parametrize("label", WORKLOADS)
def test_the_package_and_stock_ops_agree(ipu, label):
    package, stock = WORKLOADS[label]
    actual = cycles.run(package, with_pass=True)
    assert tf_ipu_ops.reports()[-1].kernels
    assert np.isfinite(actual).all()
    tolerance = 2e-3 if actual.dtype == np.float16 else 1e-5
    np.testing.assert_allclose(actual, cycles.run(stock, with_pass=False), tolerance, tolerance)
