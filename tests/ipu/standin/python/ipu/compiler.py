"""Stand-in for the part of Graphcore's compiler that sees a whole program. src/plugin.cpp sees each custom op."""

import itertools
import weakref

import tensorflow as tf
from tensorflow.python.eager import context

from . import replica_analysis, utils

CALLS = ("Function", "Pipeline", "PipelineStage", "PipelineStageBackward", "ResourceUpdate")

_executables = weakref.WeakKeyDictionary()
_numbers = itertools.count()


def executable(concrete):
    """Checks `concrete`, and returns a function of its flat arguments, or None if XLA can take it as it is."""
    if concrete not in _executables:
        program = concrete.graph.as_graph_def()
        program.library.function.append(concrete.function_def)
        _check_shape_stamps(program)
        may_have_replicas = utils.get_num_of_ipus_in_device("/device:IPU:0") > 1
        if may_have_replicas:
            replica_analysis.check(program)
            _make_bounds_drop_nan(program)
        is_edited = may_have_replicas or any(node.op in CALLS for node in _nodes(program))
        _executables[concrete] = _with_stock_calls(program, concrete) if is_edited else None
    return _executables[concrete]


def _nodes(program):
    return itertools.chain(program.node, *(function.node_def for function in program.library.function))


def _check_shape_stamps(program):
    """Outside compilation takes the shape of a value that goes to the host from its node's stamp."""
    for function in program.library.function:
        is_stamped = any("_xla_inferred_shapes" in node.attr for node in function.node_def)
        for node in function.node_def if is_stamped else ():
            if node.op != "IpuUserOp":
                continue
            stamp, shapes = node.attr.get("_xla_inferred_shapes"), list(node.attr["output_shapes"].list.shape)
            if stamp is None or list(stamp.list.shape)[: len(shapes)] != shapes:
                raise ValueError(f"{node.name} is not stamped with the shapes of its outputs.")


def _make_bounds_drop_nan(program):
    """As popops's maximum and minimum do. XLA's on the CPU pass on a NaN in their first operand only."""
    constants = {node.name for node in _nodes(program) if node.op == "Const"}
    for node in _nodes(program):
        if node.op in ("Maximum", "Minimum") and node.input[1].split(":")[0] in constants:
            node.input[0], node.input[1] = node.input[1], node.input[0]


def _with_stock_calls(program, concrete):
    suffix = f"_compiled{next(_numbers)}"  # TensorFlow already knows the functions under their own names.
    for function in program.library.function:
        function.signature.name += suffix
    for node in _nodes(program):
        for attribute in node.attr.values():
            for function in [attribute.func] if attribute.HasField("func") else attribute.list.func:
                function.name += suffix
        if node.op in CALLS:
            node.op = "StatefulPartitionedCall"
            node.attr["f"].CopyFrom(node.attr["to_apply"])
            del node.attr["to_apply"], node.attr["output_shapes"]
    for function in program.library.function:
        context.context().add_function_def(function)
    name, types, captures = function.signature.name, concrete.graph.output_types, concrete.captured_inputs
    structure = tf.nest.map_structure(lambda y: None if y is None else 0, concrete.structured_outputs)

    @tf.function(jit_compile=True, autograph=False)
    def run(*args):
        call = tf.raw_ops.StatefulPartitionedCall(args=[*args, *captures], Tout=types, f=name)
        results = iter(call if types else ())
        return tf.nest.map_structure(lambda y: None if y is None else next(results), structure)

    return run
