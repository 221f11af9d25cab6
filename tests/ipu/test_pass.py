"""`IPUStrategy` on Graphcore's TensorFlow: what is fused, what is left alone, and what is overwritten."""

from __future__ import annotations

import gc
import inspect

import numpy as np
import pytest
import tensorflow as tf

import tf_ipu_ops as ours
from tests.ipu import workloads
from tests.ipu.conftest import stand_in_only
from tests.ipu.passes import X, fused, optimized, reasons
from tests.ipu.standin import plugin
from tf_ipu_ops import addons
from tf_ipu_ops.grappler.stock_formulas import STOCK_OPS


def test_it_is_graphcores_strategy(ipu):
    strategy = ours.IPUStrategy(require_ipu=True, enable_dataset_iterators=False, fuse=False)
    assert isinstance(strategy, ipu.ipu_strategy.IPUStrategyV1)
    with pytest.raises(ValueError, match="eager"):
        strategy.run(lambda: None)


@pytest.mark.parametrize(("dtype", "op"), [(np.float32, "Softsign"), (np.float32, "Relu"), (np.float16, "Relu")])
def test_a_chain_of_stock_and_own_ops_is_one_codelet(dtype, op):
    report = optimized(lambda x: getattr(ours, op.lower())(tf.exp(x) * x + 1) / 3, X.astype(dtype))
    assert fused(report) == [["Exp", "Mul", "AddV2", op, "RealDiv"]]


@pytest.mark.parametrize(
    ("dtype", "op", "name"), [(np.float16, ours.softsign, "Softsign"), (np.float32, ours.round, "Round")]
)
def test_stock_ops_keep_their_vector_code_beside_an_op_that_casts_or_compares(dtype, op, name):
    report = optimized(lambda x: op(tf.exp(x) * x + 1) / 3, X.astype(dtype))
    assert fused(report) == [["Exp", "Mul", "AddV2"], [name]]


def test_without_fusion_each_op_is_a_call_of_its_own():
    report = optimized(lambda x: ours.reciprocal(ours.softsign(tf.exp(x) * x + 1)), fuse=False, inplace=False)
    assert (fused(report), report.inplace) == ([["Softsign"], ["Reciprocal"]], [])


def test_gradients_are_fused_and_their_patterns_counted():
    def gradients(x, y):
        with tf.GradientTape() as tape:
            tape.watch([x, y])
            z = ours.reciprocal(ours.pow(x, y)) * x
        return tape.gradient(z, [x, y])

    report = optimized(gradients, X, X[::-1])
    assert report.patterns == {"ReciprocalGrad": 1, "PowArg0Grad": 1, "PowArg1Grad": 1}
    assert any("ReciprocalGrad" in members and len(members) > 1 for members in fused(report))


@pytest.mark.parametrize(
    ("fn", "kernels", "reason"),
    [
        (lambda x: tf.exp(x), [], ""),
        (lambda x: tf.nn.relu(tf.sigmoid(x)) * 2, [], "popnn"),
        (lambda x: ours.tanh(tf.exp(x)) * 2, [["Tanh"]], "popnn"),
        (lambda x: tf.nn.gelu(x), [], "GELU"),
        (lambda x: tf.where(x > 1, x * x, x) + 1, [], "not vectorized"),
        (lambda x: tf.exp(x) * x[0], [], "broadcast"),
        (lambda x: tf.exp(x[0]) * x[1], [], "small tensors"),
        (lambda x: x - 0.1 * x[::-1], [], "scaledAdd"),
        (lambda x: tf.cast(x * x, tf.float16), [], "cast"),
        (lambda x: tf.maximum(x * x, 1), [], "own vertex"),
        (lambda x: tf.cast(x, tf.int32) * 2 + 1, [], ""),
        (lambda x: tf.cast(ours.relu(tf.cast(x, tf.int64)), tf.int32), [], "no int64"),
        (lambda x: x[0, 0] + tf.exp(tf.ones(X.shape) * 2), [], ""),
    ],
)
def test_what_graphcores_compiler_does_better_is_left_alone(fn, kernels, reason):
    report = optimized(fn)
    assert fused(report) == kernels
    assert reason in reasons(report)


