"""Marks, and derivatives by every means that TensorFlow has."""

from __future__ import annotations

import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf

import tf_ipu_ops as ipu
from tf_ipu_ops import compat, ops
from tf_ipu_ops.custom_ops import binding
from tf_ipu_ops.custom_ops.cpu import runtime
from tf_ipu_ops.ir import serialize

MODES = {"eager": lambda f: f, "traced": tf.function, "xla": lambda f: tf.function(f, jit_compile=True)}
EVERY_MODE = pytest.mark.parametrize("mode", MODES.values(), ids=list(MODES))

X = np.array([0.0, 0.5, 2.0])
# Stock gradients are NaN at 0, so these values show that the table's gradients were used.
POLYNOMIAL_DERIVATIVES = [1 + X + X**2, 1 + 2 * X, 2 + 0 * X, 0 * X]


def polynomial(x):
    return ipu.pow(x, 0.0) + ipu.pow(x, 1.0) + ipu.pow(x, 2.0)


def by_tape(f):
    def derivative(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = f(x)
        return tape.gradient(y, x)

    return derivative


def by_accumulator(f):
    def derivative(x):
        with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
            y = f(x)
        return accumulator.jvp(y)

    return derivative


def by_graph(f):
    return lambda x: tf.gradients(f(x), x)[0]


def marks(graph):
    return [node for node in graph.get_operations() if binding.NAME_ATTRIBUTE in node.node_def.attr]


def mark_names(function, *args):
    graph = tf.function(function).get_concrete_function(*args).graph
    return [node.get_attr(binding.NAME_ATTRIBUTE).decode() for node in marks(graph)]


def test_a_mark_lists_the_result_and_the_unbroadcast_operands():
    graph = tf.function(ipu.pow).get_concrete_function(tf.TensorSpec([None, 3]), tf.TensorSpec([3])).graph
    (mark,) = marks(graph)
    assert (mark.type, mark.get_attr(binding.NAME_ATTRIBUTE)) == ("IdentityN", b"Pow")
    assert [x.shape.as_list() for x in mark.inputs] == [[None, 3], [None, 3], [3]]
    assert mark.get_attr(binding.FORMULA_ATTRIBUTE).decode() == serialize.dumps(ops.TABLE["Pow"].formula("float32"))


@pytest.mark.parametrize(
    ("mode", "means"),
    [
        ("eager", [by_tape] * 3),
        ("traced", [by_tape] * 3),
        ("xla", [by_tape] * 3),
        ("traced", [by_graph] * 3),
        ("eager", [by_accumulator] * 2),
        ("traced", [by_accumulator] * 2),
        ("eager", [by_tape, by_accumulator]),
        ("traced", [by_accumulator, by_tape]),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(by.__name__ for by in value),
)
def test_derivatives_of_every_order(mode, means):
    f = polynomial
    for by, expected in zip(means, POLYNOMIAL_DERIVATIVES[1:]):
        f = by(f)
        np.testing.assert_allclose(MODES[mode](f)(tf.constant(X)), expected, atol=1e-14)


@pytest.mark.parametrize("by", [by_tape, by_accumulator])
def test_second_derivative_from_outside_a_function(by):
    np.testing.assert_allclose(by(by_tape(tf.function(polynomial)))(tf.constant(X)), POLYNOMIAL_DERIVATIVES[2])


def test_a_zero_gradient_is_zeros_not_none():
    np.testing.assert_array_equal(by_tape(by_tape(ipu.relu))(tf.constant([-1.0, 1.0])), [0, 0])


@pytest.mark.parametrize("mode", [MODES["eager"], tf.function], ids=["eager", "traced"])
def test_sparse_upstream_gradient_and_captured_variable(mode):
    weights = tf.Variable([1.0, 2.0, 4.0])

    def gradient():
        with tf.GradientTape() as tape:
            y = tf.gather(ipu.reciprocal(weights), [1, 1, 2])
        return tape.gradient(y, weights)

    np.testing.assert_allclose(mode(gradient)(), [0, -0.5, -1 / 16])


@pytest.mark.parametrize("known", ["eager", "static", "rank", "nothing"])
@pytest.mark.parametrize("shapes", [((2, 3), ()), ((), (2, 3)), ((2, 1), (4, 1, 3)), ((3,), (1, 3)), ((0, 3), (1, 3))])
def test_broadcasts_are_undone_to_second_order(shapes, known):
    def derivatives(power, x, y):
        with tf.GradientTape() as outer:
            outer.watch([x, y])
            with tf.GradientTape() as inner:
                inner.watch([x, y])
                z = power(x, y)
            first = inner.gradient(z, [x, y])
            total = tf.reduce_sum(first[0] ** 2) + tf.reduce_sum(first[1] ** 2)
        return [z, *first, *outer.gradient(total, [x, y])]

    def ours(x, y):
        return derivatives(ipu.pow, x, y)

    if known != "eager":
        declared = [{"static": shape, "rank": [None] * len(shape), "nothing": None}[known] for shape in shapes]
        ours = tf.function(ours, input_signature=[tf.TensorSpec(shape, "float64") for shape in declared])
    x, y = (tf.constant(np.random.default_rng(0).uniform(0.5, 2, shape), "float64") for shape in shapes)
    for got, expected in zip(ours(x, y), derivatives(tf.pow, x, y)):
        assert got.shape == expected.shape
        np.testing.assert_allclose(got, expected, rtol=1e-12)


def test_no_reduction_is_traced_where_shapes_rule_out_a_broadcast():
    third = by_graph(by_graph(by_graph(lambda x: ipu.pow(ipu.tanh(x), 2.5))))
    graph = tf.function(third).get_concrete_function(tf.TensorSpec([None, None])).graph
    assert not {"Sum", "BroadcastGradientArgs"} & {node.type for node in graph.get_operations()}


@pytest.mark.parametrize("by", [by_tape, by_graph])
def test_a_constant_operand_gets_no_gradient(by):
    names = mark_names(by(by(lambda x: ipu.pow(x, 2.5))), tf.TensorSpec([3]))
    assert names[:2] == ["Pow", "PowArg0Grad"]
    assert not [name for name in names if name == "PowArg1Grad" or name.endswith("Arg2Grad")]


def test_an_unwatched_operand_gets_no_gradient():
    exponent = tf.constant(2.5)
    assert mark_names(by_tape(lambda x: ipu.pow(x, exponent)), tf.TensorSpec([3])) == ["Pow", "PowArg0Grad"]


@pytest.mark.parametrize(
    ("function", "kept"),
    [(ipu.relu, "output"), (ipu.tanh, "output"), (ipu.softsign, "input"), (ipu.reciprocal, "input")],
)
def test_a_tape_keeps_only_what_the_gradient_reads(function, kept):
    source = tf.constant([1.0, 2.0])
    with tf.GradientTape() as tape:
        tape.watch(source)
        x = tf.identity(source)
        y = function(x)
        end = tf.identity(y)
    references = {"input": weakref.ref(x), "output": weakref.ref(y)}
    del x, y
    assert [name for name, reference in references.items() if reference() is not None] == [kept]
    assert tape.gradient(end, source) is not None


@pytest.mark.parametrize("function", [ipu.relu, ipu.tanh])
def test_a_traced_gradient_reads_only_the_output(function):
    forward, backward = marks(tf.function(by_graph(function)).get_concrete_function(tf.TensorSpec([3])).graph)
    assert [x.op.inputs[0].name for x in backward.inputs[2:]] == [forward.outputs[0].name]


def test_a_registered_gradient_does_not_keep_its_graph_alive():
    graph = weakref.ref(tf.function(by_graph(ipu.tanh)).get_concrete_function(tf.TensorSpec([3])).graph)
    gc.collect()
    assert graph() is None


@EVERY_MODE
def test_jacobian_needs_no_loop(mode, no_loop_fallback):
    def hessian(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            slope = by_tape(polynomial)(x)
        return tape.jacobian(slope, x)

    np.testing.assert_allclose(mode(hessian)(tf.constant(X)), 2 * np.eye(3))


def test_vectorized_map_keeps_marks_and_gradients():
    def mapped(rows):
        exponents = tf.constant([[0.0], [2.0]], "float64")
        return tf.vectorized_map(lambda x: ipu.pow(x, exponents), rows, fallback_to_while_loop=False)

    rows = tf.constant([X, X + 1])
    np.testing.assert_allclose(mapped(rows), [[x**0, x**2] for x in rows.numpy()])
    np.testing.assert_allclose(by_tape(mapped)(rows), 2 * rows)
    np.testing.assert_allclose(tf.function(by_tape(mapped))(rows), 2 * rows)


def test_every_op_and_gradient_vectorizes():
    def everything(x):
        return [binding.apply(op, [x] * op.arity) for op in ops.TABLE.values()]

    def mapped(rows):
        return tf.vectorized_map(tf.autograph.experimental.do_not_convert(everything), rows, False)

    results = tf.function(mapped).get_concrete_function(tf.TensorSpec([2, 3])).outputs
    assert [y.shape for y in results] == [(2, 3)] * len(ops.TABLE)


@EVERY_MODE
def test_gradients_through_loops_and_branches(mode):
    def looped(x):
        def body(i, total):
            return i + 1, total + tf.cond(i > 0, lambda: polynomial(x), lambda: ipu.pow(x, 0.0))

        return tf.while_loop(lambda i, _: i < 3, body, (tf.constant(0), tf.zeros_like(x)), maximum_iterations=3)[1]

    np.testing.assert_allclose(mode(by_tape(looped))(tf.constant(X)), 2 * POLYNOMIAL_DERIVATIVES[1])


def test_a_session_graph():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder("float64")
        np.testing.assert_allclose(session.run(by_graph(polynomial)(x), {x: X}), POLYNOMIAL_DERIVATIVES[1])


@pytest.fixture
def no_loop_fallback(monkeypatch):
    monkeypatch.setattr(compat.pfor, "_fallback_converter", lambda inputs, **_: pytest.fail(inputs.op_type))


needs_back_end = pytest.mark.skipif(not runtime.available(), reason="Needs the CPU back end.")


@pytest.fixture
def executed(monkeypatch):
    """The attributes of each custom op that is run eagerly."""
    calls, execute = [], compat.execute_unrecorded
    monkeypatch.setattr(compat, "execute_unrecorded", lambda *args: calls.append(args[2]) or execute(*args))
    return calls


@needs_back_end
def test_eager_calls_and_gradients_run_one_kernel_for_every_length(executed):
    for length in (0, 1, 7, 1000):
        np.testing.assert_allclose(by_tape(ipu.softsign)(tf.ones(length)), np.full(length, 0.25))
    assert (len(executed), len(set(executed))) == (8, 2)


@needs_back_end
def test_the_raw_op_has_a_registered_gradient(executed):
    ipu.softsign(1.0)

    def raw(x):
        return runtime.library().ipu_elementwise([x], kernel=executed[0][-1])

    assert by_tape(raw)(tf.constant(1.0)) == tf.function(by_graph(raw))(tf.constant(1.0)) == 0.25


def test_on_another_device_the_stock_form_runs(executed):
    with tf.device("/GPU:0"):  # Where there is none, soft placement runs the stock ops on the CPU.
        np.testing.assert_allclose(by_tape(polynomial)(tf.constant(X)), POLYNOMIAL_DERIVATIVES[1])
    assert not executed


def test_check_numerics_sees_eager_calls():
    tf.debugging.enable_check_numerics()
    try:
        with pytest.raises(tf.errors.InvalidArgumentError, match="NaN"):
            ipu.log(tf.constant(-1.0))
    finally:
        tf.debugging.disable_check_numerics()


def test_an_eager_call_leaves_its_operand_alone():
    x = tf.constant(-np.ones(100_000, "float32"))
    ipu.relu(x)
    assert np.all(x.numpy() == -1)


@pytest.mark.parametrize("by", [by_tape, by_accumulator])
@pytest.mark.parametrize("mode", [MODES["eager"], tf.function], ids=["eager", "traced"])
def test_gradients_that_are_the_identity_or_zero(mode, by):
    slope = by(lambda x: ipu.add(ipu.add(x, x), ipu.floor(x)) + ipu.linear(x) + ipu.add(x, [0.0, 1.0, 2.0]))
    np.testing.assert_array_equal(mode(slope)(tf.constant(X)), [4, 4, 4])
