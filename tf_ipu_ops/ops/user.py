"""Ops made from users' formulas."""

from __future__ import annotations

import functools
from typing import Any

from tf_ipu_ops.ir.formula import Expr, FormulaError, rewrite
from tf_ipu_ops.ops.op import Definition, Op

_MULTIPLIED_EXPONENTS = (1, 2, 3, 4)


def from_function(fn: Definition, gradient: Definition | None = None) -> Op:
    """An op from a Python formula, which is traced at once so that mistakes show where it is defined.

    `gradient` is as for `Op.define_gradient`. Without one, it is derived.
    """
    if not callable(fn):
        raise TypeError(f"An elementwise op is made from a function, but received {fn!r}.")
    op = Op(_traced(fn))
    operands = [op.signature.parameters[name] for name in op.inputs]
    if not operands or any(a.kind not in (a.POSITIONAL_ONLY, a.POSITIONAL_OR_KEYWORD) for a in operands):
        raise FormulaError(
            f"{op.name} needs one or more named positional operands, then parameters with defaults, as in "
            f"`(x, alpha=1.0)`, but its signature is `{op.signature}`."
        )
    if gradient is not None:
        op.define_gradient(_traced(gradient))
    op.formula("float32")
    for position in range(op.arity):
        op.gradient(position)
    return op


def _traced(fn: Definition) -> Definition:
    """`fn`, with errors that say what a formula may hold, and with small whole powers multiplied out."""

    @functools.wraps(fn, updated=())
    def traced(*args: Any, **kwargs: Any) -> Any:
        try:
            result = fn(*args, **kwargs)
        except FormulaError:
            raise
        except (TypeError, ValueError, AttributeError) as error:
            raise FormulaError(
                f"The formula raised {type(error).__name__}: {error}\nIts operands are symbolic scalars, not "
                "tensors. Use Python's operators and the functions of `tf_ipu_ops.formulas`, such as "
                "`formulas.exp(x)` for `tf.exp(x)`, and pass tensors and variables in as operands."
            ) from error
        return rewrite([result], _multiply_out)[0] if isinstance(result, Expr) else result

    return traced


def _multiply_out(node: Expr) -> Expr:
    if node.op == "pow" and node.args[1].op == "const" and node.args[1].value in _MULTIPLIED_EXPONENTS:
        return functools.reduce(Expr.__mul__, [node.args[0]] * int(node.args[1].value))
    return node
