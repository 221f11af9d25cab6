"""Applies an op to tensors: chooses its route, and gives TensorFlow the table's gradients.

Eagerly, an op is the custom op. In a trace it is its stock form, closed by a *mark*: an IdentityN of the result and
the operands, which names the op and carries its gradient. So whatever stores or compiles a trace finds stock ops only,
and the pass replaces a mark only in the graph that executes. Gradients are ops too, so they have any order.
"""

from __future__ import annotations

import functools
import itertools
import weakref
import zlib
from typing import AbstractSet, Any, Callable, Sequence

import tensorflow as tf

from tf_ipu_ops import compat
from tf_ipu_ops.custom_ops import broadcasting, eager, stock
from tf_ipu_ops.custom_ops.mark_attributes import FORMULA_ATTRIBUTE, NAME_ATTRIBUTE
from tf_ipu_ops.custom_ops.operands import check
from tf_ipu_ops.custom_ops.poplar import binding as poplar
from tf_ipu_ops.ir import serialize
from tf_ipu_ops.ops import Gradient, Op

before_first_mark: list[Callable[[], None]] = []
"""Each is called once, before the next op is traced: whoever replaces marks gets ready here."""

Positions = AbstractSet[int]
_NONE: Positions = frozenset()
_mark_numbers = itertools.count()
_stored_gradients: weakref.WeakSet[tf.Graph] = weakref.WeakSet()
_dumps = functools.lru_cache(maxsize=1024)(serialize.dumps)


def apply(op: Op, operands: Sequence[tf.Tensor], constant: Positions = _NONE, full: Positions = _NONE) -> tf.Tensor:
    """`op` of dense tensors. The `constant` ones get no gradient; the `full` ones have the result's shape."""
    context = compat.eager_context()
    if context.executing_eagerly():
        y = eager.run(op, operands, context)
    else:
        with tf.name_scope(op.name):
            # A tensor from outside the graph must be captured while the tapes still look on.
            operands = [tf.identity(x) for x in operands]
            with compat.stop_recording():
                y = _trace(op, operands, constant, full)
    if not compat.nothing_records():
        wanted = [0]  # The tapes themselves ignore a step whose one operand they do not watch.
        if op.arity > 1:
            wanted = [i for i, x in enumerate(operands) if i not in constant and compat.is_watched(x)]
        if wanted:
            compat.record(op.name, y, operands, _Pullback(op, operands, y, wanted, constant, full))
    return y


def _trace(op: Op, operands: list[tf.Tensor], constant: Positions, full: Positions) -> tf.Tensor:
    check(op, [x.dtype for x in operands], [x.shape for x in operands])
    dtype = operands[0].dtype
    while before_first_mark:
        before_first_mark.pop()()
    formula = op.formula(dtype.name)
    on_ipu = poplar.evaluate(op.name, formula, operands)
    (y,) = stock.evaluate(formula, operands) if on_ipu is None else [on_ipu]
    node = tf.identity_n([y, *operands])[0].op
    if on_ipu is None:  # A Poplar call is final: its IdentityN carries the gradient, but is no mark.
        compat.set_string_attribute(node, NAME_ATTRIBUTE, op.name)
        compat.set_string_attribute(node, FORMULA_ATTRIBUTE, _dumps(formula))
    if dtype.is_floating:
        _MarkGradient(op, constant, full, node).attach()
    return node.outputs[0]


