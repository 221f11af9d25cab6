"""Writes random TensorFlow programs as Python source, so that a failing one can be read and pasted.

Each line runs eagerly as it is written. That gives its shape, weeds out invalid lines, and shows when a value
must be scaled down. Each value also has a `Kind`, which says how closely a correct pass reproduces it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import math
import random
from typing import NamedTuple

import numpy as np
import tensorflow as tf

import tf_ipu_ops as ipu
from tests.grappler.harness import real_numbers, whole_numbers

LARGEST_VALUE = 16
_MOST_ELEMENTS = 150_000
_SIZES = (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 12, 16, 17, 24, 32, 33, 48, 64, 100, 129, 256, 1000)
_WIDE = ("float32", "float64")
_FLOATS = (*_WIDE, "float16", "bfloat16")
_NUMBERS = (*_FLOATS, "int32", "int64")


def _after(before, compute):
    with tf.control_dependencies([before]):
        return compute()


def _opaque(number):
    """The pass cannot tell its value, so a loop that counts up to it is not unrolled."""
    return tf.raw_ops.DeepCopy(x=number)


def _one_trip(block, types, trips):
    starts = [tf.zeros([1] * rank, dtype) for dtype, rank in types]
    shapes = [tf.TensorShape([]), *[tf.TensorShape([None] * rank) for _, rank in types]]
    return tf.while_loop(lambda i, *_: i < trips, lambda i, *_: [i + 1, *block()], [0, *starts], shapes)[1:]


def _unrecorded(tape, compute):
    """Under a tape, TensorFlow traces control flow for gradients of every order, which can take minutes."""
    with tape.stop_recording():
        return compute()


def _nested(block):
    return block() if tf.executing_eagerly() else tf.function(block, autograph=False)()


_GLOBALS = {"tf": tf, "ipu": ipu, "whole_numbers": whole_numbers}
_GLOBALS.update(after=_after, opaque=_opaque, one_trip=_one_trip, nested=_nested, unrecorded=_unrecorded)


class Kind(enum.IntEnum):
    WHOLE = 0
    """Small integers, whose sums are exact in any order."""
    ROUNDED = 1
    """Equal bit for bit, as long as the order of operations is kept."""
    CLOSE = 2
    """Equal to a tolerance, so no op with a jump may read it."""


class Value(NamedTuple):
    name: str
    dtype: str
    shape: tuple
    kind: Kind
    smooth: bool = True
    """Whether gradients through it are also equal to a tolerance."""

    def __str__(self):
        return self.name

    @property
    def rank(self):
        return len(self.shape)

    def example(self, seed, shape=None):
        make = whole_numbers if self.kind is Kind.WHOLE else real_numbers
        return make(self.shape if shape is None else shape, self.dtype, seed)


@dataclasses.dataclass
class Program:
    arguments: list = dataclasses.field(default_factory=list)
    signature: list = dataclasses.field(default_factory=list)
    variables: list = dataclasses.field(default_factory=list)
    """Each with the kind that holds for every value that it takes."""
    starts: list = dataclasses.field(default_factory=list)
    """The variables' first values."""
    lines: list = dataclasses.field(default_factory=list)
    fetched: list = dataclasses.field(default_factory=list)

    @property
    def source(self):
        return "\n".join(
            [
                f"def program({', '.join(map(str, self.variables + self.arguments))}):",
                *(f"    # {x}: {x.dtype} {x.shape}" for x in self.variables),
                *(f"    # {x}: {x.dtype} {x.shape} as {s.shape}" for x, s in zip(self.arguments, self.signature)),
                "    with tf.GradientTape(persistent=True) as tape:",
                f"        tape.watch([{', '.join(x.name for x in self.arguments if x.dtype in _FLOATS)}])",
                *(f"        {line}" for line in self.lines),
                "    return locals()",
            ]
        )

    def compile(self, package=ipu):
        """A function of the variables and the arguments, which returns every value by name."""
        namespace = {**_GLOBALS, "ipu": package}
        exec(self.source, namespace)
        return namespace["program"]


