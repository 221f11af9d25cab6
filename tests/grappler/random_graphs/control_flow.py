"""Steps with ordering edges, branches, loops, tensor lists and nested functions."""

from __future__ import annotations

import math

from tests.grappler.random_graphs.program import FLOATS, NUMBERS, WIDE, Kind
from tests.grappler.random_graphs.state import gradient, off_the_tape
from tests.grappler.random_graphs.writer import MOST_ELEMENTS, require


def control_edge(w):
    x, before = w.pick(NUMBERS), w.rng.choice(w.values)
    w.define(f"after({before}, lambda: {x} + 1)", [x])


def _body(w, x):
    """A function of a value like `x`, as text with a gap for it, and the values that it captures."""
    y = w.operand(x.shape[w.rng.randint(0, x.rank) :], x.dtype)
    forms = ["{0} - {1} * 2", "ipu.relu({0} - {1})", "tf.maximum(-{0}, {1}) - 1", "{0}"]
    forms += ["{0} - tf.reduce_max({0} + {1}, keepdims=True)"] * all(x.shape)
    return w.rng.choice(forms).format("{0}", y), y


def _predicate(x):
    return f"tf.reduce_max(tf.reshape({x}, [-1])[:1]) > 0"


def cond(w):
    x, test = w.pick(NUMBERS), w.pick(NUMBERS, exact=True)
    (first, y), (second, z) = _body(w, x), _body(w, x)
    fit = [v for v in w.program.variables if (v.shape, v.dtype, v.kind) == (x.shape, x.dtype, max(x.kind, v.kind))]
    if w.chance(0.5) and (fit or x.kind <= w.argument_kind or x.dtype not in FLOATS):
        # Without the reshape, TensorFlow infers the variable's shape for `x`, even where the other branch is taken.
        first = f"({fit[0] if fit else w.variable(x.shape, x.dtype)}.assign(tf.reshape(-{x}, {x.shape})), {first})[1]"
    text = f"tf.cond({_predicate(test)}, lambda: {first.format(x)}, lambda: {second.format(x)})"
    w.define(off_the_tape(w, text, w.chance(0.6)), [x, y, z], kinked=True)


def while_loop(w):
    x = w.pick(NUMBERS)
    body, y = _body(w, x)
    fit = [v for v in w.program.variables if (v.shape, v.dtype, v.kind) == (y.shape, y.dtype, max(y.kind, v.kind))]
    if fit and (w.rounds_as_written or fit[-1].kind is not Kind.ROUNDED) and w.chance(0.5):
        body, y = f"{body} - {fit[-1]}.assign_add({y})", max(y, fit[-1], key=lambda value: value.kind)
    trips = w.rng.choice([f"{w.rng.randint(0, 3)}", f"opaque({w.rng.randint(0, 3)})"])
    loop = f"lambda i, h: i < {trips}, lambda i, h: (i + 1, {body.format('h')}), (0, {x})"
    w.define(off_the_tape(w, f"tf.while_loop({loop})[1]", w.chance(0.6)), [x, y], kinked=True)


def nested_loops(w):
    """Two values that change places in an outer loop, around a branch on data and a loop whose length varies."""
    x = w.pick(NUMBERS, exact=True)
    (first, y), (second, z) = _body(w, x), _body(w, x)
    require(y.kind is z.kind is x.kind is Kind.WHOLE)
    inner = f"tf.while_loop(lambda j, g: j < i, lambda j, g: (j + 1, {first.format('g')}), (0, a))[1]"
    step = w.rng.choice([inner, f"tf.cond({_predicate('b')}, lambda: {inner}, lambda: {second.format('a')})"])
    loop = f"lambda i, a, b: i < opaque({w.rng.randint(0, 3)}), lambda i, a, b: (i + 1, b, {step}), (0, {x}, -{x})"
    is_recorded = x.dtype in WIDE and not w.depth and w.chance(0.15)
    text = off_the_tape(w, f"tf.while_loop({loop})[{w.rng.randint(1, 2)}]", not is_recorded)
    result = w.define(text, [x, y, z], kinked=True)
    if is_recorded:
        gradient(w, result, [x])


