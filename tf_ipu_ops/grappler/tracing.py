"""Traces a function that is not going to run, and leaves it fit to run later."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator, Mapping, Sequence

import tensorflow as tf

from tf_ipu_ops import compat


class TracingError(Exception):
    """The function cannot be traced. Its `__cause__` says why."""


@contextlib.contextmanager
def harmless(fn: Callable[..., Any], args: Sequence[Any]) -> Iterator[None]:
    """A context in which to trace a function that only calls `fn(*args)`."""
    is_nested = compat.is_tf_function(fn) or compat.is_tf_function(type(fn).__call__)
    eagerly = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(False)
    try:
        with tf.variable_creator_scope(_Initializer(args, is_nested)):
            yield
    except Exception as error:
        raise TracingError from error
    finally:
        tf.config.run_functions_eagerly(eagerly)


def stand_ins(args: Sequence[Any]) -> Any:
    """`args` with a tensor for each `tf.TensorSpec`, for a call that reads none of them."""

    def stand_in(x: Any) -> Any:
        if not isinstance(x, tf.TensorSpec):
            return x
        return tf.zeros([1 if size is None else size for size in x.shape] if x.shape.rank else [], x.dtype)

    return tf.nest.map_structure(stand_in, args)


class _Initializer:
    """Gives a value to each variable that a function makes from its arguments, or else refuses to make it.

    TensorFlow leaves that to the first call, but the function keeps the variable all the same and would find it empty.
    `is_nested` says that the function is a `tf.function`, with a trace of its own inside the outer one.
    """

    def __init__(self, args: Sequence[Any], is_nested: bool) -> None:
        self._values = [x for x in tf.nest.flatten(args) if hasattr(x, "dtype") and not isinstance(x, tf.Variable)]
        self._depth = 1 + is_nested
        self._postponed: list[tuple[tf.Variable, tf.Tensor]] = []
        """Variables that TensorFlow would give a value after the trace."""

    def __call__(self, create: Callable[..., tf.Variable], initial_value: Any = None, **arguments: Any) -> tf.Variable:
        if tf.executing_eagerly():
            return create(initial_value=initial_value, **arguments)
        value = initial_value() if callable(initial_value) else initial_value
        if not tf.is_tensor(value) or isinstance(value, tf.Variable) or hasattr(value, "numpy"):
            return create(initial_value=value, **arguments)
        if _ancestors(value).isdisjoint(x.op for x in _parameters(value.graph)):
            self._postponed.append((create(initial_value=value, **arguments), value))
            return self._postponed[-1][0]
        feeds = self._feeds(value.graph)
        with tf.init_scope():
            while self._postponed:  # The new value may depend on them.
                variable, earlier = self._postponed.pop(0)
                variable.assign(_evaluate(earlier, {}))
            return create(initial_value=_evaluate(value, feeds), **arguments)

    def _feeds(self, graph: tf.Graph) -> dict[str, Any]:
        parameters, depth, outer = _parameters(graph), 0, graph
        while outer.building_function:
            depth, outer = depth + 1, outer.outer_graph
        has_values = not any(isinstance(x, tf.TensorSpec) for x in self._values)
        if not (has_values and depth == self._depth and len(parameters) == len(self._values)):
            compat.forget_unfinished_first_traces()
            raise ValueError("it makes a variable from values that only a real call can give")
        with tf.init_scope():
            return {x.name: tf.convert_to_tensor(value, x.dtype) for x, value in zip(parameters, self._values)}


def _parameters(graph: Any) -> list[tf.Tensor]:
    """The placeholders of a trace in the making, but for those of variables and other eager tensors."""
    known = _eager_captures(graph)
    placeholders = (op.outputs[0] for op in graph.get_operations() if op.type == "Placeholder")
    return [x for x in placeholders if x.name not in known]


def _eager_captures(graph: Any) -> dict[str, tf.Tensor]:
    return {inner.name: outer for outer, inner in graph.captures if hasattr(outer, "numpy")}


def _ancestors(value: tf.Tensor) -> set[tf.Operation]:
    """Ordering edges are not followed: they lead to the function's effects."""
    found, pending = set(), [value.op]
    while pending:
        op = pending.pop()
        if op not in found:
            found.add(op)
            pending.extend(x.op for x in op.inputs)
    return found


def _evaluate(value: tf.Tensor, feeds: Mapping[str, Any]) -> tf.Tensor:
    feeds = {**_eager_captures(value.graph), **feeds}
    whole = value.graph.as_graph_def()
    needed = type(whole)(library=whole.library, versions=whole.versions)
    for op in _ancestors(value):
        node = needed.node.add()
        node.CopyFrom(op.node_def)
        node.input[:] = [x.name for x in op.inputs]
    names = {node.name for node in needed.node}

    def compute() -> Any:
        inputs = {name: tf.identity(x) for name, x in feeds.items() if name.partition(":")[0] in names}
        return tf.import_graph_def(needed, inputs, [value.name])[0]

    return tf.compat.v1.wrap_function(compute, [])()
