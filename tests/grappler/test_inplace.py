"""In-place selection. Most scenarios are those of PopART's own tests that TensorFlow can meet too."""

from __future__ import annotations

import itertools

import numpy as np
import pytest
import tensorflow as tf

import tf_ipu_ops as ipu
from tests.grappler.harness import Optimized, assert_same, bits, needs_the_pass, real_numbers, stock_copy, whole_numbers

pytestmark = needs_the_pass


def named(name, op, *operands):
    with tf.name_scope(name):
        return op(*operands)


def run(fn, *args, fuse=False, **options):
    """Checks the values and that the arguments survive. Returns the choices and refusals by name scope."""
    args = args or (real_numbers((64, 64)),)
    before, optimized = bits(args), Optimized(fn, fuse=fuse, **options)
    for _ in range(3):
        assert_same(optimized(*args), fn(*args), 1e-6)
    assert (bits(args), optimized.fallbacks) == (before, 0)
    report = optimized.report
    assert report.kernels
    chosen = {choice.node.split("/")[0]: choice for choice in report.inplace}
    return chosen, {refusal.node.split("/")[0]: refusal.reason for refusal in report.declined if refusal.variant}


def chain(ops, fetched=(-1,)):
    """Value 0 is an intermediate, and the op named `i` makes value i."""

    def fn(x):
        values = [x * 0.5]
        for op in ops:
            values.append(named(f"{len(values)}", op, values[-1]))
        return [values[i] for i in fetched]

    return fn


def address(x):
    return np.asarray(memoryview(x)).ctypes.data


def test_a_chain_is_in_place_only_if_that_is_on():
    fn = chain([ipu.relu] * 3)
    assert run(fn, inplace=False, inplace_priorities={"ReluInplace": 1e8}) == ({}, {})
    assert {name: choice.variant for name, choice in run(fn)[0].items()} == dict.fromkeys("123", "ReluInplace")


def test_each_op_has_its_variant():
    chosen, _ = run(chain([ipu.relu, ipu.tanh, ipu.exp, ipu.softsign, lambda x: ipu.pow(x, 2.0)]))
    variants = ["ReluInplace", "TanhInplace", "ExpInplace", "SoftsignInplace", "PowLhsInplace"]
    assert [chosen[name].variant for name in "12345"] == variants


def test_only_the_reader_of_a_fetched_value_is_refused():
    priorities = dict.fromkeys("456", 0.1)
    chosen, refused = run(chain([ipu.relu] * 10, fetched=(0, -1)), inplace_priorities=priorities)
    assert (len(chosen), list(refused)) == (9, ["1"])
    assert "fetched" in refused["1"]


def test_a_result_may_itself_be_fetched():
    chosen, refused = run(chain([ipu.softsign] * 3, fetched=(1, 3)))
    assert (sorted(chosen), list(refused)) == (["1", "3"], ["2"])


def test_the_other_readers_run_first():
    def fn(x):
        t = x * 2
        return named("relu", ipu.relu, t) + named("sin", ipu.sin, t) + named("cos", ipu.cos, t)

    chosen, refused = run(fn, inplace_priorities={"ReluInplace": 1e8})
    assert (list(chosen), sorted(refused)) == (["relu"], ["cos", "sin"])
    assert sorted(name.split("/")[0] for name in chosen["relu"].after) == ["cos", "sin"]


@pytest.mark.parametrize(("first", "second"), [("exp", "relu"), ("relu", "exp")])
def test_of_two_writers_the_higher_priority_wins(first, second):
    def fn(x):
        t = x * 0.5
        return named("exp", ipu.exp, t) @ named("relu", ipu.relu, t)

    chosen, refused = run(fn, inplace_priorities={first: 1e8, second: 1e-8})
    assert list(chosen) == [first]
    assert "already overwrites" in refused[second]


@pytest.mark.parametrize(("priority", "expected"), [(1e7, "12"), (1e-5, "12"), (0, "2"), (-1, "2")])
def test_any_positive_priority_will_do(priority, expected):
    assert "".join(sorted(run(chain([ipu.relu, ipu.tanh]), inplace_priorities={"1": priority})[0])) == expected


