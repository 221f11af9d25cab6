"""Puts a formula into a trace as a call of the Poplar library."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import weakref
from typing import Any, Iterator, NamedTuple, Sequence

import tensorflow as tf

from tf_ipu_ops import compat
from tf_ipu_ops.custom_ops.poplar import build, replicas
from tf_ipu_ops.custom_ops.poplar.lowering import Unsupported, lower
from tf_ipu_ops.ir import serialize
from tf_ipu_ops.ir.formula import Formula, placeholder
from tf_ipu_ops.ops import TABLE

# popnn's Relu turns NaN into 0. Its Swish and GELUs give NaN at -inf, and its hard sigmoid has another slope.
_POPNN_OPS = ("ReluGrad", "Sigmoid", "SigmoidGrad", "Tanh", "TanhGrad")

_deferred = contextvars.ContextVar("deferred", default=False)
_constancy: weakref.WeakKeyDictionary[tf.Operation, bool] = weakref.WeakKeyDictionary()

if compat.graphcore():
    compat.key_ipu_traces_by_device()


class Call(NamedTuple):
    """A symbol of the library with its arguments."""

    symbol: str
    attributes: str
    order: tuple[int, ...]
    """The formula's inputs, in the order in which the symbol takes them."""
    dtype: str
    shape: tf.TensorShape


def evaluate(name: str, formula: Formula, operands: Sequence[tf.Tensor]) -> tf.Tensor | None:
    """The formula as a custom op, or None if this trace should have stock ops."""
    if compat.graphcore() is None or _deferred.get() or not compat.is_tracing_for_ipu():
        return None
    if all(map(is_constant, operands)):
        return None  # XLA folds stock ops, and may need the value for a shape.
    if replicas.ipu_count() != 1 and not any(map(replicas.differs, operands)):
        return None
    try:
        call = plan(name, formula, [x.shape for x in operands])
    except Unsupported:
        return None
    return emit(call, operands, name)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Leaves the ops that are traced meanwhile as marks, for a pass that will replace them."""
    token = _deferred.set(True)
    try:
        yield
    finally:
        _deferred.reset(token)


def plan(name: str, formula: Formula, shapes: Sequence[tf.TensorShape], overwritten: int | None = None) -> Call:
    """The call for the op `name`, which has one output. The input `overwritten` must be like that output."""
    if not all(shape.is_fully_defined() for shape in shapes):
        raise Unsupported("a shape is not static")
    shape = functools.reduce(tf.broadcast_static_shape, shapes)
    if shape.num_elements() == 0:
        raise Unsupported("it has no elements")
    (y,) = formula.outputs
    is_elementwise = all(other == shape for other in shapes)
    positions = range(len(shapes))
    suffix = "" if overwritten is None else "Inplace"
    if calls_popnn(name, formula) and is_elementwise:
        return Call(f"IpuOps{name}{suffix}", "", tuple(positions), y.dtype, shape)
    first = overwritten or 0  # An in-place symbol overwrites input 0.
    order = (first, *(i for i in positions if i != first))
    symbol = f"IpuOps{'' if is_elementwise else 'Broadcasting'}Map{suffix}"
    return Call(symbol, _attributes(formula, order), order, y.dtype, shape)


def emit(call: Call, operands: Sequence[tf.Tensor], name: str) -> tf.Tensor:
    """Adds `call` to the default graph. Builds the library if need be."""
    with tf.compat.v1.get_default_graph().gradient_override_map({"IpuUserOp": "IpuOpsPoplarCall"}):
        (y,) = compat.graphcore().custom_ops.precompiled_user_op(
            [operands[i] for i in call.order],
            str(build.library_path()),
            outs={"output_types": [tf.as_dtype(call.dtype)], "output_shapes": [call.shape]},
            name=name,
            op_name=call.symbol,
            attributes=call.attributes,
        )
    return y


def is_constant(tensor: tf.Tensor) -> bool:
    """Whether `tensor` follows from constants and shapes alone."""
    path = [] if tensor.op in _constancy else [tensor.op]
    while path:
        node = path[-1]
        if node not in _constancy:
            _constancy[node] = node.type in ("Const", "Shape", "ShapeN", "Size", "Rank")
            if _constancy[node] or not node.inputs or node.op_def.is_stateful:
                path.pop()
                continue
        unknown = next((x.op for x in node.inputs if not _constancy.get(x.op)), None)
        if unknown is None or unknown in _constancy:
            _constancy[path.pop()] = unknown is None
        else:
            path.append(unknown)
    return _constancy[tensor.op]


def calls_popnn(name: str, formula: Formula) -> bool:
    """Whether popnn has vertices for the op `name`, with its values."""
    (y,) = formula.outputs
    if name not in _POPNN_OPS or y.dtype not in ("float16", "float32"):
        return False
    plain = TABLE[name].formula(y.dtype)  # Without parameters.
    return y is plain.outputs[0] and formula.input_dtypes == plain.input_dtypes


@functools.lru_cache(maxsize=4096)
def _attributes(formula: Formula, order: tuple[int, ...]) -> str:
    inputs = [placeholder(order.index(i), dtype) for i, dtype in enumerate(formula.input_dtypes)]
    reordered = Formula(tuple(formula.input_dtypes[i] for i in order), tuple(formula(*inputs)))
    return serialize.dumps(lower(reordered))


@tf.RegisterGradient("IpuOpsPoplarCall")
def _refuse_gradient(node: tf.Operation, *_: Any) -> None:
    """An op's gradient belongs to the IdentityN that closes it, so only the pass's own calls get here."""
    raise LookupError(
        f"{node.name} was made by the pass, which runs after differentiation. Take the gradient inside the function "
        "that is given to `strategy.run`, or with a tf.GradientTape around the call."
    )
