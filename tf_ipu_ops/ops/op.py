"""An op: a Python function on scalar expressions, and what every back end derives from it."""

from __future__ import annotations

import inspect
import math
import numbers
from types import MappingProxyType
from typing import Any, Callable, Mapping, NamedTuple, Sequence, Union

import numpy as np

from tf_ipu_ops.ir import dtypes as types
from tf_ipu_ops.ir.derivative import derivative
from tf_ipu_ops.ir.formula import (
    Expr,
    Formula,
    FormulaError,
    Operand,
    cast,
    const,
    placeholder,
    rewrite,
    substitute,
    unify,
    walk,
)
from tf_ipu_ops.ir.simplify import is_constant, simplify

Parameter = Union[float, int, bool, None]
Definition = Callable[..., Any]

INPLACE_PRIORITY = 10

PRIMITIVE_OPS: dict[str, Op] = {}
"""The table's ops that are a single primitive. Their gradients differentiate that primitive in every formula."""


class Inplace(NamedTuple):
    variant: str
    operand: int
    priority: int


class Gradient(NamedTuple):
    op: Op
    reads: tuple[str | int, ...]
    """The operands of `op`: "dy" first, then the positions of the forward op's inputs, then "y", its output."""


class Op:
    """An elementwise function of `arity` operands of one dtype.

    The arguments of `definition` that have no default are the operands. The others are parameters: Python numbers,
    which become constants of the formula.
    """

    def __init__(self, definition: Definition, dtypes: Sequence[str] = types.FLOATS, name: str | None = None) -> None:
        self.python_name: str = getattr(definition, "__name__", "formula").strip("<>")
        self.name = name or "".join(word[:1].upper() + word[1:] for word in self.python_name.split("_"))
        self.doc = inspect.getdoc(definition) or ""
        self.signature = inspect.signature(definition)
        self.__name__, self.__signature__ = self.python_name, self.signature  # So that an op can be a definition.
        self.dtypes = tuple(dtypes)
        arguments = self.signature.parameters.values()
        self.inputs = tuple(a.name for a in arguments if a.default is a.empty)
        self.arity = len(self.inputs)
        self.parameters: Mapping[str, Parameter] = MappingProxyType(
            {a.name: self._checked(a.name, a.default) for a in arguments if a.default is not a.empty}
        )
        self.inplace: Inplace | None = Inplace(
            f"{self.name}{'Lhs' if self.arity > 1 else ''}Inplace", 0, INPLACE_PRIORITY
        )
        self._definition = definition
        self._given_gradient: Definition | None = None
        self._bindings = {repr(dict(self.parameters)): self}  # Shared by all the bindings of one definition.
        self._forget()

    def __repr__(self) -> str:
        return f"<Op {self.name} at {id(self):#x}>"  # Unique, since expressions are interned by it.

    def __deepcopy__(self, memo: object) -> Op:
        return self

    def __call__(self, *args: Operand | None, **kwargs: Any) -> Expr:
        """This op inside another formula, where it keeps its own gradient."""
        arguments = dict(self.signature.bind(*args, **kwargs).arguments)
        values = [arguments.pop(name) for name in self.inputs]
        if not any(isinstance(value, Expr) for value in values):
            raise FormulaError(
                f"In a formula, `{self.python_name}` needs an expression of the operands, but received {values}. "
                "Use `math` for constants, and the functions of `tf_ipu_ops` itself for tensors."
            )
        operands = unify(self.python_name, values)
        return Expr("call", operands, operands[0].dtype, self.bind(**arguments))

    @property
    def has_given_gradient(self) -> bool:
        return self._given_gradient is not None

    def define_gradient(self, gradient: Definition) -> Definition:
        """A decorator that gives the op a gradient, in place of the derived one.

        `gradient` asks by name for what it needs: `dy`, the op's operands and parameters, and its result, `y` (or
        `output`, if an operand is called `y`). It returns one expression for each operand, or None for 0.
        """
        known = ("dy", *self.signature.parameters, "output" if "y" in self.inputs else "y")
        unknown = [name for name in inspect.signature(gradient).parameters if name not in (*known, "output")]
        if unknown:
            raise FormulaError(f"{self.name}: the gradient may take the arguments {known}, but asks for {unknown}.")
        for op in self._bindings.values():
            op._given_gradient = gradient
            op._forget()
        return gradient

    def bind(self, **parameters: Any) -> Op:
        """This op with other values for some of its parameters."""
        if not parameters:
            return self
        values = dict(self.parameters)
        for name, value in parameters.items():
            if name not in values:
                raise TypeError(f"{self.name} has the parameters {list(values)}, but received `{name}`.")
            values[name] = self._checked(name, value)
        key = repr(values)
        if key not in self._bindings:
            bound = object.__new__(Op)
            vars(bound).update(vars(self), parameters=MappingProxyType(values))
            bound._forget()
            bound.body("float32")  # A definition rejects bad parameters by raising.
            self._bindings.setdefault(key, bound)
        return self._bindings[key]

    def formula(self, dtype: str) -> Formula:
        """The op in primitives alone. The half types are computed in float32 and rounded once."""
        if dtype not in self._formulas:
            if dtype not in self.dtypes:
                raise TypeError(f"{self.name} takes {', '.join(self.dtypes)}, but received {dtype}.")
            working = types.working_type(dtype)
            operands = [cast(placeholder(i, dtype), working) for i in range(self.arity)]
            (y,) = self._trace(rewrite, substitute([self.body(working)], operands), _lower)
            for node in walk([y]):
                if node.op == "const" and not types.holds(node.dtype, node.value):
                    raise FormulaError(f"{self.name}: The constant {node.value} is not a value of {dtype}.")
            self._formulas[dtype] = Formula((dtype,) * self.arity, (cast(y, dtype),))
        return self._formulas[dtype]

    def gradient(self, position: int) -> Gradient | None:
        """The elementwise gradient for operand `position`, or None if it is 0 everywhere."""
        if position not in self._gradients:
            self._gradients.setdefault(position, self._make_gradient(position))
        return self._gradients[position]

    def body(self, dtype: str) -> Expr:
        """The definition traced on inputs of a working type, with the ops that it calls left whole."""
        if dtype not in self._bodies:
            operands = (placeholder(i, dtype) for i in range(self.arity))
            self._bodies[dtype] = self._result(self._trace(self._definition, *operands, **self.parameters), dtype)
        return self._bodies[dtype]

    def _forget(self) -> None:
        self._bodies: dict[str, Expr] = {}
        self._formulas: dict[str, Formula] = {}
        self._gradients: dict[int, Gradient | None] = {}

    def _checked(self, name: str, value: Any) -> Parameter:
        if isinstance(value, (np.generic, np.ndarray)) and value.ndim == 0:
            value = value.item()
        if isinstance(value, int) or (value is None and self.signature.parameters[name].default is None):
            return value
        if not isinstance(value, numbers.Real):
            raise TypeError(f"{self.name}: `{name}` must be a Python number, but received {value!r}.")
        if math.isnan(value):
            raise ValueError(f"{self.name}: `{name}` must be a number, but received NaN.")
        return float(value)

    def _trace(self, function: Definition, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except FormulaError as error:
            raise FormulaError(f"{self.name}: {error}") from error

    def _result(self, value: Any, dtype: str) -> Expr:
        if isinstance(value, numbers.Real):
            return const(float(value), dtype)
        if not isinstance(value, Expr):
            raise FormulaError(f"{self.name} must return one expression of its operands, but returned {value!r}.")
        return cast(value, dtype)

    def _pullback(self, position: int, dtype: str) -> Expr | None:
        """The gradient for one operand, as an expression of the op's inputs, then `y`, then `dy`."""
        *operands, y, dy = (placeholder(i, dtype) for i in range(self.arity + 2))
        if self._given_gradient is None:
            return derivative(self.body(dtype), operands[position], dy, _chain)
        known = {"y": y, "output": y, **self.parameters, **dict(zip(self.inputs, operands)), "dy": dy}
        wanted = {name: known[name] for name in inspect.signature(self._given_gradient).parameters}
        given = self._trace(self._given_gradient, **wanted)
        results = given if isinstance(given, (tuple, list)) else [given] * (self.arity if given is None else 1)
        if len(results) != self.arity:
            raise FormulaError(f"{self.name} has {self.arity} operands, but its gradient returned {given!r}.")
        result = None if results[position] is None else self._result(results[position], dtype)
        return None if result is None or is_constant(result, 0) else result

    def _make_gradient(self, position: int) -> Gradient | None:
        pullbacks = {dtype: self._pullback(position, dtype) for dtype in ("float32", "float64")}
        bodies = {dtype: body for dtype, body in pullbacks.items() if body is not None}
        if not bodies:
            return None
        used = {node.value for node in walk(bodies.values()) if node.op == "input"}
        slots = [self.arity + 1, *sorted(used - {self.arity + 1})]

        def definition(*operands: Expr) -> Expr:
            return substitute([bodies[operands[0].dtype]], dict(zip(slots, operands)))[0]

        # `_` keeps these names apart from the operands', which hold an earlier `dy` at higher orders.
        names = [*(f"{name}_" if name.rstrip("_") in ("y", "dy") else name for name in self.inputs), "y", "dy"]
        arguments = [inspect.Parameter(names[slot], inspect.Parameter.POSITIONAL_OR_KEYWORD) for slot in slots]
        definition.__signature__ = inspect.Signature(arguments)  # type: ignore[attr-defined]
        definition.__name__ = self.python_name + (f"_arg{position}_grad" if self.arity > 1 else "_grad")
        name = self.name + (f"Arg{position}Grad" if self.arity > 1 else "Grad")
        reads: list[str | int] = [*range(self.arity), "y", "dy"]
        return Gradient(Op(definition, types.FLOATS, name), tuple(reads[slot] for slot in slots))


def _chain(node: Expr, position: int, tangent: Expr) -> Expr | None:
    """The chain rule through a called op, or through a primitive by the gradient of the op that stands for it."""
    op = node.value if node.op == "call" else PRIMITIVE_OPS.get(node.op)
    if op is None:
        raise FormulaError(f"`{node.op}` has no derivative: give the formula that uses it a gradient.")
    gradient = op.gradient(position)
    if gradient is None:
        return None
    known: dict[str | int, Expr] = {"dy": tangent, "y": node}
    known.update(enumerate(node.args))
    return substitute([gradient.op.body(node.dtype)], [known[read] for read in gradient.reads])[0]


def _lower(node: Expr) -> Expr:
    """A rule for `rewrite` that leaves only primitives."""
    if node.op == "call":
        return rewrite(node.value.formula(node.dtype)(*node.args), simplify)[0]
    return node.args[0] if node.op == "surrogate" else simplify(node)