def test_every_stock_op_on_floats_is_fused_or_declined_with_a_reason():
    special = {"AddN", "Cast", "Select", "SelectV2", "InvGrad", "TruncateDiv"}  # Other arguments, or no kernel.
    names = [name for name, op in STOCK_OPS.items() if "float32" in op.dtypes and hasattr(tf.raw_ops, name)]
    names = [name for name in names if name not in special]

    def fn(x, y):
        results = []
        for name in names:
            raw = getattr(tf.raw_ops, name)
            arguments = [a.name for a in inspect.signature(raw).parameters.values() if a.default is a.empty]
            z = raw(**dict(zip(arguments, (x, y, y + 1))))
            results.append(tf.where(z, x, y) if z.dtype == tf.bool else z * x)
        return results

    report = optimized(tf.autograph.experimental.do_not_convert(fn), X - 1, X[::-1] - 1.25)
    seen = {op for members in fused(report) for op in members} | {refusal.node for refusal in report.declined}
    assert set(names) <= seen


def test_a_value_with_a_reader_outside_is_computed_once():
    def fn(x):
        e = tf.exp(x * x)
        return tf.sqrt(e + 1) * tf.reduce_sum(e)

    assert fused(optimized(fn)) == [["Mul", "Exp"], ["AddV2", "Sqrt", "Mul"]]


def test_a_tree_that_outgrows_a_codelet_starts_another():
    def fn(x):
        for _ in range(12):
            x = tf.sin(x) * x
        return x

    assert 1 < len(optimized(fn).kernels) < 5


def test_nodes_of_different_shards_stay_apart():
    def fn(x):
        shard = {"_XlaScope": tf.compat.v1.AttrValue(s=b"second")}
        y = tf.exp(x * x)
        with tf.compat.v1.get_default_graph()._attr_scope(shard):
            return tf.sqrt(y + 1)

    report = optimized(fn)
    scopes = [node.attr["_XlaScope"].s for node in report.graph_def.node if node.op == "IpuUserOp"]
    assert (fused(report), scopes) == ([["Mul", "Exp"], ["AddV2", "Sqrt"]], [b"", b"second"])


@pytest.mark.parametrize(
    ("fn", "variants", "reason"),
    [
        (lambda x, h: ours.relu(h), ["ReluInplace"], ""),
        (lambda x, h: ours.tanh(h), ["TanhInplace"], ""),
        (lambda x, h: ours.softsign(h), ["SoftsignInplace"], ""),
        (lambda x, h: ours.pow(h, x), ["PowLhsInplace"], ""),
        (lambda x, h: x * tf.sin(h), ["FusedInplace"], ""),
        (lambda x, h: (ours.tanh(h), tf.reduce_sum(h)), ["TanhInplace"], ""),
        (lambda x, h: ours.pow(x, h), [], "an argument"),
        (lambda x, h: ours.relu(tf.transpose(x)), [], "a view"),
        (lambda x, h: (ours.relu(h), h), [], "a result"),
        (lambda x, h: (ours.relu(h), tf.reshape(h, [-1])), [], "a result"),
        (lambda x, h: ours.tanh(h) + h, [], "afterwards"),
        (lambda x, h: (ours.relu(h), ours.tanh(h)), ["ReluInplace"], "overwrites"),
    ],
)
def test_in_place_only_where_it_saves_a_tensor(fn, variants, reason):
    report = optimized(lambda x: fn(x, tf.cumsum(x)))
    assert [choice.variant for choice in report.inplace] == variants
    assert reason in reasons(report)


@pytest.mark.parametrize("priorities", [{"TanhInplace": 20}, {"ReluInplace": 0}])
def test_priorities_choose_the_writer(priorities):
    def fn(x):
        h = tf.cumsum(x)
        return ours.relu(h), ours.tanh(h)

    assert [choice.variant for choice in optimized(fn, inplace_priorities=priorities).inplace] == ["TanhInplace"]


