"""Replaces each region that is worth it by one node that carries a kernel."""

from __future__ import annotations

import collections
import dataclasses
import posixpath
import re
from typing import Sequence

from tf_ipu_ops import compiler
from tf_ipu_ops.compiler import Machine, Memory
from tf_ipu_ops.grappler.analysis import costs, inference, loops, precision, reasons, regions
from tf_ipu_ops.grappler.analysis.inference import Analysis
from tf_ipu_ops.grappler.analysis.weights import Weights
from tf_ipu_ops.grappler.graph import CONTROL_FLOW, Graph, Node, Output, TensorType
from tf_ipu_ops.grappler.lowering import Declined, Lowering
from tf_ipu_ops.grappler.marks import MarkedNode
from tf_ipu_ops.grappler.options import PACKAGE_OPS_ONLY, Options
from tf_ipu_ops.grappler.record import Record
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.kernel import Buffer, Kernel
from tf_ipu_ops.ir.views import View


@dataclasses.dataclass(eq=False, repr=False)
class KernelNode(Node):
    members: dict[Node, tuple[list[Output], list[Node]]] = dataclasses.field(default_factory=dict)
    """The nodes that it replaces, with the inputs and ordering edges that they had."""
    arguments: list[Output] = dataclasses.field(default_factory=list)
    results: list[Output] = dataclasses.field(default_factory=list)
    """Its inputs and outputs, as its members knew them."""
    program: compiler.Program = None  # type: ignore[assignment]
    overwrites: dict[Buffer, Buffer] = dataclasses.field(default_factory=dict)

    @property
    def kernel(self) -> Kernel:
        return self.program.kernel

    @property
    def memory(self) -> Memory:
        return self.program.schedules[0].memory

    @property
    def single_op(self) -> MarkedNode | None:
        """The package op that it stands for, if it is nothing more."""
        working = [node for node in self.members if node.op not in costs.FREE_OPS]
        return working[0] if len(working) == 1 and isinstance(working[0], MarkedNode) else None


def fuse(graph: Graph, options: Options, record: Record) -> None:
    host = compiler.host(graph.threads)
    analysis = inference.analyze(graph, host.target.has("amx-bf16"))
    regions.hoist_constants_controls(graph, analysis)
    if options is PACKAGE_OPS_ONLY:
        analysis.stages = {node: stages for node, stages in analysis.stages.items() if isinstance(node, MarkedNode)}
    enclosures = loops.choose(graph, analysis.branches, analysis.stages.__contains__)[0] if options.fuse else []
    enclosed = {node for enclosure in enclosures for node in enclosure.nodes}
    for node in enclosed:
        if node.op == "Identity" and _is_at_edge(node, analysis):
            analysis.stages.pop(node, None)
    if options.fuse or options is PACKAGE_OPS_ONLY:
        found = regions.find_regions(graph, analysis, analysis.branches, enclosed)
    else:
        found = [[node] for node in analysis.stages if isinstance(node, MarkedNode) and not node.is_pattern]
    record.declined += reasons.refused_nodes(graph, analysis, package_ops_only=not options.fuse)

    kernels: dict[Node, Node] = {}
    outputs: dict[Output, Output] = {}
    weights = Weights(graph, analysis.branches)
    record.precision, precisions = options.precision, precision.allowed(graph, options, record.function)
    record.unmatched = precision.unmatched(graph, options)
    for members in found:
        try:
            costs.require_gain(members, analysis, members[0] in enclosed)
            node = _kernel_node(graph, members, analysis, weights, host, members[0] in enclosed, precisions)
        except Declined as refusal:
            record.declined += reasons.refused_region(members, analysis, str(refusal))
            continue
        kernels.update(dict.fromkeys(members, node))
        outputs.update({x: node.output(i) for i, x in enumerate(node.results)})
        graph.nodes += [
            Node(m.name, "NoOp", m.device, controls={node: None}) for m in members if m.name in graph.required
        ]
    record.stock_share = costs.stock_share(graph, analysis, kernels)
    graph.substitute(kernels, outputs)


