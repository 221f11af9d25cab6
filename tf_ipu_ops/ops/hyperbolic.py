"""The hyperbolic functions and their inverses."""

from __future__ import annotations

from tf_ipu_ops.ir.derivative import surrogate
from tf_ipu_ops.ir.formula import Expr, apply
from tf_ipu_ops.ops.power import inverse_root
from tf_ipu_ops.ops.table import define


@define()
def sinh(x: Expr) -> Expr:
    """sinh x"""
    return apply("sinh", x)


@sinh.define_gradient
def _sinh_grad(dy: Expr, x: Expr) -> Expr:
    return dy * cosh(x)


@define()
def cosh(x: Expr) -> Expr:
    """cosh x"""
    return apply("cosh", x)


@cosh.define_gradient
def _cosh_grad(dy: Expr, x: Expr) -> Expr:
    return dy * sinh(x)


@define()
def tanh(x: Expr) -> Expr:
    """tanh x

    The gradient reads only the output, so its error bound is absolute.
    """
    return apply("tanh", x)


@tanh.define_gradient
def _tanh_grad(dy: Expr, y: Expr) -> Expr:
    return dy * (1 - y * y)


@define()
def asinh(x: Expr) -> Expr:
    """arsinh x"""
    return apply("asinh", x)


@asinh.define_gradient
def _asinh_grad(dy: Expr, x: Expr) -> Expr:
    return dy * inverse_root(x)


@define()
def acosh(x: Expr) -> Expr:
    """arcosh x"""
    return apply("acosh", x)


@acosh.define_gradient
def _acosh_grad(dy: Expr, x: Expr) -> Expr:
    return dy * inverse_root(x, 1, -1)


@define()
def atanh(x: Expr) -> Expr:
    """artanh x"""
    return apply("atanh", x)


@atanh.define_gradient
def _atanh_grad(dy: Expr, x: Expr) -> Expr:
    inverse = inverse_root(x, -1, 1)
    return surrogate(dy / ((1 - x) * (1 + x)), dy * inverse * inverse)