class _Unfit(Exception):
    """The step does not apply to the values at hand."""


def generate(seed, steps, rounds_as_written):
    """With fewer `steps`, the same seed gives the start of the same program."""
    writer = _Writer(random.Random(seed), rounds_as_written)
    with tf.GradientTape(persistent=True) as writer.namespace["tape"]:
        writer.argument(writer.random_shape(), writer.rng.choice(("float32",) * 8 + ("float64",) * 2 + _NUMBERS))
        writer.write(steps)
    writer.program.fetched = [x for x in writer.values if x not in writer.used or writer.chance(0.15)]
    return writer.program


class _Writer:
    def __init__(self, rng, rounds_as_written):
        self.rng, self.rounds_as_written = rng, rounds_as_written
        self.program, self.namespace = Program(), dict(_GLOBALS)
        self.values, self.used, self.depth = [], set(), 0
        self.sizes = rng.choices(_SIZES, k=4)
        self.unknown = rng.choice([(), (), self.sizes[:1], self.sizes[:1], self.sizes[:2], (1, *self.sizes)])
        self.argument_kind = rng.choice([Kind.WHOLE, Kind.WHOLE, Kind.ROUNDED])
        # Programs that lean on a few kinds of step reach deeper than an even mix does.
        self.repertoire = STEPS + rng.choices(STEPS, k=3) * 6

    def write(self, steps):
        while steps:
            with contextlib.suppress(_Unfit):
                self.rng.choice(self.repertoire)(self)
                steps -= 1

    def chance(self, probability):
        return self.rng.random() < probability

    def random_shape(self):
        rank = self.rng.choice([0, 1, 2, 2, 2, 2, 3, 3, 4, 4, 5])
        shape = [self.sizes[0], *self.rng.choices(self.sizes, k=4)][:rank]
        while math.prod(shape) > _MOST_ELEMENTS:
            shape[self.rng.randrange(rank)] = self.rng.choice([2, 3, 8])
        return tuple(0 if self.chance(0.005) else size for size in shape)

    def run(self, line):
        try:
            exec(line, self.namespace)
        except (tf.errors.OpError, ValueError, TypeError, LookupError) as error:
            raise _Unfit from error

    def statement(self, line):
        self.run(line)
        self.program.lines.append(line)

    def _source(self, name, shape, dtype):
        _require(math.prod(shape) <= _MOST_ELEMENTS)
        return Value(name, dtype, tuple(shape), self.argument_kind if dtype in _FLOATS else Kind.WHOLE)

    def argument(self, shape, dtype):
        x = self._source(f"x{len(self.program.arguments)}", shape, dtype)
        self.namespace[x.name] = x.example(len(self.program.arguments))
        declared = None if self.chance(0.01) else [None if size in self.unknown else size for size in shape]
        self.program.arguments.append(x)
        self.program.signature.append(tf.TensorSpec(declared, dtype))
        self.values.append(x)
        if dtype in _FLOATS:
            self.run(f"tape.watch({x})")
        return x

    def variable(self, shape, dtype):
        v = self._source(f"v{len(self.program.variables)}", shape, dtype)
        self.program.starts.append(v.example(100 + len(self.program.variables)))
        self.namespace[v.name] = tf.Variable(tf.raw_ops.DeepCopy(x=self.program.starts[-1]))
        self.program.variables.append(v)
        return v

    def pick(self, dtypes=(*_NUMBERS, "bool"), ranks=range(6), exact=False):
        """An earlier value, most often a recent one."""
        fit = [x for x in self.values if x.dtype in dtypes and x.rank in ranks and not (exact and x.kind is Kind.CLOSE)]
        _require(fit)
        return fit[-1 - int(self.rng.expovariate(0.6)) % len(fit)]

    def operand(self, shape, dtype):
        """A value of that type: an earlier one, an argument, a variable's or a constant."""
        fit = [x for x in self.values if (x.shape, x.dtype) == (tuple(shape), dtype)]
        _require(math.prod(shape) <= _MOST_ELEMENTS and (fit or dtype != "bool"))
        if fit and (self.chance(0.6) or dtype == "bool"):
            return self.rng.choice(fit)
        if self.chance(0.5):
            return self.argument(shape, dtype)
        if self.chance(0.5):
            v = self.variable(shape, dtype)
            return self.define(f"{v}.read_value()", [v])
        return self.define(f"whole_numbers({tuple(shape)}, {dtype!r}, {self.rng.randrange(9)})", [])

    def partner(self, x):
        """A value that broadcasts with `x`."""
        fit = [y for y in self.values if y.dtype == x.dtype and y is not x and _broadcast_size(x, y) <= _MOST_ELEMENTS]
        if fit and self.chance(0.65):
            return self.rng.choice(fit[-5:])
        shape = [1 if self.chance(0.25) else size for size in x.shape]
        return self.operand(shape[self.rng.choice([0, 0, self.rng.randint(0, x.rank)]) :], x.dtype)

    def axis(self, x):
        _require(x.rank)
        return self.rng.choice([-1, self.rng.randrange(x.rank)])

    def axes(self, x):
        return self.rng.sample(range(x.rank), self.rng.randint(min(1, x.rank), x.rank))

    def define(self, text, operands, kind=Kind.WHOLE, sums=False, kinked=False):
        """Adds a line whose op is of `kind`. It may add in any order if it `sums`; if `kinked`, its slope jumps."""
        name, inherited = f"t{len(self.program.lines)}", max((x.kind for x in operands), default=Kind.WHOLE)
        kind = max(kind, inherited)
        if kind is Kind.ROUNDED and (sums or not self.rounds_as_written):
            kind = Kind.CLOSE
        self.run(f"{name} = {text}")
        array, dtype = self.namespace[name].numpy(), self.namespace[name].dtype.name
        largest = float(np.abs(np.asarray(array, "float64")).max(initial=0))
        _require(np.size(array) <= _MOST_ELEMENTS and np.ndim(array) < 6 and largest < 2**22)
        _require(kind is not Kind.CLOSE or dtype in _WIDE)
        if kind is Kind.CLOSE:  # The error of a long sum grows with its terms, even if they cancel.
            largest = max(largest, *(math.prod(x.shape) / max(1, np.size(array)) / 64 for x in operands))
        if largest > LARGEST_VALUE:
            text = f"({text}) % 7 - 3" if kind is Kind.WHOLE else f"({text}) * 2.0**-{int(math.log2(largest))}"
            self.run(f"{name} = {text}")
        self.program.lines.append(f"{name} = {text}")
        smooth = all(x.smooth for x in operands) and not (kinked and inherited is Kind.CLOSE)
        value = Value(name, dtype, np.shape(array), kind, smooth and dtype not in _FLOATS[2:])
        self.values.append(value)
        self.used.update(operands)
        return value


