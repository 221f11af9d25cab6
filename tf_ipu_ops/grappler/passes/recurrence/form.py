"""A loop without effects, branches or inner loops, in a form that is easy to edit: variables, and a body between them.

The body reads tensors from outside directly. So to move a node out of the loop is to take it off the members.
"""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, Iterable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from tf_ipu_ops.grappler.analysis.inference import is_invariant
from tf_ipu_ops.grappler.analysis.nesting import following
from tf_ipu_ops.grappler.analysis.proofs import ListType, Proofs
from tf_ipu_ops.grappler.graph import (
    CONTROL_FLOW,
    Graph,
    Node,
    Output,
    TensorType,
    carried,
    constant_node,
    small_constant,
)
from tf_ipu_ops.grappler.lowering import RULES
from tf_ipu_ops.grappler.marks import PACKAGE_OP
from tf_ipu_ops.ir import sizes


@dataclasses.dataclass(eq=False, repr=False)
class Variable(Node):
    """Its output is its value at the start of an iteration."""

    first: Output = None  # type: ignore[assignment]
    following: Output = None  # type: ignore[assignment]
    result: Node = None  # type: ignore[assignment]
    """The loop's `Exit`, which has no input until the loop is written."""

    @property
    def is_list(self) -> bool:
        return self.types[0].dtype == "variant"


def source(x: Output) -> Output:
    while x.node.op == "Identity":
        x = x.node.inputs[0]
    return x


def become(node: Node, other: Node) -> None:
    """Makes `node` do what `other` does, for all who read it or wait for it."""
    node.op, node.attributes, node.inputs, node.source = other.op, other.attributes, other.inputs, None
    node.controls.update(other.controls)


