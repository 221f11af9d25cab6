"""What every rule is given: a kernel under construction, and ways to state what the rule relies on."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence, TypeVar

import numpy as np

from tf_ipu_ops.grappler.graph import Node, Output, TensorType
from tf_ipu_ops.ir import dtypes, sizes
from tf_ipu_ops.ir.builder import Builder
from tf_ipu_ops.ir.kernel import Buffer
from tf_ipu_ops.ir.sizes import Dim, Symbol
from tf_ipu_ops.ir.views import View

_Rule = TypeVar("_Rule", bound=Callable[..., Any])

_MOST_ASSUMPTIONS = 12

RULES: dict[str, Callable[..., Any]] = {}
"""By op: a function of the lowering, the node and its inputs' views, which returns its outputs' views."""


class Declined(Exception):
    """The node stays with TensorFlow. The message says why."""


class Unequal(Declined):
    """Two sizes that the op needs to be equal are not known to be."""

    def __init__(self, a: Dim, b: Dim) -> None:
        super().__init__(f"its operands have the sizes {a} and {b} where it needs equal ones")
        self.sizes = a, b


def rule(*ops: str) -> Callable[[_Rule], _Rule]:
    def register(function: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)


def equal(a: Sequence[Dim], b: Sequence[Dim]) -> None:
    require(len(a) == len(b), f"its operands have the ranks {len(a)} and {len(b)} where it needs equal ones")
    for x, y in zip(a, b):
        if x != y:
            raise Unequal(x, y)


def broadcastable(*shapes: Sequence[Dim]) -> None:
    """A size that is unknown is expected not to be 1."""
    for axis in range(1, max(map(len, shapes)) + 1):
        along = [shape[-axis] for shape in shapes if len(shape) >= axis and shape[-axis] != 1]
        equal(along[1:], along[:-1])


def known(x: View, what: str) -> list[Any]:
    """The elements of `x`, which are integers or `Size`s."""
    values = x.known
    require(values is not None, f"its {what} cannot be known before it runs")
    return list(values.reshape(-1).tolist())


def integers(x: View, what: str) -> list[int]:
    values = known(x, what)
    require(not sizes.symbols(values), f"its {what} cannot be known before it runs")
    return values


def axes(values: Sequence[int], rank: int) -> list[int]:
    require(all(-rank <= axis < rank for axis in values), "an axis is out of range")
    result = [axis % rank for axis in values]
    require(len(set(result)) == len(result), "an axis is repeated")
    return result


def axis(x: View, rank: int) -> int:
    require(x.size == 1, "its axis is not one number")
    return axes(integers(x, "axis"), rank)[0]


def shape_of(x: View) -> list[Dim]:
    """The shape that `x` holds."""
    shape = known(x, "shape")
    shape = list(map(sizes.extent, shape))
    require(x.rank == 1 and all(size == 0 or sizes.is_extent(size) for size in shape), "its shape is not valid")
    return shape


def binding(a: Dim, b: Dim) -> tuple[Symbol, Dim] | None:
    """A free symbol and the value that makes two extents equal, if there is such a pair."""
    if not (sizes.is_extent(a) and sizes.is_extent(b)):
        return None
    shared = sizes.gcd(a, b)
    a, b = sizes.exactly(a, shared), sizes.exactly(b, shared)
    for unknown, value in ((a, b), (b, a)):
        name = sizes.lone_symbol(unknown)
        if name is not None and not name.operands and name not in sizes.free_symbols([value]):
            return name, value
    return None


class Lowering(Builder):
    """Sizes that must be equal, but are not known to be, become a condition of the kernel.

    If it `may_bind`, those that differ by a free symbol raise `Unequal` instead, so that the symbol can be replaced.
    """

    def __init__(self, consumers: Mapping[Output, Sequence[Node]], may_bind: bool = False) -> None:
        super().__init__()
        self.consumers, self.may_bind = consumers, may_bind
        self.handles: dict[Output, View] = {}
        """Each variable as the kernel finds it."""
        self.assigned: dict[Buffer, View] = {}

    def lower(self, node: Node, view: Callable[[Output], View]) -> Sequence[View]:
        """Appends the stages of `node`. A variable's handle reaches its rule as it is."""
        self.origin = node.name
        operands = [x if x.type.dtype == "resource" else view(x) for x in node.inputs]
        first = len(self.kernel.stages)
        for attempts_left in reversed(range(_MOST_ASSUMPTIONS)):
            try:
                results = RULES[node.op](self, node, *operands)
                break
            except Unequal as unequal:
                self.assume_equal(*unequal.sizes)
                if not attempts_left:
                    raise Declined(str(unequal)) from None
                operands = self._resized(operands, *unequal.sizes)
        stages = self.kernel.stages[first:]
        require(all(0 not in stage.loops for stage in stages), "an operand is empty")
        results = [results] if isinstance(results, View) else results
        held = (x.known for x in (*operands, *results) if isinstance(x, View) and not x.buffer.is_constant)
        relied_on = sizes.all_symbols(value for values in held if values is not None for value in values.flat)
        relied_on |= sizes.symbols(size for x in results for size in x.shape)
        for name in relied_on if self.kernel.inputs else ():
            if name.kind == "extent":
                self.assume(name.operands[0], 1, "its result is empty")
        return [x if x.buffer.known is not None else self.original(x) for x in results]

    def assume(self, a: Dim, at_least: Dim, otherwise: str) -> None:
        """Makes the kernel refuse the sizes for which `a` is less. If all are, the reason is `otherwise`."""
        if not sizes.at_least(a, at_least):
            require(not sizes.at_least(at_least, a + 1), otherwise)
            self.kernel.conditions.setdefault(sizes.expanded(a - at_least), self.origin)

    def assume_equal(self, a: Dim, b: Dim) -> None:
        unequal = Unequal(sizes.extent(a), sizes.extent(b))
        if self.may_bind and binding(*unequal.sizes):
            raise unequal
        self.assume(a, b, str(unequal))
        self.assume(b, a, str(unequal))

    def _resized(self, operands: Sequence[Any], a: Dim, b: Dim) -> list[Any]:
        """`operands` with one of two equal sizes in place of the other: the plainer one, if they have a choice."""

        def resized(x: Any, old: Dim, new: Dim) -> Any:
            if not isinstance(x, View):
                return x
            values = x.known
            if values is not None and values.dtype == object:
                items = [new if sizes.extent(item) == old else item for item in values.flat]
                if items != list(values.flat):
                    return self.constant(np.array(items, object).reshape(values.shape), x.dtype)
            return x._replace(shape=tuple(new if size == old else size for size in x.shape))

        plainer, other = sorted((a, b), key=lambda size: (not isinstance(size, int), len(repr(size))))
        choices = ([resized(x, old, new) for x in operands] for old, new in ((other, plainer), (plainer, other)))
        return next((choice for choice in choices if choice != list(operands)), list(operands))

    def receive(self, expected: TensorType, is_constant: bool) -> View:
        """A tensor from outside the kernel."""
        dtype, shape, values = expected
        require(dtype in dtypes.ALL, f"{dtype} has no generated code")
        require(shape is not None, "an operand's rank is unknown")
        assert shape is not None
        require(values is not None or all(map(sizes.is_extent, shape)), "an operand is empty")
        return self.constant(values, dtype) if is_constant else self.argument(dtype, shape, values)

    def variable(self, handle: Output, dtype: str, shape: Sequence[Dim] | None) -> View:
        """The variable's value at this point of the kernel."""
        require(shape is not None and not sizes.symbols(shape), "the variable's shape can change")
        assert shape is not None
        if handle not in self.handles:
            require(dtype in dtypes.ALL and 0 not in shape, f"the variable is empty or holds {dtype}")
            self.handles[handle] = self.argument(dtype, shape, variable=True)
        start = self.handles[handle]
        require((start.dtype, start.shape) == (dtype, tuple(shape)), "the variable changes its type or shape")
        return self.assigned.get(start.buffer, start)
