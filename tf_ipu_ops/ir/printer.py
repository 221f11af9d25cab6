"""Kernels as text: each stage is a loop nest in the manner of Python, over flat buffers with short names."""

from __future__ import annotations

import collections
import functools
from typing import Iterable, Sequence

from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.formula import Expr, walk
from tf_ipu_ops.ir.kernel import (
    POSITIONS,
    Access,
    Bound,
    Buffer,
    Contraction,
    Gather,
    Kernel,
    LinkedReduction,
    Linking,
    Map,
    Quantization,
    Scan,
    SegmentReduction,
    Stage,
    Tensor,
)
from tf_ipu_ops.ir.sizes import Dim, Symbol

_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"},
    **{"lt": "<", "le": "<=", "eq": "==", "ne": "!="},
}
_LONGEST_EXPRESSION = 60


class Printer:
    """A buffer keeps its name for as long as one printer is used.

    Arguments and results are numbered by their places. Constants (`c`), temporaries (`t`) and derived sizes (`s`) are
    numbered as they appear.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.names: dict[Buffer, str] = {}
        self.aliases: dict[Symbol, Dim] = {}
        self._definitions: list[str] = []
        self._counts: collections.Counter[str] = collections.Counter()
        for prefix, tensors in (("in", kernel.inputs), ("var", kernel.variables), ("out", kernel.outputs)):
            for number, tensor in enumerate(tensors):
                self.names.setdefault(tensor.buffer, f"{prefix}{number}")
        for variable, value in kernel.assigned.items():
            self.names.setdefault(value, f"new_{self.name(variable)}")
        for check in kernel.checks:
            self.name(check, "invalid")

    def name(self, buffer: Buffer, prefix: str = "") -> str:
        if buffer not in self.names:
            prefix = prefix or ("c" if buffer.is_constant else "t")
            self.names[buffer] = f"{prefix}{self._counts[prefix]}"
            self._counts[prefix] += 1
        return self.names[buffer]

    def size(self, dim: Dim) -> str:
        return str(self._in_aliases(dim))

    def _in_aliases(self, dim: Dim) -> Dim:
        return sum(factor * sizes.product(map(self._alias, names)) for names, factor in sizes.terms(dim))

    def _alias(self, name: Symbol) -> Dim:
        if name.operands and name not in self.aliases:
            definition = str(Symbol(name.kind, *map(self._in_aliases, name.operands)))
            self.aliases[name] = sizes.symbol(f"s{len(self.aliases)}")
            self._definitions.append(
                f"size {self.aliases[name]} = {definition[1:-1] if definition[0] == '(' else definition}"
            )
        return self.aliases.get(name, name.size)

    def declaration(self, tensor: Tensor) -> str:
        buffer, shape = tensor
        axes = ", ".join(map(self.size, [buffer.size] if shape is None else shape))
        return f"{self.name(buffer)}: {buffer.dtype}[{axes}]"

    def kernel(self, kernel: Kernel) -> list[str]:
        lines = []
        for word, tensors in (("input", kernel.inputs), ("variable", kernel.variables)):
            for tensor in tensors:
                known = "" if tensor.buffer.known is None else f" = {list(tensor.buffer.known)}"
                lines.append(f"{word} {self.declaration(tensor)}{known}{', steady' * (tensor.buffer in kernel.steady)}")
        arguments = len(lines)
        lines += [f"require {self.size(dim)} >= 0{_comment(origin)}" for dim, origin in kernel.conditions.items()]
        lines += self.stages(kernel.stages, {tensor.buffer for tensor in kernel.outputs})
        lines += [f"refuse if {self.name(check)}" for check in kernel.checks]
        lines += [f"assign {self.name(old)} = {self.name(new)}" for old, new in kernel.assigned.items()]
        lines += [f"output {self.declaration(tensor)}" for tensor in kernel.outputs]
        return [*lines[:arguments], *self._definitions, *lines[arguments:]]

    def stages(self, stages: Iterable[Stage], declared: set[Buffer]) -> list[str]:
        """Each buffer that is not yet `declared` is so before its first writer, and is added to that set."""
        lines = []
        for stage in stages:
            fresh = [buffer for buffer in dict.fromkeys(w.buffer for w in stage.writes) if buffer not in declared]
            declared.update(fresh)
            lines += [*(self.declaration(Tensor(buffer, None)) for buffer in fresh), *self.stage(stage)]
        return lines

    def stage(self, stage: Stage) -> list[str]:
        loops = ", ".join(f"{loop_name(i)} < {self.size(size)}" for i, size in enumerate(stage.loops))
        return [f"{f'for {loops}' if loops else 'once'}:{_comment(stage.origin)}", *indented(body(stage, self))]

    def index(self, index: Access | Bound, shift: int = 0) -> str:
        def term(stride: Dim, loop: int) -> str:
            text = self.size(stride)
            factor = {"1": "", "-1": "-"}.get(text, f"({text})*" if " " in text else f"{text}*")
            return factor + loop_name(loop)

        parts = [term(stride, loop) for loop, stride in enumerate(index.strides) if stride != 0]
        offset = index.offset + shift
        return " + ".join(parts + [self.size(offset)] * (offset != 0 or not parts)).replace("+ -", "- ")

    def element(self, access: Access, shift: int = 0) -> str:
        index = self.index(access, shift)
        return f"({index})" if access.buffer is POSITIONS else f"{self.name(access.buffer)}[{index}]"

    def inside(self, access: Access) -> str:
        return " and ".join(f"0 <= {self.index(bound)} < {self.size(bound.limit)}" for bound in access.bounds)

    def read(self, access: Access) -> str:
        element = self.element(access)
        return f"({element} if {self.inside(access)} else {access.filler})" if access.bounds else element

    def write(self, access: Access, value: str, reduction: str | None = None, shift: int = 0) -> str:
        guard = f"if {self.inside(access)}: " if access.bounds else ""
        return f"{guard}{self.element(access, shift)} {_INFIX.get(reduction or '', reduction or '')}= {value}"


def text(kernel: Kernel) -> str:
    return "\n".join(Printer(kernel).kernel(kernel))


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def loop_name(loop: int) -> str:
    return "ijklmpqrsu"[loop] if loop < 10 else f"i{loop}"


def _comment(origin: str) -> str:
    return f"  # {origin}" if origin else ""


def formulas(values: Sequence[Expr], inputs: Sequence[str]) -> tuple[list[str], list[str]]:
    """Lines that name the parts which are shared or long, and the text of each of `values`."""
    nodes = walk(values)
    uses = collections.Counter([*values, *(arg for node in nodes for arg in node.args)])
    lines: list[str] = []
    bare: dict[Expr, str] = {}
    operand: dict[Expr, str] = {}
    for node in nodes:
        if node.op == "input":
            spelled = inputs[node.value]
        elif node.op == "const":
            spelled = f"{node.value:.9g}" if isinstance(node.value, float) else str(node.value)
        elif node.op in _INFIX:
            spelled = f" {_INFIX[node.op]} ".join(operand[arg] for arg in node.args)
        else:
            spelled = f"{node.dtype if node.op == 'cast' else node.op}({', '.join(bare[arg] for arg in node.args)})"
        is_long = len(spelled) > _LONGEST_EXPRESSION and not any(node is value for value in values)
        if node.op != "const" and not spelled.isidentifier() and (uses[node] > 1 or is_long):
            bare[node] = operand[node] = f"v{len(lines)}"
            lines.append(f"{bare[node]} = {spelled}")
        else:
            bare[node], operand[node] = spelled, f"({spelled})" if node.op in _INFIX else spelled
    return lines, [bare[value] for value in values]


@functools.singledispatch
def body(stage: Stage, printer: Printer) -> list[str]:
    """The lines inside a stage's loops. Each kind of stage registers its own."""
    raise NotImplementedError(f"A {type(stage).__name__} cannot be printed.")


