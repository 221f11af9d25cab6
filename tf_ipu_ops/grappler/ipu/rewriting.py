"""Applies the pass to a trace, and to the functions that it calls."""

from __future__ import annotations

import time
from typing import Any, Callable, Sequence

import tensorflow as tf

from tf_ipu_ops import compat
from tf_ipu_ops.custom_ops.poplar import binding as poplar
from tf_ipu_ops.custom_ops.poplar import build
from tf_ipu_ops.grappler import hook
from tf_ipu_ops.grappler.ipu import fusion, inplace
from tf_ipu_ops.grappler.ipu.dataflow import Dataflow, runs_on_ipu
from tf_ipu_ops.grappler.options import MANDATORY_PATTERNS, Options
from tf_ipu_ops.grappler.record import InplaceChoice, KernelReport, Record

# The ops whose functions run on the IPU. The second row is Graphcore's: pipelines and outlined functions.
_CALLERS = (
    *("While", "StatelessWhile", "If", "StatelessIf", "Case", "StatelessCase", "PartitionedCall"),
    *("StatefulPartitionedCall", "Pipeline", "PipelineStage", "PipelineStageBackward", "ResourceUpdate", "Function"),
)


def trace_with_pass(
    options: Options, publish: Callable[[Record], None], fn: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Traces `fn` into the default graph, and rewrites what it added there.

    No node is removed: the readers of a group get its Poplar call instead, and XLA drops what nothing reads. So the
    graph keeps its meaning after each edit.
    """
    graph = tf.compat.v1.get_default_graph()
    start = len(graph.get_operations())
    with poplar.deferred():
        results = fn(*args, **kwargs)
    build.library_path()  # A missing SDK is the user's to mend, and no failure of the pass.
    began = time.perf_counter()
    report = Record(getattr(graph, "name", ""), original_graph_def=graph.as_graph_def())
    with hook.warning_on_failure():
        flat = tf.nest.flatten(results, expand_composites=True)
        flat = _rewrite(graph.get_operations()[start:], flat, options, report)
        results = tf.nest.pack_sequence_as(results, flat, expand_composites=True)
    report.graph_def, report.seconds = graph.as_graph_def(), time.perf_counter() - began
    publish(report)
    return results


def rehearse(fn: Callable[..., Any], args: Sequence[Any], options: Options) -> Record:
    """The report on `fn(*args)`, which is traced for an IPU and not run."""
    reports: list[Record] = []

    def placed(*args: Any) -> Any:
        with tf.device("/device:IPU:0"):
            return trace_with_pass(options, reports.append, compat.autograph(fn), *args)

    tf.function(placed, autograph=False).get_concrete_function(*args)
    return reports[-1]


def _rewrite(nodes: Sequence[tf.Operation], results: Sequence[Any], options: Options, report: Record) -> list[Any]:
    """Edits `nodes`, and returns what replaces `results`."""
    flow = Dataflow(nodes, [x for x in results if isinstance(x, (tf.Tensor, tf.Operation))])
    report.declined += flow.declined
    for node in flow.nodes:
        if node.type in _CALLERS and runs_on_ipu(node):
            _rewrite_callees(node, options, report)
    groups = fusion.find_groups(flow, options.fuse, report.declined)
    choices = inplace.choose(flow, groups, options, report.declined) if options.inplace else {}
    new: dict[Any, tf.Tensor] = {}
    for i, group in enumerate(groups):
        operands = [new.get(x.ref(), x) for x in group.operands]
        new[group.root.outputs[0].ref()] = _emit(flow, group, operands, choices.get(i), report)
    for node in nodes:
        for index, x in enumerate(node.inputs):
            if x.ref() in new:
                compat.replace_input(node, index, new[x.ref()])
    return [new.get(x.ref(), x) if isinstance(x, tf.Tensor) else x for x in results]


def _rewrite_callees(node: tf.Operation, options: Options, report: Record) -> None:
    """Points `node` at rewritten copies of its functions. The originals may be shared, or differentiated later."""
    for key, attribute in node.node_def.attr.items():
        for function in [attribute.func] if attribute.HasField("func") else attribute.list.func:
            copy, kernels = compat.copy_function(node, function.name), len(report.kernels)
            results = _rewrite(copy.get_operations(), [*copy.outputs, *copy.control_outputs], options, report)
            if len(report.kernels) > kernels:
                copy.outputs = results[: len(copy.outputs)]
                function.name = compat.define_function(node, copy)
                compat.set_attribute(node, key, attribute)


def _emit(
    flow: Dataflow, group: fusion.Group, operands: list[tf.Tensor], choice: inplace.Choice | None, report: Record
) -> tf.Tensor:
    members = [(node.name, flow.op_name(node)) for node in reversed(group.members)]
    call = poplar.plan(
        members[0][1] if len(members) == 1 else "Fused",
        group.formula,
        [x.shape for x in operands],
        choice.operand if choice else None,
    )
    controls = [before for node in group.members for before in node.control_inputs]
    with compat.placed_like(group.root), tf.name_scope(f"{group.root.name}/"), tf.control_dependencies(controls):
        y = poplar.emit(call, operands, call.symbol)

    saved = sum(_bytes(node.outputs[0]) for node in group.members[1:])
    report.kernels.append(KernelReport(y.op.name, tuple(members), (call.attributes or call.symbol,), 1, saved))
    for _, name in members:
        if name in MANDATORY_PATTERNS:
            report.patterns[name] = report.patterns.get(name, 0) + 1
    if choice:
        target = operands[choice.operand]
        report.inplace.append(InplaceChoice(y.op.name, choice.variant, target.name, bytes_saved=_bytes(target)))
    return y


def _bytes(x: tf.Tensor) -> int:
    return int(x.shape.num_elements() * x.dtype.size)
