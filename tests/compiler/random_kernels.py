"""Random kernels. All their values are small whole numbers, so that every order of a sum gives the same result."""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

import numpy as np

from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.builder import Builder
from tf_ipu_ops.ir.formula import apply, cast, placeholder, select
from tf_ipu_ops.ir.kernel import Map, Store
from tf_ipu_ops.ir.products import einsum
from tf_ipu_ops.ir.segments import reduce_segments, scan
from tf_ipu_ops.ir.views import View

LARGEST_ARGUMENT = 3
_SMALL = (1, 2, 3, 4, 5, 6, 7, 8, 9)
_ANY = (*_SMALL, 2, 3, 4, 8, 12, 15, 16, 16, 17, 24, 31, 32, 32, 33, 48, 64, 65, 70, 96, 100, 130, 200, 600, 1100)
_MOST_ELEMENTS, _MOST_TERMS, _EXACT = 60_000, 3_000_000, 2**22


class Value(NamedTuple):
    view: View
    largest: int
    """No element is farther from zero."""


class _UnsuitableError(Exception):
    """The operation that was drawn does not suit the tensor that was."""


def _need(condition):
    if not condition:
        raise _UnsuitableError


def _wrapped(x):
    whole = apply("rint", x)
    return whole - 8 * apply("floor", whole * 0.125) - 4


