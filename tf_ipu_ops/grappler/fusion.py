"""Replaces each region that is worth it by one node that carries a kernel."""

from __future__ import annotations

import collections
import dataclasses
import posixpath
from typing import Mapping, Sequence

from tf_ipu_ops.custom_ops.cpu import schedule
from tf_ipu_ops.custom_ops.cpu.schedule.blocks import BlockedPhase
from tf_ipu_ops.custom_ops.cpu.schedule.memory import Memory
from tf_ipu_ops.grappler import branches, inference, regions
from tf_ipu_ops.grappler.graph import Graph, Node, Output
from tf_ipu_ops.grappler.inference import Analysis
from tf_ipu_ops.grappler.lowering import Declined, Lowering
from tf_ipu_ops.grappler.marks import MarkedNode
from tf_ipu_ops.grappler.options import PACKAGE_OPS_ONLY, Options
from tf_ipu_ops.grappler.report import Refusal, Report
from tf_ipu_ops.ir.kernel import Buffer, Contraction, Kernel
from tf_ipu_ops.ir.views import View

_HEAVY_COST = 8
"""From this many instructions an element, generated code beats TensorFlow's even for a single op."""
_WORTHWHILE_CYCLES = 2000
_QUIET_OPS = ("Identity", "NoOp", "ReadVariableOp", "GatherV2")


@dataclasses.dataclass(eq=False, repr=False)
class KernelNode(Node):
    members: dict[Node, tuple[list[Output], list[Node]]] = dataclasses.field(default_factory=dict)
    """The nodes that it replaces, with the inputs and ordering edges that they had."""
    arguments: list[Output] = dataclasses.field(default_factory=list)
    results: list[Output] = dataclasses.field(default_factory=list)
    """Its inputs and outputs, as its members knew them."""
    kernel: Kernel = dataclasses.field(default_factory=Kernel)
    phases: list[BlockedPhase] = dataclasses.field(default_factory=list)
    memory: Memory = dataclasses.field(default_factory=lambda: Memory(Kernel(), ()))
    overwrites: dict[Buffer, Buffer] = dataclasses.field(default_factory=dict)

    @property
    def single_op(self) -> MarkedNode | None:
        """The package op that it stands for, if it is nothing more."""
        working = [node for node in self.members if node.op not in _QUIET_OPS]
        return working[0] if len(working) == 1 and isinstance(working[0], MarkedNode) else None


def fuse(graph: Graph, options: Options, report: Report) -> None:
    analysis = inference.analyze(graph)
    when = branches.find_branches(graph)
    regions.hoist_constants_controls(graph, analysis)
    if options is PACKAGE_OPS_ONLY:
        analysis.stages = {node: stages for node, stages in analysis.stages.items() if isinstance(node, MarkedNode)}
    if options.fuse or options is PACKAGE_OPS_ONLY:
        found = regions.find_regions(graph, analysis, when)
    else:
        found = [[node] for node in analysis.stages if isinstance(node, MarkedNode) and not node.is_pattern]
    for node, reason in analysis.refusals.items():
        if node.op not in _QUIET_OPS and (options.fuse or isinstance(node, MarkedNode)):
            report.declined.append(Refusal(node.name, reason))

    kernels: dict[Node, Node] = {}
    outputs: dict[Output, Output] = {}
    for members in found:
        try:
            _require_gain(members, analysis)
            node = _kernel_node(graph, members, analysis)
        except Declined as refusal:
            report.declined.extend(Refusal(node.name, str(refusal)) for node in members if analysis.stages[node])
            continue
        kernels.update(dict.fromkeys(members, node))
        outputs.update({x: node.output(i) for i, x in enumerate(node.results)})
        graph.nodes += [
            Node(m.name, "NoOp", m.device, controls={node: None}) for m in members if m.name in graph.required
        ]
    report.stock_share = _stock_share(graph, analysis, kernels)
    graph.substitute(kernels, outputs)


def _require_gain(members: Sequence[Node], analysis: Analysis) -> None:
    working = [node for node in members if analysis.stages[node]]
    if any(isinstance(node, MarkedNode) for node in working):
        return
    stages = [stage for node in working for stage in analysis.stages[node]]
    is_large = sum(analysis.cycles[node] for node in working) >= _WORTHWHILE_CYCLES
    if len(working) == 1 and any(stage.cost >= _HEAVY_COST or isinstance(stage, Contraction) for stage in stages):
        return
    if len(working) < 2:
        raise Declined("there is nothing beside it to fuse it with")
    if len(working) < 4 and not is_large and not any(stage.loops for stage in stages):
        raise Declined("it is too small to gain")


def _kernel_node(graph: Graph, members: Sequence[Node], analysis: Analysis) -> KernelNode:
    inside = set(members)
    b = Lowering(analysis.consumers)
    views: dict[Output, View] = {}
    arguments: list[Output] = []

    def view(x: Output) -> View:
        if x not in views:
            views[x] = b.receive(x.type, x.node in analysis.constants)
            arguments.extend([x] * (x.node not in analysis.constants))
        return views[x]

    results = []
    for member in members:
        for i, result in enumerate(b.lower(member, view)):
            views[member.output(i)] = result
            if not inside.issuperset(analysis.consumers.get(member.output(i), ())):
                results.append(member.output(i))
    arguments.extend(b.handles)
    kernel = b.finish([views[x] for x in results], b.assigned)
    phases = schedule.schedule(kernel, graph.threads)
    return KernelNode(
        name=_name(graph, members, analysis),
        op="IpuStatefulKernel" if b.handles else "IpuKernel",
        device=members[0].device,
        inputs=list(arguments),
        types=[x.type for x in results],
        controls={before: None for member in members for before in member.controls if before not in inside},
        stateful=bool(b.assigned),
        members={member: (member.inputs, list(member.controls)) for member in members},
        arguments=arguments,
        results=results,
        kernel=kernel,
        phases=phases,
        memory=Memory(kernel, phases),
    )


def _name(graph: Graph, members: Sequence[Node], analysis: Analysis) -> str:
    """For the profiler: the scope that the members share, and the ops that take the most time."""
    working = [node for node in members if analysis.stages[node]]
    if len(working) == 1 and working[0].name not in graph.required:
        return working[0].name
    work: collections.Counter[str] = collections.Counter()
    for node in working:
        work[node.table_name if isinstance(node, MarkedNode) and node.table_name.isalnum() else node.op] += (
            analysis.cycles[node]
        )
    scope = posixpath.commonpath([posixpath.dirname(node.name) for node in working])
    return graph.unique_name(f"{scope}/fused_{'_'.join(op for op, _ in work.most_common(3))}".lstrip("/"))


def _stock_share(graph: Graph, analysis: Analysis, fused: Mapping[Node, Node]) -> float:
    work = {node: analysis.cycles[node] if node in analysis.stages else _stock_cycles(node) for node in graph}
    return sum(cycles for node, cycles in work.items() if node not in fused) / max(1, sum(work.values()))


def _stock_cycles(node: Node) -> float:
    """A product does as many multiplications as the geometric mean of its three matrices implies."""
    if node.op in ("_Arg", "_Retval", "Const", *_QUIET_OPS[:3], *inference.PASSES_ON, "NextIteration"):
        return 0
    elements = sorted(tensor.bytes / 4 for tensor in (*(x.type for x in node.inputs), *node.types))
    if len(elements) >= 3 and any(word in node.op for word in ("MatMul", "Einsum", "Conv")):
        return float((elements[-1] * elements[-2] * elements[-3]) ** 0.5 / 16)
    return sum(output.bytes for output in node.types) / 8
