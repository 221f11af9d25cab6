"""The random programs notice a fault in any step of the pass or of the back end."""

from __future__ import annotations

import re

import pytest

from tests.grappler import differential
from tests.grappler.harness import needs_the_pass
from tf_ipu_ops.compiler import codegen, inlining
from tf_ipu_ops.compiler.codegen.function import Function
from tf_ipu_ops.compiler.inlining import cutting
from tf_ipu_ops.compiler.inlining.code import Code
from tf_ipu_ops.compiler.plan_format import Cell
from tf_ipu_ops.compiler.routines import Assembler
from tf_ipu_ops.compiler.schedule import blocks, loop_fusion
from tf_ipu_ops.compiler.target import host
from tf_ipu_ops.compiler.vecmath import arithmetic
from tf_ipu_ops.custom_ops import eager
from tf_ipu_ops.custom_ops.cpu import elementwise, runtime
from tf_ipu_ops.grappler import pipeline
from tf_ipu_ops.grappler.analysis import nesting
from tf_ipu_ops.grappler.analysis.proofs import Proofs
from tf_ipu_ops.grappler.passes import (
    emission,
    enclosing,
    fusion,
    identities,
    inplace,
    list_gradients,
    patterns,
    recurrence,
    tensor_lists,
    unrolling,
)
from tf_ipu_ops.grappler.passes.fusion import KernelNode
from tf_ipu_ops.grappler.passes.recurrence import hoisting, rows, saving, splitting, summing

pytestmark = needs_the_pass


def loses_a_sign(graph):
    for node in graph:
        if node.op == "Neg" and "ReciprocalGrad" in node.name:
            node.op = "Identity"


def bypasses_a_negation(graph):
    for node in graph:
        node.inputs = [x.node.inputs[0] if x.node.op == "Neg" else x for x in node.inputs]


def skips_an_iteration(graph):
    for node in graph:
        if node.op == "Sub" and node.inputs[0].node.source is node.source:
            node.inputs[0] = node.inputs[0].node.inputs[0]


def mixes_up_two_operands(graph):
    for node in graph:
        if isinstance(node, KernelNode) and len(node.inputs) > 1 and node.inputs[0].type[:2] == node.inputs[1].type[:2]:
            node.inputs[:2] = node.inputs[1::-1]


def overwrites_whatever_fits(graph):
    for node in graph:
        if isinstance(node, KernelNode):
            for buffer, _ in node.kernel.inputs:
                fit = [x for x, _ in node.kernel.outputs if (x.dtype, x.size) == (buffer.dtype, buffer.size)]
                if fit and fit[0] in node.memory.first:
                    node.overwrites[buffer], node.memory.targets[buffer] = fit[0], fit


def forgets_what_the_fallback_does(graph):
    for node in graph:
        if isinstance(node, KernelNode):
            node.attributes["original"].s = node.attributes["original"].s.replace(b"\x12\x03Sub", b"\x12\x03Mul")


def forgets_an_earlier_gradient(graph):
    for node in graph:
        if node.op == "TensorListSetItem" and node.inputs[2].node.name.startswith(f"{node.name}/AddN"):
            node.inputs[2] = node.inputs[2].node.inputs[1]


def mixes_up_what_enters_a_loop(graph):
    for node in graph:
        alike = [i for i, x in enumerate(node.inputs) if x.type.dtype == "float32" and x.type.shape]
        if node.op == "IpuLoop" and alike[1:] and node.inputs[alike[0]].type == node.inputs[alike[1]].type:
            node.inputs[alike[0]] = node.inputs[alike[1]]


def saves_in_the_wrong_order(graph):
    for node in graph:
        if node.op == "ConcatV2" and node.name.endswith("while/ConcatV2"):
            node.inputs[:2] = node.inputs[1::-1]


AFTER_A_PASS = {
    patterns.rewrite_patterns: (loses_a_sign, "transcendental gradient"),
    identities.bypass: (bypasses_a_negation, "unary"),
    unrolling.unroll_loops: (skips_an_iteration, "while_loop"),
    fusion.fuse: (mixes_up_two_operands, "binary"),
    inplace.select_in_place: (overwrites_whatever_fits, "stock_only cut binary"),
    emission.compile_kernels: (forgets_what_the_fallback_does, "binary"),
    list_gradients.add_to_elements: (forgets_an_earlier_gradient, "rereading"),
    recurrence.rewrite_loops: (saves_in_the_wrong_order, "cell"),
    enclosing.enclose_loops: (mixes_up_what_enters_a_loop, "nested_loops"),
}


def forget_generated_code():
    """Faulty code must not outlive its test, and sound code from before must not hide the fault."""
    codegen._generated.clear()
    elementwise._compile.cache_clear()
    eager._attributes.cache_clear()


@pytest.fixture
def planted(request):
    """A `monkeypatch` whose faults get code caches of their own, in memory and on disk."""
    assert runtime.available()  # Loads the shim from the usual cache.
    request.getfixturevalue("empty_cache")
    forget_generated_code()
    with pytest.MonkeyPatch.context() as patch:
        yield patch
    forget_generated_code()


def assert_noticed(planted, only, steps=8):
    """Some program fails, and passes once the fault is gone. It keeps to `only` some kinds of step, to save time."""
    with pytest.raises(AssertionError, match="def program"):
        for seed in range(200):
            differential.check(seed, steps, only=only)
    planted.undo()
    forget_generated_code()
    differential.check(seed, steps, only=only)