def test_loops_branches_and_inner_functions_are_rewritten():
    weights = tf.Variable(X)

    def fn(x):
        for _ in tf.range(2):
            x = tf.function(lambda y: ours.softsign(y * weights))(x)
        x = tf.function(lambda y: ours.reciprocal(y + weights), autograph=False)(x)
        gc.collect()  # TensorFlow takes apart the graph of a function that is gone.
        return tf.cond(x[0, 0] > 0, lambda: tf.exp(x) * x, lambda: x)

    assert fused(optimized(fn)) == [["Mul", "Softsign"], ["AddV2", "Reciprocal"], ["Exp", "Mul"]]


def test_a_loaded_model_gets_the_pass(tmp_path):
    module = tf.Module()
    module.w = tf.Variable(X)
    module.f = tf.function(lambda x: ours.softsign(x * module.w), input_signature=[tf.TensorSpec(X.shape)])
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    assert fused(optimized(lambda x: loaded.f(x))) == [["Mul", "Softsign"]]


def test_a_loop_of_the_first_kind_is_rewritten():
    def fn(x):
        tf.compat.v1.disable_control_flow_v2()
        try:
            return tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, ours.softsign(y * y + 1)), (0, x))[1]
        finally:
            tf.compat.v1.enable_control_flow_v2()

    assert fused(optimized(fn)) == [["Mul", "AddV2", "Softsign"]]


def test_gradients_through_a_loop_and_an_inner_function():
    inner = tf.function(lambda y: ours.softsign(y * y + 1))

    def fn(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, inner(y)), (0, x), maximum_iterations=3)[1]
        return tape.gradient(y, x)

    assert any("SoftsignGrad" in members for members in fused(optimized(fn)))


class Counter(tf.Module):
    total = None

    @tf.function(jit_compile=True)
    def add(self, x, scale=2.0):
        if self.total is None:
            self.total = tf.Variable(np.zeros_like(X))
        before = tf.exp(self.total * 0.1) * x
        if x[0, 0] > 0:
            self.total.assign_add(ours.softsign(x) * scale)
        return {"before": before, "after": tf.exp(self.total * 0.1) * x, "nothing": None}


def test_a_method_with_autograph_variables_and_keywords_is_traced_once():
    strategy, counter = ours.IPUStrategy(), Counter()
    results = [strategy.run(counter.add, [tf.constant(X)], {"scale": 3.0})]
    report = ours.reports()[-1]
    results.append(strategy.run(counter.add, [tf.constant(X)], {"scale": 3.0}))
    assert ours.reports()[-1] is report
    assert len(report.kernels) == 3
    for count, result in enumerate(results):
        np.testing.assert_allclose(result["before"], np.exp(0.3 * count * X / (1 + X)) * X, rtol=2e-5)
        np.testing.assert_allclose(result["after"], np.exp(0.3 * (count + 1) * X / (1 + X)) * X, rtol=2e-5)


@pytest.mark.parametrize("kind", ["signature", "concrete", "inside a function"])
def test_other_ways_to_run(kind):
    def fn(x):
        return ours.softsign(x * x)

    strategy, spec, before = ours.IPUStrategy(), tf.TensorSpec(X.shape), ours.reports()[-1:]
    if kind == "inside a function":
        y = tf.function(lambda x: strategy.run(fn, [x]), jit_compile=True)(X)
    else:
        function = tf.function(fn, input_signature=[spec], jit_compile=True)
        y = strategy.run(function if kind == "signature" else function.get_concrete_function(), [tf.constant(X)])
    np.testing.assert_allclose(y, X * X / (1 + X * X), rtol=2e-5)
    assert not any(report is ours.reports()[-1] for report in before)
    assert fused(ours.reports()[-1]) == [["Mul", "Softsign"]]


def test_a_tape_around_run_gets_the_ops_own_gradients():
    x = tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = ours.IPUStrategy().run(tf.function(lambda x: ours.softsign(x * x), jit_compile=True), [x])
    np.testing.assert_allclose(tape.gradient(y, x), 2 * X / (1 + X * X) ** 2, rtol=2e-5)


