"""The functions that a trace calls, and which of their arguments and results matter to the pass."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_ipu_ops import compat
from tf_ipu_ops.custom_ops.poplar import replicas
from tf_ipu_ops.custom_ops.poplar.replicas import Positions
from tf_ipu_ops.grappler.ipu.dataflow import Dataflow, runs_on_ipu

_LOOPS = ("While", "StatelessWhile")
_BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")  # Input 0 chooses, and is no argument.
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_GRAPHCORE_CALLS = ("Pipeline", "PipelineStage", "PipelineStageBackward", "ResourceUpdate", "Function")


class Callees:
    """Copies of functions, for the pass to edit. The originals may be shared, or differentiated later."""

    def __init__(self) -> None:
        self._copies: dict[tf.Operation, dict[tuple[str, int], Any]] = {}
        self._unread: dict[tf.Operation, Positions] = {}

    def of(self, node: tf.Operation) -> dict[tuple[str, int], Any]:
        """Those that `node` runs on the IPU, by the attribute that names them and their index in it."""
        if node.type not in (*_LOOPS, *_BRANCHES, *_CALLS, *_GRAPHCORE_CALLS) or not runs_on_ipu(node):
            return {}
        if node not in self._copies:
            self._copies[node] = {
                (key, index): compat.copy_function(node, function.name)
                for key, attribute in sorted(node.node_def.attr.items())
                for index, function in enumerate(functions_in(attribute))
            }
        return self._copies[node]

    def unread_inputs(self, node: tf.Operation) -> Positions:
        """The arguments that only dead work reads, which Graphcore's compiler drops from its own calls.

        A backward stage has many, such as the other factor of a product with a constant.
        """
        if node.type not in _GRAPHCORE_CALLS or not self.of(node):
            return frozenset()
        if node not in self._unread:
            (function,) = self.of(node).values()
            results = [*function.outputs, *function.control_outputs]
            flow = Dataflow(function.get_operations(), results, lambda _: None, self.unread_inputs)
            self._unread[node] = {i for i, x in enumerate(function.inputs) if not flow.is_needed(x)}
        return self._unread[node]

    def differing_arguments(self, node: tf.Operation, inputs: Positions) -> Positions:
        """The arguments that differ in every call by `node`, whose `inputs` do."""
        if node.type in _BRANCHES:
            return {i - 1 for i in inputs if i}
        while node.type in _LOOPS and not inputs <= (carried := self._results(self.of(node)["body", 0], inputs)):
            inputs &= carried
        return inputs

    def differing_outputs(self, node: tf.Operation, inputs: Positions) -> Positions | None:
        """A `replicas.CallRule`."""
        if not self.of(node):
            return None
        arguments = self.differing_arguments(node, frozenset(inputs))
        if node.type in _LOOPS:
            return arguments
        return set.intersection(*(self._results(function, arguments) for function in self.of(node).values()))

    def _results(self, function: Any, arguments: Positions) -> set[int]:
        given = [function.inputs[i].name for i in arguments]
        names = replicas.differing(function.get_operations(), given, self.differing_outputs)
        return {i for i, y in enumerate(function.outputs) if y.name in names}


def needed_results(flow: Dataflow, node: tf.Operation, function: Any) -> list[Any]:
    """What `function` must compute when `node` of `flow` calls it."""
    may_drop = node.type in _GRAPHCORE_CALLS
    needed = [y for i, y in enumerate(function.outputs) if not may_drop or flow.is_needed(node.outputs[i])]
    return [*needed, *function.control_outputs]


def functions_in(attribute: Any) -> list[Any]:
    return [attribute.func] if attribute.HasField("func") else list(attribute.list.func)
