"""Stand-in for the ops that call a function: outlined functions, pipelines, their stages, and the resource update."""

import functools

import tensorflow as tf
from tensorflow.python.framework import func_graph
from tensorflow.python.ops import control_flow_util_v2, gradients_util

from .raw_ops import raw_ops


def outlined_function(func=None, unique_sharding=False, keep_input_layouts=None, name=None):
    return outlined_function if func is None else lambda *args: call(raw_ops.Function, func, args)


def call(raw_op, fn, args=()):
    """Traces `fn` as Graphcore's TensorFlow does, which stamps every node with the shapes of its outputs."""
    args = [tf.convert_to_tensor(x) for x in args]
    graph = func_graph.func_graph_from_py_func(control_flow_util_v2.unique_fn_name("", "func"), fn, args, {})
    for node in graph.get_operations():
        for name in ("_output_shapes", "_xla_inferred_shapes"):
            node._set_shape_list_attr(name, [y.shape for y in node.outputs])
    return _emit(raw_op, graph, [*args, *graph.external_captures])


def _emit(raw_op, graph, inputs):
    name = control_flow_util_v2.create_new_tf_function(graph)
    outputs = raw_op(inputs=inputs, to_apply=name, Tout=graph.output_types, output_shapes=graph.output_shapes)
    outputs = iter(outputs if graph.outputs else ())
    return tf.nest.map_structure(lambda y: y if y is None else next(outputs), graph.structured_outputs)


class _BackwardGraph(func_graph.FuncGraph):
    def _capture_helper(self, tensor, name):
        if tensor.op.type == "Const":  # XLA may need it for a shape.
            return tf.constant(tf.get_static_value(tensor))
        return super()._capture_helper(tensor, name)


def _gradient(raw_op, node, *dys):
    """What the backward function reads of the forward one becomes a further output of that."""
    forward = node.graph._get_function(node.get_attr("to_apply").name).graph
    ys, dys = zip(*((y, dy) for y, dy in zip(forward.outputs, dys) if y.dtype.is_floating and dy is not None))
    name = control_flow_util_v2.unique_grad_fn_name(forward.name)
    backward = func_graph.func_graph_from_py_func(
        name,
        lambda: gradients_util._GradientsHelper(list(ys), forward.inputs, list(dys), src_graph=forward),
        [],
        {},
        func_graph=_BackwardGraph(name),
    )
    outside = {x.ref(): outer for x, outer in zip(forward.inputs, node.inputs)}
    kept = [x for x in backward.external_captures if x.graph is forward and x.ref() not in outside]
    forward.outputs += kept
    forward.name += "_rewritten"
    node._set_func_attr("to_apply", control_flow_util_v2.create_new_tf_function(forward))
    node._set_type_list_attr("Tout", forward.output_types)
    node._set_shape_list_attr("output_shapes", forward.output_shapes)
    node._add_outputs([x.dtype for x in kept], [x.shape for x in kept])
    outside.update((y.ref(), outer) for y, outer in zip(forward.outputs, node.outputs))
    return _emit(raw_op, backward, [outside.get(x.ref(), x) for x in backward.external_captures])


tf.RegisterGradient("Function")(functools.partial(_gradient, raw_ops.Function))
tf.RegisterGradient("PipelineStage")(functools.partial(_gradient, raw_ops.PipelineStageBackward))
