"""Steps that work on each element alone."""

from __future__ import annotations

import math

from tests.grappler.random_graphs.program import FLOATS, NUMBERS, WIDE, Kind
from tests.grappler.random_graphs.writer import broadcast_size, require
from tf_ipu_ops.compiler.target import host
from tf_ipu_ops.ir.dtypes import INTEGERS


def unary(w):
    x = w.pick(NUMBERS)
    form = w.rng.choice(["-{}", "tf.square({})", "{} * 2", "1 - {}", "tf.identity({})", "tf.stop_gradient({})"])
    w.define(form.format(x), [x])


def kinked(w):
    x = w.pick(NUMBERS)
    form = w.rng.choice(["tf.abs({})", "tf.nn.relu({})", "ipu.relu({})", "tf.clip_by_value({}, -1, 2)"])
    w.define(form.format(x), [x], kinked=True)


def rounding(w):
    x = w.pick(FLOATS)
    y = w.partner(x)
    form = w.rng.choice(["{0} * 0.3 + {1}", "{0} / ({1} * {1} + 1)", "{0} / 3 - {1}"])
    w.define(form.format(x, y), [x, y], Kind.ROUNDED)


def transcendental(w):
    x = w.pick(WIDE)
    names = ["tf.tanh", "tf.sigmoid", "tf.sin", "tf.nn.gelu", "ipu.tanh", "ipu.softsign", "ipu.gelu", "ipu.silu"]
    forms = ["tf.exp(-{0} * {0})", "tf.math.rsqrt({0} * {0} + 1)", "ipu.reciprocal({0} * {0} + 1)"]
    forms += ["tf.math.reciprocal({0} * {0} + 1)", "ipu.pow({0} * {0} + 1, tf.tanh({0}))", "ipu.pow({0}, 2.0)"]
    w.define(w.rng.choice([*(name + "({0})" for name in names), *forms]).format(x), [x], Kind.CLOSE, saturates=True)


def binary(w):
    x = w.pick(NUMBERS)
    operands = w.rng.sample([x, w.partner(x)], 2)
    form = w.rng.choice(["{} + {}", "{} - {}", "{} * {}"] * 2 + ["tf.maximum({}, {})", "tf.minimum({}, {})"])
    w.define(form.format(*operands), operands, kinked="imum" in form)


def condition(w):
    x = w.pick(NUMBERS, exact=True)
    y = w.partner(x)
    require(y.kind is not Kind.CLOSE)
    mask = w.define(w.rng.choice(["{} < {}", "tf.equal({}, {})"]).format(x, y), [x, y])
    if w.chance(0.7):
        a = w.pick(NUMBERS)
        b = w.partner(a)
        require(math.prod(mask.shape) * broadcast_size(a, b) < 1e7 or a.shape == b.shape == mask.shape)
        w.define(f"tf.where({mask}, {a}, {b})", [mask, a, b])


def cast(w):
    x = w.pick()
    dtype = w.rng.choice(WIDE if x.kind is Kind.CLOSE else (*NUMBERS, *WIDE))
    w.define(f"tf.cast({x}, {dtype!r})", [x])


def dropout(w):
    x = w.pick(FLOATS)
    noise = f"tf.random.stateless_uniform(tf.shape({x}), [{w.rng.randrange(99)}, 1])"
    w.define(f"tf.where({noise} < 0.3, tf.zeros_like({x}), {x})", [x])


def cast_out_of_range(w):
    x, dtype = w.pick(FLOATS, exact=True), w.rng.choice(INTEGERS)
    require(host().is_x86)
    wild = f"tf.reshape({x}, [-1, 1])[:8] * far_apart({x.dtype!r})"
    w.define(f"tf.cast(tf.cast({wild}, {dtype!r}), 'int64') % 13", [x])


def shrink(w):
    x = w.pick(WIDE)
    w.define(f"{x} * 2.0**-{w.rng.choice([12, 20])}", [x], Kind.ROUNDED)
