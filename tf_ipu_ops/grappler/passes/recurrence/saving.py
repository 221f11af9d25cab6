"""Cuts down what a loop saves for its gradient's loop.

TensorFlow pushes each value that the gradient needs onto a list of its own: weights, shapes and counters too.
"""

from __future__ import annotations

import functools
from typing import Collection, Hashable, Mapping, NamedTuple, Sequence

from tf_ipu_ops.grappler.analysis.proofs import ELEMENTWISE
from tf_ipu_ops.grappler.graph import Node, Output, small_constant
from tf_ipu_ops.grappler.passes.recurrence.form import Loop, Variable, source
from tf_ipu_ops.ir import dtypes

_CHEAP = ELEMENTWISE | {"Tile", "BroadcastTo", "Reshape", "ExpandDims", "Squeeze"}


class _Stack(NamedTuple):
    pushed: Variable
    popped: Variable


def is_mirror(forward: Loop, backward: Loop) -> bool:
    """Whether `backward` counts up to the number of iterations that `forward` has made."""
    test = backward.test.node
    if test.op != "Less" or test not in backward.members or not _counts(backward, test.inputs[0]):
        return False
    return any(v.result is source(test.inputs[1]).node and _counts(forward, v.output()) for v in forward.variables)


def _counts(loop: Loop, x: Output) -> bool:
    start = source(x.node.first).node if isinstance(x.node, Variable) and loop.step_of(x) == 1 else None
    return start is not None and start.op == "Const" and start.types[0].shape == () and small_constant(start) == 0


def drop_unread(loop: Loop, consumers: Mapping[Output, Sequence[Node]]) -> None:
    for variable in _pushes(loop):
        if variable.result.output() not in consumers:
            loop.variables.remove(variable)


