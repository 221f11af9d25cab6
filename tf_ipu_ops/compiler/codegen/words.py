"""Instructions on vectors whose float32 lanes are words that hold several narrow terms."""

from __future__ import annotations

from tf_ipu_ops.compiler import llvm
from tf_ipu_ops.compiler.codegen.function import Function


def add_products(function: Function, dtype: str, x: str, weight: str, total: str) -> str:
    """`total` plus the products of each word's terms. For int8 it is a vector of int32."""
    body, lanes, instruction = function.body, function.machine.lanes("float32"), function.machine.byte_product
    floats, integers = (llvm.vector_type(name, lanes) for name in ("float32", "int32"))

    def viewed(kind: str, *values: str) -> list[tuple[str, str]]:
        return [(kind, body.value(f"bitcast {floats} {value} to {kind}")) for value in values]

    if dtype == "bfloat16":
        pairs = viewed(f"<{2 * lanes} x bfloat>", weight, x)
        return body.call(floats, "llvm.x86.avx512bf16.dpbf16ps.512", (floats, total), *pairs)
    assert instruction is not None
    first, *second = (f"llvm.x86.{name}" for name in instruction.intrinsics)
    if not second:
        return body.call(integers, first, (integers, total), *viewed(integers, x, weight))
    shorts, ones = llvm.vector_type("int16", 2 * lanes), llvm.splat_constant(1, "int16", 2 * lanes)
    halves = body.call(shorts, first, *viewed(llvm.vector_type("int8", 4 * lanes), x, weight))
    return body.value(f"add {integers} {total}, {body.call(integers, second[0], (shorts, halves), (shorts, ones))}")


def term(function: Function, dtype: str, word: str, number: int) -> str:
    """One term of each word, as float32."""
    body, lanes = function.body, function.machine.lanes("float32")
    floats, integers = (llvm.vector_type(name, lanes) for name in ("float32", "int32"))

    def bitwise(instruction: str, x: str, operand: int) -> str:
        return body.value(f"{instruction} {integers} {x}, {llvm.splat_constant(operand, 'int32', lanes)}")

    bits = body.value(f"bitcast {floats} {word} to {integers}")
    if dtype == "bfloat16":
        bits = bitwise("and", bits, 0xFFFF0000) if number else bitwise("shl", bits, 16)
        return body.value(f"bitcast {integers} {bits} to {floats}")
    return body.value(f"sitofp {integers} {bitwise('ashr', bitwise('shl', bits, 24 - 8 * number), 24)} to {floats}")