def _require(condition):
    if not condition:
        raise _Unfit


def _broadcast_size(x, y):
    try:
        return math.prod(np.broadcast_shapes(x.shape, y.shape))
    except ValueError:
        return math.inf


def _unary(w):
    x = w.pick(_NUMBERS)
    form = w.rng.choice(["-{}", "tf.square({})", "{} * 2", "1 - {}", "tf.identity({})", "tf.stop_gradient({})"])
    w.define(form.format(x), [x])


def _kinked(w):
    x = w.pick(_NUMBERS)
    form = w.rng.choice(["tf.abs({})", "tf.nn.relu({})", "ipu.relu({})", "tf.clip_by_value({}, -1, 2)"])
    w.define(form.format(x), [x], kinked=True)


def _rounding(w):
    x = w.pick(_FLOATS)
    y = w.partner(x)
    form = w.rng.choice(["{0} * 0.3 + {1}", "{0} / ({1} * {1} + 1)", "{0} / 3 - {1}"])
    w.define(form.format(x, y), [x, y], Kind.ROUNDED)


def _transcendental(w):
    x = w.pick(_WIDE)
    names = ["tf.tanh", "tf.sigmoid", "tf.sin", "tf.nn.gelu", "ipu.tanh", "ipu.softsign", "ipu.gelu", "ipu.silu"]
    forms = ["tf.exp(-{0} * {0})", "tf.math.rsqrt({0} * {0} + 1)", "ipu.reciprocal({0} * {0} + 1)"]
    forms += ["tf.math.reciprocal({0} * {0} + 1)", "ipu.pow({0} * {0} + 1, tf.tanh({0}))", "ipu.pow({0}, 2.0)"]
    w.define(w.rng.choice([*(name + "({0})" for name in names), *forms]).format(x), [x], Kind.CLOSE)


