"""What every rule is given: a kernel under construction, and ways to state what the rule relies on."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence, TypeVar

from tf_ipu_ops.grappler.graph import Node, Output, TensorType
from tf_ipu_ops.ir import dtypes, sizes
from tf_ipu_ops.ir.builder import Builder
from tf_ipu_ops.ir.kernel import Buffer
from tf_ipu_ops.ir.sizes import Dim
from tf_ipu_ops.ir.views import View

_Rule = TypeVar("_Rule", bound=Callable[..., Any])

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
    require(x.rank == 1 and all(size == 0 or sizes.is_extent(size) for size in shape), "its shape is not valid")
    return shape


class Lowering(Builder):
    def __init__(self, consumers: Mapping[Output, Sequence[Node]]) -> None:
        super().__init__()
        self.consumers = consumers
        self.handles: dict[Output, View] = {}
        """Each variable as the kernel finds it."""
        self.assigned: dict[Buffer, View] = {}

    def lower(self, node: Node, view: Callable[[Output], View]) -> Sequence[View]:
        """Appends the stages of `node`. A variable's handle reaches its rule as it is."""
        self.origin = node.name
        operands = [x if x.type.dtype == "resource" else view(x) for x in node.inputs]
        first = len(self.kernel.stages)
        results = RULES[node.op](self, node, *operands)
        require(all(0 not in stage.loops for stage in self.kernel.stages[first:]), "an operand is empty")
        results = [results] if isinstance(results, View) else results
        return [x if x.buffer.known is not None else self.original(x) for x in results]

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
