"""Turns formulas into LLVM vector instructions.

No optimizer runs on the result and no instruction has a fast-math flag, so each node is rounded as written.
"""

from __future__ import annotations

import hashlib
from typing import TYPE_CHECKING, Sequence

from tf_ipu_ops.compiler import llvm
from tf_ipu_ops.compiler.vecmath import expand
from tf_ipu_ops.ir import dtypes
from tf_ipu_ops.ir.formula import Expr, walk

if TYPE_CHECKING:
    from tf_ipu_ops.compiler.target import Target

__all__ = ["emit", "expand"]

_BITWISE = {"add": "add", "sub": "sub", "mul": "mul", "and": "and", "or": "or", "xor": "xor", "shl": "shl"}
_EQUALITY = {"eq": "icmp eq", "ne": "icmp ne"}
_FLOAT = {
    **{"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"},
    **{"lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une"},
}
_SIGNED = {**_BITWISE, **_EQUALITY, "lt": "icmp slt", "le": "icmp sle", "shr": "ashr"}
_UNSIGNED = {**_BITWISE, **_EQUALITY, "lt": "icmp ult", "le": "icmp ule", "shr": "lshr"}
_INSTRUCTIONS = {
    "float32": _FLOAT,
    "float64": _FLOAT,
    **dict.fromkeys(dtypes.SIGNED, _SIGNED),
    **dict.fromkeys(dtypes.UNSIGNED, _UNSIGNED),
    "bool": {**_BITWISE, **_EQUALITY},
}
_FLOAT_INTRINSICS = {"abs": "fabs", **{op: op for op in ("floor", "ceil", "rint", "sqrt", "fma", "copysign")}}
_AVX512_BYTES = 64


def emit(body: llvm.Body, outputs: Sequence[Expr], inputs: Sequence[str], lanes: int, target: Target) -> list[str]:
    """Appends the instructions for `outputs`, which come from `expand`, and returns an operand for each.

    `inputs[i]` is the vector for input i. The code may branch, so `body.block` can differ afterwards.
    """
    return _Emitter(body, lanes, target).run(outputs, inputs)


