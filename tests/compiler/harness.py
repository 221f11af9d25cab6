"""Runs formulas on NumPy arrays as the CPU back end computes them, without TensorFlow."""

from __future__ import annotations

import ctypes
import functools

import numpy as np
import pytest

from tests.compiler.accuracy import special_values
from tf_ipu_ops.ir import dtypes
from tf_ipu_ops.ir.formula import Formula, placeholder

pytest.importorskip("llvmlite", minversion="0.45")

from tf_ipu_ops.compiler import emit, jit, linker, llvm
from tf_ipu_ops.compiler.target import NAMED, host

# The host, and AVX2 too if the host has more: between them they run both forms of each function.
TARGETS = [host(), *([NAMED["haswell"]] if host().has("avx512f") else [])]


def formula_of(function, *input_dtypes):
    outputs = function(*(placeholder(i, dtype) for i, dtype in enumerate(input_dtypes)))
    return Formula(input_dtypes, tuple(outputs) if isinstance(outputs, (tuple, list)) else (outputs,))


def numpy_type(dtype):
    return np.dtype(pytest.importorskip("ml_dtypes").bfloat16 if dtype == "bfloat16" else dtype)


def module_text(formula, lanes, target):
    """`stage(arrays, count)`: a loop over whole vectors, with subnormals flushed. Inputs come before outputs."""
    body = llvm.Body()
    slots = range(len(formula.input_dtypes) + len(formula.outputs))
    arrays = [body.value("load ptr, ptr " + body.value(f"getelementptr ptr, ptr %arrays, i64 {i}")) for i in slots]
    restore = _flush_subnormals(body, target)
    body.line("br label %loop")
    body.start_block("loop")
    fill = body.placeholder()

    def access(array, dtype):
        stored = "uint8" if dtype == "bool" else dtype
        address = body.value(f"getelementptr {llvm.scalar_type(stored)}, ptr {array}, i64 %i")
        return llvm.vector_type(stored, lanes), f"ptr {address}, align 1"

    inputs = []
    for array, dtype in zip(arrays, formula.input_dtypes):
        kind, address = access(array, dtype)
        value = body.value(f"load {kind}, {address}")
        inputs.append(body.value(f"icmp ne {kind} {value}, zeroinitializer") if dtype == "bool" else value)
    values = emit.emit(body, emit.expand(formula.outputs, target), inputs, lanes, target)
    for array, output, value in zip(arrays[len(inputs) :], formula.outputs, values):
        kind, address = access(array, output.dtype)
        value = body.value(f"zext <{lanes} x i1> {value} to {kind}") if output.dtype == "bool" else value
        body.line(f"store {kind} {value}, {address}")
    following = body.value(f"add i64 %i, {lanes}")
    fill(f"%i = phi i64 [0, %entry], [{following}, %{body.block}]")
    body.line(f"br i1 {body.value(f'icmp ult i64 {following}, %count')}, label %loop, label %done")
    body.start_block("done")
    body.line(restore)
    body.line("ret void")
    return body.module("stage", "ptr %arrays, i64 %count")


def _flush_subnormals(body, target):
    """Sets the mode, and returns the instruction that restores it."""
    if not target.is_x86:
        body.declare("declare void @llvm.aarch64.set.fpcr(i64)")
        saved = body.call("i64", "llvm.aarch64.get.fpcr")
        body.line(f"call void @llvm.aarch64.set.fpcr(i64 {body.value(f'or i64 {saved}, {1 << 24}')})")
        return f"call void @llvm.aarch64.set.fpcr(i64 {saved})"
    body.declare("declare void @llvm.x86.sse.stmxcsr(ptr)")
    body.declare("declare void @llvm.x86.sse.ldmxcsr(ptr)")
    saved, flushing = body.value("alloca i32"), body.value("alloca i32")
    body.line(f"call void @llvm.x86.sse.stmxcsr(ptr {saved})")
    body.line(f"store i32 {0x9FC0}, ptr {flushing}")
    body.line(f"call void @llvm.x86.sse.ldmxcsr(ptr {flushing})")
    return f"call void @llvm.x86.sse.ldmxcsr(ptr {saved})"


@functools.lru_cache(maxsize=None)
def compiled(text, target):
    memory, address = jit.mapped(linker.link(jit.compile_object(text, target)))
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(address)
    function.memory = memory
    return function


def run(formula, *arrays, target=None, lanes=None):
    """The list of `formula`'s outputs on `arrays`, which are converted to its input types and broadcast."""
    target = target or host()
    lanes = lanes or target.vector_bytes // max(4, *(dtypes.ITEMSIZE[dtype] for dtype in formula.input_dtypes))
    arrays = np.broadcast_arrays(*(np.asarray(x, numpy_type(t)) for x, t in zip(arrays, formula.input_dtypes)))
    shape, size = arrays[0].shape, arrays[0].size
    padded = (size // lanes + 1) * lanes
    inputs = [np.concatenate([x.ravel(), np.ones(padded - size, x.dtype)]) for x in arrays]
    outputs = [np.empty(padded, numpy_type(output.dtype)) for output in formula.outputs]
    pointers = np.array([x.ctypes.data for x in inputs + outputs], np.uintp)
    compiled(module_text(formula, lanes, target), target)(pointers.ctypes.data, padded)
    return [output[:size].reshape(shape) for output in outputs]


def samples(dtype, count=40):
    """Edge values of `dtype` and `count` ordinary ones."""
    rng = np.random.default_rng(0)
    if dtype == "bool":
        return np.array([False, True])
    if dtype in dtypes.INTEGERS:
        info = np.iinfo(dtype)
        edges = np.array([info.min, info.min + 1, info.max - 1, info.max], dtype)
        return np.concatenate([edges, np.arange(-7, 8).astype(dtype), rng.integers(info.min, info.max, count, dtype)])
    with np.errstate(all="ignore"):
        values = [special_values(dtypes.working_type(dtype)), [2.5, -2.5, 6, 300], rng.normal(0, 3, count)]
        return np.concatenate(values).astype(numpy_type(dtype))


def assert_identical(actual, expected, message=""):
    """Equal types and values, and equal signs of zero. Any NaN stands for any other."""
    assert actual.dtype == expected.dtype, message
    if actual.dtype.name in dtypes.FLOATS:
        with np.errstate(all="ignore"):
            actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]), message)
    np.testing.assert_array_equal(actual, expected, message)
