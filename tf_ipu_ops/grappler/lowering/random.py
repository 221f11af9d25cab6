"""Stateless uniform numbers, such as dropout's, bit for bit as TensorFlow's Philox generator gives them."""

from __future__ import annotations

from tf_ipu_ops.grappler.graph import Node
from tf_ipu_ops.grappler.lowering.context import Lowering, integers, require, rule, shape_of
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.formula import Expr, cast, const, placeholder
from tf_ipu_ops.ir.kernel import POSITIONS, Access, Buffer, Map, Store
from tf_ipu_ops.ir.philox import philox
from tf_ipu_ops.ir.views import View

_PHILOX_ALGORITHMS = ([1], [3])  # By name, and as the default on a CPU.
_SEEDING_KEY = 0x02461E29_3EC8F720
_FRACTION_BITS = 23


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


@rule("StatelessRandomUniformV2")
def uniform(b: Lowering, node: Node, shape: View, key: View, counter: View, algorithm: View) -> View:
    require(integers(algorithm, "algorithm") in _PHILOX_ALGORITHMS, "its generator is not Philox")
    require(node.types[0].dtype == "float32" and (key.shape, counter.shape) == ((1,), (2,)), "it is not float32 Philox")
    dimensions = shape_of(shape)
    groups = sizes.extent(sizes.divide_up(sizes.product(dimensions), 4))
    out = View.whole(Buffer("float32", groups * 4), dimensions)
    start, high, secret = (placeholder(i, "uint64") for i in range(3))
    low = start + cast(placeholder(3, "int64"), "uint64")
    words = _generate(low, high + cast(low < start, "uint64"), secret)
    values = tuple(
        cast(cast(word & (1 << _FRACTION_BITS) - 1, "int32"), "float32") * 2.0**-_FRACTION_BITS for word in words
    )
    state = (counter.slice(0, 0, 1), counter.slice(0, 1, 1), key)
    reads = (*(x.broadcast((groups,)).access for x in state), Access(POSITIONS, 0, (1,)))
    b.add(Map((groups,), reads, (Access(out.buffer, 0, (4,)),), 1, node.name, (Store(values),)))
    return out