class _Emitter:
    """A node that is one instruction is found in the tables above. Any other has a method named after it."""

    def __init__(self, body: llvm.Body, lanes: int, target: Target) -> None:
        self.body, self.lanes, self.target = body, lanes, target

    def run(self, outputs: Sequence[Expr], inputs: Sequence[str]) -> list[str]:
        values: dict[Expr, str] = {}
        for node in walk(outputs):
            operands = [values[arg] for arg in node.args]
            values[node] = inputs[node.value] if node.op == "input" else self.node(node, operands)
        return [values[output] for output in outputs]

    def node(self, node: Expr, operands: list[str]) -> str:
        if node.op == "const":
            return self.splat(node.value, node.dtype)
        dtype = node.args[0].dtype
        instruction = _INSTRUCTIONS.get(dtype, {}).get(node.op)
        if instruction:
            return self.body.value(f"{instruction} {self.type(dtype)} {', '.join(operands)}")
        if dtype in dtypes.FLOATS and node.op in _FLOAT_INTRINSICS:
            kind = self.type(dtype)
            name = f"llvm.{_FLOAT_INTRINSICS[node.op]}.{self.suffix(dtype)}"
            return self.body.call(kind, name, *((kind, operand) for operand in operands))
        result: str = getattr(self, f"emit_{node.op}")(node, *operands)
        return result

    def type(self, dtype: str) -> str:
        return llvm.vector_type(dtype, self.lanes)

    def suffix(self, dtype: str) -> str:
        """How an overloaded intrinsic's name spells the vector type."""
        return f"v{self.lanes}{'f' + dtype[5:] if dtype in ('float32', 'float64') else llvm.scalar_type(dtype)}"

    def splat(self, value: float, dtype: str) -> str:
        return llvm.splat_constant(value, dtype, self.lanes)

    def emit_select(self, node: Expr, condition: str, if_true: str, if_false: str) -> str:
        kind = self.type(node.dtype)
        return self.body.value(f"select {self.type('bool')} {condition}, {kind} {if_true}, {kind} {if_false}")

    def emit_bitcast(self, node: Expr, x: str) -> str:
        return self.body.value(f"bitcast {self.type(node.args[0].dtype)} {x} to {self.type(node.dtype)}")

    def emit_cast(self, node: Expr, x: str) -> str:
        source, dtype, value = node.args[0].dtype, node.dtype, self.body.value
        before, after, half = self.type(source), self.type(dtype), f"<{self.lanes} x half>"
        if source == "float16":
            return value(f"fpext {half} {value(f'bitcast {before} {x} to {half}')} to {after}")
        if dtype == "float16":
            return value(f"bitcast {half} {value(f'fptrunc {before} {x} to {half}')} to {after}")
        growth = dtypes.ITEMSIZE[dtype] - dtypes.ITEMSIZE[source]
        if source in dtypes.FLOATS and dtype in dtypes.FLOATS:
            instruction = "fpext" if growth > 0 else "fptrunc"
        elif source in dtypes.FLOATS:
            instruction = "fptosi" if dtype in dtypes.SIGNED else "fptoui"
            return value(f"freeze {after} {value(f'{instruction} {before} {x} to {after}')}")  # Out of range is poison.
        elif dtype in dtypes.FLOATS:
            instruction = "sitofp" if source in dtypes.SIGNED else "uitofp"
        elif growth > 0:
            instruction = "sext" if source in dtypes.SIGNED else "zext"
        else:
            instruction = "trunc" if growth else "bitcast"
        return value(f"{instruction} {before} {x} to {after}")

    def emit_not(self, node: Expr, x: str) -> str:
        return self.body.value(f"xor {self.type(node.dtype)} {x}, {self.splat(-1, node.dtype)}")

    def emit_neg(self, node: Expr, x: str) -> str:
        return self.body.value(f"sub {self.type(node.dtype)} zeroinitializer, {x}")

    def emit_abs(self, node: Expr, x: str) -> str:
        if node.dtype in dtypes.UNSIGNED:
            return x
        kind = self.type(node.dtype)
        return self.body.call(kind, f"llvm.abs.{self.suffix(node.dtype)}", (kind, x), ("i1", "false"))

    def emit_div(self, node: Expr, x: str, y: str) -> str:
        """Integer `div` and `fmod`. The divisors that can trap, 0 and -1, are replaced by 1."""
        kind, value, signed = self.type(node.dtype), self.body.value, node.dtype in dtypes.SIGNED
        instruction = ("s" if signed else "u") + ("div" if node.op == "div" else "rem")
        for trap in (0, -1) if signed else (0,):
            literal, divisor = llvm.scalar_constant(trap, node.dtype), node.args[1]
            if divisor.op != "const" or llvm.scalar_constant(divisor.value, node.dtype) == literal:
                traps = value(f"icmp eq {kind} {y}, {self.splat(trap, node.dtype)}")
                y = self.emit_select(node, traps, self.splat(1, node.dtype), y)
                x = self.emit_select(node, traps, self.emit_neg(node, x), x) if trap else x
        return value(f"{instruction} {kind} {x}, {y}")

    emit_fmod = emit_div

    def any_lane(self, mask: str) -> str:
        word = self.body.value(f"bitcast {self.type('bool')} {mask} to i{self.lanes}")
        return self.body.value(f"icmp ne i{self.lanes} {word}, 0")

    def emit_rarely(self, node: Expr, condition: str, usual: str, *operands: str) -> str:
        body = self.body
        before, rare, after = body.block, body.new_label(), body.new_label()
        weights = '!prof !{!"branch_weights", i32 1, i32 1000}'
        body.line(f"br i1 {self.any_lane(condition)}, label %{rare}, label %{after}, {weights}")
        body.start_block(rare)
        merged = self.emit_select(node, condition, self.run(node.value.outputs, operands)[0], usual)
        phi = f"phi {self.type(node.dtype)} [{usual}, %{before}], [{merged}, %{body.block}]"
        body.line(f"br label %{after}")
        body.start_block(after)
        return body.value(phi)

    def emit_iterate(self, node: Expr, *initial: str) -> str:
        body = self.body
        before, loop, after = body.block, body.new_label(), body.new_label()
        body.line(f"br label %{loop}")
        body.start_block(loop)
        state, phis = [body.reserve() for _ in initial], [body.placeholder() for _ in initial]
        unfinished, *updated = self.run(node.value.outputs, state)
        for fill, name, arg, first, later in zip(phis, state, node.args, initial, updated):
            fill(f"{name} = phi {self.type(arg.dtype)} [{first}, %{before}], [{later}, %{body.block}]")
        body.line(f"br i1 {self.any_lane(unfinished)}, label %{loop}, label %{after}")
        body.start_block(after)
        return updated[0]

    def emit_lookup(self, node: Expr, index: str) -> str:
        scalar, index_type = llvm.scalar_type(node.dtype), node.args[0].dtype
        entries = [f"{scalar} {llvm.scalar_constant(entry, node.dtype)}" for entry in node.value]
        width = _AVX512_BYTES // dtypes.ITEMSIZE[node.dtype]
        if not (self.target.has("avx512f") and node.dtype in dtypes.FLOATS and len(entries) in (width, 2 * width)):
            return self.gather(entries, node.dtype, index, index_type)
        kind = llvm.vector_type(node.dtype, width)
        first, *second = [(kind, f"<{', '.join(entries[i : i + width])}>") for i in range(0, len(entries), width)]
        single = node.dtype == "float32"
        stem = f"vpermi2var.p{'s' if single else 'd'}" if second else f"permvar.{'s' if single else 'd'}f"
        parts = self.split(index, index_type, width)
        results = [self.body.call(kind, f"llvm.x86.avx512.{stem}.512", first, part, *second) for part in parts]
        return self.join(results, node.dtype, width)

    def gather(self, entries: list[str], dtype: str, index: str, index_type: str) -> str:
        table = f"[{len(entries)} x {llvm.scalar_type(dtype)}] [{', '.join(entries)}]"
        name = "@table." + hashlib.sha256(table.encode()).hexdigest()[:16]
        self.body.declare(f"{name} = private constant {table}")
        kind, integers, value = self.type(dtype), self.type(index_type), self.body.value
        index = value(f"and {integers} {index}, {self.splat(len(entries) - 1, index_type)}")
        addresses = value(f"getelementptr {llvm.scalar_type(dtype)}, ptr {name}, {integers} {index}")
        return self.body.call(
            kind,
            f"llvm.masked.gather.{self.suffix(dtype)}.v{self.lanes}p0",
            (f"<{self.lanes} x ptr>", addresses),
            ("i32", str(dtypes.ITEMSIZE[dtype])),
            (self.type("bool"), self.splat(True, "bool")),
            (kind, "poison"),
        )

    def emit_avx512(self, node: Expr, *operands: str) -> str:
        instruction, immediate = node.value
        width = _AVX512_BYTES // dtypes.ITEMSIZE[node.dtype]
        kind = llvm.vector_type(node.dtype, width)
        name = f"llvm.x86.avx512.mask.{instruction}.p{'s' if node.dtype == 'float32' else 'd'}.512"
        # After the operands come the immediate, the value of masked lanes, the mask, and "round as MXCSR says".
        rest = [] if immediate is None else [("i32", str(immediate))]
        rest += [] if instruction == "fixupimm" else [(kind, "poison")]
        rest += [(f"i{width}", "-1"), ("i32", "4")]
        parts = zip(*(self.split(operand, arg.dtype, width) for operand, arg in zip(operands, node.args)))
        return self.join([self.body.call(kind, name, *part, *rest) for part in parts], node.dtype, width)

    def split(self, x: str, dtype: str, width: int) -> list[tuple[str, str]]:
        """`x` as (type, value) pairs of `width` lanes each, padded if it is narrower."""
        kind = llvm.vector_type(dtype, width)
        if self.lanes == width or x.startswith("splat"):
            return [(kind, x)] * max(self.lanes // width, 1)
        starts = range(0, self.lanes, width)
        return [(kind, self.shuffle(x, "zeroinitializer", dtype, self.lanes, start, width)) for start in starts]

    def join(self, parts: list[str], dtype: str, width: int) -> str:
        """The inverse of `split`."""
        while len(parts) > 1:
            parts = [self.shuffle(a, b, dtype, width, 0, 2 * width) for a, b in zip(parts[::2], parts[1::2])]
            width *= 2
        return parts[0] if width == self.lanes else self.shuffle(parts[0], "poison", dtype, width, 0, self.lanes)

    def shuffle(self, a: str, b: str, dtype: str, width: int, start: int, count: int) -> str:
        """`count` lanes from `start` of `a` followed by `b`, which have `width` lanes each. The last lane repeats."""
        kind = llvm.vector_type(dtype, width)
        mask = ", ".join(f"i32 {min(lane, 2 * width - 1)}" for lane in range(start, start + count))
        return self.body.value(f"shufflevector {kind} {a}, {kind} {b}, <{count} x i32> <{mask}>")
