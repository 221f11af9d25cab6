"""Chooses the Poplar calls that overwrite an operand.

Every choice is safe: Graphcore's compiler runs the other readers first, or else inserts a copy. So the only question
is whether a choice is worthwhile, which it is not if that copy would be needed.
"""

from __future__ import annotations

from typing import NamedTuple, Sequence

import tensorflow as tf

from tf_ipu_ops import ops
from tf_ipu_ops.grappler.ipu.dataflow import Dataflow
from tf_ipu_ops.grappler.ipu.fusion import Group
from tf_ipu_ops.grappler.options import DEFAULT_PRIORITY, FUSED_VARIANT, Options
from tf_ipu_ops.grappler.record import Refusal

_KEPT = ("Placeholder", "Const", "ReadVariableOp", "Enter", "Switch", "Merge")
_VIEWS = (
    *("Identity", "IdentityN", "Snapshot", "StopGradient", "Reshape", "Squeeze", "ExpandDims", "Transpose"),
    *("Slice", "StridedSlice", "Split", "SplitV", "Unpack", "Pack", "ConcatV2", "ReverseV2", "Pad"),
    *("BroadcastTo", "Tile", "Fill", "ZerosLike", "OnesLike"),
)


class Choice(NamedTuple):
    variant: str
    priority: float
    operand: int


def choose(flow: Dataflow, groups: Sequence[Group], options: Options, declined: list[Refusal]) -> dict[int, Choice]:
    """The choices, by the index of their group. A tensor goes to the candidate of highest priority."""
    candidates = [(i, choice) for i, group in enumerate(groups) for choice in _candidates(flow, group, options)]
    chosen: dict[int, Choice] = {}
    refusals: dict[int, Refusal] = {}
    writers: dict[object, str] = {}
    for i, choice in sorted(candidates, key=lambda candidate: -candidate[1].priority):
        group, target = groups[i], groups[i].operands[choice.operand]
        if i in chosen:
            continue
        if choice.priority <= 0:
            reason: str | None = "its priority is 0 or less"
        elif target.ref() in writers:
            reason = f"{writers[target.ref()]} overwrites {target.name}"
        else:
            reason = _why_copied(flow, group, target)
        if reason:
            refusals.setdefault(i, Refusal(group.root.name, reason, choice.variant))
        else:
            chosen[i], writers[target.ref()] = choice, group.root.name
    declined += [refusal for i, refusal in refusals.items() if i not in chosen]
    return chosen


def _candidates(flow: Dataflow, group: Group, options: Options) -> list[Choice]:
    variant, priority, allowed = FUSED_VARIANT, DEFAULT_PRIORITY, list(range(len(group.operands)))
    if len(group.members) == 1 and (op := ops.TABLE.get(flow.op_name(group.root))):
        if op.inplace is None or op.name in ("ReluGrad", "SigmoidGrad", "TanhGrad"):  # popnn has no gradients in place.
            return []
        variant, priority = op.inplace.variant, op.inplace.priority
        source = flow.operands(group.root)[op.inplace.operand]
        allowed = [i for i in allowed if group.operands[i] is source]
    priority = options.priority(variant, priority, [node.name for node in group.members])
    y = group.root.outputs[0]
    fits = [i for i in allowed if (group.operands[i].shape, group.operands[i].dtype) == (y.shape, y.dtype)]
    return [Choice(variant, priority, i) for i in fits]


def _is_view(flow: Dataflow, node: tf.Operation) -> bool:
    return node.type in _VIEWS and node not in flow.marks


def _why_copied(flow: Dataflow, group: Group, target: tf.Tensor) -> str | None:
    if target.op.type in _KEPT:
        return f"{target.name} is an argument, a constant or a variable"
    if _is_view(flow, target.op):
        return f"{target.name} is a view of another tensor"
    aliases = [target]
    for x in aliases:
        if x.ref() in flow.results:
            return f"{x.name} is a result"
        for reader in sorted(flow.readers(x) - set(group.members), key=lambda node: node.name):
            if flow.depends(reader, on=group.root):
                return f"{reader.name} reads {target.name} afterwards"
            if _is_view(flow, reader):
                aliases += reader.outputs
    return None
