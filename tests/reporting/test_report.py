from __future__ import annotations

import json
import pickle
import re
from xml.etree import ElementTree

import keras
import pytest
import tensorflow as tf

import tf_ipu_ops as ipu
from tests.small_model import small_model
from tf_ipu_ops.grappler.record import InplaceChoice, KernelReport, Refusal
from tf_ipu_ops.reporting import summary
from tf_ipu_ops.reporting.explain import explain
from tf_ipu_ops.reporting.report import Report

SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture(scope="module")
def model_report():
    return explain(small_model())


@pytest.fixture
def made_up():
    def kernel(i):
        members = ((f"net/dense{i}/MatMul", "MatMul"), (f"net/dense{i}/a", "Mul"), (f"net/dense{i}/b", "Mul"))
        return KernelReport(f"net/fused{i}", (*members, ("wait", "NoOp")), ("first", "second"), 1, 1000 * i)

    return Report(
        "__inference_train_step_123",
        patterns={"ReciprocalGrad": 2},
        kernels=[kernel(i) for i in range(10)],
        inplace=[InplaceChoice("net/fused3", "FusedInplace", "x", ("reader",), 5000)],
        declined=[Refusal(f"net/fused{i}", f"net/dense0/a:{i} is fetched", "FusedInplace") for i in range(3)],
        stock_share=0.25,
    )


def cells(text: str) -> list[list[str]]:
    return [re.split(r"  +", line) for line in text.splitlines()]


def picture(report, **options) -> dict[str, tuple[list[str], set[tuple[str, str]]]]:
    """For each side, the boxes' headings and the edges between them, as Graphviz rendered them."""
    groups = list(ElementTree.fromstring(report.draw(**options).pipe("svg")).iter(f"{SVG}g"))
    boxes = {g[0].text: next(g.iter(f"{SVG}text")).text for g in groups if g.get("class") == "node"}
    edges = [g[0].text.split("->") for g in groups if g.get("class") == "edge"]
    return {
        side: (
            [heading for name, heading in boxes.items() if name.startswith(side)],
            {(boxes[tail], boxes[head]) for tail, head in edges if tail.startswith(side)},
        )
        for side in ("Before", "After")
    }


def test_table(made_up):
    text = str(made_up)
    assert text.startswith("train_step: 30 ops in 10 kernels, 1 in place, 3 declined.")
    assert "Patterns: 2 ReciprocalGrad" in text
    assert ["9", "dense9", "MatMul, 2 Mul", "9 kB"] in cells(text)
    assert ["FusedInplace", "1", "kernel 3", "5 kB"] in cells(text)
    assert ["FusedInplace", "3", "kernel 0, kernel 1 and 1 more", "dense0 is fetched"] in cells(text)
    assert re.search(r"50 kB.*\n.*25% of the work.*4\.0x", text)


def test_table_is_short_unless_asked(made_up):
    assert "dense1" not in str(made_up)
    assert "... and 2 more" in repr(made_up)
    assert "dense1" in made_up.table(rows=None)


@pytest.mark.parametrize(("count", "text"), [(0, "0 B"), (999, "999 B"), (999_600, "1 MB"), (2.5e9, "2.5 GB")])
def test_byte_size(count, text):
    assert summary.byte_size(count) == text


def test_json(made_up):
    data = json.loads(made_up.to_json())
    assert data == made_up.to_dict()
    assert (data["function"], data["bytes_saved"], data["patterns"]) == ("train_step", 50_000, {"ReciprocalGrad": 2})
    assert data["kernels"][2]["members"][0] == {"node": "net/dense2/MatMul", "layer": "dense2", "op": "MatMul"}
    assert data["kernels"][2]["sources"] == ["first", "second"]
    assert data["inplace"][0]["after"] == ["reader"]
    assert data["declined"][0]["reason"] == "net/dense0/a:0 is fetched"


def test_a_real_report_converts_to_json(model_report):
    assert json.loads(model_report.to_json())["bytes_saved"] == model_report.bytes_saved > 0


def test_a_kernel_shows_its_schedule_and_its_packed_weights():
    weight = tf.Variable(tf.ones((128, 256)))
    report = explain(lambda x: tf.tanh(tf.matmul(x, weight, name="dense")), tf.ones((8, 128)))
    (kernel,) = report.kernels
    assert report.packed_bytes == kernel.packed_bytes == 128 * 256 * 4
    assert "Packed copies of weights take up to 131 kB." in str(report)
    stages, _, schedule = kernel.schedule.partition("Schedule:")
    assert "for i < 8, j < 256, k < 128:  # dense" in stages
    assert "prepare packed0: float32[32768]" in schedule and "out0[256*i + j] = tanh(total)" in schedule
    assert report.to_dict()["kernels"][0]["schedule"] == kernel.schedule
    assert pickle.loads(pickle.dumps(report)).kernels == [kernel]


def test_small_graph_is_drawn_op_by_op(model_report):
    sides = picture(model_report)
    assert sides["Before"][1] >= {("input", "MatMul"), ("Erfinv", "MatMul"), ("Softmax", "output")}
    path = ["input", "kernel 0", "Erfinv", "kernel 1", "output"]
    assert sides["After"][1] == set(zip(path, path[1:]))


def test_package_op_is_one_box():
    report = explain(lambda x: ipu.softsign(x) * x, tf.ones(1000))
    assert sorted(picture(report)["Before"][0]) == ["Mul", "Softsign", "input", "output"]


def test_custom_gradient_adds_no_edge():
    edges = picture(explain(lambda x: tf.math.erfinv(tf.nn.silu(x)), tf.ones(1000)))["Before"][1]
    assert [tail for tail, head in edges if head == "Erfinv"] == ["Mul"]


def test_loop_is_drawn():
    def iterate(x):
        return tf.while_loop(lambda x: True, lambda x: [tf.tanh(x * x) + x], [x], maximum_iterations=3)

    assert picture(explain(iterate, tf.ones(1000)))["Before"][1] >= {("input", "Mul"), ("AddV2", "output")}


def test_large_graph_is_drawn_by_layers_then_by_blocks():
    layers = [keras.layers.Dense(8, "tanh", name=f"block{i // 5}_dense{i % 5}") for i in range(85)]
    report = explain(keras.Sequential([keras.Input((8,)), *layers]))
    assert "block3_dense0 to block3_dense4 (5 layers)" in picture(report)["Before"][0]
    assert picture(report, only="block[1-3]_*")["Before"][0] == [layer.name for layer in layers[5:20]]
    with pytest.raises(ValueError, match=r"No layer matches 'conv'.*block0_dense0"):
        report.draw(only="conv")


@pytest.mark.parametrize(("name", "start"), [("a.png", b"\x89PNG"), ("a.svg", b"<?xml"), ("a.dot", b"digraph")])
def test_draws_to_a_file(model_report, tmp_path, name, start):
    model_report.draw(tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_unknown_picture_format(model_report, tmp_path):
    with pytest.raises(ValueError, match=r"\.svg, \.png.*a\.doc"):
        model_report.draw(tmp_path / "a.doc")


def test_notebook_displays_the_picture(model_report):
    assert "kernel 0" in model_report.draw()._repr_mimebundle_()["image/svg+xml"]


def test_names_with_markup_are_drawn_as_they_are():
    assert "&lt;lambda&gt;" in Report("<lambda>").draw().pipe("svg").decode()