class RandomKernel:
    """`most` has the largest value of each free symbol. A kernel of fewer `steps` is the start of this one."""

    def __init__(self, rng, steps):
        self.rng, self.b, self.most = rng, Builder(), {}
        self.real = rng.choice(["float32"] * 5 + ["float64"])
        self.openness = rng.choice([0, 0, 0.3, 0.7])
        self.is_training = rng.random() < 0.5
        self.assigned, self.used = {}, set()
        self.values = [self.argument(self.shape(rng.choice([1, 2, 2, 2, 3, 3, 4, 4])))]
        operations = [getattr(self, name) for name, weight in _OPERATIONS.items() for _ in range(weight)]
        while steps:
            operation, x = rng.choice(operations), self.pick()
            self.b.origin = f"{operation.__name__}{len(self.values)}"
            try:
                self.values.append(operation(x))
            except _UnsuitableError:
                continue
            self.used.add(x.view)
            steps -= 1
        outputs = [x for x, _ in self.values[1:] if x not in self.used or rng.random() < 0.1]
        self.kernel = self.b.finish(outputs, self.assigned)
        weights = [x.buffer for x in self.kernel.variables if x.buffer not in self.assigned]
        self.kernel.steady = {x for x in weights if isinstance(x.size, int) and rng.random() < 0.8}

    # Sizes and operands.

    def count(self, dims):
        return sizes.product(max(1, sizes.substitute(dim, self.most)) for dim in dims)

    def size(self, room, is_open=None):
        size = self.rng.choice([n for n in _ANY if n <= max(room, 1)])
        if not (self.rng.random() < self.openness if is_open is None else is_open):
            return size
        name = sizes.symbol(len(self.most))
        self.most[sizes.lone_symbol(name)] = size
        return name

    def shape(self, rank):
        shape = []
        for left in reversed(range(rank)):
            shape.append(self.size(_MOST_ELEMENTS // 3 // self.count(shape) // 3**left))
        self.rng.shuffle(shape)
        return shape

    def positive(self, dim):
        _need(sizes.substitute(dim, self.most) >= 1)
        if not sizes.at_least(dim, 1):
            self.b.kernel.conditions.setdefault(sizes.expanded(dim - 1), self.b.origin)
        return sizes.extent(dim)

    def argument(self, shape, variable=False, dtype=None):
        _need(self.count(shape) <= 3 * _MOST_ELEMENTS)
        return Value(self.b.argument(dtype or self.real, shape, variable=variable), LARGEST_ARGUMENT)

    def weight(self, shape):
        """Now and then it is stored in another order, is a constant, or is the result of a map."""
        if not sizes.symbols(shape) and self.count(shape) < 5000 and self.rng.random() < 0.15:
            numbers = np.random.default_rng(self.rng.getrandbits(32))
            return Value(self.b.constant(numbers.integers(-2, 3, shape), self.real), 2)
        order = self.order(len(shape)) if self.rng.random() < 0.3 else range(len(shape))
        x, largest = self.argument([shape[i] for i in order], variable=self.rng.random() < 0.7)
        x = self.b.map(operator.neg, x) if self.rng.random() < 0.15 else x
        return Value(x.transpose([list(order).index(i) for i in range(len(shape))]), largest)

    def like(self, shape):
        found = [x for x in self.values if x.view.shape == tuple(shape)]
        return self.rng.choice(found) if found and self.rng.random() < 0.7 else self.argument(shape)

    def pick(self):
        return self.values[-1] if self.rng.random() < 0.65 else self.rng.choice(self.values)

    def axis(self, x):
        _need(x.view.rank)
        return self.rng.randrange(x.view.rank)

    def order(self, rank):
        return self.rng.sample(range(rank), rank)

    def small(self, x, largest=8):
        """`x` as real numbers that are no larger than that."""
        view = self.b.cast(x.view, self.real)
        return Value(view, x.largest) if x.largest <= largest else Value(self.b.map(_wrapped, view), 4)

    def product(self, equation, x, y, into=None):
        extents = dict(zip(equation.partition("->")[0].replace(",", ""), (*x.view.shape, *y.view.shape)))
        kept = self.count(extents[label] for label in equation.partition("->")[2])
        terms = self.count(extents.values()) // kept
        _need(kept <= 2 * _MOST_ELEMENTS and kept * terms <= _MOST_TERMS and terms * x.largest * y.largest < _EXACT)
        result = einsum(self.b, equation, x.view, y.view, into)
        if "c" in extents and "o" in extents and min(self.count([extents[label]]) for label in "co") >= 32 and not into:
            result = self.b.map(lambda v: apply("rint", v), result)  # Fewer multiplications leave rounding errors.
        return Value(result, terms * x.largest * y.largest)

    def descend(self, weight, gradient):
        """Updates the variable that `weight` is all of, if there is one."""
        variable = next((x for x in self.b.kernel.variables if x.buffer is weight.view.buffer), None)
        if variable and weight.view.is_whole and variable.buffer not in self.assigned:
            self.assigned[variable.buffer] = self.b.map(operator.sub, weight.view, gradient.view)

    # Maps.

    def unary(self, x):
        x = self.small(x, 50)
        formulas = [
            lambda v: apply("maximum", v, 0),
            lambda v: 1 - v,
            lambda v: select(v > 0.5, v, -2.0),
            lambda v: apply("rint", 3 * apply("tanh", v)),
            lambda v: apply("rint", 2 * apply("sin", apply("rint", 3 * apply("tanh", v)) + apply("rint", v))),
        ]
        return Value(self.b.map(self.rng.choice(formulas), x.view), x.largest + 3)

    def binary(self, x, y=None):
        if y is None:
            shape = [size if self.rng.random() < 0.4 else 1 for size in x.view.shape[:-1]] + list(x.view.shape[-1:])
            y = self.like(x.view.shape) if self.rng.random() < 0.6 else self.weight(shape)
        formula = self.rng.choice([operator.add, operator.add, operator.sub, operator.mul])
        x, y = (self.small(v, 1000 if formula is operator.mul else _EXACT // 4) for v in (x, y))
        largest = x.largest * y.largest if formula is operator.mul else x.largest + y.largest
        return Value(self.b.map(formula, x.view, y.view), largest)

    def retyped(self, x):
        x, dtype = (
            self.small(x, 100),
            self.rng.choice(["bool", "int8", "int16", "int32", "int64", "float16", "float64"]),
        )
        if dtype == "bool":
            return Value(self.b.map(lambda v: v > 0.5, x.view), 1)
        return Value(self.b.map(lambda v: cast(apply("rint", v), dtype), x.view), x.largest)

    def numbered(self, x):
        axis = self.axis(x)
        size, after = x.view.shape[axis], x.view.rank - 1 - axis
        numbers = self.b.reshape(self.b.arange(size, self.rng.choice([0, -3, size])), (size, *[1] * after))
        return self.binary(x, Value(numbers, 2 * self.count([size]) + 3))

    def interleaved(self, x):
        """Four values for each element, as the random generator stores them."""
        (view, largest), element = self.small(x), placeholder(0, self.real)
        _need(self.count(view.shape) * 4 <= _MOST_ELEMENTS)
        out = View.new(self.real, (*view.shape, 4))
        write, store = out.transpose(range(view.rank)).access, Store(tuple(element + i for i in range(4)))
        self.b.add(Map(view.shape, (view.access,), (write,), view.rank, self.b.origin, (store,)))
        return self.merged(Value(out, largest + 3)) if view.rank else Value(out, largest + 3)

    def checked(self, x):
        x, limit = self.small(x), self.rng.choice([0.5, 100, 100])
        self.b.check(self.b.map(lambda v: v > limit, x.view))
        return self.unary(x)

    def updated(self, x):
        view = self.argument(x.view.shape, variable=True).view
        old = self.rng.choice([view, view, view, self.reversed(Value(view, 0)).view if view.rank else view])
        new = self.binary(Value(old, LARGEST_ARGUMENT), x)
        self.assigned[view.buffer] = self.rng.choice([new, new, new, self.small(x)]).view
        return self.binary(self.rng.choice([new, x]), self.rng.choice([new, Value(view, LARGEST_ARGUMENT)]))

    # Views and copies.

    def transposed(self, x):
        return x._replace(view=x.view.transpose(self.order(x.view.rank)))

    def reversed(self, x):
        axis = self.axis(x)
        return x._replace(view=x.view.slice(axis, x.view.shape[axis] - 1, x.view.shape[axis], -1))

    def sliced(self, x):
        axis, start, step = self.axis(x), self.rng.choice([0, 0, 1, 2]), self.rng.choice([1, 1, 2, 3])
        size = x.view.shape[axis]
        end = self.rng.choice([size, size - 1, size // 2, start + 1])
        self.positive(size - end + 1)
        return x._replace(view=x.view.slice(axis, start, self.positive(sizes.divide_up(end - start, step)), step))

    def merged(self, x):
        _need(x.view.rank > 1)
        axis, shape = self.rng.randrange(x.view.rank - 1), x.view.shape
        return x._replace(
            view=self.b.reshape(x.view, (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]))
        )

    def split(self, x):
        axis, shape, factor = self.axis(x), x.view.shape, self.rng.choice([2, 3, 4, 8, 16])
        rest = sizes.divide(shape[axis], factor)
        _need(rest is not None and x.view.rank < 6)
        parts = self.rng.sample([rest, factor], 2)
        return x._replace(view=self.b.reshape(x.view, (*shape[:axis], *parts, *shape[axis + 1 :])))

    def repeated(self, x):
        _need(x.view.rank < 5)
        axis, shape = self.rng.randint(0, x.view.rank), x.view.shape
        size = self.rng.choice([3, *(n for v in self.values for n in v.view.shape)])
        _need(self.count([*shape, size]) <= _MOST_ELEMENTS)
        view = self.b.reshape(x.view, (*shape[:axis], 1, *shape[axis:]))
        return x._replace(view=view.broadcast((*shape[:axis], size, *shape[axis:])))

    def gathered(self, x):
        axis, shape = self.axis(x), x.view.shape
        batch, own = self.rng.randint(0, axis), [self.size(20) for _ in range(self.rng.randint(0, 2))]
        _need(len(shape) + len(own) <= 6 and self.count([*shape, *own]) <= 10 * _MOST_ELEMENTS)
        _need(self.count([*shape[:axis], *own, *shape[axis + 1 :]]) <= _MOST_ELEMENTS)
        indices = self.argument([*shape[:batch], *own], dtype=self.rng.choice(["int32", "int64"])).view
        indices = self.b.map(lambda i: i * 5 + 7, indices) if self.rng.random() < 0.5 else indices
        return x._replace(view=self.b.gather(x.view, indices, axis, batch))

    def padded(self, x):
        widths = [[self.rng.choice([0, 0, 0, 1, 2]) for _ in range(2)] for _ in x.view.shape]
        if self.rng.random() < 0.2:  # Up to a multiple of 4.
            axis = self.axis(x)
            widths[axis][1] = sizes.maximum(0, sizes.divide_up(x.view.shape[axis], 4) * 4 - x.view.shape[axis])
        _need(self.count(size + 5 for size in x.view.shape) <= 3 * _MOST_ELEMENTS)
        return Value(
            self.b.pad(x.view, widths, self.b.constant(self.rng.choice([0, 0, 1]), x.view.dtype)), x.largest + 1
        )

    def joined(self, x):
        axis, shape = self.axis(x), list(x.view.shape)
        shape[axis] = self.rng.choice([shape[axis], shape[axis], self.size(8)])
        _need(self.count(shape) + self.count(x.view.shape) <= _MOST_ELEMENTS)
        parts = [self.small(part, _EXACT) for part in self.rng.sample([x, self.like(shape)], 2)]
        return Value(self.b.concat([part.view for part in parts], axis), max(part.largest for part in parts))

    # Reductions.

    def reduced(self, x, keep=False):
        axes = {self.axis(x) for _ in range(self.rng.choice([1, 1, 2, 4]))}
        primitive = self.rng.choice(["add", "add", "add", "maximum", "minimum"])
        if x.view.dtype == "bool":
            y = Value(self.b.reduce(self.rng.choice(["and", "or"]), x.view, axes), 1)
        elif primitive == "add":
            terms = self.count(x.view.shape[axis] for axis in axes)
            x = x if x.view.dtype in ("int32", "int64") and x.largest < 9 else self.small(x, _EXACT // terms)
            y = Value(self.b.sum(x.view, axes), x.largest * terms)
        else:
            y = x._replace(view=self.b.reduce(primitive, x.view, axes))
        if keep or self.rng.random() < 0.3:
            return y
        return y._replace(view=y.view.transpose([axis for axis in range(x.view.rank) if axis not in axes]))

    def normalized(self, x):
        return self.binary(x, self.reduced(x, keep=True))

    def segments(self, x):
        first, shape, primitive = self.axis(x), x.view.shape, self.rng.choice(["add", "add", "maximum"])
        end = self.rng.randint(first + 1, len(shape))
        count = self.rng.choice([1, 2, 4, 50, 600, self.rng.choice(shape)])
        _need(self.count([*shape[:first], count, *shape[end:]]) <= _MOST_ELEMENTS)
        examples = shape[:first] if self.rng.random() < 0.5 else ()
        labels = self.argument((*examples, *shape[first:end]), dtype=self.rng.choice(["int32", "int64"])).view
        labels = labels.broadcast((*[1] * (end - labels.rank), *labels.shape))
        out = reduce_segments(self.b, primitive, self.small(x).view, labels, count, first)
        out = out if primitive == "add" else self.b.map(lambda v: apply("maximum", v, -9), out)
        return Value(out, 9 * self.count(shape[first:end]))

    def scanned(self, x):
        axis, is_reversed, is_exclusive = self.axis(x), self.rng.random() < 0.5, self.rng.random() < 0.5
        out = scan(self.b, "add", self.small(x).view, axis, is_reversed, is_exclusive)
        return Value(out, 8 * self.count([x.view.shape[axis]]))

    # Products.

    def dense(self, x):
        """In training, with both gradients, and at times a second use of the weight."""
        _need(x.view.rank)
        x, rows = self.small(x), "abcdef"[: x.view.rank - 1]
        width = self.size(_MOST_TERMS // self.count(x.view.shape), self.rng.random() < self.openness / 3)
        w = self.weight((x.view.shape[-1], width))
        y = self.product(f"{rows}k,kn->{rows}n", x, w)
        if not self.is_training or self.rng.random() < 0.4:
            return self.binary(y) if self.rng.random() < 0.5 else y
        dy = self.small(self.unary(y))
        dw = self.product(f"{rows}k,{rows}n->kn", x, dy)
        if self.rng.random() < 0.6:
            other = self.product(f"{rows}k,{rows}n->kn", self.small(self.unary(x)), dy)
            dw = Value(self.b.map(operator.add, dw.view, other.view), dw.largest + other.largest)
        dx = self.product(f"{rows}n,kn->{rows}k", dy, w)
        self.descend(w, dw)
        self.values.append(dw)
        self.used.update([dw.view] if self.rng.random() < 0.7 else [])
        return dx

    def attention(self, x):
        _need(x.view.rank > 1)
        x, batch = self.small(x), "abcdef"[: x.view.rank - 2]
        keys, values = (self.small(self.like(x.view.shape)) for _ in range(2))
        scores = self.small(self.normalized(self.product(f"{batch}qk,{batch}tk->{batch}qt", x, keys)))
        return self.product(f"{batch}qt,{batch}tk->{batch}qk", scores, values)

    def contracted(self, x):
        """Any `einsum` with a new or an earlier tensor."""
        x = self.small(x)
        extents = dict(zip("abcdef", x.view.shape))
        own = "".join(extents)
        shared = [label for label in own if self.rng.random() < 0.6]
        for label in "mn"[: self.rng.choice([0, 1, 1, 1, 2])]:
            extents[label] = self.size(min(200, _MOST_TERMS // self.count(extents.values())))
        other = [*shared, *list(extents)[len(own) :]]
        kept = [label for label in extents if self.rng.random() < (0.3 if label in shared else 0.95)]
        for labels in (other, kept):
            labels[:] = self.rng.sample(labels, len(labels)) if self.rng.random() < 0.3 else labels
        _need(len(kept) <= 6)
        y = self.small(self.rng.choice([self.like, self.weight])([extents[label] for label in other]))
        return self.product(f"{own},{''.join(other)}->{''.join(kept)}", x, y)

    def windows(self, x, filler=0):
        """A view with the axes batch, pixels, taps and channel, and the labels of the pixels and the taps."""
        _need(3 <= x.view.rank <= 5)
        view, rank = self.b.unpadded(x.view) if filler == 0 else x.view, x.view.rank - 2
        view, is_common = view._replace(filler=filler), self.rng.random() < 0.3
        for axis in reversed(range(1, rank + 1)):
            taps, step, dilation = (self.rng.choice(own) for own in ([1, 2, 3, 3, 4, 5], [1, 1, 2, 2, 3], [1, 1, 1, 2]))
            taps, step, dilation = (3, 1, 1) if is_common else (taps, step, dilation)
            span = (taps - 1) * dilation + 1
            before, after = self.rng.choice([(0, 0), (span // 2, (span - 1) // 2), (span // 2, span // 2), (0, span)])
            count = self.positive(sizes.divide_up(view.shape[axis] + before + after - span + 1, step))
            view = (view.extended if before or after else view.slice)(axis, -before, (count - 1) * step + span)
            view = view.windows(axis, count, step, taps, dilation)
        _need(self.count(view.shape) <= 10 * _MOST_ELEMENTS)
        order = [0, *range(1, view.rank - 1, 2), *range(2, view.rank - 1, 2), view.rank - 1]
        return x._replace(view=view.transpose(order)), "dhw"[:rank], "ijk"[:rank]

    def wide_convolution(self, x):
        """One with enough channels for Winograd's method."""
        shape = [self.size(3), *(self.size(9) for _ in range(self.rng.randint(1, 2))), self.rng.choice([32, 40])]
        return self.convolution(self.argument(shape), self.rng.choice([32, 33, 48]))

    def widened_image(self, x):
        """A cheap product makes a large image, which only a window reads."""
        shape = [self.size(3), self.rng.choice([12, 16, 24, 36]), self.size(9, False), self.rng.choice([1, 2, 3])]
        x = self.argument(shape)
        x = self.convolution(x, 20) if self.rng.random() < 0.3 else x
        y = self.product("nhwk,kj->nhwj", self.small(x), self.weight((x.view.shape[-1], self.rng.choice([16, 20, 32]))))
        return self.rng.choice([self.convolution, self.pooled])(self.small(y))

    def convolution(self, x, outputs=None):
        x, pixels, taps = self.windows(self.small(x))
        shape, is_depthwise = x.view.shape[1 + len(pixels) :], not outputs and self.rng.random() < 0.3
        width = () if is_depthwise else (outputs or self.size(_MOST_TERMS // self.count(x.view.shape), False),)
        w, own, out = self.weight((*shape, *width)), taps + "co"[: 1 + len(width)], "co"[len(width)]
        y = self.product(f"n{pixels}{taps}c,{own}->n{pixels}{out}", x, w)
        if self.is_training and self.rng.random() < 0.6:
            dw = self.product(f"n{pixels}{taps}c,n{pixels}{out}->{own}", x, self.small(self.unary(y)))
            self.descend(w, dw)
            self.values.append(dw)
        return self.binary(y) if self.rng.random() < 0.5 else y

    def upsampled(self, x):
        """Each of two products writes every other pixel, as a strided convolution's gradient does."""
        x, pixels, taps = self.windows(self.small(x))
        kept, axis = x.view.shape[: 1 + len(pixels)], self.rng.randint(1, len(pixels))
        width, size = self.size(40, False), self.positive(2 * kept[axis] - self.rng.randint(0, 1))
        out = View.new(self.real, (*kept[:axis], size, *kept[axis + 1 :], width))
        for first in range(2):
            w = self.weight((*x.view.shape[len(kept) :], width))
            y = self.product(f"n{pixels}{taps}c,{taps}co->n{pixels}o", x, w, out.extended(axis, first, kept[axis], 2))
        return y._replace(view=out)

    def pooled(self, x):
        primitive, filler = self.rng.choice([("maximum", -9), ("add", 0)])
        (view, _), pixels, _ = self.windows(self.small(x), filler)
        axes = range(1 + len(pixels), view.rank - 1)
        kept = [axis for axis in range(view.rank) if axis not in axes]
        if self.rng.random() < 0.3:
            total = self.b.cast(self.b.reduce(primitive, view, axes), self.real)
            return Value(self.b.whole(total.transpose(kept)), 9 * self.count(view.shape[axis] for axis in axes))
        taps = [view]
        for axis in axes:
            taps = [tap.slice(axis, i, 1) for tap in taps for i in range(view.shape[axis])]
        _need(len(taps) <= 15)
        total = self.b.map(lambda *xs: functools.reduce(functools.partial(apply, primitive), xs), *taps)
        return Value(total.transpose(kept), 9 * len(taps))


_OPERATIONS = {
    **{"unary": 4, "binary": 6, "retyped": 2, "numbered": 1, "interleaved": 1, "checked": 2, "updated": 2},
    **{"transposed": 3, "reversed": 1, "sliced": 2, "merged": 2, "split": 3, "repeated": 1, "padded": 2, "joined": 2},
    **{
        "reduced": 3,
        "normalized": 3,
        "segments": 3,
        "scanned": 1,
        "gathered": 3,
        "widened_image": 2,
        "wide_convolution": 3,
    },
    **{"dense": 7, "attention": 2, "contracted": 4, "convolution": 10, "upsampled": 4, "pooled": 3},
}
