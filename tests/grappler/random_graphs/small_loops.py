"""Steps with loops over tensors so small that the loop's own machine code runs them."""

from __future__ import annotations

import math

from tests.grappler.random_graphs.program import NUMBERS, Kind
from tests.grappler.random_graphs.state import off_the_tape
from tests.grappler.random_graphs.writer import require

_ROWS = ("{h}[i % {n}]", "{h}[-1 - i % {n}]", "tf.gather({h}, i * 2 % {n})", "tf.reduce_max({h}, 0)")


def _state(w, most=600):
    known = [size for size in (1, 2, 3, 5, 9, 16, 19) if size not in w.unknown]
    x = w.operand(w.rng.choices(known, k=w.rng.randint(1, 3)), w.rng.choice(NUMBERS))
    require(x.kind is Kind.WHOLE and math.prod(x.shape) <= most and not w.depth)
    return x


def _row(w, x, name="h"):
    return w.rng.choice(_ROWS).format(h=name, n=x.shape[0])


def _looped(w, step, start, trips=None):
    count = w.rng.randint(0, 4) if trips is None else trips
    limit = w.rng.choice(["n", "n", "opaque(n)"])  # With a stock op in it, the code is left and entered again.
    loop = f"tf.while_loop(lambda i, _: i < {limit}, lambda i, h: (i + 1, {step}), (0, {start}))[1]"
    return f"(lambda n: {loop})(opaque({count}))"


def shuffling_loop(w):
    """Its state is taken apart and put together in another order, so it is carried in a layout of its own."""
    x = _state(w)
    axis = w.axis(x)
    steps = [
        f"tf.stack([1 - part for part in tf.unstack(h, axis={axis})][::-1], {axis})",
        f"tf.roll(h, 1, {axis}) - {_row(w, x)}",
        f"tf.reshape(tf.transpose(h) + 1, {x.shape})",
        f"tf.maximum(-h, tf.reduce_min(h, {axis}, keepdims=True))",
    ]
    first, second = w.rng.choices(steps, k=2)
    step = w.rng.choice([first, f"tf.cond(i % 2 == 0, lambda: {first}, lambda: {second})"])
    w.define(off_the_tape(w, _looped(w, f"tf.ensure_shape({step}, {x.shape})", x), True), [x], kinked=True)


def caching_loop(w):
    """Writes rows of a tensor that is too large to be rewritten whole, and reads them back."""
    x = _state(w, 40)
    rows = 2100 // math.prod(x.shape)
    part = f"(h[(i + {rows - 1}) % {rows}] + {x})[None]"
    steps = [f"tf.tensor_scatter_nd_update(h, [[i]], {part})", f"tf.tensor_scatter_nd_update(h, [[i % 2]], -{part})"]
    cache = f"tf.broadcast_to({x}, {(rows, *x.shape)})"
    text = f"(lambda start: {_looped(w, w.rng.choice(steps), 'start')}[:6] + start[:6])({cache})"
    w.define(off_the_tape(w, text, True), [x], kinked=True)


def listing_loop(w):
    """Fills a list that may grow, keep elements that are never set, or start as the one that it is filled from."""
    x = _state(w)
    trips, size = w.rng.choice([(3, 3), (2, 5), (3, 0), (70, 0)])
    source = f"tf.TensorArray({x}.dtype, {x.shape[0]}, clear_after_read=False).unstack({x})"
    fresh = f"tf.TensorArray({x}.dtype, {size}, {not size}, False, element_shape={x.shape[1:]})"
    fresh, trips = ("rows", min(trips, x.shape[0])) if w.chance(0.3) else (fresh, trips)
    step = f"h.write(i, rows.read(i % {x.shape[0]}) * 2 - {_row(w, x, x.name)})"
    text = f"(lambda rows: {_looped(w, step, fresh, trips)}.stack() + rows.stack()[0])({source})"
    w.define(off_the_tape(w, text, True), [x], kinked=True)


def saving_loop(w):
    """Keeps a result of each of many iterations, which is too large for a packed list."""
    x = _state(w, 20)
    row = f"tf.tile(tf.reshape({x}, [-1]), [1100 // {math.prod(x.shape)}]) + tf.cast(i % 5, {x}.dtype)"
    loop = _looped(w, f"h.write(i, {row})", f"tf.TensorArray({x}.dtype, 30)", 30)
    w.define(off_the_tape(w, f"{loop}.stack()", True), [x])


def loop_over_rows(w):
    """Its state is too large to be inlined whole, and may be cut into chunks, unless its rows meet."""
    require(not w.depth)
    x = w.argument((w.rng.choice([w.sizes[0], 411, 700]), w.rng.choice([2, 3])), w.rng.choice(NUMBERS))
    require(x.kind is Kind.WHOLE)
    others = [f"{x}", f"{x}[:, :1]", "h[:, ::-1]", "tf.reduce_max(h, 1, True)", "tf.roll(h, 1, 0)", "h[:1]", "h[::-1]"]
    step = f"tf.maximum(-h, {w.rng.choice(others)}) - {w.rng.choice(others[:4])}"
    w.define(off_the_tape(w, _looped(w, step, x), True), [x], kinked=True)


STEPS = (loop_over_rows, saving_loop, shuffling_loop, caching_loop, listing_loop)
