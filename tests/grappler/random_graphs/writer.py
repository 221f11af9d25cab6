"""Writes a program line by line.

Each line runs eagerly as it is written. That gives its shape, weeds out invalid lines, and shows when a value
must be scaled down.
"""

from __future__ import annotations

import contextlib
import math
import re

import numpy as np
import tensorflow as tf

import tf_ipu_ops as ipu
from tests.grappler.random_graphs.helpers import GLOBALS
from tests.grappler.random_graphs.program import FLOATS, NUMBERS, WIDE, Kind, Program, Value

LARGEST_VALUE = 16
MOST_ELEMENTS = 150_000
SIZES = (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 12, 16, 17, 24, 32, 33, 48, 64, 100, 129, 256, 1000)


class Unfit(Exception):
    """The step does not apply to the values at hand."""


class Writer:
    def __init__(self, rng, steps, rounds_as_written, large):
        self.rng, self.rounds_as_written = rng, rounds_as_written
        self.program, self.namespace = Program(), {**GLOBALS, "ipu": ipu}
        self.values, self.used, self.depth = [], set(), 0
        self.sizes = rng.choices(SIZES, k=4)
        if large:
            self.sizes[:2] = rng.choice([(67, 1000), (256, 256), (1000, 129), (2049, 64), (4096, 33)])
        self.first_shape = tuple(self.sizes[:2]) if large else self.random_shape()
        self.unknown = rng.choice([(), (), self.sizes[:1], self.sizes[:1], self.sizes[:2], (1, *self.sizes)])
        self.argument_kind = rng.choice([Kind.WHOLE, Kind.WHOLE, Kind.ROUNDED])
        # Programs that lean on a few kinds of step reach deeper than an even mix does.
        self.repertoire = steps + rng.choices(steps, k=3) * (len(steps) // 6)

    def write(self, steps):
        while steps:
            with contextlib.suppress(Unfit):
                self.rng.choice(self.repertoire)(self)
                steps -= 1

    def chance(self, probability):
        return self.rng.random() < probability

    def random_shape(self):
        rank = self.rng.choice([0, 1, 2, 2, 2, 2, 3, 3, 4, 4, 5])
        shape = [self.sizes[0], *self.rng.choices(self.sizes, k=4)][:rank]
        while math.prod(shape) > MOST_ELEMENTS:
            shape[self.rng.randrange(rank)] = self.rng.choice([2, 3, 8])
        return tuple(0 if self.chance(0.005) else size for size in shape)

    def run(self, line):
        try:
            exec(line, self.namespace)
        except (tf.errors.OpError, ValueError, TypeError, LookupError) as error:
            raise Unfit from error

    def statement(self, line):
        self.run(line)
        self.program.lines.append(line)

    def _source(self, name, shape, dtype):
        require(math.prod(shape) <= MOST_ELEMENTS)
        return Value(name, dtype, tuple(shape), self.argument_kind if dtype in FLOATS else Kind.WHOLE)

    def argument(self, shape, dtype):
        x = self._source(f"x{len(self.program.arguments)}", shape, dtype)
        self.namespace[x.name] = x.example(len(self.program.arguments))
        declared = None if self.chance(0.01) else [None if size in self.unknown else size for size in shape]
        self.program.arguments.append(x)
        self.program.signature.append(tf.TensorSpec(declared, dtype))
        self.values.append(x)
        if dtype in FLOATS:
            self.run(f"tape.watch({x})")
        return x

    def variable(self, shape, dtype):
        v = self._source(f"v{len(self.program.variables)}", shape, dtype)
        self.program.starts.append(v.example(100 + len(self.program.variables)))
        self.namespace[v.name] = tf.Variable(tf.raw_ops.DeepCopy(x=self.program.starts[-1]))
        self.program.variables.append(v)
        return v

    def pick(self, dtypes=(*NUMBERS, "bool"), ranks=range(6), exact=False):
        """An earlier value, most often a recent one."""
        fit = [x for x in self.values if x.dtype in dtypes and x.rank in ranks and not (exact and x.kind is Kind.CLOSE)]
        require(fit)
        return fit[-1 - int(self.rng.expovariate(0.6)) % len(fit)]

    def operand(self, shape, dtype):
        """A value of that type: an earlier one, an argument, a variable's or a constant."""
        fit = [x for x in self.values if (x.shape, x.dtype) == (tuple(shape), dtype)]
        require(math.prod(shape) <= MOST_ELEMENTS and (fit or dtype != "bool"))
        if fit and (self.chance(0.6) or dtype == "bool"):
            return self.rng.choice(fit)
        if self.chance(0.9 if set(shape) & set(self.unknown) else 0.5):  # Only an argument can follow an unknown size.
            return self.argument(shape, dtype)
        if self.chance(0.5):
            v = self.variable(shape, dtype)
            return self.define(f"{v}.read_value()", [v])
        return self.define(f"whole_numbers({tuple(shape)}, {dtype!r}, {self.rng.randrange(9)})", [])

    def partner(self, x):
        """A value that broadcasts with `x`."""
        fit = [y for y in self.values if y.dtype == x.dtype and y is not x and broadcast_size(x, y) <= MOST_ELEMENTS]
        if fit and self.chance(0.65):
            return self.rng.choice(fit[-5:])
        shape = [1 if self.chance(0.25) else size for size in x.shape]
        return self.operand(shape[self.rng.choice([0, 0, self.rng.randint(0, x.rank)]) :], x.dtype)

    def axis(self, x):
        require(x.rank)
        return self.rng.choice([-1, self.rng.randrange(x.rank)])

    def axes(self, x):
        return self.rng.sample(range(x.rank), self.rng.randint(min(1, x.rank), x.rank))

    def define(self, text, operands, kind=Kind.WHOLE, sums=False, kinked=False, saturates=False):
        """Adds a line whose op is of `kind`.

        It may add in any order if it `sums`. If `kinked`, its slope jumps. If it `saturates`, its value or its slope
        is a difference from 1, and no more exact than 1 is.
        """
        name, inherited = f"t{len(self.program.lines)}", max((x.kind for x in operands), default=Kind.WHOLE)
        kind = max(kind, inherited)
        if kind is Kind.ROUNDED and (sums or not self.rounds_as_written):
            kind = Kind.CLOSE
        self.run(f"{name} = {text}")
        array, dtype = self.namespace[name].numpy(), self.namespace[name].dtype.name
        largest = float(np.abs(np.asarray(array, "float64")).max(initial=0))
        require(np.size(array) <= MOST_ELEMENTS and np.ndim(array) < 6 and largest < 2**22)
        require(kind is not Kind.CLOSE or dtype in WIDE)
        if kind is Kind.CLOSE:  # The error of a long sum grows with its terms, even if they cancel.
            largest = max(largest, *(math.prod(x.shape) / max(1, np.size(array)) / 64 for x in operands))
        if largest > LARGEST_VALUE:
            text = f"({text}) % 7 - 3" if kind is Kind.WHOLE else f"({text}) * 2.0**-{int(math.log2(largest))}"
            self.run(f"{name} = {text}")
        self.program.lines.append(f"{name} = {text}")
        if kind is Kind.CLOSE:
            for x in {x.name for x in operands if x.dtype in WIDE and x not in self.program.variables}:
                text = re.sub(rf"\b{x}\b", f"noise.relative({x})", text)
            self.program.noisy[name] = f"noise.absolute({text}, {operands[0]})" if saturates else text
        smooth = all(x.smooth for x in operands) and not (kinked and inherited is Kind.CLOSE)
        value = Value(name, dtype, np.shape(array), kind, smooth and dtype not in FLOATS[2:])
        self.values.append(value)
        self.used.update(operands)
        return value


def require(condition):
    if not condition:
        raise Unfit


def broadcast_size(x, y):
    try:
        return math.prod(np.broadcast_shapes(x.shape, y.shape))
    except ValueError:
        return math.inf
