"""Steps with the loops that have code of their own: recurrent cells, tiny solvers, caches and run-time slices."""

from __future__ import annotations

import math

from tests.grappler.random_graphs.program import NUMBERS, WIDE, Kind
from tests.grappler.random_graphs.state import gradient, off_the_tape
from tests.grappler.random_graphs.writer import require

_MOST_STEPS = 6


def _weight(w, shape, dtype):
    """A variable, which the loop then reads, or a tensor."""
    if w.chance(0.5):
        return w.variable(shape, dtype)
    return w.operand(shape, dtype)


def _term(w, x, used, depth):
    """A bounded function of the state `h` and `c`, of the element `row` and of the counter `i`."""
    (_, rows, width), dtype = x.shape, x.dtype

    def capture(make, *shape):
        used.append(make(shape, dtype))
        return used[-1]

    def weight(*shape):
        return capture(lambda *args: _weight(w, *args), *shape)

    def inner():
        return f"({_term(w, x, used, depth - 1)})"

    forms = [
        lambda: f"tf.tanh({inner()} + {inner()} @ {weight(width, width)} / {width})",
        lambda: f"tf.sigmoid({inner()} @ {weight(width, 2 * width)}[:, {width}:] / {width} + {weight(width)})",
        lambda: f"gated(tf.nn.bias_add({inner()} @ {weight(width, 2 * width)} / {width}, {weight(2 * width)}))",
        lambda: f"ipu.softsign({inner()} * {inner()})",
        lambda: f"(1 - {inner()}) * tf.tanh({capture(w.operand, w.rng.choice([rows, rows, 1]), width)}) / 2",
        lambda: f"tf.where({capture(w.argument, rows, 1)} > 0, {inner()}, {inner()})",
        lambda: f"tf.where(row[:, :1] > 0, {inner()}, {inner()})" if x.kind is not Kind.CLOSE else inner(),
        lambda: f"{inner()}[{w.rng.choice(['::-1', ':, ::-1'])}]",
        lambda: f"tf.concat([{inner()}, {inner()}[:, :1]], 1)[:, 1:]",
        lambda: f"({inner()} - tf.reduce_mean({inner()}, {w.rng.choice([1, 1, 0])}, keepdims=True)) / 2",
        lambda: f"tf.nn.softmax({inner()} * tf.cast(i, h.dtype))",
        lambda: f"tf.tanh({inner()} + tf.cos({weight(width, width)} @ {weight(width, 1)} / {width})[:, 0])",
    ]
    if depth == 2 and w.chance(0.1):
        if w.chance(0.5):
            return f"tf.cond(i % 2 == 0, lambda: {inner()}, lambda: {inner()})"
        return f"tf.while_loop(lambda j, h: j < i, lambda j, h: (j + 1, h / 2 + {inner()} / 2), (0, h))[1]"
    return w.rng.choice(forms)() if depth and w.chance(0.85) else w.rng.choice(["h", "c", "tf.tanh(row)"])


