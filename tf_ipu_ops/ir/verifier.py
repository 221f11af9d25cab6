"""Checks that a kernel is well formed, without running it.

What depends on single elements, such as that each is written once and before it is read, the interpreter checks.
"""

from __future__ import annotations

import functools
from typing import Iterator, Sequence

from tf_ipu_ops.ir import printer, sizes
from tf_ipu_ops.ir.formula import Expr, walk
from tf_ipu_ops.ir.kernel import (
    POSITIONS,
    Access,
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
    writers,
)
from tf_ipu_ops.ir.sizes import Dim

_REDUCTIONS = ("add", "mul", "maximum", "minimum", "and", "or")


class InvalidKernelError(ValueError):
    """A kernel breaks a rule of `ir.kernel`. The message says which, and shows the stage."""


def verify(kernel: Kernel) -> None:
    given = {tensor.buffer for tensor in (*kernel.inputs, *kernel.variables)}
    last_writers = {buffer: own[-1][0] for buffer, own in writers(kernel.stages).items()}
    ready = {POSITIONS, *given}
    for number, stage in enumerate(kernel.stages):
        problem = next(_form(stage), None) or next(_flow(stage, given, ready), None) or next(faults(stage), None)
        if problem:
            shown = "" if next(_form(stage), None) else "\n".join(["", *_shown(stage, kernel)])
            raise InvalidKernelError(f"Stage {number}, from {stage.origin!r}: {problem}.{shown}")
        ready.update(write.buffer for write in stage.writes if last_writers[write.buffer] is stage)
    for problem in _interface(kernel, ready):
        raise InvalidKernelError(f"The kernel {problem}.")


def _shown(stage: Stage, kernel: Kernel) -> list[str]:
    try:
        return printer.Printer(kernel).stage(stage)
    except (IndexError, ValueError):  # It lacks the accesses that its kind has.
        return []


def _form(stage: Stage) -> Iterator[str]:
    if not stage.writes:
        yield "it writes nothing"
    if not all(map(sizes.is_extent, stage.loops)):
        yield f"one of its loops {stage.loops} may be empty"
    if not 0 <= stage.divisible <= len(stage.loops):
        yield f"{stage.divisible} of its {len(stage.loops)} loops are divisible"
    if any(len(index.strides) != len(stage.loops) for access in stage.accesses for index in access.indices):
        yield "an access does not have one stride for each loop"


def _flow(stage: Stage, given: set[Buffer], ready: set[Buffer]) -> Iterator[str]:
    if any(not (read.buffer in ready or read.buffer.is_constant or read.buffer.size == 0) for read in stage.reads):
        yield "it reads a buffer that is not yet written"
    if any(write.buffer in given or write.buffer is POSITIONS or write.buffer.is_constant for write in stage.writes):
        yield "it writes to an argument or a constant"
    for write, reduction in zip(stage.writes, stage.reductions):
        if reduction is None and any(n != 1 and not write.varies(loop) for loop, n in enumerate(stage.loops)):
            yield "it writes one element many times, without a reduction"
    if any(_leaves_its_buffer(access, stage.loops) for access in stage.accesses):
        yield "an access leaves its buffer"


def _leaves_its_buffer(access: Access, loops: Sequence[Dim]) -> bool:
    """Whether that is certain. With bounds, or for some sizes only, it is the interpreter that finds out."""
    if access.bounds or access.buffer is POSITIONS:
        return False
    spans = [(size - 1) * stride for size, stride in zip(loops, access.strides)]
    first = access.offset + sum(span for span, stride in zip(spans, access.strides) if sizes.at_least(0, stride))
    last = access.offset + sum(span for span, stride in zip(spans, access.strides) if sizes.at_least(stride, 0))
    return sizes.at_least(-1, first) or sizes.at_least(last, access.buffer.size)


def _interface(kernel: Kernel, ready: set[Buffer]) -> Iterator[str]:
    arguments = (*kernel.inputs, *kernel.variables)
    variables = {tensor.buffer for tensor in kernel.variables}
    if any(buffer not in ready and buffer.size != 0 for buffer in kernel.results):
        yield "has a result that nothing writes"
    for buffer, shape in (*arguments, *kernel.outputs):
        if shape is not None and sizes.expanded(sizes.product(shape)) != sizes.expanded(buffer.size):
            yield f"has a tensor of shape {shape} in a buffer of {buffer.size} elements"
    if any((check.dtype, check.size) != ("bool", 1) for check in kernel.checks):
        yield "has a check that is not one boolean"
    if any(old not in variables or old.dtype != new.dtype for old, new in kernel.assigned.items()):
        yield "assigns to what is not a variable of that dtype"
    values = set(kernel.assigned.values())
    others = {tensor.buffer for tensor in (*kernel.inputs, *kernel.outputs)}
    if len(values) < len(kernel.assigned) or values & (others | variables) or variables & others:
        yield "shares a variable's memory"
    if not kernel.steady <= {tensor.buffer for tensor in arguments}:
        yield "has a steady buffer that is not an argument"