def _binary(w):
    x = w.pick(_NUMBERS)
    operands = w.rng.sample([x, w.partner(x)], 2)
    form = w.rng.choice(["{} + {}", "{} - {}", "{} * {}"] * 2 + ["tf.maximum({}, {})", "tf.minimum({}, {})"])
    w.define(form.format(*operands), operands, kinked="imum" in form)


def _condition(w):
    x = w.pick(_NUMBERS, exact=True)
    y = w.partner(x)
    _require(y.kind is not Kind.CLOSE)
    mask = w.define(w.rng.choice(["{} < {}", "tf.equal({}, {})"]).format(x, y), [x, y])
    if w.chance(0.7):
        a = w.pick(_NUMBERS)
        b = w.partner(a)
        _require(math.prod(mask.shape) * _broadcast_size(a, b) < 1e7 or a.shape == b.shape == mask.shape)
        w.define(f"tf.where({mask}, {a}, {b})", [mask, a, b])


def _cast(w):
    x = w.pick()
    dtype = w.rng.choice(_WIDE if x.kind is Kind.CLOSE else (*_NUMBERS, *_WIDE))
    w.define(f"tf.cast({x}, {dtype!r})", [x])


def _reshape(w):
    x = w.pick()
    shape, left = [], math.prod(x.shape)
    for _ in range(w.rng.randint(0, 3)):
        shape.append(w.rng.choice([n for n in (1, *_SIZES, *x.shape * 4) if n and left % n == 0]))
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


def _transpose(w):
    x = w.pick(ranks=range(2, 6))
    w.define(f"tf.transpose({x}, {w.rng.sample(range(x.rank), x.rank)})", [x])


def _slice(w):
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


def _join(w):
    x = w.pick(ranks=range(1, 5))
    axis, shape, stacks = w.axis(x), list(x.shape), w.chance(0.3)
    if not stacks and w.chance(0.5):
        shape[axis] = w.rng.choice(w.sizes)
    parts = [x, *(w.operand(shape, x.dtype) for _ in range(w.rng.randint(1, 2)))]
    w.define(f"tf.{'stack' if stacks else 'concat'}([{', '.join(map(str, parts))}], {axis})", parts)


def _grow(w):
    x = w.pick(_NUMBERS, ranks=range(5))
    y = w.partner(x)
    forms = [
        f"tf.pad({x}, {[w.rng.choice([[0, 0], [0, 0], [1, 1], [0, 3], [2, 0]]) for _ in x.shape]})",
        f"tf.tile({x}, {[w.rng.choice([1, 1, 2, 3]) for _ in x.shape]})",
        f"tf.broadcast_to({x}, tf.shape({x} + {y}))",
        f"tf.ones_like({x})",
        f"{x} + tf.cast(tf.range(tf.shape({x})[-1]) % 5, {x.dtype!r})",
    ]
    w.define(w.rng.choice(forms), [x])


def _reduce(w):
    x = w.pick()
    names = {"bool": ["any", "all"], "float16": ["max"], "bfloat16": ["min"]}
    name = w.rng.choice(names.get(x.dtype, ["sum", "sum", "max", "min", *["mean"] * 2 * (x.dtype in _WIDE)]))
    text = f"tf.reduce_{name}({x}, {w.rng.choice([w.axes(x), w.axis(x)])}, keepdims={w.chance(0.6)})"
    kind = Kind.CLOSE if name == "mean" else Kind.WHOLE
    y = w.define(text, [x], kind, sums=name == "sum", kinked=name in ("max", "min"))
    if x.dtype != "bool" and _broadcast_size(x, y) <= _MOST_ELEMENTS and w.chance(0.5):
        w.define(f"{x} - {y}", [x, y])


