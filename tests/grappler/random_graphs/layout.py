"""Steps that move elements."""

from __future__ import annotations

import math

from tests.grappler.random_graphs.program import NUMBERS
from tests.grappler.random_graphs.writer import SIZES


def reshape(w):
    x = w.pick()
    shape, left = [], math.prod(x.shape)
    for _ in range(w.rng.randint(0, 3)):
        shape.append(w.rng.choice([n for n in (1, *SIZES, *x.shape * 4) if n and left % n == 0]))
        left //= shape[-1]
    shape.insert(w.rng.choice([0, 0, len(shape)]), -1)
    alike = [y for y in w.values if math.prod(y.shape) == math.prod(x.shape)]
    forms = [f"tf.reshape({x}, {shape})"] * 3 + [
        f"tf.reshape({x}, tf.shape({w.rng.choice(alike)}))",
        f"tf.reshape({x}, [tf.shape({x})[0], -1])",
        f"tf.expand_dims({x}, {w.rng.randint(0, x.rank)})",
        f"tf.squeeze({x}, {[i for i, size in enumerate(x.shape) if size == 1][:1]})",
    ]
    w.define(w.rng.choice(forms), [x])


def transpose(w):
    x = w.pick(ranks=range(2, 6))
    w.define(f"tf.transpose({x}, {w.rng.sample(range(x.rank), x.rank)})", [x])


def cut(w):
    x = w.pick(ranks=range(1, 6))

    def index(size):
        start = w.rng.randrange(size or 1)
        stop = w.rng.randint(start + 1, size or 1)
        return w.rng.choice(
            [":"] * 5 + [f"{start}", "-1", f"{start}:{stop}", f"{start}:", "::2", "::-1", f"{start}::-3"]
        )

    axis = w.axis(x)
    count = w.rng.choice([n for n in (1, 2, 3, 4) if x.shape[axis] % n == 0])
    forms = [f"{x}[{', '.join(map(index, x.shape))}]"] * 3 + [
        f"{x}[..., None, {index(x.shape[-1])}]",
        f"tf.reverse({x}, {w.axes(x)})",
        f"tf.split({x}, {count}, {axis})[{w.rng.randrange(count)}]",
    ]
    w.define(w.rng.choice(forms), [x])


def join(w):
    x = w.pick(ranks=range(1, 5))
    axis, shape, stacks = w.axis(x), list(x.shape), w.chance(0.3)
    if not stacks and w.chance(0.5):
        shape[axis] = w.rng.choice(w.sizes)
    parts = [x, *(w.operand(shape, x.dtype) for _ in range(w.rng.randint(1, 2)))]
    w.define(f"tf.{'stack' if stacks else 'concat'}([{', '.join(map(str, parts))}], {axis})", parts)


def grow(w):
    x = w.pick(NUMBERS, ranks=range(5))
    y = w.partner(x)
    forms = [
        f"tf.pad({x}, {[w.rng.choice([[0, 0], [0, 0], [1, 1], [0, 3], [2, 0]]) for _ in x.shape]})",
        f"tf.tile({x}, {[w.rng.choice([1, 1, 2, 3]) for _ in x.shape]})",
        f"tf.broadcast_to({x}, tf.shape({x} + {y}))",
        f"tf.ones_like({x})",
        f"tf.roll({x}, {w.rng.randint(-3, 9)}, {w.rng.randrange(x.rank or 1)})",
        f"tf.pad({x}, {[w.rng.choice([[0, 0], [1, 0], [1, 1]]) for _ in x.shape]}, 'SYMMETRIC')",
        f"{x} + tf.cast(tf.range(tf.shape({x})[-1]) % 5, {x.dtype!r})",
    ]
    w.define(w.rng.choice(forms), [x])


def stock_only(w):
    """An op that the pass leaves alone, which cuts the graph into several kernels."""
    x = w.pick(NUMBERS, ranks=range(1, 6))
    w.define(f"tf.raw_ops.DeepCopy(x={x})", [x])