def test_differentiating_a_fused_call_says_what_to_do():
    strategy = ours.IPUStrategy()
    with pytest.raises(LookupError, match="Take the gradient inside"):
        tf.function(lambda x: tf.gradients(strategy.run(lambda x: tf.exp(x) * x, [x]), x))(X)


@pytest.mark.parametrize("seed", range(25))
def test_random_graphs_agree_with_eager(seed):
    unary = [tf.sin, tf.tanh, tf.abs, tf.nn.relu, tf.identity, ours.relu, ours.tanh, ours.softsign, ours.gelu]
    unary += [lambda x: x * 1, lambda x: x + 0, tf.reduce_mean, lambda x: tf.reduce_mean(x + X, 0)]
    binary = [tf.add, tf.multiply, tf.subtract, ours.multiply, lambda a, b: tf.where(X > 1, a, b), ours.prelu]

    def fn(*inputs):
        random, values = np.random.default_rng(seed), list(inputs)
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            for _ in range(14):
                arity = random.integers(1, 3)
                operands = [values[i] for i in random.integers(max(len(values) - 4, 0), len(values), arity)]
                values.append(random.choice([unary, binary][arity - 1])(*operands))
        return values[-1], values[-5], tape.gradient(values[-1], inputs, unconnected_gradients="zero")

    optimized(tf.autograph.experimental.do_not_convert(fn), X - 1, X[::-1] - 1.2, X[0, 0])


@pytest.mark.parametrize("with_pass", [True, False])
def test_keras_agrees_with_the_cpu_back_end(graphcore_strategy, cpu_back_end, with_pass):
    results = workloads.keras_run(ours.IPUStrategy() if with_pass else graphcore_strategy)
    assert results["losses"][-1] < 0.8 * results["losses"][0]
    for name, value in results.items():
        np.testing.assert_allclose(value, cpu_back_end[name], rtol=1e-4, atol=1e-5, err_msg=name)
    if with_pass:
        for report in ours.reports()[-3:]:  # fit, evaluate and predict.
            assert any({"Pow", "Softsign"} & set(members) for members in fused(report))
        assert any("ReciprocalGrad" in members and len(members) > 1 for members in fused(ours.reports()[-3]))


@stand_in_only
@pytest.mark.parametrize("with_pass", [True, False])
def test_keras_runs_the_poplar_library(graphcore_strategy, with_pass):
    plugin.take_log()
    workloads.keras_run(ours.IPUStrategy() if with_pass else graphcore_strategy)
    symbols = {call.symbol for call in plugin.take_log()}
    assert {"IpuOpsReluGrad", "IpuOpsTanhGrad", "IpuOpsMap"} <= symbols
    assert ("IpuOpsTanhInplace" in symbols) == with_pass


def test_the_add_ons_layers_take_the_ops_as_activations():
    graphcore = addons.load()
    data = tf.data.Dataset.from_tensor_slices((np.tile(X, (4, 1)), np.tile(X[:, :2], (4, 1))))
    with ours.IPUStrategy().scope():
        dense = graphcore.layers.Dense(8, activation=ours.softsign)
        serial = graphcore.layers.SerialDense(2, 2, "input_rows_kernel_columns", activation=ours.softplus)
        model = tf.keras.Sequential([tf.keras.Input((6,)), dense, serial])
        model.compile(graphcore.optimizers.AdamIpuOptimizer(0.02), "mse")
        losses = model.fit(data.batch(8, drop_remainder=True), epochs=10, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    assert {"SoftsignGrad", "SoftplusGrad"} <= {op for members in fused(ours.reports()[-1]) for op in members}


def test_explain_reports_without_running():
    total = tf.Variable(X)
    report = ours.explain(lambda x: total.assign_add(ours.softsign(x * x)), X, inplace=False)
    assert fused(report) == [["Mul", "Softsign"]]
    assert "Softsign" in str(report)
    np.testing.assert_array_equal(total, X)
