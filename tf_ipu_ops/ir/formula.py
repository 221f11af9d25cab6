"""Formulas: scalar DAGs over the primitives.

Equal expressions are one object, so common subexpressions are shared by construction. `==` builds a
comparison like the other operators: test identity with `is`, and keep expressions in sets and dicts.
"""

from __future__ import annotations

import numbers
import operator
import weakref
from dataclasses import dataclass
from typing import Any, Callable, Iterable, Mapping, Sequence, Union

import numpy as np

from tf_ipu_ops import locks
from tf_ipu_ops.ir import dtypes
from tf_ipu_ops.ir.primitives import PRIMITIVES

Operand = Union["Expr", float, int, bool]

_interned: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()
_interning = locks.fork_safe()


class FormulaError(TypeError):
    """A formula asks for something that the primitives cannot express."""


# NumPy's ufuncs whose names differ from the primitives' by more than "arc" for "a".
_UFUNCS = {
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "true_divide": "div", "power": "pow"},
    **{"negative": "neg", "absolute": "abs", "fabs": "abs", "equal": "eq", "not_equal": "ne"},
    **{"less": "lt", "less_equal": "le", "greater": "lt", "greater_equal": "le"},
    **{f"{kind}_{op}": op for kind in ("logical", "bitwise") for op in ("and", "or", "xor", "not")},
}


def _unknown_to_formulas(name: str) -> FormulaError:
    return FormulaError(
        f"NumPy's `{name}` cannot be used in a formula, which maps scalars to a scalar. Use Python's operators and "
        "the functions of `tf_ipu_ops.formulas`, such as `formulas.square`, `formulas.sign` and `formulas.clip`."
    )


def _operator(op: str, reflected: bool = False) -> Callable[[Expr, Operand], Expr]:
    if reflected:
        return lambda self, other: apply(op, other, self)
    return lambda self, other: apply(op, self, other)


class Expr:
    """One node: a primitive, or `input`, `const`, `cast` or `select`.

    `value` is an input's position or a constant's number, which is rounded to `dtype` where it is used.
    """

    __slots__ = ("__weakref__", "args", "dtype", "op", "value")
    op: str
    args: tuple[Expr, ...]
    dtype: str
    value: Any

    def __new__(cls, op: str, args: tuple[Expr, ...], dtype: str, value: Any = None) -> Expr:
        key = (op, dtype, repr(value), *map(id, args))  # repr tells -0.0 from 0.0, and equates NaNs.
        with _interning:
            node = _interned.get(key)
            if node is None:
                node = _interned[key] = super().__new__(cls)
                node.op, node.args, node.dtype, node.value = op, args, dtype, value
        return node

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __lshift__, __rshift__ = _operator("xor"), _operator("shl"), _operator("shr")
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __pos__(self) -> Expr:
        return self

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __invert__(self) -> Expr:
        return apply("not", self)

    def __bool__(self) -> bool:
        raise FormulaError(
            "A formula cannot branch in Python, because it is traced once for all elements. Write "
            "`where(condition, a, b)` for `if`, `&`, `|` and `~` for `and`, `or` and `not`, and "
            "`maximum` and `minimum` for `max` and `min`."
        )

    def __float__(self) -> float:
        raise FormulaError(
            "A formula's operands are symbolic, so `math` and `float` cannot take them. Use the functions of "
            "`tf_ipu_ops.formulas`: write `formulas.exp(x)` for `math.exp(x)`."
        )

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Operand, **options: Any) -> Expr:
        op = _UFUNCS.get(ufunc.__name__, ufunc.__name__.replace("arc", "a"))
        if method == "__call__" and not options and op in PRIMITIVES and PRIMITIVES[op].portable:
            return apply(op, *(operands[::-1] if ufunc.__name__.startswith("greater") else operands))
        raise _unknown_to_formulas(ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}")

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Expr:
        if function.__name__ == "where":
            return select(*args)
        raise _unknown_to_formulas(function.__name__)

    def __repr__(self) -> str:
        return f"<{self.dtype} {self.op}{'' if self.value is None else f' {self.value!r}'}>"


def placeholder(position: int, dtype: str) -> Expr:
    """The formula's input number `position`."""
    return Expr("input", (), dtype, position)


def const(value: float, dtype: str) -> Expr:
    if dtype in dtypes.FLOATS:
        return Expr("const", (), dtype, float(value))
    if not float(value).is_integer():
        raise FormulaError(f"The constant {value!r} is not a value of {dtype}.")
    return Expr("const", (), dtype, bool(value) if dtype == "bool" else int(value))


