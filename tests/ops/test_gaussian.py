from __future__ import annotations

import inspect

import mpmath
import numpy as np
import pytest

from tf_ipu_ops.ops import gaussian


@pytest.mark.parametrize(("dtype", "reach"), [("float32", 14), ("float64", 39)])
def test_the_coefficients_are_the_chebyshev_fit(dtype, reach):
    def target(centred):
        s = centred + 0.5
        a = 4 * s / (1 - s)
        return (mpmath.exp(-a * a / 2) / mpmath.ncdf(-a) - mpmath.sqrt(2 * mpmath.pi) * a - 2) / s

    stored = np.array(gaussian._HAZARD[dtype], dtype)
    with mpmath.workdps(50):
        interval = [-0.5, mpmath.mpf(reach) / (reach + 4) - 0.5]
        order = {"asc": False} if "asc" in inspect.signature(mpmath.chebyfit).parameters else {}
        fitted = mpmath.chebyfit(target, interval, len(stored), **order)
    np.testing.assert_array_equal(stored, np.array([float(c) for c in reversed(fitted)], dtype))