class Loop:
    def __init__(self, graph: Graph, proofs: Proofs, name: str, entry: Node) -> None:
        self.graph, self.proofs, self.name, self.entry = graph, proofs, name, entry
        self.variables: list[Variable] = []
        self.members: set[Node] = set()
        """What runs in every iteration, with the variables."""
        self.test: Output = entry.output()
        self.waits: dict[Node, None] = {}
        """What must run before it."""
        self.scope: dict[Node, None] = {}
        """Where it is in a branch or another loop, a node that runs only when it does."""
        self.done = self._node("NoOp", [], [])
        self._values: dict[str, Output] = {}

    def read(self, nodes: Sequence[Node], is_nested: bool) -> None:
        """Takes over `nodes`, which are all of one loop of the graph."""
        self.waits = {before: None for node in nodes if node.op == "Enter" for before in node.controls}
        merges = [node for node in nodes if node.op == "Merge"]
        if is_nested:
            anchor = self._identity(carried(merges[0]).node.inputs[0], self.waits)
            self.scope = {anchor.node: None}
        exits = {node.inputs[0].node.inputs[0].node: node for node in nodes if node.op == "Exit"}
        variables = {
            merge: self.declare(carried(merge).node.inputs[0], merge.types[0], exits.get(merge))
            for merge in merges
            if not is_invariant(merge)
        }

        def resolved(x: Output) -> Output:
            while x.node.op in (*CONTROL_FLOW, "Identity") and x.node not in variables:
                if x.node.op == "Enter":
                    return x.node.inputs[0]
                x = x.node.inputs[0] if x.node.op == "NextIteration" else carried(x.node)
            return variables[x.node].output() if x.node in variables else x

        self.test = resolved(next(node for node in nodes if node.op == "LoopCond").output())
        for merge in merges:
            if merge in variables:
                variables[merge].following = resolved(following(merge) or merge.output())
            elif merge in exits:
                become(exits[merge], self._identity(resolved(merge.output()), [self.done]).node)
        for node in nodes:
            if node.op not in (*CONTROL_FLOW, "Identity", "NoOp"):
                node.inputs, node.controls = list(map(resolved, node.inputs)), {}
                self.members.add(node)

    def declare(self, first: Output, own: TensorType, result: Node | None = None) -> Variable:
        """A variable that has yet to be given its `following`."""
        variable = Variable(self.graph.unique_name(f"{self.name}/Merge"), "Merge", types=[own], first=first)
        variable.result = result or self._node("Exit", [], [own], T=variable.dtype)
        variable.result.inputs, variable.result.controls = [], {}
        self.variables.append(variable)
        self.members.add(variable)
        return variable

    def carry(self, first: Output, step: Callable[[Output], Output]) -> Variable:
        """A new variable. `step` must keep its shape."""
        proofs, variable = self.proofs, self.declare(first, self.proofs.types[first]._replace(known=None))
        proofs.assume(variable.output(), proofs.shape(first), proofs.lists.get(first))
        variable.following = step(variable.output())
        proofs.assume(variable.result.output(), proofs.shape(first), proofs.lists.get(variable.following))
        return variable

    def body(self, ends: Iterable[Output] | None = None) -> list[Node]:
        """In order, the members that `ends` need, or else that the loop does. The variables are left out."""
        found: dict[Node, None] = {}
        ends = (self.test, *(variable.following for variable in self.variables)) if ends is None else ends
        pending = [(x.node, False) for x in ends][::-1]
        while pending:
            node, is_ready = pending.pop()
            if is_ready:
                found[node] = None
            elif node in self.members and node not in found and not isinstance(node, Variable):
                pending += [(node, True), *((x.node, False) for x in reversed(node.inputs))]
        return list(found)

    def users(self) -> dict[Output, list[Node]]:
        """A variable counts as a user of its `following`, and the loop's entry as one of its test."""
        found: dict[Output, list[Node]] = {self.test: [self.entry]}
        for x, user in (
            *((x, node) for node in self.body() for x in node.inputs),
            *((variable.following, variable) for variable in self.variables),
        ):
            found.setdefault(x, []).append(user)
        return found

    def replace(self, replacements: Mapping[Output, Output]) -> None:
        self.test = replacements.get(self.test, self.test)
        for variable in self.variables:
            variable.following = replacements.get(variable.following, variable.following)
        for node in self.members:
            node.inputs = [replacements.get(x, x) for x in node.inputs]

    def step_of(self, x: Output) -> int | None:
        """What each iteration adds to `x`, if that is an integer variable."""
        update = x.node.following.node if isinstance(x.node, Variable) else None
        if update is None or update.op != "AddV2" or update.inputs[0] != x or x.type.dtype not in ("int32", "int64"):
            return None
        step = small_constant(update.inputs[1].node) if update.inputs[1].node.op == "Const" else None
        return int(step) if step is not None and step.ndim == 0 else None

    def prove(self) -> None:
        """Takes each variable to keep its first shape, and gives that up for those that may not."""
        proofs, body = self.proofs, self.body()
        for variable in self.variables:
            proofs.assume(variable.output(), proofs.shape(variable.first), proofs.lists.get(variable.first))
        stale = set(body)
        while stale:
            for node in body:
                if node in stale or any(x.node in stale for x in node.inputs):
                    stale.add(node)
                    proofs.visit(node, is_repeated=True)
            stale = {variable for variable in self.variables if self._widen(variable)}
        for variable in self.variables:
            proofs.assume(
                variable.result.output(), proofs.shape(variable.output()), proofs.lists.get(variable.output())
            )
        proofs.name_sizes([variable.result.output() for variable in self.variables])

    def _widen(self, variable: Variable) -> bool:
        """Makes what is known of it true of its next value too. Returns whether that changed anything."""
        proofs, x = self.proofs, variable.output()
        before = shape, own = proofs.shape(x), proofs.lists.get(x)
        later = proofs.lists.get(variable.following)
        if own and later and own.declared == later.declared and own.element in (None, later.element):
            own = ListType(own.length if own.length == later.length else None, later.element, own.declared)
        else:
            own = None
        proofs.assume(x, shape if variable.is_list or shape == proofs.shape(variable.following) else None, own)
        return (proofs.shape(x), own) != before

    def inside(self, op: str, inputs: Sequence[Output], *dtypes: str, **attributes: Any) -> Node:
        """A new member, with results of `dtypes`."""
        return self._proven(self.plain(op, inputs, *dtypes, **attributes), True)

    def outside(self, op: str, inputs: Sequence[Output], *dtypes: str, **attributes: Any) -> Node:
        return self._proven(self.plain(op, inputs, *dtypes, **attributes), False)

    def plain(self, op: str, inputs: Sequence[Output], *dtypes: str, **attributes: Any) -> Node:
        """A new node that is neither placed nor proven."""
        return self._node(op, inputs, list(map(TensorType, dtypes)), **attributes)

    def repeat(self, node: Node, inputs: Sequence[Output], is_member: bool = True) -> Node:
        """A copy of `node` with other inputs."""
        return self._proven(self.copy(node, inputs), is_member)

    def copy(self, node: Node, inputs: Sequence[Output]) -> Node:
        """The copy is neither placed nor proven."""
        attributes = {key: value for key, value in node.attributes.items() if key != "_output_shapes"}
        name, types = self.graph.unique_name(node.name), [TensorType(x.dtype) for x in node.types]
        changes: dict[str, Any] = {"inputs": list(inputs), "controls": {}, "inferred": [None] * len(types)}
        self.graph.nodes.append(
            dataclasses.replace(node, name=name, attributes=attributes, types=types, source=None, **changes)
        )
        return self.graph.nodes[-1]

    def hoist(self, node: Node) -> None:
        self.members.remove(node)
        node.controls.update(self.scope)

    def value(self, value: Any, dtype: str = "int32") -> Output:
        """Outside the loop, a number or a vector. Integers may be symbols of the proofs."""
        key, is_vector = f"{dtype}{value}", isinstance(value, (list, tuple))
        if key in self._values:
            return self._values[key]
        if not sizes.symbols(value if is_vector else [value]):
            array = np.array(value, tf.as_dtype(dtype).as_numpy_dtype)
            node = constant_node(self._name("Const"), self.entry.device, TensorType(dtype, array.shape, array))
            self.graph.nodes.append(node)
            self._proven(node, False)
        elif is_vector:
            node = self.pack([self.value(size, dtype) for size in value]).node
        else:
            x, axis = self.proofs.axes[value]
            shape = self.outside("Shape", [x], dtype, T=x.type.dtype, out_type=dtype).output()
            bounds = [self.value([number]) for number in (axis, axis + 1, 1)]
            node = self.outside("StridedSlice", [shape, *bounds], dtype, T=dtype, Index="int32", shrink_axis_mask=1)
        return self._values.setdefault(key, node.output())

    def pack(self, scalars: Sequence[Output]) -> Output:
        dtype = scalars[0].type.dtype
        return self.outside("Pack", scalars, dtype, T=dtype, N=len(scalars), axis=0).output()

    def zeros(self, like: TensorType) -> Output:
        inputs = [self.value(like.shape), self.value(0, like.dtype)]
        return self.outside("Fill", inputs, like.dtype, T=like.dtype).output()

    def write(self) -> None:
        """Puts it back into the graph, as control flow ops."""
        entries: dict[Output, Output] = {}

        def enter(x: Output, is_constant: bool) -> Output:
            frame = {
                "frame_name": self.name.encode(),
                "parallel_iterations": self.entry.attribute("parallel_iterations"),
            }
            entry = self._node(
                "Enter", [x], [TensorType(x.type.dtype)], T=x.type.dtype, is_constant=is_constant, **frame
            )
            entry.controls = {**self.scope, **self.waits}
            return entry.output()

        def written(ends: Sequence[Output], state: Sequence[Output], pivot: Node) -> list[Output]:
            """What reads no variable waits for `pivot`, so that it runs just as often as the rest."""
            values = {variable.output(): x for variable, x in zip(self.variables, state)}

            def value(x: Output, may_fuse: bool = False) -> Output:
                """A kernel needs its constants beside it."""
                if may_fuse and x.node.op == "Const" and x not in values and small_constant(x.node) is not None:
                    return self._rewritten(x.node, [], [pivot]).output()
                return values.get(x) or entries.get(x) or entries.setdefault(x, enter(x, True))

            for node in self.body(ends):
                # The stock form of one of the package's ops has constants of its own.
                is_driven = node.op != PACKAGE_OP and any(x.node in self.members for x in node.inputs)
                inputs = [value(x, node.op in RULES) for x in node.inputs]
                copy = self._rewritten(node, inputs, [] if is_driven else [pivot])
                values.update({node.output(i): copy.output(i) for i in range(len(node.types))})
            return [self._identity(value(x), [] if x.node in self.members else [pivot]) for x in ends]

        def merged(v: Variable) -> Node:
            types = [self._expected(v.output()), TensorType("int32", ())]
            return self._node("Merge", [enter(v.first, False)], types, T=v.dtype, N=2)

        merges = list(map(merged, self.variables))
        (test,) = written([self.test], [merge.output() for merge in merges], merges[0])
        test = self._node("LoopCond", [test], [TensorType("bool", ())]).output()
        switches = [self._node("Switch", [x.output(), test], x.types[:1] * 2, T=x.dtype) for x in merges]
        state = [switch.output(1) for switch in switches]
        ends = written([v.following for v in self.variables], state, self._identity(state[0], []).node)
        for variable, merge, switch, end in zip(self.variables, merges, switches, ends):
            merge.inputs.append(self._node("NextIteration", [end], merge.types[:1], T=merge.dtype).output())
            variable.result.inputs, variable.result.types = [switch.output()], merge.types[:1]
            self.done.controls[variable.result] = None

    def _rewritten(self, node: Node, inputs: list[Output], controls: Sequence[Node]) -> Node:
        """The first copy of a member keeps its name, which errors and reports give."""
        copy = self.copy(node, inputs)
        if node in self.members:
            copy.name, node.name = node.name, copy.name
        copy.types = [self._expected(node.output(i)) for i in range(len(node.types))]
        copy.controls, copy.inferred = dict.fromkeys(controls), node.inferred
        return copy

    def _expected(self, x: Output) -> TensorType:
        shape = self.proofs.shape(x)
        return x.type if shape is None else x.type._replace(shape=shape)

    def _identity(self, x: Output, controls: Iterable[Node]) -> Output:
        node = self._node("Identity", [x], [x.type._replace(known=None)], T=x.type.dtype)
        node.controls = dict.fromkeys(controls)
        return node.output()

    def _proven(self, node: Node, is_member: bool) -> Node:
        if is_member:
            self.members.add(node)
        else:
            node.controls.update(self.scope)
        self.proofs.visit(node, is_member)
        node.types = [self._expected(node.output(i)) for i in range(len(node.types))]
        return node

    def _name(self, op: str) -> str:
        return self.graph.unique_name(f"{self.name}/{op}")

    def _node(self, op: str, inputs: Sequence[Output], types: Sequence[TensorType], **attributes: Any) -> Node:
        """An attribute that is a string names a dtype."""
        given = {key: tf.as_dtype(value) if isinstance(value, str) else value for key, value in attributes.items()}
        node = self.entry.derive(self._name(op), op, inputs, types, **given)
        node.controls = {}
        self.graph.nodes.append(node)
        return node
