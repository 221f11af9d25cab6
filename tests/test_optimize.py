"""`optimize` stands wherever `tf.function` does."""

from __future__ import annotations

import pytest
import tensorflow as tf

import tf_ipu_ops as ipu
from tests.grappler.harness import needs_the_pass
from tf_ipu_ops import compat

X = tf.constant([1.0, 2.0, 3.0])
SIGNATURE = [tf.TensorSpec([None])]
DECORATORS = {
    "direct": ipu.optimize(input_signature=SIGNATURE),
    "stacked": lambda fn: ipu.optimize(tf.function(fn, input_signature=SIGNATURE)),
}


@pytest.mark.parametrize("decorator", DECORATORS)
def test_a_method_keeps_its_signature_and_has_variables_for_each_instance(decorator, tmp_path):
    decorate = DECORATORS[decorator]

    class Scale(tf.Module):
        weight = None

        @decorate
        def apply(self, features):
            if self.weight is None:
                self.weight = tf.Variable(2.0)
            return features * self.weight if tf.size(features) > 0 else features

    first, second = Scale(), Scale()
    assert first.apply(X).numpy().tolist() == [2, 4, 6]
    first.weight.assign(3.0)
    assert second.apply(features=X[:2]).numpy().tolist() == [2, 4]
    tf.saved_model.save(first, str(tmp_path), signatures=first.apply)
    loaded = tf.saved_model.load(str(tmp_path))
    assert loaded.signatures["serving_default"](features=X)["output_0"].numpy().tolist() == [3, 6, 9]
    assert ipu.optimize(first.apply)(features=X).numpy().tolist() == [3, 6, 9]
    assert ipu.optimize(loaded.apply)(X).numpy().tolist() == [3, 6, 9]
    if compat.TF_VERSION > (2, 6):  # There a loaded function has no Python signature.
        assert ipu.optimize(loaded.apply)(features=X).numpy().tolist() == [3, 6, 9]


def test_a_bound_method_is_traced_once_however_it_is_called():
    class Double:
        def apply(self, x):
            return x * 2

    function = ipu.optimize(Double().apply)
    assert function(X).numpy().tolist() == function(x=X).numpy().tolist() == [2, 4, 6]
    assert function.experimental_get_tracing_count() == 1


def test_relaxed_shapes_stay_relaxed():
    function = ipu.optimize(tf.function(lambda x: x * 2, experimental_relax_shapes=True))
    for size in range(1, 7):
        function(tf.ones(size))
    assert function.experimental_get_tracing_count() <= 3


@needs_the_pass
@pytest.mark.parametrize("fuse", [False, True])
def test_optimizing_again_replaces_the_options(fuse):
    ipu.optimize(ipu.optimize(lambda x: x * tf.tanh(x) + 1, fuse=not fuse), fuse=fuse)(X)
    assert len(ipu.reports()[-1].kernels) == fuse
