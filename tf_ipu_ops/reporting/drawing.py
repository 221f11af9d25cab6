"""A report as a Graphviz picture: the graph before and after the pass, with a colour for each kernel."""

from __future__ import annotations

import collections
import fnmatch
import html
import textwrap
from typing import Container, Iterable, Mapping, NamedTuple, Sequence

import graphviz
from tensorflow.core.framework import graph_pb2, node_def_pb2, types_pb2

from tf_ipu_ops.custom_ops.mark_attributes import NAME_ATTRIBUTE
from tf_ipu_ops.grappler.record import Record
from tf_ipu_ops.reporting import summary
from tf_ipu_ops.reporting.layer_names import Layer, layers_of, recorded_layers
from tf_ipu_ops.reporting.picture import Picture

_MOST_BOXES = 40
_STOCK_COLOUR, _REWRITTEN_COLOUR = "#e8e8e8", "#ffffff"
_ENDS = {"_Arg": "input", "Placeholder": "input", "_Retval": "output"}
_CONTROL_FLOW_OPS = ("Switch", "Merge", "Enter", "Exit", "NextIteration", "LoopCond")
_UNDRAWN_OPS = (*summary.BOOKKEEPING_OPS, *_CONTROL_FLOW_OPS, "StopGradient")
_SHAPE_OPS = ("Shape", "ShapeN", "Size", "Rank", "VariableShape")


class _Op(NamedTuple):
    name: str
    type: str
    layer: Layer
    colour: str
    kernel_label: str = ""


def draw(report: Record, only: str) -> graphviz.Digraph:
    """See `Report.draw`."""
    kept = [node.name for node in report.graph_def.node]
    layers = recorded_layers(report)
    every_layer = {**layers_of(kept), **layers}
    chosen = {name for name, layer in every_layer.items() if fnmatch.fnmatchcase(layer.name, only)}
    if layers and not chosen:
        raise ValueError(f"No layer matches {only!r}. The layers are {summary.names(layers.values(), 8)}.")

    after = {
        node.name: _Op(node.name, node.op, every_layer[node.name], _STOCK_COLOUR) for node in report.graph_def.node
    }
    before = {
        node.name: _Op(
            node.name, node.op, layers[node.name], _STOCK_COLOUR if node.name in after else _REWRITTEN_COLOUR
        )
        for node in report.original_graph_def.node
    }
    # A package op goes by the name of its scope, which ends in a mark.
    marks = {n.name.rpartition("/")[0]: n.name for n in report.original_graph_def.node if NAME_ATTRIBUTE in n.attr}
    chosen_after = chosen - {kernel.node for kernel in report.kernels}
    for number, kernel in enumerate(report.kernels):
        colour = f"{(0.57 + 0.382 * number) % 1:.3f} 0.3 0.97"  # Hues a golden angle apart.
        after[kernel.node] = _Op(kernel.node, "kernel", Layer("", False), colour, _kernel_label(report, number, layers))
        for member, op in kernel.members:
            name = marks.get(member, member)
            before[name] = _Op(name, op, layers[name], colour)
            kept.append(name)
            if name in chosen:
                chosen_after.add(kernel.node)

    picture = Picture(
        graph_attr={"fontname": "Helvetica", "ranksep": "0.22", "nodesep": "0.2", "labelloc": "t", "newrank": "true"},
        node_attr={"fontname": "Helvetica", "fontsize": "11", "shape": "box", "height": "0.3", "color": "#888888"},
        edge_attr={"color": "#666666", "arrowsize": "0.6"},
    )
    picture.attr(
        label=_label(report.title or "function", ["Each colour is a kernel. Grey stays with TensorFlow."], width=99)
    )
    old, new = _Flow(report.original_graph_def, before, kept), _Flow(report.graph_def, after, kept)
    old_ops = [op for op in old.drawn.values() if op.name in chosen]
    by_layer = len(old_ops) > _MOST_BOXES
    _draw_side(picture, "Before", old, old_ops, by_layer)
    _draw_side(picture, "After", new, [op for op in new.drawn.values() if op.name in chosen_after], by_layer)
    return picture


def _draw_side(picture: graphviz.Digraph, title: str, flow: _Flow, ops: list[_Op], by_layer: bool) -> None:
    boxes = _joined(_by_layer(ops)) if by_layer else [[op] for op in ops]
    box_of = {op.name: f"{title}{index}" for index, box in enumerate(boxes) for op in box}
    with picture.subgraph(name=f"cluster_{title}") as cluster:
        cluster.attr(label=title, color="#cccccc", style="rounded")
        for box in boxes:
            first, tooltip = box[0], graphviz.escape("\n".join(op.name for op in box[:20]))
            if first.type in _ENDS:
                cluster.node(box_of[first.name], _ENDS[first.type], shape="plaintext", tooltip=tooltip)
            else:
                label = first.kernel_label or _ops_label(box, by_layer)
                cluster.node(box_of[first.name], label, style="filled,rounded", fillcolor=first.colour, tooltip=tooltip)
        edges = ((box_of.get(source), box_of[op.name]) for op in ops for source in flow.sources(op.name))
        cluster.edges((tail, head) for tail, head in dict.fromkeys(edges) if tail and tail != head)