VIEWS = {
    "itself": lambda x: x,
    "identity": tf.identity,
    "reshape": lambda x: tf.reshape(x, [-1]),
    "rows": lambda x: x[16:],
    "split": lambda x: tf.split(x, 2)[1],
    "two views": lambda x: tf.squeeze(tf.expand_dims(x, 0), 0),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("source", ["an argument", "a variable", "a constant", "a fetched value"])
def test_nothing_that_can_still_be_read_is_overwritten(source, view):
    values = real_numbers((64, 64)).numpy()
    variable = tf.Variable(values)

    def fn(x):
        fetched = x * 2
        t = {"an argument": x, "a variable": variable, "a constant": tf.constant(values), "a fetched value": fetched}
        return named("relu", ipu.relu, VIEWS[view](t[source])), fetched

    chosen, refused = run(fn, inplace_priorities={"ReluInplace": 1e8})
    assert not chosen
    assert source in refused["relu"]
    assert bits(variable) == [values.tobytes()]


@pytest.mark.parametrize("fuse", [False, True])
def test_memory_that_is_shared_unseen_survives(fuse):
    """The pass cannot know that these ops hand on their operand's memory. The kernel finds out when it runs."""

    def fn(x):
        aliases = tf.reduce_sum(x[None], 0), tf.cast(tf.tile(x, [1, 1]), x.dtype), tf.roll(x, 0, 0)
        return [named(f"{i}", ipu.relu, tf.debugging.check_numerics(t, "")) for i, t in enumerate(aliases)]

    assert len(run(fn, fuse=fuse)[0]) == 3


@pytest.mark.parametrize("copy", [tf.transpose, lambda t: tf.concat([t[:9], t[9:]], 0)])
def test_a_copy_of_a_fetched_value_may_be_overwritten(copy):
    def fn(x):
        t = x * 2
        return t, named("relu", ipu.relu, copy(t))

    assert list(run(fn)[0]) == ["relu"]


@pytest.mark.parametrize("fuse", [False, True])
def test_what_a_nested_function_returns_is_still_there_later(fuse):
    inner = tf.function(chain([ipu.elementwise(lambda x: x + x)] * 6, fetched=(3, 6)), autograph=False)
    optimized = Optimized(lambda x: tf.add(*inner(x)), fuse=fuse)
    assert_same(optimized(tf.fill([40], 2.0)), tf.fill([40], 72.0))
    assert optimized.report.kernels


def test_a_reader_that_needs_the_result_would_make_a_cycle():
    def fn(x):
        t = x * 2
        return named("relu", ipu.relu, t) + t

    assert "cycle" in run(fn)[1]["relu"]


def test_in_training_an_op_is_in_place_unless_its_gradient_reads_the_input():
    def fn(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = named("tanh", ipu.tanh, named("relu", ipu.relu, named("softsign", ipu.softsign, x * 2) * 3))
        return tape.gradient(y, x)

    chosen, refused = run(fn)
    assert "relu" in chosen
    assert "cycle" in refused["softsign"] and "cycle" in refused["tanh"]


def test_a_fused_kernel_overwrites_the_activation_and_not_the_weight():
    weight = tf.Variable(real_numbers((64, 64), seed=1))
    before = bits(weight)
    chosen, _ = run(lambda x: (tf.transpose(weight) + named("copy", stock_copy, x)) * 2, fuse=True)
    assert [(choice.variant, choice.target) for choice in chosen.values()] == [("FusedInplace", "copy/NextAfter")]
    assert bits(weight) == before


@pytest.mark.parametrize(("shapes", "target"), [([(8, 8), (8,)], "a/NextAfter"), ([(1, 8), (8, 8)], "b/NextAfter")])
def test_a_fused_kernel_overwrites_the_operand_that_is_not_broadcast(shapes, target):
    def fn(x, y):
        return (named("a", stock_copy, x) + named("b", stock_copy, y)) * 2

    assert [choice.target for choice in run(fn, *map(real_numbers, shapes), fuse=True)[0].values()] == [target]


def test_a_loop_overwrites_what_it_carries_and_not_what_it_captures():
    def fn(x):
        captured = x * 2

        def body(i, carried):
            scaled = tf.reshape(named("captured", ipu.softsign, tf.reshape(captured, [-1])), x.shape)
            return i + 1, named("carried", ipu.tanh, carried) + scaled

        return tf.while_loop(lambda i, _: i < 4, body, (0, x * 3))[1]

    optimized, x = Optimized(fn, fuse=False), real_numbers((8, 8))
    assert_same(optimized(x), fn(x), 1e-6)
    assert [choice.variant for choice in optimized.report.inplace] == ["TanhInplace"]
    (refusal,) = (refusal for refusal in optimized.report.declined if refusal.variant)
    assert "captured" in refusal.node and "loop takes from outside" in refusal.reason


@pytest.mark.parametrize("taken", [False, True])
def test_no_edge_comes_from_a_branch_that_may_not_run(taken):
    def fn(x, flag):
        t = x * 2
        return named("relu", ipu.relu, t), tf.cond(flag, lambda: tf.sin(t), lambda: x)

    assert "not run first" in run(fn, real_numbers((8, 8)), tf.constant(taken))[1]["relu"]


@pytest.mark.parametrize(
    ("base", "exponent", "in_place"),
    [
        ((2, 2), (2, 2), True),
        ((2, 2), (1, 2), True),
        ((2, 2), (2,), True),
        ((1, 2), (2, 2), False),
        ((2,), (2, 2), False),
    ],
)
def test_pow_overwrites_a_base_of_the_results_size(base, exponent, in_place):
    chosen, refused = run(lambda x, y: named("pow", ipu.pow, x * x, y * 2), real_numbers(base), real_numbers(exponent))
    assert (list(chosen), list(refused)) == ((["pow"], []) if in_place else ([], ["pow"]))


def test_an_operand_that_shares_the_targets_memory_rules_it_out():
    def fn(x):
        t = x * x
        return named("pow", ipu.pow, t, t[:1] * 1.0), named("view", ipu.pow, t, t[:1])

    assert "shares its memory" in run(fn, real_numbers((16, 16)) / 2)[1]["view"]


@pytest.mark.parametrize(("first", "second"), [("exp", "relu"), ("relu", "exp")])
def test_overlapping_views_have_one_writer(first, second):
    def fn(x):
        t = x * 0.5
        return named("relu", ipu.relu, t[:48]) + named("exp", ipu.exp, t[16:])

    chosen, refused = run(fn, inplace_priorities={first: 100, second: 10})
    assert (list(chosen), list(refused)) == ([first], [second])
    assert second in [name.split("/")[0] for name in chosen[first].after]


def test_slices_that_are_copies_are_each_overwritten():
    def fn(x):
        t = x * 0.5
        return named("left", ipu.relu, t[:, :32]) + named("right", ipu.exp, t[:, 32:])

    assert sorted(run(fn)[0]) == ["left", "right"]


@pytest.mark.parametrize("shift", [1, 100_001])
def test_a_shifted_read_does_not_race_with_the_write(shift):
    def fn(x):
        t = stock_copy(x)
        return t + tf.concat([t, t], 0)[shift : shift + x.shape[0]]

    run(fn, whole_numbers((300_000,)), fuse=True)


@pytest.mark.parametrize("seed", range(3))
def test_random_layers_agree_with_it_off(seed):
    def fn(x):
        rng, values = np.random.default_rng(seed), [x * 0.5]
        for _ in range(12):
            a, b = (values[i] for i in rng.integers(len(values), size=2))
            cut = int(rng.integers(1, 64))
            steps = ipu.sigmoid(a), ipu.tanh(a + b), ipu.relu(tf.concat([a[cut:], b[:cut]], 0))
            values.append(steps[rng.integers(3)])
        return tf.add_n([tf.reduce_sum(value, 0) for value in values])

    on, off, x = Optimized(fn, fuse=False), Optimized(fn, fuse=False, inplace=False), real_numbers((64, 64))
    assert bits(on(x)) == bits(off(x)) != bits(on(x + 0.01))
    assert on.report.inplace


@pytest.mark.parametrize(("fuse", "inplace"), list(itertools.product([False, True], repeat=2)))
def test_the_ordering_edge_saves_an_allocation(fuse, inplace):
    """The result is made while `t` exists, so it has `t`'s address only if it is written over it."""
    addresses = []

    def make(x):
        t = x * 2
        addresses.append(address(t))
        return t

    def fn(x):
        t = tf.ensure_shape(tf.py_function(make, [x], x.dtype), x.shape)
        late = tf.linalg.expm(x / 64)
        return named("relu", ipu.relu, t), named("reader", tf.linalg.solve, late, t)

    optimized, x = Optimized(fn, fuse=fuse, inplace=inplace), real_numbers((64, 64))
    for _ in range(5):
        results = optimized(x)
        assert (address(results[0]) == addresses[-1]) == inplace
    assert_same(results, fn(x), 1e-5)
    edges = [choice.after for choice in optimized.report.inplace if choice.node.startswith("relu")]
    assert edges == [("reader/MatrixSolve",)] * inplace


def test_a_variable_is_updated_in_its_own_memory_unless_that_is_lent():
    variable = tf.Variable(tf.zeros([100_000]))
    optimized = Optimized(lambda x: [variable.assign(variable * 2 + x), x][1])
    ones = tf.ones([100_000])
    optimized(ones)
    home = address(variable.read_value())
    optimized(ones)
    lent = variable.read_value()
    assert address(lent) == home
    optimized(ones)
    assert (lent[-1], variable[-1], optimized.fallbacks) == (3, 7, 0)
    assert "AssignVariableOp" in optimized.fused_ops


@pytest.mark.parametrize("taken", [False, True])
def test_no_edge_comes_from_a_branch_that_has_side_effects(taken):
    """Such a `cond` ends in a Merge that waits for both of its arms. What follows it is in neither."""

    def history(wrap):
        v, w = tf.Variable(tf.ones([8])), tf.Variable(tf.ones([8]))

        def fn(flag):
            old = w.read_value()
            y = tf.cond(flag, lambda: v.assign(old * 2 + 1) * 3, lambda: old * 4 - 1)
            w.assign_sub(stock_copy(y) * 2 + v)
            return old, y

        function = wrap(fn)
        return function, [function(tf.constant(taken)), v.read_value(), w.read_value()]

    optimized, actual = history(Optimized)
    assert_same(actual, history(lambda fn: fn)[1])
    assert "AssignSubVariableOp" in optimized.fused_ops
