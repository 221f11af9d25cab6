"""Makes the gradient of reading a tensor list take constant time.

TensorFlow puts the element's gradient into a new list and adds the two lists, in each iteration of a loop. Here it is
added to the one element instead.
"""

from __future__ import annotations

import tensorflow as tf

from tf_ipu_ops.grappler.analysis.branches import find_branches
from tf_ipu_ops.grappler.graph import Graph, Node, Output, TensorType
from tf_ipu_ops.grappler.options import Options
from tf_ipu_ops.grappler.record import Record
from tf_ipu_ops.ir import dtypes


def add_to_elements(graph: Graph, options: Options, record: Record) -> None:
    sums = [node for node in graph if node.op == "AddN" and len(node.inputs) == 2 and node.on_host]
    sums = [node for node in sums if any(map(_is_gradient_of_read, node.inputs))]
    if not options.fuse or not sums:
        return
    where = find_branches(graph)
    graph.substitute({node: _added(graph, node) for node in sums if where[node].loops})


def _is_gradient_of_read(x: Output) -> bool:
    """Only there is the new list known to have the length and the shapes of the one that it is added to."""
    node = x.node
    if node.op != "TensorListSetItem" or node.attribute("element_dtype") not in dtypes.FLOATS:
        return False
    return node.inputs[0].node.op == "TensorListReserve" and "TensorListGetItem" in node.name and "_grad/" in node.name


def _added(graph: Graph, total: Node) -> Node:
    others, single = sorted(total.inputs, key=_is_gradient_of_read)
    _, index, item = single.node.inputs
    dtype = tf.as_dtype(item.type.dtype)

    def add(op: str, inputs: list[Output], result: TensorType, **attributes: object) -> Output:
        node = total.derive(graph.unique_name(f"{total.name}/{op}"), op, inputs, [result], **attributes)
        node.controls.update(single.node.controls)
        graph.nodes.append(node)
        return node.output()

    shape = add("Shape", [item], TensorType("int32"), T=dtype, out_type=tf.int32)
    before = add("TensorListGetItem", [others, index, shape], item.type, element_dtype=dtype)
    after = add("AddN", [before, item], item.type, T=dtype, N=2)
    return total.derive(total.name, "TensorListSetItem", [others, index, after], total.types, element_dtype=dtype)
