"""The comparison of random programs forgives only what it has a reason to, and counts that."""

from __future__ import annotations

import collections

import pytest
import tensorflow as tf

from tests.grappler import differential
from tests.grappler.harness import Optimized, assert_same, needs_the_pass
from tests.grappler.random_graphs.program import Kind, Program, Value

pytestmark = needs_the_pass


def program(text, kind=Kind.WHOLE, declared=(8,)):
    """`y = text` of `x`, where `eager` says whether it runs eagerly, and `passed` whether it is under the pass."""
    x, y = Value("x", "float32", (8,), Kind.WHOLE), Value("y", "float32", (8,), kind)
    lines = ["eager = tf.executing_eagerly()", "passed = not eager and hasattr(ipu, 'optimize')", f"y = {text}"]
    noisy = {"y": text.replace("(x", "(noise.relative(x)")}
    return Program([x], [tf.TensorSpec(declared)], lines=lines, fetched=[y], noisy=noisy)


def test_zeros_do_not_pass_for_small_values():
    with pytest.raises(AssertionError):
        assert_same(tf.zeros([3]), tf.fill([3], 1e-9), 1e-3)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        differential.compare(program("(x * 1e-9) * (0 if passed else 1)", Kind.CLOSE))


def test_rounding_is_forgiven_where_terms_cancel():
    assert differential.compare(program("(x) - (x) + passed * 1e-7", Kind.CLOSE))["values that cancel"] == 1
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        differential.compare(program("(x) - (x) + passed * 1e-3", Kind.CLOSE))


def test_a_value_is_forgiven_only_if_graph_mode_gives_it_too():
    assert differential.compare(program("x + (not eager)"))["values as in graph mode"] == 1
    for text in ("x + (not eager) + passed", "x + 1 if passed else x if eager else tf.reshape(x, [3])"):
        with pytest.raises(AssertionError, match="not equal"):
            differential.compare(program(text))


def test_an_error_is_forgiven_only_if_graph_mode_raises_it_too():
    failing = "tf.gather(x, opaque([9]))"
    assert differential.compare(program(f"x if eager else {failing}"))["calls that fail as in graph mode"] == 1
    for in_graph_mode in ("x + 1", "tf.reshape(x, opaque([3]))"):
        with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
            differential.compare(program(f"x if eager else {failing} if passed else {in_graph_mode}"))


def test_a_fallback_is_a_failure(monkeypatch):
    monkeypatch.setattr(Optimized, "fallbacks", property(lambda self: 1, lambda self, count: None), raising=False)
    with pytest.raises(AssertionError, match="fell back"):
        differential.compare(program("x * 2 + x", declared=(None,)))


def test_a_fallback_is_forgiven_where_an_unknown_size_is_stretched_to_another():
    tally = differential.compare(program("x * tf.boolean_mask(x, tf.range(tf.size(x)) < 1) + x", declared=(None,)))
    assert tally["fallbacks for a 1 stretched to an unknown size"] > 0


@pytest.mark.xfail(strict=True, reason="An unknown size that meets a known one is taken to equal it.")
def test_an_unknown_size_that_is_stretched_to_a_known_one_runs_on_its_kernel():
    optimized = Optimized(lambda x: x * tf.range(8.0) + 1, [tf.TensorSpec([None])])
    optimized(tf.ones([1]))
    assert optimized.fallbacks == 0


def test_skipped_comparisons_are_counted():
    tally = differential.compare(program("x * 1000"))
    assert (tally["calls"], tally["calls compared"], tally["calls out of range"]) == (1, 0, 1)
    sound = differential.compare(program("x * 2 + 1"))
    differential.assert_thorough(sound)
    for poor in (tally + sound, collections.Counter()):
        with pytest.raises(AssertionError):
            differential.assert_thorough(poor)
