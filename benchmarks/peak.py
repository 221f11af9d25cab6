"""The most arithmetic that this machine can do: a loop of independent multiply-adds in registers, on every core."""

from __future__ import annotations

import concurrent.futures
import ctypes
import functools
import os

from benchmarks import timing
from tf_ipu_ops.compiler import jit, target

_TRIPS = 4_000_000


@functools.lru_cache(maxsize=None)
def flops_a_millisecond(dtype: str) -> float:
    """On the vectors that generated code may use. Narrower types count as float32, in which they are multiplied."""
    host, cores = target.host(), len(os.sched_getaffinity(0))
    bits, chains = 64 if dtype == "float64" else 32, host.vector_registers * 3 // 4
    lanes = host.vector_bytes * 8 // bits
    memory, address = jit.mapped(*jit.pieces([_loop(bits, lanes, chains)], host))
    loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(address)
    zeros = [ctypes.create_string_buffer(host.vector_bytes * chains) for _ in range(cores)]
    with memory, concurrent.futures.ThreadPoolExecutor(cores) as pool:
        best = min(timing.elapsed(lambda: list(pool.map(loop, zeros, [_TRIPS] * cores))) for _ in range(20))
    return 2 * lanes * chains * _TRIPS * cores / best


def _loop(bits: int, lanes: int, chains: int) -> str:
    vector, fma = f"<{lanes} x {'double' if bits == 64 else 'float'}>", f"@llvm.fma.v{lanes}f{bits}"

    def each(line: str) -> str:
        return "\n".join(line.replace("#", str(chain)) for chain in range(chains))

    return f"""
declare {vector} {fma}({vector}, {vector}, {vector})
define void @stage(ptr %values, i64 %trips) {{
start:
{each(f"%at# = getelementptr {vector}, ptr %values, i64 #")}
{each(f"%first# = load {vector}, ptr %at#, align 1")}
br label %loop
loop:
%trip = phi i64 [0, %start], [%next, %loop]
{each(f"%sum# = phi {vector} [%first#, %start], [%new#, %loop]")}
{each(f"%new# = call {vector} {fma}({vector} %first0, {vector} %first1, {vector} %sum#)")}
%next = add i64 %trip, 1
%more = icmp slt i64 %next, %trips
br i1 %more, label %loop, label %end
end:
{each(f"store {vector} %new#, ptr %at#, align 1")}
ret void
}}"""
