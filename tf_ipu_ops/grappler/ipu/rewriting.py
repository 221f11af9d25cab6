"""Applies the pass to a trace, and to the functions that it calls."""

from __future__ import annotations

import dataclasses
import time
from typing import Any, Callable, Iterable, Sequence

import tensorflow as tf

from tf_ipu_ops import compat
from tf_ipu_ops.custom_ops.poplar import binding as poplar
from tf_ipu_ops.custom_ops.poplar import build, replicas
from tf_ipu_ops.grappler import hook
from tf_ipu_ops.grappler.ipu import fusion, inplace
from tf_ipu_ops.grappler.ipu.callees import Callees, functions_in, needed_results
from tf_ipu_ops.grappler.ipu.dataflow import Dataflow
from tf_ipu_ops.grappler.options import MANDATORY_PATTERNS, Options
from tf_ipu_ops.grappler.record import InplaceChoice, KernelReport, Record

_IDENTICAL = "it may be the same on all replicas, which Graphcore's compiler can only keep so through its own ops"
_UPDATE = "Graphcore's compiler shards and offloads the update after gradient accumulation only through its own ops"
_BETWEEN_STAGES = "Graphcore's compiler moves the work between pipeline stages, and merges it with the accumulation"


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
        rewriter = _Rewriter(options, report, may_have_replicas=(replicas.ipu_count() or 1) > 1)
        new = rewriter.rewrite(graph.get_operations()[start:], flat)
        results = tf.nest.pack_sequence_as(results, _replaced(flat, new), expand_composites=True)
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


@dataclasses.dataclass
class _Rewriter:
    options: Options
    report: Record
    may_have_replicas: bool
    callees: Callees = dataclasses.field(default_factory=Callees)

    def rewrite(
        self,
        nodes: Sequence[tf.Operation],
        results: Sequence[Any],
        differing_arguments: Iterable[str] = (),
        callers: tuple[str, ...] = (),
    ) -> dict[Any, tf.Tensor]:
        """Edits `nodes`, and returns the replacements of tensors. `callers` are the ops around, outermost first."""
        differing: set[str] = set()
        if self.may_have_replicas:
            differing = replicas.differing(nodes, differing_arguments, self.callees.differing_outputs)

        def why_stock(node: tf.Operation) -> str | None:
            if "ResourceUpdate" in callers:
                return _UPDATE
            if callers[-1:] == ("Pipeline",):
                return _BETWEEN_STAGES
            return _IDENTICAL if self.may_have_replicas and node.outputs[0].name not in differing else None

        options, report = self.options, self.report
        results = [x for x in results if isinstance(x, (tf.Tensor, tf.Operation))]
        flow = Dataflow(nodes, results, why_stock, self.callees.unread_inputs)
        report.declined += flow.declined
        for node in filter(self.callees.of, flow.nodes):
            self._rewrite_callees(flow, node, differing, (*callers, node.type))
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
        return new

    def _rewrite_callees(
        self, flow: Dataflow, node: tf.Operation, differing: set[str], callers: tuple[str, ...]
    ) -> None:
        """Points `node` at rewritten copies of its functions."""
        inputs = frozenset(i for i, x in enumerate(node.inputs) if x.name in differing)
        arguments = self.callees.differing_arguments(node, inputs)
        for (key, index), copy in self.callees.of(node).items():
            kernels, given = len(self.report.kernels), [copy.inputs[i].name for i in arguments]
            new = self.rewrite(copy.get_operations(), needed_results(flow, node, copy), given, callers)
            if len(self.report.kernels) > kernels:
                copy.outputs = _replaced(copy.outputs, new)
                attribute = node.node_def.attr[key]
                functions_in(attribute)[index].name = compat.define_function(node, copy)
                compat.set_attribute(node, key, attribute)


def _replaced(values: Sequence[Any], new: dict[Any, tf.Tensor]) -> list[Any]:
    return [new.get(x.ref(), x) if isinstance(x, tf.Tensor) else x for x in values]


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
    compat.note_shape_like(group.root, y)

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