def cast(x: Expr, dtype: str) -> Expr:
    return x if x.dtype == dtype else Expr("cast", (x,), dtype)


def bitcast(x: Expr, dtype: str) -> Expr:
    """The same bits as a type of the same size. Only the CPU back end has it."""
    if x.op == "bitcast":
        x = x.args[0]
    return x if x.dtype == dtype else Expr("bitcast", (x,), dtype)


def select(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    """`if_true` where `condition` holds. The other branch's NaN or infinity has no effect."""
    if not isinstance(condition, Expr) or condition.dtype != "bool":
        raise FormulaError(f"`where` needs a comparison as its condition, but received {condition!r}.")
    if not isinstance(if_true, Expr) and not isinstance(if_false, Expr):
        if_true = const(if_true, _compared_type(condition))
    branches = unify("where", (if_true, if_false))
    return Expr("select", (condition, *branches), branches[0].dtype)


def _compared_type(x: Expr) -> str:
    """The type of the numbers that the condition `x` is about."""
    return _compared_type(x.args[0]) if x.dtype == "bool" and x.args else x.dtype


def apply(op: str, *operands: Operand) -> Expr:
    """The primitive `op` of `operands`. Python numbers take the type of the expression beside them."""
    primitive = PRIMITIVES[op]
    args = unify(op, operands)
    if len(args) != primitive.arity:
        raise FormulaError(f"`{op}` takes {primitive.arity} operands, but received {len(args)}.")
    if args[0].dtype not in primitive.dtypes:
        raise FormulaError(f"`{op}` is not defined for {args[0].dtype}.")
    return Expr(op, args, "bool" if primitive.returns_bool else args[0].dtype)


def unify(op: str, operands: Sequence[Operand]) -> tuple[Expr, ...]:
    """`operands` as expressions of one dtype."""
    types = {x.dtype for x in operands if isinstance(x, Expr)}
    for x in operands:
        if not isinstance(x, (Expr, numbers.Real, np.bool_)) and not (isinstance(x, np.ndarray) and x.ndim == 0):
            raise FormulaError(
                f"`{op}` takes expressions and Python numbers, but received a {type(x).__name__}. "
                "Pass tensors, variables and arrays to the op as operands."
            )
    if len(types) > 1 and "bool" in types:
        raise FormulaError(f"`{op}` cannot mix a comparison with numbers: write `where(condition, x, 0)`.")
    if len(types) != 1:
        raise FormulaError(f"`{op}` needs operands of one dtype, but received {list(operands)}.")
    (dtype,) = types
    return tuple(x if isinstance(x, Expr) else const(x, dtype) for x in operands)


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Every node under `roots`, once, operands before their users."""
    order: dict[Expr, None] = {}
    stack = list(roots)[::-1]
    while stack:
        node = stack[-1]
        for arg in node.args:
            if arg not in order:
                stack.append(arg)
                break
        else:
            order[stack.pop()] = None
    return list(order)


def rewrite(roots: Sequence[Expr], rule: Callable[[Expr], Expr]) -> list[Expr]:
    """Rebuilds `roots` from the leaves up; `rule` sees each node with its operands already rewritten."""
    new: dict[Expr, Expr] = {}
    for node in walk(roots):
        args = tuple(map(new.__getitem__, node.args))
        is_same = all(map(operator.is_, args, node.args))
        new[node] = rule(node if is_same else Expr(node.op, args, node.dtype, node.value))
    return [new[root] for root in roots]


def substitute(roots: Sequence[Expr], inputs: Sequence[Expr] | Mapping[int, Expr]) -> list[Expr]:
    """`roots` with input number i replaced by `inputs[i]`."""
    return rewrite(roots, lambda node: inputs[node.value] if node.op == "input" else node)


@dataclass(frozen=True, eq=False)
class Formula:
    """A function from scalars of `input_dtypes` to the scalars `outputs`."""

    input_dtypes: tuple[str, ...]
    outputs: tuple[Expr, ...]

    def __call__(self, *args: Expr) -> list[Expr]:
        is_as_traced = len(args) == len(self.input_dtypes) and all(
            x.op == "input" and (x.value, x.dtype) == own for x, own in zip(args, enumerate(self.input_dtypes))
        )
        return list(self.outputs) if is_as_traced else substitute(self.outputs, args)

    def resolved(self, precise: bool) -> Formula:
        """This formula with each `refined` node replaced by its precise or its plain operand."""
        outputs = rewrite(self.outputs, lambda node: node.args[precise] if node.op == "refined" else node)
        return Formula(self.input_dtypes, tuple(outputs))