def formula_faults(values: Sequence[Expr], input_dtypes: Sequence[str | None]) -> Iterator[str]:
    for node in walk(values):
        if node.op == "input" and (node.value >= len(input_dtypes) or input_dtypes[node.value] != node.dtype):
            yield f"it has no {node.dtype} read for input {node.value} of its formula"


@functools.singledispatch
def faults(stage: Stage) -> Iterator[str]:
    """What breaks the rules of the stage's own kind. Each kind registers its own."""
    raise NotImplementedError(f"A {type(stage).__name__} cannot be verified.")


@faults.register(Map)
def _map(stage: Map) -> Iterator[str]:
    if len(stage.stores) != len(stage.writes):
        yield "it does not have one store for each write"
    yield from formula_faults(stage.values, [read.buffer.dtype for read in stage.reads])
    for write, store in zip(stage.writes, stage.stores):
        if any(value.dtype != write.buffer.dtype for value in store.values):
            yield f"it stores another dtype in a buffer of {write.buffer.dtype}"
        if store.reduction and (store.reduction not in _REDUCTIONS or len(store.values) != 1 or write.bounds):
            yield f"it cannot reduce by {store.reduction!r}: that takes one value, no bounds and one of {_REDUCTIONS}"


@faults.register(Contraction)
def _contraction(stage: Contraction) -> Iterator[str]:
    if len(stage.reads) < 2 or len(stage.writes) != 1 or (stage.epilogue is None and len(stage.reads) > 2):
        yield "a product has two factors, the reads of its epilogue, and one write"
    (a, b, *others), (out,) = stage.reads, stage.writes
    if a.buffer.dtype != b.buffer.dtype or a.buffer.dtype not in ("float32", "float64"):
        yield "its factors are not both float32 or both float64"
    if stage.packed and (a.buffer.dtype != "float32" or stage.packed.dtype not in ("int8", "bfloat16")):
        yield "its factors are packed, but not as int8 or bfloat16 in words of float32"
    if stage.packed and stage.packed.block and sizes.divide(stage.loops[-1], stage.packed.block) is None:
        yield "its last loop does not run over whole blocks"
    if any(factor.bounds and factor.filler != 0 for factor in (a, b)):
        yield "a factor has a filler other than 0"
    if out.buffer.dtype != (a.buffer.dtype if stage.epilogue is None else stage.epilogue.dtype):
        yield f"it stores another dtype in a buffer of {out.buffer.dtype}"
    if any(access.varies(loop) for access in (*others, out) for loop in stage.summed):
        yield "what follows its sum varies along a summed loop"
    if stage.epilogue is not None:
        yield from formula_faults([stage.epilogue], [a.buffer.dtype, None, *(read.buffer.dtype for read in others)])


@faults.register(Gather)
def _gather(stage: Gather) -> Iterator[str]:
    yield from _indexing_faults(stage)
    table = stage.reads[0]
    if _leaves_its_buffer(table.restrided(lambda strides: (*strides, stage.pitch)), (*stage.loops, stage.limit)):
        yield "an index within its limit leaves the table"


def _indexing_faults(stage: Stage) -> Iterator[str]:
    if len(stage.reads) != 2 or len(stage.writes) != 1 or any(access.bounds for access in stage.accesses):
        yield "it does not have two reads and one write, without bounds"
    values, indices, out = (access.buffer for access in stage.accesses)
    if indices.dtype not in ("int32", "int64") or values.dtype != out.dtype or POSITIONS in (values, indices):
        yield "it does not read stored values of its result's dtype, and stored indices of int32 or int64"


@faults.register(SegmentReduction)
def _segment_reduction(stage: SegmentReduction) -> Iterator[str]:
    yield from _indexing_faults(stage)
    yield from _overruns(stage, stage.width, 1, stage.count * stage.width)


@faults.register(Linking)
def _linking(stage: Linking) -> Iterator[str]:
    yield from _overruns(stage, stage.rows, stage.count + stage.rows)
    if stage.loops or stage.writes[0].buffer.dtype != "int64":
        yield "it has loops, or does not write int64"


@faults.register(LinkedReduction)
def _linked_reduction(stage: LinkedReduction) -> Iterator[str]:
    yield from _overruns(stage, (stage.rows - 1) * stage.pitch + stage.width, 1, stage.rows, stage.width)


@faults.register(Scan)
def _scan(stage: Scan) -> Iterator[str]:
    yield from _overruns(stage, *[stage.length * stage.width] * 2)


@faults.register(Quantization)
def _quantization(stage: Quantization) -> Iterator[str]:
    yield from _overruns(stage, stage.parts * stage.width, stage.words)


def _overruns(stage: Stage, *spans: Dim) -> Iterator[str]:
    """Each access stands for as many consecutive elements as its span."""
    if len(spans) != len(stage.accesses) or any(access.bounds for access in stage.accesses):
        yield f"it does not have {len(spans)} accesses without bounds"
    for access, span in zip(stage.accesses, spans):
        if _leaves_its_buffer(access.restrided(lambda strides: (*strides, 1)), (*stage.loops, span)):
            yield "a row leaves its buffer"
