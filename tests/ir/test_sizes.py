from __future__ import annotations

import hypothesis
import pytest
from hypothesis import strategies as st

from tf_ipu_ops.ir import sizes

n, m = sizes.symbol(0), sizes.symbol(1)
EXTENTS = st.lists(st.sampled_from([2, 3, 4, n, m]), max_size=4).map(sizes.product)
DIMS = st.tuples(EXTENTS, EXTENTS, st.integers(-3, 3)).map(lambda parts: parts[0] + parts[1] * parts[2])


def value(dim):
    return sizes.substitute(dim, {sizes.lone_symbol(n): 5, sizes.lone_symbol(m): 7})


@hypothesis.given(DIMS, DIMS)
def test_arithmetic_is_that_of_the_values(a, b):
    assert [value(x) for x in (a + b, a - b, a * b)] == [value(a) + value(b), value(a) - value(b), value(a) * value(b)]


def test_equal_polynomials_are_equal_and_constants_are_ints():
    assert {(n + 1) * (m - 1)} == {m * n + m - n - 1}
    assert [type(x) for x in (n - n, n * 0, (n + 2) - n)] == [int] * 3


@hypothesis.given(DIMS, EXTENTS)
def test_division_undoes_multiplication(a, b):
    assert sizes.divide(a * b, b) == a


@pytest.mark.parametrize(("a", "b"), [(6, 4), (n, 2), (4, n), (n * 2 + 1, 2), (n, n * n), (n + m, n)])
def test_a_division_that_may_leave_a_rest_is_refused(a, b):
    assert sizes.divide(a, b) is None
    with pytest.raises(ArithmeticError, match="does not divide"):
        sizes.exactly(a, b)


@hypothesis.given(EXTENTS, EXTENTS)
def test_nothing_is_shared_once_the_gcd_is_taken_out(a, b):
    shared = sizes.gcd(a, b)
    assert sizes.gcd(sizes.exactly(a, shared), sizes.exactly(b, shared)) == 1


def test_extents_and_lone_symbols():
    assert [sizes.is_extent(x) for x in (3, n * m, 0, -n, n + 1)] == [True, True, False, False, False]
    assert [sizes.lone_symbol(x) for x in (m, m * 3, n * m, m + 1, 3)] == [*sizes.symbols([m]), None, None, None, None]
    assert sizes.estimate(n * m + 1, 10) == 101


DERIVED = st.recursive(
    st.sampled_from([n, m, 1, 2, -3]).map(lambda dim: (dim, value(dim))),
    lambda inner: st.one_of(
        st.tuples(inner, st.integers(1, 6)).map(lambda p: (p[0][0] // p[1], p[0][1] // p[1])),
        st.tuples(inner, inner).map(lambda p: (p[0][0] + 2 * p[1][0], p[0][1] + 2 * p[1][1])),
        st.tuples(inner, inner).map(lambda p: (p[0][0] - p[1][0], p[0][1] - p[1][1])),
        st.tuples(inner, inner).map(lambda p: (sizes.minimum(p[0][0], p[1][0]), min(p[0][1], p[1][1]))),
        st.tuples(inner, inner).map(lambda p: (sizes.maximum(p[0][0], p[1][0]), max(p[0][1], p[1][1]))),
        inner.map(lambda p: (sizes.extent(p[0]), p[1]) if p[1] > 0 else p),
    ),
)


@hypothesis.settings(max_examples=400)
@hypothesis.given(DERIVED, DERIVED)
def test_derived_sizes_have_their_values_and_bounds(first, second):
    (a, x), (b, y) = first, second
    assert value(a) == x >= sizes.least(a)
    assert x >= y or not sizes.at_least(a, b)


def test_a_size_that_is_reached_in_two_ways_has_one_form():
    half = sizes.divide_up(n, 2)
    assert sizes.divide_up(half, 2) == sizes.divide_up(n, 4)
    assert sizes.extent((sizes.extent(n + 2) - 3) // 2 + 1) == half
    assert sizes.extent(sizes.extent(n - 2) + 2) == n
