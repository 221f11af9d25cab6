"""Writes random TensorFlow programs as Python source, so that a failing one can be read and pasted."""

from __future__ import annotations

import random

import tensorflow as tf

from tests.grappler.random_graphs import control_flow, elementwise, layout, loops, open_sizes, small_loops, state, sums
from tests.grappler.random_graphs.program import NUMBERS
from tests.grappler.random_graphs.writer import Writer

STEPS = [
    *(elementwise.unary, elementwise.kinked, elementwise.rounding, elementwise.condition, elementwise.dropout),
    *(elementwise.cast, elementwise.cast_out_of_range, elementwise.shrink),
    *(*[elementwise.transcendental] * 2, *[elementwise.binary] * 3),
    *(layout.reshape, layout.reshape, layout.transpose, layout.cut, layout.join, layout.grow, layout.stock_only),
    *(*[sums.reduce] * 3, sums.row_op, sums.matmul, sums.matmul, sums.einsum, sums.convolution, sums.lookup),
    *(state.gradient, state.gradient, state.assign, state.assign, state.read),
    *(control_flow.control_edge, control_flow.cond, control_flow.while_loop, control_flow.nest, control_flow.nest),
    *(control_flow.recurrence, control_flow.ragged_list, control_flow.growing_list),
    *(control_flow.nested_loops, control_flow.rereading),
    *open_sizes.STEPS,
]


def generate(seed, steps, rounds_as_written, only="", large=False):
    """With fewer `steps`, the same seed gives the start of the same program.

    It keeps to the kinds of step that `only` names, if any, and to casts, which always apply. A `large` one starts
    from enough rows for many threads.
    """
    by_name = {step.__name__: step for step in (*STEPS, *loops.STEPS, *small_loops.STEPS)}
    repertoire = [by_name[name] for name in (*only.split(), "cast")] if only else STEPS
    writer = Writer(random.Random(seed), repertoire, rounds_as_written, large)
    with tf.GradientTape(persistent=True) as writer.namespace["tape"]:
        writer.argument(writer.first_shape, writer.rng.choice(("float32",) * 8 + ("float64",) * 2 + NUMBERS))
        writer.write(steps)
    writer.program.fetched = [x for x in writer.values if x not in writer.used or writer.chance(0.15)]
    return writer.program