@body.register(Map)
def _map(stage: Map, printer: Printer) -> list[str]:
    lines, values = formulas(stage.values, [printer.read(read) for read in stage.reads])
    places = [(w, store.reduction, i) for w, store in zip(stage.writes, stage.stores) for i in range(len(store.values))]
    return lines + [printer.write(write, value, how, i) for (write, how, i), value in zip(places, values)]


@body.register(Contraction)
def _contraction(stage: Contraction, printer: Printer) -> list[str]:
    a, b, *others = map(printer.read, stage.reads)
    total = f"sum({a} * {b} over {', '.join(map(loop_name, stage.summed))})" if stage.summed else f"{a} * {b}"
    lines = []
    if stage.packed:
        blocks = f", in scaled blocks of {stage.packed.block} words" * bool(stage.packed.block)
        lines.append(f"# In {stage.packed}, {stage.packed.terms} terms to a word{blocks}.")
    if stage.skipping:
        lines.append("# Where most of the first factor is zero, those terms are passed over.")
    if stage.panel:
        weight, columns = printer.name(stage.reads[1].buffer), loop_name(stage.kept[-1])
        apart = f", which start {printer.size(stage.panel[1])} apart" * (stage.panel[1] != 0)
        lines.append(f"# Along {columns}, {weight} comes in panels of {stage.panel[0]}{apart}.")
    if stage.epilogue is not None:
        steps, (value,) = formulas([stage.epilogue], ["total", "", *others])
        lines, total = [*lines, f"total = {total}", *steps], value
    return [*lines, printer.write(stage.writes[0], total)]


@body.register(Gather)
def _gather(stage: Gather, printer: Printer) -> list[str]:
    table, indices = stage.reads
    element = f"{printer.element(table)[:-1]} + ({printer.size(stage.pitch)})*index]"
    index = f"index = {printer.read(indices)} if it is in range({printer.size(stage.limit)}) else 0"
    return [index, printer.write(stage.writes[0], element)]


@body.register(SegmentReduction)
def _segment_reduction(stage: SegmentReduction, printer: Printer) -> list[str]:
    rows, labels, out = map(printer.element, stage.accesses)
    count, width = printer.size(stage.count), printer.size(stage.width)
    return [f"row {labels} of {count} from {out} {_INFIX.get(stage.primitive, stage.primitive)}= {width} from {rows}"]


@body.register(Linking)
def _linking(stage: Linking, printer: Printer) -> list[str]:
    labels, out = map(printer.element, stage.accesses)
    return [f"from {out} = {printer.size(stage.count)} lists of the {printer.size(stage.rows)} labels from {labels}"]


@body.register(LinkedReduction)
def _linked_reduction(stage: LinkedReduction, printer: Printer) -> list[str]:
    rows, head, _, out = map(printer.element, stage.accesses)
    return [f"{printer.size(stage.width)} from {out} = {stage.primitive}(the rows from {rows} in the list {head})"]


@body.register(Scan)
def _scan(stage: Scan, printer: Printer) -> list[str]:
    rows, out = map(printer.element, stage.accesses)
    manner = f"{'reversed ' * stage.is_reversed}{'exclusive ' * stage.is_exclusive}running {stage.primitive}"
    return [f"from {out} = {manner}({printer.size(stage.length)} rows of {printer.size(stage.width)} from {rows})"]


@body.register(Quantization)
def _quantization(stage: Quantization, printer: Printer) -> list[str]:
    terms, out = map(printer.element, stage.accesses)
    return [f"{stage.words} words from {out} = quantized({stage.parts} mixed parts of {stage.width} from {terms})"]
