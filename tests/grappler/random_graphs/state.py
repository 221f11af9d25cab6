"""Steps on the tape and on variables."""

from __future__ import annotations

from tests.grappler.random_graphs.program import NUMBERS, WIDE, Kind
from tests.grappler.random_graphs.writer import require

_CONTROL_FLOW = ("tf.cond", "tf.while", "tf.scan", "history", "recur(")


def gradient(w, y=None, sources=(), dy=None):
    """`y` need not depend on the `sources` that are given."""
    require(not w.depth)
    y = y or w.pick(WIDE)
    dy = dy or w.operand(y.shape, y.dtype)
    require(y.smooth)
    sources = list(dict.fromkeys(sources)) or _some_sources(w, y)
    name = f"g{len(w.program.lines)}"
    weights = f"tf.broadcast_to({dy}, tf.shape({y}))"
    text = f"tape.gradient({y}, [{', '.join(map(str, sources))}], {weights}, 'zero')"
    after_control_flow = any(name in line for line in w.program.lines for name in _CONTROL_FLOW)
    text = off_the_tape(w, text, after_control_flow)
    w.statement(f"{name} = {text}")
    w.program.noisy[name] = text.replace(weights, f"noise.relative({weights})")
    for i, x in enumerate(sources):
        dx = w.define(f"tf.convert_to_tensor({name}[{i}])", [y, dy], Kind.CLOSE)
        if x in w.program.variables:
            update(w, x, dx)


def _some_sources(w, y):
    candidates = [x for x in (*w.values, *w.program.variables) if x.dtype in WIDE and x is not y]
    w.run(f"found = tape.gradient({y}, [{', '.join(map(str, candidates))}])")
    sources = [x for x, dx in zip(candidates, w.namespace["found"]) if dx is not None]
    require(sources)
    return w.rng.sample(sources, min(len(sources), w.rng.randint(1, 3)))


def off_the_tape(w, text, wanted=True):
    return f"unrecorded(tape, lambda: {text})" if wanted and not w.depth else text


def update(w, v, x):
    kind = max(v.kind, x.kind, Kind.WHOLE if w.rounds_as_written or v.kind is Kind.WHOLE else Kind.CLOSE)
    require(kind is not Kind.CLOSE or v.dtype in WIDE)
    w.statement(f"{v}.{w.rng.choice(['assign', 'assign_add', 'assign_sub'])}({x})")
    w.program.variables[w.program.variables.index(v)] = v._replace(kind=kind)
    w.used.add(x)


def assign(w):
    x = w.pick(NUMBERS)
    fit = [v for v in w.program.variables if (v.shape, v.dtype) == (x.shape, x.dtype)]
    update(w, w.rng.choice(fit) if fit else w.variable(x.shape, x.dtype), x)


def read(w):
    require(w.program.variables)
    v = w.rng.choice(w.program.variables)
    w.define(f"{v}.read_value()", [v])
