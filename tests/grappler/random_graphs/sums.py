"""Steps that combine many elements: reductions and products."""

from __future__ import annotations

import math

from tests.grappler.random_graphs.program import WIDE, Kind
from tests.grappler.random_graphs.state import gradient
from tests.grappler.random_graphs.writer import MOST_ELEMENTS, broadcast_size, require


def reduce(w):
    x = w.pick()
    names = {"bool": ["any", "all"], "float16": ["max"], "bfloat16": ["min"]}
    name = w.rng.choice(names.get(x.dtype, ["sum", "sum", "max", "min", *["mean"] * 2 * (x.dtype in WIDE)]))
    text = f"tf.reduce_{name}({x}, {w.rng.choice([w.axes(x), w.axis(x)])}, keepdims={w.chance(0.6)})"
    kind = Kind.CLOSE if name == "mean" else Kind.WHOLE
    y = w.define(text, [x], kind, sums=name == "sum", kinked=name in ("max", "min"))
    if x.dtype != "bool" and broadcast_size(x, y) <= MOST_ELEMENTS and w.chance(0.5):
        w.define(f"{x} - {y}", [x, y])


def row_op(w):
    x = w.pick(WIDE, ranks=range(1, 5))
    axes = w.axes(x)
    forms = [
        f"tf.nn.softmax({x})",
        f"tf.nn.log_softmax({x})",
        f"tf.nn.batch_normalization({x}, *tf.nn.moments({x}, {axes}, keepdims=True), None, None, 1.0)",
        f"tf.nn.softmax_cross_entropy_with_logits(tf.sigmoid({x}), {x})",
    ]
    w.define(w.rng.choice(forms), [x], Kind.CLOSE, saturates=True)


def matmul(w):
    x = w.pick(WIDE, ranks=(2, 3, 4))
    flip_x, flip_y = w.chance(0.3), w.chance(0.3)
    matrix = [x.shape[-1 - flip_x], w.rng.choice(w.sizes)][:: -1 if flip_y else 1]
    y = w.operand([*(x.shape[:-2] if w.chance(0.5) else ()), *matrix], x.dtype)
    z = w.define(f"tf.matmul({x}, {y}, {flip_x}, {flip_y})", [x, y], sums=True)
    if w.chance(0.4):
        bias = w.operand(z.shape[-1:], z.dtype)
        w.define(f"tf.nn.bias_add({z}, {bias})", [z, bias])


def einsum(w):
    x = w.pick(WIDE, ranks=(1, 2, 3, 4))
    extents = {**dict(zip("abcd", x.shape)), "z": w.rng.choice(w.sizes)}
    right = w.rng.sample(sorted(extents), w.rng.randint(1, min(3, len(extents))))
    labels = sorted({*"abcd"[: x.rank], *right})
    kept = w.rng.sample(labels, w.rng.randint(len(labels) // 2, len(labels)))
    require(math.prod(extents[label] for label in kept) <= MOST_ELEMENTS)
    y = w.operand([extents[label] for label in right], x.dtype)
    equation = f"{'abcd'[: x.rank]},{''.join(right)}->{''.join(kept)}"
    w.define(f"tf.einsum({equation!r}, {x}, {y})", [x, y], sums=True)


def convolution(w):
    images = [x for x in w.values if x.rank == 4 and x.dtype == "float32" and 0 < x.shape[3] <= 48 and all(x.shape)]
    sides = [w.rng.randint(1, 12) for _ in range(2)]
    x = images[-1] if images else w.argument([min(w.sizes[0], 17), *sides, w.rng.choice([1, 3, 8, 20])], "float32")
    depthwise, stride = w.chance(0.4), w.rng.choice([1, 1, 2, 3])
    taps = [w.rng.randint(1, min(4, size)) for size in x.shape[1:3]]
    kernel = w.operand([*taps, x.shape[3], w.rng.choice([1, 1, 2] if depthwise else [1, 3, 8, 9, 16, 35])], x.dtype)
    settings = f"[1, {stride}, {stride}, 1], {w.rng.choice(['SAME', 'VALID'])!r}"
    text = f"tf.nn.{'depthwise_' * depthwise}conv2d(room_for({kernel}.shape[:2], {x}), {kernel}, {settings})"
    y = w.define(text, [x, kernel], sums=True)
    if w.chance(0.4):
        gradient(w, y)


def lookup(w):
    x = w.pick(WIDE, ranks=(1, 2, 3), exact=True)
    labels, count = w.operand(x.shape[:1], w.rng.choice(["int32", "int64"])), w.rng.choice(w.sizes)
    require(labels.kind is not Kind.CLOSE and count * math.prod(x.shape) < 1e7)
    forms = [
        f"tf.math.unsorted_segment_sum({x}, {labels} % {count}, {count})",
        f"tf.gather({x}, {labels} % tf.shape({x}, {labels.dtype!r})[0])",
        f"tf.gather({x}, {labels} % tf.shape({x}, {labels.dtype!r})[-1], axis=-1, batch_dims={int(x.rank > 1)})",
        f"tf.cumsum({x}, {w.axis(x)}, {w.chance(0.5)}, {w.chance(0.5)})",
        f"tf.argmax({x}, {w.axis(x)})",
        f"tf.one_hot({labels}, {count})",
    ]
    w.define(w.rng.choice(forms), [x, labels], sums=True)
