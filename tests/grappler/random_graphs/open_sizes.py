"""Steps along axes whose sizes are unknown until the call, and whose results have sizes that follow from those."""

from __future__ import annotations

from tests.grappler.random_graphs.program import WIDE, Kind
from tests.grappler.random_graphs.state import gradient
from tests.grappler.random_graphs.writer import require

_LENGTHS = (5, 7, 9, 10, 11, 13, 18, 50)


def _open_argument(w, shape, axes):
    w.unknown = (*w.unknown, *(shape[axis] for axis in axes))
    return w.argument(shape, "float32")


def _open_value(w):
    """A value, and one of its axes that has or may have an unknown size."""
    fit = [x for x in w.values if x.dtype in WIDE and 0 < x.rank < 5 and all(x.shape)]
    fit = [x for x in fit if any(size in w.unknown or size not in w.sizes for size in x.shape)]
    if fit and w.chance(0.8):
        x = w.rng.choice(fit[-3:])
    else:
        shape = [*w.rng.sample(_LENGTHS, w.rng.randint(1, 2)), w.rng.choice([3, 8, 64])]
        x = _open_argument(w, shape, range(len(shape) - 1))
    axes = [i for i, size in enumerate(x.shape) if size in w.unknown]
    return x, w.rng.choice(axes) if axes and w.chance(0.8) else w.rng.randrange(x.rank)


def _along(x, axis, value, elsewhere):
    return f"[{', '.join(str(value if i == axis else elsewhere) for i in range(x.rank))}]"


def _go_on(w, y):
    """Gives `y` something to fuse with, and often a gradient."""
    y = w.define(f"1 - {y} * 2", [y])
    if w.chance(0.5) and not w.depth:
        gradient(w, y, dy=y)


def open_slice(w):
    x, axis = _open_value(w)
    length, other = f"tf.shape({x})[{axis}]", _open_value(w)
    ends = [
        "",
        "",
        0,
        1,
        2,
        6,
        -1,
        -2,
        -6,
        99,
        -99,
        f"{length} // 2",
        f"{length} - 1",
        "tf.shape({})[{}]".format(*other),
    ]
    strided = f"{w.rng.choice(ends)}:{w.rng.choice(ends)}:{w.rng.choice([1, 1, 1, 2, 3, -1, -2])}"
    begin, size = w.rng.choice([(0, -1), (1, -1), (0, 1), (0, f"({length} + 1) // 2"), (f"{length} - 1", 1)])
    forms = [f"{x}{_along(x, axis, index, ':')}" for index in (*[strided] * 4, w.rng.choice([0, -1, f"{length} // 2"]))]
    forms += [f"tf.slice({x}, {_along(x, axis, begin, 0)}, {_along(x, axis, size, -1)})"]
    forms += [f"{x}{_along(x, axis, '1:', ':')} - {x}{_along(x, axis, ':-1', ':')}"]
    text = w.rng.choice(forms)
    w.run(f"tried = {text}")
    require(all(w.namespace["tried"].shape) or w.chance(0.1))
    _go_on(w, w.define(text, [x]))


def position_table(w):
    """As many rows of a longer table as a value has."""
    x, axis = _open_value(w)
    table = w.operand([2 * x.shape[axis] + 200, *x.shape[axis + 1 :]], x.dtype)
    length = f"tf.shape({x})[{axis}]"
    whole_slice = f"tf.slice({table}, {[0] * table.rank}, {_along(table, 0, length, -1)})"
    rows = w.rng.choice([whole_slice, f"{table}[:{length}]", f"{table}[2 : {length} + 2]", f"{table}[-{length}:]"])
    _go_on(w, w.define(f"{x} + {rows}", [x, table]))


def open_join(w):
    x, axis = _open_value(w)
    shape = [w.rng.choice([size, *_LENGTHS]) if i == axis else size for i, size in enumerate(x.shape)]
    w.unknown = (*w.unknown, shape[axis]) if w.chance(0.8) else w.unknown
    y = w.argument(shape, x.dtype)
    parts = w.rng.sample([f"{x} * 2", f"-{y}", f"{x}"], w.rng.randint(2, 3))
    _go_on(w, w.define(f"tf.concat([{', '.join(parts)}], {axis})", [x, y]))


def open_pad(w):
    x, axis = _open_value(w)
    length = f"tf.shape({x})[{axis}]"
    edges = [
        "[1, 1]",
        "[2, 0]",
        "[0, 3]",
        f"[0, -{length} % 4]",
        f"[0, {2 * x.shape[axis] + 1} - {length}]",
        f"[{length}, 0]",
    ]
    paddings = _along(x, axis, w.rng.choice(edges), w.rng.choice(["[0, 0]", "[0, 0]", "[1, 0]"]))
    _go_on(w, w.define(f"tf.pad({x}, {paddings}, constant_values={w.rng.choice([0, 0, -1])})", [x]))


def _open_images(w):
    fit = [x for x in w.values if x.rank == 4 and x.dtype == "float32" and 0 < x.shape[3] <= 48 and all(x.shape)]
    if fit and w.chance(0.8):
        return fit[-1]
    shape = [w.rng.choice([2, 6]), *w.rng.choices(_LENGTHS[:-1], k=2), w.rng.choice([3, 8, 20])]
    return _open_argument(w, shape, w.rng.choice([(0, 1, 2), (0, 1, 2), (1, 2), (0, 2)]))


def _windows(w, x, tiles=False):
    """The text of `x`, a window's sides, and the text of its strides and padding."""
    sides, stride = [w.rng.randint(1, min(3, size)) for size in x.shape[1:3]], w.rng.choice([1, 1, 2, 3])
    strides, padding = [1, *(sides if tiles else [stride] * 2), 1], w.rng.choice(["SAME", "VALID"])
    return f"room_for({sides}, {x})" if padding == "VALID" else x, sides, f"{strides}, {padding!r}"


def open_convolution(w):
    x, depthwise = _open_images(w), w.chance(0.3)
    images, sides, settings = _windows(w, x)
    v = w.variable([*sides, x.shape[3], 1 if depthwise else w.rng.choice([8, 16, 35])], x.dtype)
    kernel = w.define(f"{v}.read_value()", [v])
    text = f"tf.nn.{'depthwise_' * depthwise}conv2d({images}, {kernel}, {settings})"
    _go_on(w, w.define(text, [x, kernel], sums=True))


def open_pooling(w):
    x, is_mean = _open_images(w), w.chance(0.5)
    images, sides, settings = _windows(w, x, tiles=w.chance(0.5))
    text = f"tf.nn.{'avg' if is_mean else 'max'}_pool2d({images}, {[1, *sides, 1]}, {settings})"
    _go_on(w, w.define(text, [x], Kind.CLOSE if is_mean else Kind.WHOLE, kinked=not is_mean))


STEPS = [open_slice, open_slice, position_table, open_join, open_pad, open_convolution, open_pooling]
