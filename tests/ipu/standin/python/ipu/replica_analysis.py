"""Stand-in for Graphcore's analysis of which values are identical across replicas.

Their compiler does not complain when a custom op spoils it. It stops sharding the optimizer's state and rounds each
replica's weights with another seed, so that they drift apart. Here that is an error.
"""

from tests.ipu.standin import plugin

_IDENTICAL = ("IpuCrossReplicaSum", "Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike", "VariableShape")
_DIFFERING = ("PopDatastreamInfeedDequeue", "RandomUniform", "RandomStandardNormal")
_READS = ("ReadVariableOp", "ResourceGather")
_RESOURCE = 20  # DT_RESOURCE.


class ReplicaError(RuntimeError):
    pass


def check(program):
    drifting = _Analysis(program, True).variables - _Analysis(program, False).variables
    if drifting:
        raise ReplicaError(f"A custom op lets the replicas of {len(drifting)} variables drift apart.")


class _Analysis:
    """A value is True if it differs and False if it is identical, or else a variable's name. Arguments are identical.

    Without `heeds_metadata`, a custom op counts as the stock ops that it stands for.
    """

    def __init__(self, program, heeds_metadata):
        self.functions = {function.signature.name: function for function in program.library.function}
        self.heeds_metadata = heeds_metadata
        self.variables = set()
        """Those that are given a differing value."""
        placeholders = [node for node in program.node if node.op == "Placeholder"]
        arguments = {node.name: [node.attr["dtype"].type == _RESOURCE and node.name] for node in placeholders}
        before = None
        while before != self.variables:
            before = set(self.variables)
            self.visit(program.node, dict(arguments), in_update=False)

    def visit(self, nodes, values, in_update):
        pending = [node for node in nodes if node.name not in values]
        while pending:
            waiting = []
            for node in pending:
                names = [name for name in node.input if not name.startswith("^")]
                if all(name.split(":")[0] in values for name in names):
                    values[node.name] = self.outputs(node, [_lookup(values, name) for name in names], in_update)
                else:
                    waiting.append(node)
            assert len(waiting) < len(pending), "The graph has a cycle."
            pending = waiting
        return values

    def call(self, attribute, arguments, in_update):
        function = self.functions[attribute.name]
        values = {arg.name: [value] for arg, value in zip(function.signature.input_arg, arguments)}
        self.visit(function.node_def, values, in_update)
        return [_lookup(values, function.ret[arg.name]) for arg in function.signature.output_arg]

    def outputs(self, node, inputs, in_update):
        """A value for each output, or one for all."""
        for key in ("f", "to_apply"):
            if key in node.attr:
                return self.call(node.attr[key].func, inputs, in_update or node.op == "ResourceUpdate")
        if node.op in ("While", "StatelessWhile"):
            while inputs != (merged := _merge(inputs, self.call(node.attr["body"].func, inputs, in_update))):
                inputs = merged
            return inputs
        if node.op in ("If", "StatelessIf"):
            branches = [self.call(node.attr[key].func, inputs[1:], in_update) for key in ("then_branch", "else_branch")]
            return [value or inputs[0] for value in _merge(*branches)]
        if node.op in ("Identity", "IdentityN"):
            return inputs
        if node.op in (*_IDENTICAL, *_DIFFERING):
            return [node.op in _DIFFERING]
        differs = any(value is True or value in self.variables for value in inputs)
        if node.op == "IpuUserOp" and self.heeds_metadata:
            return [_user_op_differs(node, differs, in_update)]
        if differs and node.op not in _READS:
            self.variables.update(value for value in inputs if isinstance(value, str))
        return [differs]


def _user_op_differs(node, operands_differ, in_update):
    if in_update:  # Its output is a tuple, so no declaration would join it to a cluster of elementwise ops.
        raise ReplicaError(f"The custom op {node.name} keeps the optimizer's state from being sharded.")
    declared = plugin.is_replica_identical(node.attr["library_path"].s, node.attr["op_name"].s, len(node.input))
    if declared and operands_differ:
        raise ReplicaError(f"{node.name} is declared identical across replicas, but its operands differ.")
    return not declared


def _lookup(values, name):
    outputs = values[name.split(":")[0]]
    return outputs[int(name.rpartition(":")[2]) if ":" in name and len(outputs) > 1 else 0]


def _merge(first, second):
    return [a or b for a, b in zip(first, second)]
