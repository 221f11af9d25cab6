"""`FusedBatchNorm` and its gradient, as the reductions and maps that they are made of."""

from __future__ import annotations

import operator
from typing import Sequence

import numpy as np

from tf_ipu_ops.grappler.graph import Node
from tf_ipu_ops.grappler.lowering.context import Lowering, equal, require, rule
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.formula import apply, cast
from tf_ipu_ops.ir.views import View


class _Channels:
    """What is known of each channel of `x`, in a shape that broadcasts against it."""

    def __init__(self, b: Lowering, node: Node, x: View) -> None:
        layout = node.attribute("data_format", "NHWC")
        require(x.rank == len(layout), f"its operand does not have the axes {layout}")
        self.b, self.count, self.epsilon = b, x.shape[layout.index("C")], node.attribute("epsilon", 1e-4)
        self.others = [i for i, letter in enumerate(layout) if letter != "C"]
        self.shape = [1 if i in self.others else size for i, size in enumerate(x.shape)]
        self.members = b.number(sizes.product(x.shape[i] for i in self.others))

    def spread(self, *vectors: View) -> list[View]:
        for x in vectors:
            equal(x.shape, [self.count])
        return [self.b.reshape(x, self.shape) for x in vectors]

    def vectors(self, *spread: View) -> list[View]:
        return [self.b.reshape(x, [self.count]) for x in spread]

    def mean(self, x: View) -> View:
        total = self.b.reduce("add", x, self.others)
        return self.b.map(lambda s, n: cast(s / cast(n, s.dtype), x.dtype), total, self.members)

    def inverse_deviation(self, variance: View) -> View:
        return self.b.map(lambda v: 1 / apply("sqrt", v + self.epsilon), variance)


@rule("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def batch_norm(b: Lowering, node: Node, x: View, scale: View, offset: View, *running: View) -> Sequence[View]:
    """After the running statistics come those that the gradient needs, and a result that means nothing on a CPU."""
    channels, wide = _Channels(b, node, x), b.widened(x)
    scale, offset = channels.spread(scale, offset)
    require(all(given.rank == 1 for given in running), "its statistics are not vectors")
    is_training, share = node.attribute("is_training", True), node.attribute("exponential_avg_factor", 1.0)
    mean = channels.mean(wide) if is_training else channels.spread(running[0])[0]
    centred = b.map(operator.sub, wide, mean)
    if is_training:
        variance = channels.mean(b.map(lambda d: d * d, centred))
        correction = b.map(lambda n: cast(n, "float32") / cast(apply("maximum", n - 1, 1), "float32"), channels.members)
        updated = [mean, b.map(operator.mul, variance, correction)]
        if share != 1:
            pairs = zip(channels.spread(*running), updated)
            updated = [b.map(lambda old, new: (1 - share) * old + share * new, *pair) for pair in pairs]
    else:
        _, variance = updated = channels.spread(*running)
    factor = b.map(operator.mul, channels.inverse_deviation(variance), scale)
    y = b.map(lambda d, f, o: cast(d * f + o, x.dtype), centred, factor, offset)
    return [y, *channels.vectors(*updated, mean, variance), b.constant(0, "float32")][: len(node.types)]


@rule("FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3")
def batch_norm_gradient(b: Lowering, node: Node, dy: View, x: View, scale: View, *kept: View) -> Sequence[View]:
    equal(dy.shape, x.shape)
    channels, dy, is_training = _Channels(b, node, x), b.widened(dy), node.attribute("is_training", True)
    require(is_training or channels.others[-1] != x.rank - 1, "its channels are not last")
    scale, mean, variance = channels.spread(scale, *kept[:2])
    inverse, centred = channels.inverse_deviation(variance), b.map(operator.sub, b.widened(x), mean)
    products = b.map(operator.mul, dy, centred)
    sums = b.map(operator.mul, b.sum(products, channels.others), inverse), b.sum(dy, channels.others)
    if is_training:
        slope = b.map(lambda p, r: p * r * r, channels.mean(products), inverse)
        dy = b.map(lambda g, m, d, s: g - m - d * s, dy, channels.mean(dy), centred, slope)
    dx = b.map(lambda g, f: cast(g * f, x.dtype), dy, b.map(operator.mul, scale, inverse))
    return [dx, *channels.vectors(*sums), *[b.constant(np.zeros(0), "float32")] * 2]