def _is_at_edge(node: Node, analysis: Analysis) -> bool:
    """Whether only control flow reads it. A routine then passes it on for nothing, which a kernel would not."""
    users = analysis.consumers.get(node.output(), ())
    return bool(users) and all(user.op in CONTROL_FLOW for user in users)


def _freed(types: dict[Output, TensorType]) -> dict[Output, TensorType]:
    """A size that follows from others, which a kernel is given in no other form, need not be traced back to them."""
    values = [t.known for t in types.values() if t.known is not None and t.known.dtype == object]
    valued = sizes.symbols(size for array in values for size in array.flat)
    names = valued | sizes.symbols(size for t in types.values() for size in t.shape or ())
    sources = {name: sizes.free_symbols([name.size]) for name in sorted(names)}
    uses = collections.Counter(source for own in sources.values() for source in own)
    alone = [name for name, own in sources.items() if name.kind == "extent" and all(uses[s] == 1 for s in own)]
    free = {name: sizes.symbol(f"given{i}") for i, name in enumerate(alone) if name not in valued}
    return {
        x: t._replace(shape=tuple(sizes.substitute(size, free) for size in t.shape)) if free and t.shape else t
        for x, t in types.items()
    }


def _kernel_node(
    graph: Graph,
    members: Sequence[Node],
    analysis: Analysis,
    weights: Weights,
    host: Machine,
    is_enclosed: bool,
    precisions: dict[str, str],
) -> KernelNode:
    inside = set(members)
    b = Lowering(analysis.consumers)
    b.kernel.precisions = {member.name: precisions[member.name] for member in members if member.name in precisions}
    views: dict[Output, View] = {}
    arguments: list[Output] = []
    expected = _freed({x: x.type for member in members for x in member.inputs if x.node not in inside})

    def view(x: Output) -> View:
        if x not in views:
            views[x] = b.receive(expected[x], x.node in analysis.constants)
            arguments.extend([x] * (x.node not in analysis.constants))
        return views[x]

    results = []
    for member in members:
        try:
            lowered = b.lower(member, view)
        except Declined as refusal:
            raise Declined(f"its kernel was to hold {member.name} ({member.op}), and there {refusal}") from None
        for i, result in enumerate(lowered):
            views[member.output(i)] = result
            if not inside.issuperset(analysis.consumers.get(member.output(i), ())):
                results.append(member.output(i))
    arguments.extend(b.handles)
    kernel = b.finish([views[x] for x in results], b.assigned)
    given = zip(arguments, (*kernel.inputs, *kernel.variables))
    fixed = {buffer: x for x, (buffer, _) in given if not sizes.symbols([buffer.size])}
    if is_enclosed:  # It would be packed again in every iteration.
        fixed = {buffer: x for buffer, x in fixed.items() if not weights.is_gathered(x)}
    kernel.passing = {buffer for buffer, x in fixed.items() if is_enclosed and weights.is_so_only_in_loop(x)}
    kernel.steady = {buffer for buffer, x in fixed.items() if x in weights} | kernel.passing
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
        program=compiler.compile(kernel, host, in_loop=is_enclosed),
    )


def _name(graph: Graph, members: Sequence[Node], analysis: Analysis) -> str:
    """For the profiler: the scope that the members share, and the ops that take the most time."""
    working = [node for node in members if analysis.stages[node]] or members
    if len(working) == 1 and working[0].name not in graph.required:
        return working[0].name
    work: collections.Counter[str] = collections.Counter()
    for node in working:
        label = node.table_name if isinstance(node, MarkedNode) else node.op
        work[re.sub(r"[^A-Za-z0-9]", "", label)] += analysis.cycles[node]
    scope = posixpath.commonpath([posixpath.dirname(node.name) for node in working])
    return graph.unique_name(f"{scope}/fused_{'_'.join(op for op, _ in work.most_common(3))}".lstrip("/"))