@pytest.mark.parametrize("step", pipeline.PASSES, ids=lambda step: step.__name__)
def test_a_fault_in_each_pass(step, planted):
    fault, only = AFTER_A_PASS[step]

    def faulty(graph, options, report):
        step(graph, options, report)
        fault(graph)

    planted.setattr(pipeline, "PASSES", [faulty if each is step else each for each in pipeline.PASSES])
    assert_noticed(planted, only, 1 if only == "cell" else 8)


def test_a_schedule_that_merges_loops_across_a_transpose(planted):
    def same_count(writer, write, reader, read):
        return writer.loops == reader.loops and all(hasattr(stage, "stores") for stage in (writer, reader))

    planted.setattr(loop_fusion, "_passes_in_registers", same_count)
    assert_noticed(planted, "binary transpose cut")


def test_a_routine_that_passes_on_its_state_one_tensor_at_a_time(planted):
    move = Assembler.move

    def in_turn(assembler, inputs, outputs):
        for pair in reversed(list(zip(inputs, outputs))):
            move(assembler, pair[:1], pair[1:])

    planted.setattr(Assembler, "move", in_turn)
    assert_noticed(planted, "nested_loops")


def test_a_routine_that_takes_the_wrong_arm(planted):
    choice = nesting.Choice

    def swapped(test, arms, merges):
        return choice(test, arms[::-1], {merge: inputs[::-1] for merge, inputs in merges.items()})

    planted.setattr(nesting, "Choice", swapped)
    assert_noticed(planted, "nested_loops")


def test_registers_that_are_shared_although_both_are_needed(planted):
    liveness = Assembler.liveness

    def share_all(assembler, updating, share=Assembler.share_registers):
        planted.setattr(Assembler, "liveness", lambda self: ([], [0] * self.here))
        share(assembler, updating)
        planted.setattr(Assembler, "liveness", liveness)

    planted.setattr(Assembler, "share_registers", share_all)
    assert_noticed(planted, "nested_loops")


def test_a_layout_of_which_the_shim_is_not_told(planted):
    planted.setattr(inlining, "Cell", lambda *fields: Cell(*fields[:-1], []))
    assert_noticed(planted, "shuffling_loop")


def test_a_cache_that_is_updated_at_its_first_row(planted):
    start = Code._start
    planted.setattr(Code, "_start", lambda code, whole, indices: start(code, whole, []))
    assert_noticed(planted, "caching_loop")


def test_chunks_of_rows_that_meet(planted):
    planted.setattr(cutting, "_is_local", lambda stage, access: min(access.strides[0], access.offset + 1) >= 0)
    assert_noticed(planted, "loop_over_rows")


def test_a_packed_list_that_does_not_grow(planted):
    write = Code.write
    planted.setattr(Code, "write", lambda code: re.sub(r"zext i1 (\S+) to i64", "add i64 0, 0", write(code)))
    assert_noticed(planted, "listing_loop")


def test_a_partial_sum_that_starts_from_one(planted):
    planted.setattr(blocks, "identity", lambda primitive, dtype: 1)
    assert_noticed(planted, "reduce")


def test_a_mask_that_is_one_lane_short(planted):
    first_lanes = Function.first_lanes

    def short(function, count, lanes):
        return first_lanes(function, count - 1 if isinstance(count, int) else count, lanes)

    planted.setattr(Function, "first_lanes", short)
    assert_noticed(planted, "binary transpose cut")


@pytest.mark.skipif(not host().is_x86, reason="Only there is the result specified.")
def test_a_cast_that_wraps(planted):
    planted.setattr(arithmetic, "truncate_as_on_x86", arithmetic.convert)
    assert_noticed(planted, "cast_out_of_range")


def test_list_elements_that_are_taken_to_have_one_shape(planted):
    def like_another(lists, node):
        like = next(filter(None, lists.items[node.inputs[0]]), None)
        return like and lists._zeros_like(node, like)

    planted.setattr(tensor_lists._Lists, "_unset", like_another)
    assert_noticed(planted, "reshape ragged_list")


def counts_down_from_one_too_far(saved, counter, counted_down=saving.Saving._counted_down):
    return counted_down(saved, counter).node.following


def keeps_only_the_last_term(loop, term):
    return loop.carry(loop.zeros(loop.proofs.types[term]), lambda x: term).result.output()


def takes_one_part_for_the_sum(batch, pieces, role, axis, joined=splitting._Batch.joined):
    return joined(batch, pieces, rows.SHARED if role is rows.TERM else role, axis)


IN_RECURRENT_LOOPS = {
    "hoisting": (hoisting, "_changes_nothing", lambda loop, node: node.op in ("Reshape", "Neg")),
    "saving": (saving.Saving, "_counted_down", counts_down_from_one_too_far),
    "summing": (summing, "_summed", keeps_only_the_last_term),
    "proofs": (Proofs, "takes_whole", lambda *_: True),
    "splitting": (splitting._Batch, "joined", takes_one_part_for_the_sum),
}


@pytest.mark.parametrize("name", IN_RECURRENT_LOOPS)
def test_a_fault_in_each_rewrite_of_a_recurrent_loop(name, planted, monkeypatch):
    monkeypatch.setattr(splitting, "count_parts", lambda *_: 2)
    planted.setattr(*IN_RECURRENT_LOOPS[name])
    assert_noticed(planted, "cell", 1)