def cell(w):
    """A recurrent layer of two states, with a length that the pass cannot tell, and often its gradient."""
    require(not w.depth)
    fit = [x for x in w.values if x.dtype in WIDE and x.rank == 3 and 0 < x.shape[0] <= _MOST_STEPS and all(x.shape)]
    if fit and w.chance(0.7):
        x = w.rng.choice(fit)
    else:
        shape = (w.rng.randint(1, _MOST_STEPS), w.rng.choice(w.sizes[:2]), w.rng.choice([2, 5, 9, 10, 20]))
        x = w.operand(shape, w.rng.choice(WIDE[:1] * 3 + WIDE[1:]))
    require(x.shape[2] <= 64)
    used = [x]
    h, c = (_term(w, x, used, depth) for depth in (2, 1))
    if w.chance(0.2):
        used.append(w.operand(x.shape[1:], x.dtype))
        start = f"tf.tanh({used[-1]})"
    else:
        start = f"tf.zeros_like({x}[0])"
    step = f"lambda i, row, h, c: (tf.tanh({h} + row), c / 2 + ({c}) / 2)"
    result = w.rng.randrange(3)  # A graph cannot stack a list of open shape to which nothing was written.
    text = f"recur({step}, {x}, {start}, {w.rng.choice([0, 0, 0, 1, 9 * (result < 2)])})[{result}]"
    sources = [value for value in dict.fromkeys(used) if value is used[-1] or w.chance(0.8)]
    if w.chance(0.2):
        w.define(off_the_tape(w, text), used, Kind.CLOSE, saturates=True)
    elif w.chance(0.2) and "lambda" not in h:  # TensorFlow fails at the higher derivatives of some nested ones.
        gradient(w, w.define(text, used, Kind.CLOSE, saturates=True), sources)
    else:
        require(all(value.smooth for value in used))
        name, call = f"g{len(w.program.lines)}", f"with_slopes(lambda: {text}, [{', '.join(map(str, sources))}]"
        w.statement(f"{name} = {off_the_tape(w, call + ')')}")
        w.program.noisy[name] = off_the_tape(w, call + ", lambda y: noise.relative(tf.cos(y)))")
        for i in range(1 + len(sources)):
            w.define(f"{name}[{i}]", used, Kind.CLOSE, saturates=True)


def _whole(w, ranks):
    x = w.pick(NUMBERS, ranks=ranks, exact=True)
    require(x.kind is Kind.WHOLE and all(x.shape))
    return x


def _loop(w, step, start, operands):
    text = (
        f"tf.while_loop(lambda i, h: i < opaque({w.rng.randint(0, 5)}), lambda i, h: (i + 1, {step}), (0, {start}))[1]"
    )
    is_recorded = operands[0].dtype in WIDE and not w.depth and w.chance(0.3)
    y = w.define(off_the_tape(w, text, not is_recorded), operands, kinked=True)
    if is_recorded:
        gradient(w, y, operands[:1])


def solver(w):
    """A loop over a few columns, with a branch on the data."""
    x = _whole(w, ranks=(1, 2))
    require(math.prod(x.shape) <= 512)
    mixed = w.rng.choice(["tf.roll(h, 1, -1)", "tf.reverse(h, [-1])", "tf.roll(h, i, -1)", f"tf.maximum(h, {x})"])
    steps = [f"{mixed} - {x}", f"tf.cond(tf.reduce_max(h) > 2, lambda: {mixed} - 3, lambda: h + {x})"]
    _loop(w, w.rng.choice(steps), x, [x])


def sliding(w):
    """A loop that reads at positions which follow from its counter."""
    x = _whole(w, ranks=(1, 2, 3))
    at = f"(i * {w.rng.randint(1, 3)} + {w.rng.randint(0, 2)}) % tf.shape({x})[{{}}]"
    parts = [
        f"{x}[{at.format(0)}]",
        f"{x}[-1 - {at.format(0)}]",
        f"{x}[..., {at.format(-1)}, None]",
        f"tf.slice({x}, [{at.format(0)}] + {[0] * (x.rank - 1)}, {[1] + [-1] * (x.rank - 1)})",
        f"tf.gather({x}, {at.format(0)})",
    ]
    _loop(w, f"{w.rng.choice(parts)} - h", x, [x])


def caching(w):
    """A loop that updates rows of its state, and reads the state before or after that."""
    x = _whole(w, ranks=(1, 2, 3))
    require(x.dtype in (*WIDE, "int32"))
    at = f"[[i * {w.rng.randint(1, 3)} % tf.shape(h)[0]]]"
    row = w.rng.choice([f"{x}[:1] + 1", "h[-1:] - 1", "-h[:1]"])
    updated = f"tf.tensor_scatter_nd_{w.rng.choice(['update', 'update', 'add', 'sub'])}(h, {at}, {row})"
    _loop(w, w.rng.choice([updated, updated, f"{updated} - h + {x}", f"-{updated}"]), x, [x])


STEPS = [cell, solver, sliding, caching]
