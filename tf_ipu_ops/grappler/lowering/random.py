"""Stateless uniform numbers, such as dropout's, bit for bit as TensorFlow's Philox generator gives them.

Normal numbers have no rule: their last bits are those of the C library's logarithm and sine.
"""

from __future__ import annotations

from typing import Callable, Collection, Iterable, Sequence, Tuple, Union

from tf_ipu_ops.grappler.graph import Node
from tf_ipu_ops.grappler.lowering.context import Lowering, integers, require, rule, shape_of
from tf_ipu_ops.ir import dtypes, sizes
from tf_ipu_ops.ir.formula import Expr, apply, cast, const, placeholder
from tf_ipu_ops.ir.kernel import POSITIONS, Access, Buffer, Map, Store
from tf_ipu_ops.ir.philox import philox
from tf_ipu_ops.ir.views import View

_PHILOX_ALGORITHMS = ([1], [3])  # By name, and as the default on a CPU.
_SEEDING_KEY = 0x02461E29_3EC8F720
_FRACTION_BITS = {"bfloat16": 7, "float16": 10, "float32": 23, "float64": 52}
_Sample = Union[Expr, Tuple[Expr, Expr]]


def _generate(low: Expr, high: Expr, key: Expr) -> list[Expr]:
    """Four random uint32 from the two halves of a counter and a key, which are uint64."""
    words = [cast(half, "uint32") for x in (low, high, key) for half in (x, x >> 32)]
    return list(philox(words[:4], words[4:]))


@rule("StatelessRandomGetKeyCounter")
def key_and_counter(b: Lowering, node: Node, seed: View) -> list[View]:
    require(seed.shape == (2,), "its seed is not a pair")

    def mixed(first: int) -> View:
        def formula(*halves: Expr) -> Expr:
            low, high = (cast(cast(x, "int64"), "uint64") for x in halves)
            words = [cast(word, "uint64") for word in _generate(low, high, const(_SEEDING_KEY, "uint64"))]
            return words[first] | words[first + 1] << 32

        return b.map(formula, seed.slice(0, 0, 1), seed.slice(0, 1, 1))

    return [mixed(0), b.concat([b.constant([0], "uint64"), mixed(2)], 0)]


def _drawn(
    b: Lowering, node: Node, state: Sequence[View], distribution: Callable[..., Iterable[Expr]], *parameters: View
) -> View:
    """`distribution` makes a group of results from four words, or two pairs of them, and from the `parameters`."""
    (shape, key, counter, algorithm), dtype = state, node.types[0].dtype
    require(integers(algorithm, "algorithm") in _PHILOX_ALGORITHMS, "its generator is not Philox")
    require((key.shape, counter.shape) == ((1,), (2,)), "its key or its counter does not fit Philox")
    dimensions, width = shape_of(shape), 2 if dtypes.ITEMSIZE[dtype] == 8 else 4
    groups = sizes.extent(sizes.divide_up(sizes.product(dimensions), width))
    out = View.whole(Buffer(dtype, groups * width), dimensions)
    operands = (counter.slice(0, 0, 1), counter.slice(0, 1, 1), key, *parameters)
    start, high, secret, *given = (placeholder(i, x.dtype) for i, x in enumerate(operands))
    low = start + cast(placeholder(len(operands), "int64"), "uint64")
    words = _generate(low, high + cast(low < start, "uint64"), secret)
    pairs = [(cast(words[i], "uint64"), cast(words[i + 1], "uint64")) for i in (0, 2)]
    values = tuple(distribution(words if width == 4 else pairs, *given))
    reads = (*(x.broadcast((groups,)).access for x in operands), Access(POSITIONS, 0, (1,)))
    b.add(Map((groups,), reads, (Access(out.buffer, 0, (width,)),), 1, node.name, (Store(values),)))
    return out


def _fraction(sample: _Sample, dtype: str) -> Expr:
    """From 0 up to 1. Of a pair, the first word is the more significant one."""
    count = _FRACTION_BITS[dtype]
    bits = sample if isinstance(sample, Expr) else sample[0] << 32 | sample[1]
    whole = cast(bits & (1 << count) - 1, bits.dtype[1:])
    return cast(cast(whole, dtypes.working_type(dtype)) * 2.0**-count, dtype)


def _bits(sample: _Sample) -> Expr:
    return sample if isinstance(sample, Expr) else sample[0] | sample[1] << 32


def _require_dtype(node: Node, allowed: Collection[str]) -> str:
    dtype = node.types[0].dtype
    require(dtype in allowed, f"it has no generated code for {dtype}")
    return dtype


@rule("StatelessRandomUniformV2")
def uniform(b: Lowering, node: Node, *state: View) -> View:
    dtype = _require_dtype(node, _FRACTION_BITS)
    return _drawn(b, node, state, lambda samples: [_fraction(x, dtype) for x in samples])


@rule("StatelessRandomUniformFullIntV2")
def any_integer(b: Lowering, node: Node, *state: View) -> View:
    """This is also how a seed is split."""
    dtype = _require_dtype(node, ("int32", "int64", "uint32", "uint64"))
    return _drawn(b, node, state, lambda samples: [cast(_bits(x), dtype) for x in samples])


@rule("StatelessRandomUniformIntV2")
def integer_between(b: Lowering, node: Node, *operands: View) -> View:
    *state, lowest, limit = operands
    dtype = _require_dtype(node, ("int32", "int64"))
    require(lowest.rank == limit.rank == 0, "its bounds are not scalars")
    if not (lowest.buffer.is_constant and limit.buffer.is_constant and lowest.known < limit.known):
        b.check(b.map(lambda low, high: low >= high, lowest, limit))

    def distribution(samples: Sequence[_Sample], low: Expr, high: Expr) -> list[Expr]:
        return [low + cast(apply("fmod", _bits(x), cast(high - low, f"u{dtype}")), dtype) for x in samples]

    return _drawn(b, node, state, distribution, lowest, limit)
