"""Turns each marked stock form into the one op that it stands for, and back again where no kernel takes it."""

from __future__ import annotations

import dataclasses
import functools
from typing import Callable, Sequence

from tf_ipu_ops.custom_ops.mark_attributes import FORMULA_ATTRIBUTE, NAME_ATTRIBUTE
from tf_ipu_ops.grappler.graph import Graph, Node, Output
from tf_ipu_ops.ir import serialize
from tf_ipu_ops.ir.formula import Formula

PACKAGE_OP = "IpuOp"
_loads = functools.lru_cache(maxsize=1024)(serialize.loads)


@dataclasses.dataclass(eq=False, repr=False)
class MarkedNode(Node):
    table_name: str = ""
    formula: Formula = dataclasses.field(default_factory=lambda: Formula((), ()))
    body: dict[Node, list[Output]] = dataclasses.field(default_factory=dict)
    """The stock form's nodes, in order and ending in the mark, with the inputs that they had."""
    is_pattern: bool = False
    """Whether it is a gradient that runs as its primitive ops, never as an op of its own."""

    def stock_form(self, unique_name: Callable[[str], str], operands: Sequence[Output]) -> list[Node]:
        """Fresh nodes that compute the same from `operands`. The last has its name."""
        *steps, mark = self.body
        outputs = dict(zip(self.body[mark][1:], operands))
        nodes = []
        for step in steps:
            inputs = [outputs[x] for x in self.body[step]]
            nodes.append(
                dataclasses.replace(step, name=unique_name(step.name), inputs=inputs, controls=dict(self.controls))
            )
            outputs[step.output()] = nodes[-1].output()
        return [*nodes, self.derive(self.name, "Identity", [outputs[self.body[mark][0]]], self.types, T=self.dtype)]


def collapse(graph: Graph) -> None:
    outputs: dict[Output, Output] = {}
    nodes: dict[Node, Node] = {}
    for mark in graph:
        if mark.op == "IdentityN" and FORMULA_ATTRIBUTE in mark.attributes and mark.on_host:
            marked = _collapsed(graph, mark)
            if marked is not None:
                nodes[mark] = marked
                outputs.update(zip(map(mark.output, range(len(mark.inputs))), (marked.output(), *marked.inputs)))
    graph.substitute(nodes, outputs)


def _collapsed(graph: Graph, mark: Node) -> MarkedNode | None:
    """None if the mark no longer encloses a pure function of its operands, as after another tool's rewriting."""
    result, *operands = mark.inputs
    formula = _loads(mark.attribute(FORMULA_ATTRIBUTE))
    expected = (*formula.input_dtypes, *(output.dtype for output in formula.outputs))
    if expected != tuple(x.type.dtype for x in (*operands, result)):
        return None
    body: dict[Node, list[Output]] = {}
    pending = [(result, False)]
    while pending:
        x, expanded = pending.pop()
        if expanded:
            body[x.node] = list(x.node.inputs)
        elif x not in operands and x.node not in body:
            if x.node.stateful or len(x.node.types) != 1 or x.node.op in ("Enter", "Exit") or not x.node.on_host:
                return None
            pending += [(x, True), *((y, False) for y in x.node.inputs)]
    body[mark] = list(mark.inputs)
    controls = {before: None for node in body for before in node.controls if before not in body}
    name = mark.name if mark.name in graph.required else graph.unique_name(mark.name.rpartition("/")[0] or mark.name)
    marked = MarkedNode(name, PACKAGE_OP, mark.device, {}, operands, mark.types[:1], controls, inferred=mark.inferred)
    marked.table_name, marked.formula, marked.body = mark.attribute(NAME_ATTRIBUTE, ""), formula, body
    return marked


def restore(graph: Graph) -> None:
    forms = {node: node.stock_form(graph.unique_name, node.inputs) for node in graph if isinstance(node, MarkedNode)}
    graph.nodes += [step for form in forms.values() for step in form[:-1]]
    graph.substitute({node: form[-1] for node, form in forms.items()})