class Saving:
    """`backward` mirrors `forward`, so that it pops exactly what that has pushed."""

    def __init__(self, forward: Loop, backward: Loop, consumers: Mapping[Output, Sequence[Node]]) -> None:
        self.forward, self.backward, self.proofs = forward, backward, forward.proofs
        self._restored: dict[Output, Output] = {}
        """For a value of `forward`, the same in `backward`."""
        pushes = {v.result.output(): v for v in _pushes(forward)}
        self._stacks = [
            _Stack(pushes[v.first], v)
            for v in _stacks(backward, "TensorListPopBack")
            if v.first in pushes and len(consumers[v.first]) == 1 and v.result.output() not in consumers
        ]

    def drop_invariants(self) -> None:
        self._restore([stack for stack in self._stacks if _saved(stack).node not in self.forward.members])

    def keep_least(self) -> None:
        """Recomputes what is cheap, and pushes the rest side by side in as few tensors as can be."""
        used = self.backward.users()
        self._remove([stack for stack in self._stacks if _popped(stack) not in used])
        kept = self._least(dict.fromkeys(map(_saved, self._stacks)))
        groups: dict[Hashable, list[Output]] = {}
        shared = self._shared(kept)
        for x in kept:
            shape = self.proofs.shape(x) or ()
            is_made = isinstance(x.node, Variable) or x.node in self.proofs.cycles
            fits = len(shape) > 1 and isinstance(shape[-1], int) and x.type.dtype in dtypes.ALL
            groups.setdefault((x.type.dtype, *shape[:-1]) if fits and is_made and x not in shared else x, []).append(x)
        as_before = {_saved(stack): stack for stack in self._stacks}
        for group in groups.values():
            if len(group) == 1 and group[0] in as_before:
                self._stacks.remove(as_before[group[0]])
                self._restored[group[0]] = _popped(as_before[group[0]])
            else:
                self._restored.update(zip(group, self._push(group)))
        self._restore(list(self._stacks))

    def _least(self, needed: Collection[Output]) -> list[Output]:
        """One operand is saved in place of all that follow from it, where that takes less memory."""
        kept = self._without_derived(needed)
        operands = {y: None for x in kept if x.node.op in _CHEAP for y in x.node.inputs}
        for x in operands:
            if x.node in self.forward.members and x not in kept and self.proofs.shape(x) is not None:
                kept = min(kept, self._without_derived([*kept, x]), key=self._bytes)
        return kept

    def _bytes(self, tensors: Sequence[Output]) -> int:
        return sum(self.proofs.types[x].bytes for x in tensors)

    def _without_derived(self, tensors: Collection[Output]) -> list[Output]:
        forward, given = self.forward, set(tensors)
        derived = {v.output() for v in forward.variables if forward.step_of(v.output()) is not None}
        for node in self._cheap_nodes:
            if all(x.node not in forward.members or x in given or x in derived for x in node.inputs):
                derived.add(node.output())
        return [x for x in tensors if x not in derived]

    @functools.cached_property
    def _cheap_nodes(self) -> list[Node]:
        """An element of a list from outside is still there."""
        members = self.forward.members
        return [
            node
            for node in self.forward.body()
            if (node.op in _CHEAP and node in self.proofs.cycles)
            or (node.op == "TensorListGetItem" and node.inputs[0].node not in members)
        ]

    def _shared(self, kept: Sequence[Output]) -> set[Output]:
        """Those whose memory is held anyway, by a list of results or as the next iteration's variable."""
        writes = (node for node in self.forward.body() if node.op == "TensorListSetItem")
        held = {node.inputs[2] for node in writes if node.inputs[1].node in self.forward.members}
        pairs = [(v.output(), v.following) for v in self.forward.variables]
        return held.union(*(pair for pair in pairs if pair[1] in held or set(pair).issubset(kept)))

    def _push(self, group: Sequence[Output]) -> list[Output]:
        """Saves them on one new list, and returns them as `backward` finds them."""
        forward, backward, dtype, item = self.forward, self.backward, group[0].type.dtype, group[0]
        if len(group) > 1:
            item = forward.inside("ConcatV2", [*group, forward.value(-1)], dtype, T=dtype, N=len(group)).output()
        anything = [forward.value(-1)] * 2
        empty = forward.outside("EmptyTensorList", anything, "variant", element_dtype=dtype, shape_type="int32")
        pushed = forward.carry(
            empty.output(),
            lambda x: forward.inside("TensorListPushBack", [x, item], "variant", element_dtype=dtype).output(),
        )
        popped = backward.carry(
            pushed.result.output(),
            lambda x: backward.inside(
                "TensorListPopBack", [x, backward.value(-1)], "variant", dtype, element_dtype=dtype
            ).output(),
        )
        item = _popped(_Stack(pushed, popped))
        if len(group) == 1:
            return [item]
        inputs = [item, backward.value([(self.proofs.shape(x) or ())[-1] for x in group]), backward.value(-1)]
        parts = backward.inside("SplitV", inputs, *[dtype] * len(group), T=dtype, Tlen="int32", num_split=len(group))
        return list(map(parts.output, range(len(group))))

    def _restore(self, stacks: Sequence[_Stack]) -> None:
        self.backward.replace({_popped(stack): self._in_backward(_saved(stack)) for stack in stacks})
        self._remove(stacks)

    def _in_backward(self, wanted: Output) -> Output:
        members, restored, pending = self.forward.members, self._restored, [wanted]
        while pending:
            x = pending[-1]
            missing = [y for y in x.node.inputs if y not in restored] if x.node in members and x not in restored else []
            pending += missing
            if not missing and pending.pop() not in restored:
                if isinstance(x.node, Variable):
                    restored[x] = self._counted_down(x.node)
                elif x.node in members:
                    restored[x] = self.backward.repeat(x.node, [restored[y] for y in x.node.inputs]).output()
                else:
                    restored[x] = x
        return restored[wanted]

    def _counted_down(self, counter: Variable) -> Output:
        backward, dtype = self.backward, counter.types[0].dtype
        step = backward.value(-(self.forward.step_of(counter.output()) or 0), dtype)
        last = backward.outside("AddV2", [counter.result.output(), step], dtype, T=dtype).output()
        return backward.carry(last, lambda x: backward.inside("AddV2", [x, step], dtype, T=dtype).output()).output()

    def _remove(self, stacks: Sequence[_Stack]) -> None:
        for stack in stacks:
            self.forward.variables.remove(stack.pushed)
            self.backward.variables.remove(stack.popped)
            self._stacks.remove(stack)


def _stacks(loop: Loop, op: str) -> list[Variable]:
    """The lists to which an iteration does that op and nothing else."""
    users = loop.users()
    found = (v for v in loop.variables if v.following.node.op == op and users[v.following] == [v])
    return [v for v in found if v.following.index == 0 and users.get(v.output()) == [v.following.node]]


def _pushes(loop: Loop) -> list[Variable]:
    """TensorFlow's own, which start empty and refuse no element."""
    found = ((v, source(v.first).node) for v in _stacks(loop, "TensorListPushBack"))
    return [v for v, empty in found if empty.op == "EmptyTensorList" and "accumulator" in empty.name]


def _saved(stack: _Stack) -> Output:
    return stack.pushed.following.node.inputs[1]


def _popped(stack: _Stack) -> Output:
    return stack.popped.following.node.output(1)