def _row_op(w):
    x = w.pick(_WIDE, ranks=range(1, 5))
    axes = w.axes(x)
    forms = [
        f"tf.nn.softmax({x})",
        f"tf.nn.log_softmax({x})",
        f"tf.nn.batch_normalization({x}, *tf.nn.moments({x}, {axes}, keepdims=True), None, None, 1.0)",
        f"tf.nn.softmax_cross_entropy_with_logits(tf.sigmoid({x}), {x})",
    ]
    w.define(w.rng.choice(forms), [x], Kind.CLOSE)


def _matmul(w):
    x = w.pick(_WIDE, ranks=(2, 3, 4))
    flip_x, flip_y = w.chance(0.3), w.chance(0.3)
    matrix = [x.shape[-1 - flip_x], w.rng.choice(w.sizes)][:: -1 if flip_y else 1]
    y = w.operand([*(x.shape[:-2] if w.chance(0.5) else ()), *matrix], x.dtype)
    z = w.define(f"tf.matmul({x}, {y}, {flip_x}, {flip_y})", [x, y], sums=True)
    if w.chance(0.4):
        bias = w.operand(z.shape[-1:], z.dtype)
        w.define(f"tf.nn.bias_add({z}, {bias})", [z, bias])


def _einsum(w):
    x = w.pick(_WIDE, ranks=(1, 2, 3, 4))
    extents = {**dict(zip("abcd", x.shape)), "z": w.rng.choice(w.sizes)}
    right = w.rng.sample(sorted(extents), w.rng.randint(1, min(3, len(extents))))
    labels = sorted({*"abcd"[: x.rank], *right})
    kept = w.rng.sample(labels, w.rng.randint(len(labels) // 2, len(labels)))
    _require(math.prod(extents[label] for label in kept) <= _MOST_ELEMENTS)
    y = w.operand([extents[label] for label in right], x.dtype)
    equation = f"{'abcd'[: x.rank]},{''.join(right)}->{''.join(kept)}"
    w.define(f"tf.einsum({equation!r}, {x}, {y})", [x, y], sums=True)


def _convolution(w):
    images = [x for x in w.values if x.rank == 4 and x.dtype == "float32" and 0 < x.shape[3] <= 48 and all(x.shape)]
    sides = [w.rng.randint(1, 12) for _ in range(2)]
    x = images[-1] if images else w.argument([min(w.sizes[0], 17), *sides, w.rng.choice([1, 3, 8, 20])], "float32")
    depthwise, stride = w.chance(0.4), w.rng.choice([1, 1, 2, 3])
    taps = [w.rng.randint(1, min(4, size)) for size in x.shape[1:3]]
    kernel = w.operand([*taps, x.shape[3], 1 if depthwise else w.rng.choice([8, 9, 16, 35])], x.dtype)
    settings = f"[1, {stride}, {stride}, 1], {w.rng.choice(['SAME', 'VALID'])!r}"
    y = w.define(f"tf.nn.{'depthwise_' * depthwise}conv2d({x}, {kernel}, {settings})", [x, kernel], sums=True)
    if w.chance(0.4):
        _gradient(w, y)


def _lookup(w):
    x = w.pick(_WIDE, ranks=(1, 2, 3), exact=True)
    labels, count = w.operand(x.shape[:1], w.rng.choice(["int32", "int64"])), w.rng.choice(w.sizes)
    _require(labels.kind is not Kind.CLOSE and count * math.prod(x.shape) < 1e7)
    forms = [
        f"tf.math.unsorted_segment_sum({x}, {labels} % {count}, {count})",
        f"tf.gather({x}, {labels} % tf.shape({x}, {labels.dtype!r})[0])",
        f"tf.one_hot({labels}, {count})",
    ]
    w.define(w.rng.choice(forms), [x, labels], sums=True)


def _dropout(w):
    x = w.pick(_FLOATS)
    noise = f"tf.random.stateless_uniform(tf.shape({x}), [{w.rng.randrange(99)}, 1])"
    w.define(f"tf.where({noise} < 0.3, tf.zeros_like({x}), {x})", [x])


def _stock_only(w):
    """An op that the pass leaves alone, which cuts the graph into several kernels."""
    x = w.pick(_NUMBERS, ranks=range(1, 6))
    w.define(f"tf.roll({x}, 1, {w.axis(x)})" if x.dtype in _WIDE else f"tf.raw_ops.DeepCopy(x={x})", [x])


def _gradient(w, y=None):
    _require(not w.depth)
    y = y or w.pick(_WIDE)
    dy = w.operand(y.shape, y.dtype)
    _require(y.smooth)
    candidates = [x for x in (*w.values, *w.program.variables) if x.dtype in _WIDE and x is not y]
    w.run(f"found = tape.gradient({y}, [{', '.join(map(str, candidates))}])")
    sources = [x for x, gradient in zip(candidates, w.namespace["found"]) if gradient is not None]
    _require(sources)
    sources = w.rng.sample(sources, min(len(sources), w.rng.randint(1, 3)))
    name = f"g{len(w.program.lines)}"
    weights = f"tf.broadcast_to({dy}, tf.shape({y}))"
    text = f"tape.gradient({y}, [{', '.join(map(str, sources))}], {weights}, 'zero')"
    after_control_flow = any(name in line for line in w.program.lines for name in ("tf.cond", "tf.while", "tf.scan"))
    w.statement(f"{name} = {_off_the_tape(w, text, after_control_flow)}")
    for i, x in enumerate(sources):
        gradient = w.define(f"tf.convert_to_tensor({name}[{i}])", [y, dy], Kind.CLOSE)
        if x in w.program.variables:
            _update(w, x, gradient)


def _update(w, v, x):
    kind = max(v.kind, x.kind, Kind.WHOLE if w.rounds_as_written or v.kind is Kind.WHOLE else Kind.CLOSE)
    _require(kind is not Kind.CLOSE or v.dtype in _WIDE)
    w.statement(f"{v}.{w.rng.choice(['assign', 'assign_add', 'assign_sub'])}({x})")
    w.program.variables[w.program.variables.index(v)] = v._replace(kind=kind)
    w.used.add(x)


def _assign(w):
    x = w.pick(_NUMBERS)
    fit = [v for v in w.program.variables if (v.shape, v.dtype) == (x.shape, x.dtype)]
    _update(w, w.rng.choice(fit) if fit else w.variable(x.shape, x.dtype), x)


def _read(w):
    _require(w.program.variables)
    v = w.rng.choice(w.program.variables)
    w.define(f"{v}.read_value()", [v])


def _control_edge(w):
    x, before = w.pick(_NUMBERS), w.rng.choice(w.values)
    w.define(f"after({before}, lambda: {x} + 1)", [x])


def _body(w, x):
    """A function of a value like `x`, as text with a gap for it, and the values that it captures."""
    y = w.operand(x.shape[w.rng.randint(0, x.rank) :], x.dtype)
    forms = ["{0} - {1} * 2", "ipu.relu({0} - {1})", "tf.maximum(-{0}, {1}) - 1", "{0}"]
    forms += ["{0} - tf.reduce_max({0} + {1}, keepdims=True)"] * all(x.shape)
    return w.rng.choice(forms).format("{0}", y), y


def _off_the_tape(w, text, wanted=True):
    return f"unrecorded(tape, lambda: {text})" if wanted and not w.depth else text


def _predicate(x):
    return f"tf.reduce_max(tf.reshape({x}, [-1])[:1]) > 0"


def _cond(w):
    x, test = w.pick(_NUMBERS), w.pick(_NUMBERS, exact=True)
    (first, y), (second, z) = _body(w, x), _body(w, x)
    fit = [v for v in w.program.variables if (v.shape, v.dtype, v.kind) == (x.shape, x.dtype, max(x.kind, v.kind))]
    if w.chance(0.5) and (fit or x.kind <= w.argument_kind or x.dtype not in _FLOATS):
        first = f"({fit[0] if fit else w.variable(x.shape, x.dtype)}.assign(-{x}), {first})[1]"
    text = f"tf.cond({_predicate(test)}, lambda: {first.format(x)}, lambda: {second.format(x)})"
    w.define(_off_the_tape(w, text, w.chance(0.6)), [x, y, z], kinked=True)


def _while_loop(w):
    x = w.pick(_NUMBERS)
    body, y = _body(w, x)
    fit = [v for v in w.program.variables if (v.shape, v.dtype, v.kind) == (y.shape, y.dtype, max(y.kind, v.kind))]
    if fit and (w.rounds_as_written or fit[-1].kind is not Kind.ROUNDED) and w.chance(0.5):
        body, y = f"{body} - {fit[-1]}.assign_add({y})", max(y, fit[-1], key=lambda value: value.kind)
    trips = w.rng.choice([f"{w.rng.randint(0, 3)}", f"opaque({w.rng.randint(0, 3)})"])
    loop = f"lambda i, h: i < {trips}, lambda i, h: (i + 1, {body.format('h')}), (0, {x})"
    w.define(_off_the_tape(w, f"tf.while_loop({loop})[1]", w.chance(0.6)), [x, y], kinked=True)


def _recurrence(w):
    """A loop over the first axis, which keeps its results, and what its gradient needs, in tensor lists."""
    x = w.pick(_WIDE, ranks=(2, 3))
    _require(0 < x.shape[0] <= 6 and not w.depth)
    start, weight = w.operand(x.shape[1:], x.dtype), w.operand(x.shape[-1:] * 2, x.dtype)
    product = f"tf.einsum('...i,ij->...j', h, {weight}) / {x.shape[-1]}"
    cell = w.rng.choice([f"tf.tanh({product} + row)", "ipu.softsign(h * row) - h / 2"])
    y = w.define(
        f"tf.scan(lambda h, row: {cell}, {x}, {start}, reverse={w.chance(0.3)})", [x, start, weight], Kind.CLOSE
    )
    if w.chance(0.5):
        _gradient(w, y)


def _block(w):
    """Moves a few steps into both arms of a `cond`, a loop of one trip, or a nested function."""
    _require(w.depth < 2)
    test, lines, outer = w.pick(_NUMBERS, exact=True), w.program.lines, list(w.values)
    start = len(lines)
    w.depth += 1
    w.write(w.rng.randint(2, 5))
    w.depth -= 1
    inner = [x for x in w.values[len(outer) :] if x not in w.program.arguments]
    results = [x for x in inner if x not in w.used or x is inner[-1]]
    _require(results)
    names, block = f"[{', '.join(map(str, results))}]", f"block{start}_{w.depth}"
    calls = [
        f"tf.nest.flatten(tf.cond({_predicate(test)}, {block}, {block}))",
        f"one_trip({block}, {[(x.dtype, x.rank) for x in results]}, {w.rng.choice(['1', 'opaque(1)'])})",
        f"nested({block})",
    ]
    body = [f"    {line}" for line in (*lines[start:], f"return {names}")]
    lines[start:] = [f"def {block}():", *body, f"{names} = {_off_the_tape(w, w.rng.choice(calls))}"]
    w.values = [x for x in w.values if x not in inner or x in results]


STEPS = [
    *(_unary, _kinked, _rounding, _transcendental, _transcendental, _binary, _binary, _binary, _condition, _cast),
    *(_reshape, _reshape, _transpose, _slice, _join, _grow, _reduce, _reduce, _reduce, _row_op),
    *(_matmul, _matmul, _einsum, _convolution, _lookup, _dropout, _stock_only, _gradient, _gradient),
    *(_assign, _assign, _read, _control_edge, _cond, _while_loop, _recurrence, _block, _block),
]