def rereading(w):
    """A loop that reads some elements of a list more than once, and others never."""
    x = w.pick(WIDE, ranks=(1, 2, 3))
    require(0 < x.shape[0] <= 6 and not w.depth)
    step = f"h / 2 + rows.read(i * {w.rng.randint(1, 2)} % {x.shape[0]})"
    loop = f"tf.while_loop(lambda i, h: i < opaque(7), lambda i, h: (i + 1, {step}), (0, {x}[0]))[1]"
    rows = f"tf.TensorArray({x}.dtype, {x.shape[0]}, clear_after_read=False).unstack({x})"
    gradient(w, w.define(f"(lambda rows: {loop})({rows})", [x], Kind.CLOSE), [x])


def recurrence(w):
    """A loop over the first axis, which keeps its results, and what its gradient needs, in tensor lists."""
    x = w.pick(WIDE, ranks=(2, 3))
    require(0 < x.shape[0] <= 6 and not w.depth)
    start, weight = w.operand(x.shape[1:], x.dtype), w.operand(x.shape[-1:] * 2, x.dtype)
    product = f"tf.einsum('...i,ij->...j', h, {weight}) / {x.shape[-1]}"
    cell = w.rng.choice([f"tf.tanh({product} + row)", "ipu.softsign(h * row) - h / 2"])
    text = f"tf.scan(lambda h, row: {cell}, {x}, {start}, reverse={w.chance(0.3)})"
    y = w.define(text, [x, start, weight], Kind.CLOSE, saturates=True)
    if w.chance(0.5):
        gradient(w, y)


def nest(w):
    """Moves a few steps into both arms of a `cond`, a loop of one trip, or a nested function."""
    require(w.depth < 2)
    test, lines, outer = w.pick(NUMBERS, exact=True), w.program.lines, list(w.values)
    start = len(lines)
    w.depth += 1
    w.write(w.rng.randint(2, 5))
    w.depth -= 1
    inner = [x for x in w.values[len(outer) :] if x not in w.program.arguments]
    results = [x for x in inner if x not in w.used or x is inner[-1]]
    require(results)
    names, block = f"[{', '.join(map(str, results))}]", f"block{start}_{w.depth}"
    calls = [
        f"tf.nest.flatten(tf.cond({_predicate(test)}, {block}, {block}))",
        f"one_trip({block}, {[(x.dtype, x.rank) for x in results]}, {w.rng.choice(['1', 'opaque(1)'])})",
        f"nested({block})",
    ]
    body = [f"    {line}" for line in (*lines[start:], f"return {names}")]
    lines[start:] = [f"def {block}():", *body, f"{names} = {off_the_tape(w, w.rng.choice(calls))}"]
    w.values = [x for x in w.values if x not in inner or x in results]


def ragged_list(w):
    """One of several elements that may differ in shape. The pass takes a list apart only beside an unrolled loop."""
    require(not w.depth)
    x = w.pick(WIDE)
    elements = [x, *(w.pick([x.dtype]) for _ in range(w.rng.randint(1, 2)))]
    index = w.rng.randrange(len(elements))
    read = f"tf.ensure_shape(listed({', '.join(map(str, elements))}).read({index}), {elements[index]}.shape)"
    y = w.define(f"tf.while_loop(lambda i, h: i < 2, lambda i, h: (i + 1, 1 - h), (0, {read}))[1]", elements)
    if w.chance(0.7):
        gradient(w, y, elements)


def growing_list(w):
    require(not w.depth)
    x, count = w.pick(WIDE, ranks=(1, 2, 3)), w.rng.randint(1, 3)
    require(math.prod(x.shape) * 2**count <= MOST_ELEMENTS)
    step = w.rng.choice([f"tf.concat([h, h * 2], {w.axis(x)})", f"tf.pad(-h, {[[1, 0]] * x.rank})", "1 - h"])
    array = f"history(lambda h: {step}, {x}, {count}, {w.rng.choice([count, count, f'opaque({count})'])})"
    y = w.define(f"tf.ensure_shape({array}.read({w.rng.randrange(count)}), {[None] * x.rank})", [x])
    if w.chance(0.7):
        gradient(w, y, [x])
