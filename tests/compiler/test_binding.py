"""The sizes that a plan finds from its arguments, against plain integer arithmetic."""

from __future__ import annotations

import operator

import hypothesis
import numpy as np
from hypothesis import strategies as st

from tests.compiler import launcher
from tf_ipu_ops import compiler
from tf_ipu_ops.compiler import Machine, planning, target
from tf_ipu_ops.compiler.binding import Symbols
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.interpreter import RefusedError
from tf_ipu_ops.ir.kernel import Buffer, Kernel, Tensor

NAMES = [sizes.symbol(i) for i in range(3)]
values = st.tuples(*[st.integers(1, 40)] * 3)
numbers = st.integers(1, 6)
# A tree is a number, the position of a symbol in a list, or an operation and its operands.
leaves = st.one_of(st.integers(0, 2).map(lambda i: [i]), st.integers(0, 2).map(lambda i: [i]), numbers)
trees = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.tuples(st.sampled_from(["+", "-", "*", "min", "max"]), inner, inner),
        st.tuples(st.sampled_from(["//", "up"]), inner, leaves),
    ),
    max_leaves=5,
)
_SHARED = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv}
_PLAIN = {**_SHARED, "min": min, "max": max, "up": lambda a, b: -(-a // b)}
_SYMBOLIC = {**_SHARED, "min": sizes.minimum, "max": sizes.maximum, "up": sizes.divide_up}
many = hypothesis.settings(max_examples=3 * hypothesis.settings().max_examples)


def worked_out(tree, symbols, operations=_PLAIN):
    if isinstance(tree, tuple):
        return operations[tree[0]](*(worked_out(operand, symbols, operations) for operand in tree[1:]))
    return symbols[tree[0]] if isinstance(tree, list) else tree


def bound(axes, actual):
    """The free symbols that a plan finds, for arguments that have one of `axes` each."""
    dims = [sizes.extent(worked_out(tree, NAMES, _SYMBOLIC)) for tree in axes]
    tensors = [Tensor(Buffer("bool", dim), (dim,)) for dim in dims]
    free = sorted(sizes.free_symbols(dims))
    probes = [Tensor(tensors[0].buffer, (name.size,)) for name in free]
    kernel, machine = Kernel(inputs=tensors, outputs=probes), Machine(target.NAMED["haswell"])
    record = planning.Draft(
        kernel, machine, compiler.compile(kernel, machine).schedules, (), launcher.dtype_number
    ).record
    symbols = launcher.bind(record, [np.broadcast_to(False, [size]) for size in actual])
    found = {name.size: launcher.evaluate(x.shape[0], symbols) for name, x in zip(free, record.outputs)}
    return [found.get(name, 1) for name in NAMES]


@many
@hypothesis.given(trees, values)
def test_a_size_has_the_value_of_its_arithmetic(tree, truth):
    table = Symbols([Tensor(Buffer("bool", sizes.product(NAMES)), tuple(NAMES))])
    size = table.size(worked_out(tree, NAMES, _SYMBOLIC))
    symbols = launcher.define(table.definitions, [np.empty(truth, bool)], [])
    assert launcher.evaluate(size, symbols) == worked_out(tree, truth)


@many
@hypothesis.given(st.lists(trees, min_size=1, max_size=3), values, st.lists(st.integers(-2, 2), max_size=3))
def test_what_is_accepted_is_explained(axes, truth, errors):
    exact = [worked_out(tree, truth) for tree in axes]
    hypothesis.assume(min(exact) >= 1)
    actual = [max(0, size + error) for size, error in zip(exact, [*errors, 0, 0, 0])]
    try:
        found = bound(axes, actual)
    except RefusedError:
        return
    assert min(found) >= 1 and min(actual) >= 1
    assert [worked_out(tree, found) for tree in axes] == actual


def stages_of(start):
    """A size as layers change it: by padding, cropping, striding and repeating."""
    steps = st.lists(st.tuples(st.sampled_from(["+", "-", "*", "//", "up"]), numbers), max_size=4)

    def tree(chosen):
        size = start
        for operation, number in chosen:
            size = (operation, size, number)
        return size

    return steps.map(tree)


@many
@hypothesis.given(st.lists(st.one_of(stages_of([0]), stages_of([1])), min_size=1, max_size=4), values)
@hypothesis.example([("//", ("*", [0], 2), 3)], (2, 1, 1))
def test_the_sizes_of_a_model_s_layers_are_accepted(axes, truth):
    actual = [worked_out(tree, truth) for tree in axes]
    hypothesis.assume(min(actual) >= 1)
    found = bound(axes, actual)
    assert [worked_out(tree, found) for tree in axes] == actual


@many
@hypothesis.given(st.permutations([[0], ("*", [0], [1]), ("+", ("*", [0], [1]), [2])]), st.integers(1, 3), values)
def test_products_and_sums_are_accepted_in_any_order(axes, count, truth):
    actual = [worked_out(tree, truth) for tree in axes[:count]]
    found = bound(axes[:count], actual)
    assert [worked_out(tree, found) for tree in axes[:count]] == actual


def test_a_size_is_read_from_an_argument_s_values_or_from_its_number_of_elements():
    n, m, _ = NAMES
    table = Symbols(
        [Tensor(Buffer("int32", 2, np.array([4, n], object)), (2,)), Tensor(Buffer("bool", 3 * n * m), None)]
    )
    size = table.size(100 * n + m)
    symbols = launcher.define(table.definitions, [np.int32([4, 5]), np.empty((15, 7), bool)], [])
    assert launcher.evaluate(size, symbols) == 507