class _Pullback:
    """Maps the result's gradient to the `wanted` operands'. It keeps alive only what their formulas read."""

    __slots__ = ("constant", "extents", "full", "kept", "op", "wanted")

    def __init__(
        self,
        op: Op,
        operands: Sequence[tf.Tensor],
        y: tf.Tensor,
        wanted: Sequence[int],
        constant: Positions = _NONE,
        full: Positions = _NONE,
    ) -> None:
        self.op, self.wanted, self.constant, self.full = op, wanted, constant, full
        self.extents = list(map(broadcasting.extent, operands)) if op.arity > 1 else [()]
        self.kept: dict[str | int, tf.Tensor] = {}
        for i in wanted:
            gradient = op.gradient(i)
            for read in gradient.reads[1:] if gradient else ():
                self.kept[read] = y if isinstance(read, str) else operands[read]

    def __call__(self, dy: tf.Tensor | tf.IndexedSlices) -> list[tf.Tensor | None]:
        dy = tf.convert_to_tensor(dy) if isinstance(dy, tf.IndexedSlices) else dy
        reductions = [None if i in self.full else broadcasting.reduction(self.extents, i) for i in range(self.op.arity)]
        results: list[tf.Tensor | None] = [None] * self.op.arity
        for i in self.wanted:
            gradient, reduce = self.op.gradient(i), reductions[i]
            dx = self._elementwise(gradient, dy, reductions) if gradient else tf.zeros_like(dy)
            results[i] = reduce(dx) if reduce else dx
        return results

    def _elementwise(self, gradient: Gradient, dy: tf.Tensor, reductions: Sequence[Any]) -> tf.Tensor:
        reads = gradient.reads
        if len(reads) == 1 and gradient.op.formula("float32").outputs[0].op == "input":
            return dy  # As for a sum: no copy is needed.
        constant = {i for i, read in enumerate(reads) if read in self.constant}
        full = {i for i, read in enumerate(reads) if isinstance(read, str) or not reductions[read]}
        return apply(gradient.op, [dy, *(self.kept[read] for read in reads[1:])], constant, full)


class _MarkGradient:
    """The gradient of one mark. TensorFlow's registry never drops it, so it must not keep the graph alive."""

    def __init__(self, op: Op, constant: Positions, full: Positions, node: tf.Operation) -> None:
        self.op, self.constant, self.full, self.node = op, constant, full, weakref.ref(node)
        compat.skip_autograph(self)

    def attach(self) -> None:
        """Registers this under a name of its own, for which `tf.saved_model.save` stores a traced gradient.

        A stored gradient works neither in a loop or branch nor within another stored gradient. A mark there gets one
        that lasts for this process only, and a loaded export differentiates its stock form.
        """
        node: Any = self.node()
        if compat.is_control_flow_body(node.graph) or node.graph in _stored_gradients:
            compat.set_unsaved_gradient(node, self)
            return
        # The checksum keeps a name in a graph from another process from meaning another op in this one.
        identity = _dumps(self.op.formula(node.outputs[0].dtype.name)), sorted(self.constant), sorted(self.full)
        name = f"Ipu{self.op.name}-{zlib.crc32(repr(identity).encode()):08x}-{next(_mark_numbers)}"
        tf.RegisterGradient(name)(self)
        compat.set_string_attribute(node, "_gradient_op_type", name)

    def __call__(self, node: Any, dy: tf.Tensor | None, *unused: Any) -> list[tf.Tensor | None]:
        if node is None:  # tf.saved_model.save is tracing the gradient.
            node = self.node()
            _stored_gradients.add(tf.compat.v1.get_default_graph())
        if dy is None:
            return [None] * len(node.inputs)
        wanted = [i for i in range(self.op.arity) if i not in self.constant]
        return [None, *_Pullback(self.op, list(node.inputs)[1:], node.outputs[0], wanted, self.constant, self.full)(dy)]


def _vectorize_mark(inputs: Any) -> list[Any] | None:
    """A mark under `tf.vectorized_map` is the op on whole batches. TensorFlow's own rule would lose its gradient."""
    gradient = compat.gradient_function(inputs.op)
    if not isinstance(gradient, _MarkGradient):
        return None
    passed_on = list(inputs.inputs[1:])
    inputs.expanddim_inputs_for_broadcast()
    return [compat.stacked(apply(gradient.op, [x.t for x in inputs.inputs[1:]], gradient.constant)), *passed_on]


compat.extend_vectorizer("IdentityN", _vectorize_mark)


@tf.RegisterGradient(eager.OP_TYPE)
def _custom_op_gradient(node: tf.Operation, dy: tf.Tensor) -> list[tf.Tensor | None]:
    op = eager.op_of(node.get_attr("kernel"))
    return _Pullback(op, list(node.inputs), node.outputs[0], range(op.arity))(dy)