def _by_layer(ops: list[_Op]) -> list[list[_Op]]:
    """A box for each layer, or for each part of it if the pass treated its ops differently."""
    has_layers = any(op.layer.name for op in ops)
    boxes: dict[object, list[_Op]] = collections.defaultdict(list)
    for op in ops:
        if op.type in _ENDS:
            boxes[_ENDS[op.type]].append(op)
        elif op.kernel_label or (op.colour == _STOCK_COLOUR and not has_layers):
            boxes[op.name].append(op)
        else:
            boxes[op.layer, op.colour].append(op)
    return list(boxes.values())


def _joined(boxes: list[list[_Op]]) -> list[list[_Op]]:
    """Shortens a long list of boxes by joining like neighbours, up to where the names change their first word."""
    enough = len(boxes) // _MOST_BOXES
    if enough < 2:
        return boxes
    runs: list[list[list[_Op]]] = []
    for box in boxes:
        op, run = box[0], runs[-1] if runs else []
        last = run[-1][0] if run else op
        is_alike = (op.colour, op.layer.is_gradient) == (last.colour, last.layer.is_gradient)
        is_plain = not any(each.kernel_label or each.type in _ENDS for each in (op, last))
        is_related = op.layer.name.split("_")[0] == last.layer.name.split("_")[0]
        if run and is_alike and is_plain and len(run) < (4 * enough if is_related else enough):
            run.append(box)
        else:
            runs.append([box])
    return [[op for box in run for op in box] for run in runs]


class _Flow:
    """The ops that work on data for one of `needed`: no variables, control flow, or arithmetic on shapes."""

    def __init__(self, graph: graph_pb2.GraphDef, ops: Mapping[str, _Op], needed: Iterable[str]) -> None:
        self._inputs = _data_inputs(graph, ops)
        consumers = collections.defaultdict(list)
        for name, inputs in self._inputs.items():
            for source in inputs:
                consumers[source].append(name)
        origins = (node.name for node in graph.node if node.op in _ENDS or "Random" in node.op)
        useful = _reachable(origins, consumers).keys() & _reachable(needed, self._inputs).keys()
        self.drawn = {
            node.name: ops[node.name]
            for node in graph.node
            if node.name in useful and ops[node.name].type not in _UNDRAWN_OPS and not _is_variable(node)
        }

    def sources(self, name: str) -> list[str]:
        """The drawn ops whose results reach `name` through undrawn ones."""
        return [x for x in _reachable(self._inputs[name], self._inputs, stop=self.drawn) if x in self.drawn]


def _reachable(starts: Iterable[str], edges: Mapping[str, list[str]], stop: Container[str] = ()) -> dict[str, None]:
    pending = list(starts)
    found: dict[str, None] = {}
    while pending:
        name = pending.pop()
        if name not in found:
            found[name] = None
            if name not in stop:
                pending += edges.get(name, ())
    return found


def _data_inputs(graph: graph_pb2.GraphDef, ops: Mapping[str, _Op]) -> dict[str, list[str]]:
    forwarding = {node.name: node.input for node in graph.node if ops[node.name].type == "IdentityN"}

    def producer(tensor: str) -> str:
        name, _, index = tensor.partition(":")
        return producer(forwarding[name][int(index or 0)]) if name in forwarding else name

    def read(node: node_def_pb2.NodeDef) -> Sequence[str]:
        if node.op == "IdentityN":  # It is a package op's mark: the stock form, then the operands.
            return node.input[1:]
        return () if node.op in _SHAPE_OPS else node.input[: 1 if node.op == "Switch" else None]

    nodes = (node for node in graph.node if node.name not in forwarding)
    return {node.name: [producer(x) for x in read(node) if not x.startswith("^")] for node in nodes}


def _is_variable(node: node_def_pb2.NodeDef) -> bool:
    types = (node.attr[key].type for key in ("T", "dtype") if key in node.attr)
    return node.op in _ENDS and types_pb2.DT_RESOURCE in types


def _ops_label(box: list[_Op], by_layer: bool) -> str:
    types, layers = summary.tally(op.type for op in box), summary.span([op.layer for op in box])
    return _label(layers, [types]) if by_layer and layers else _label(types, [layers])


def _kernel_label(report: Record, number: int, layers: Mapping[str, Layer]) -> str:
    kernel = report.kernels[number]
    variants = [choice.variant for choice in report.inplace if choice.node == kernel.node]
    gains = [f"saves {summary.byte_size(kernel.bytes_saved)}"] * bool(kernel.bytes_saved) + variants
    return _label(f"kernel {number}", [summary.layers_in(kernel, layers), summary.ops_in(kernel), summary.tally(gains)])


def _label(heading: str, details: Iterable[str], width: int = 54) -> str:
    rows = (
        f'<tr><td><font point-size="{size}">{html.escape(line)}</font></td></tr>'
        for size, text in ((11, heading), *((9, detail) for detail in details))
        for line in textwrap.wrap(text, width)
    )
    return f'<<table border="0" cellspacing="0" cellpadding="1">{"".join(rows)}</table>>'
