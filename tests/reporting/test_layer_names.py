from __future__ import annotations

import pytest

from tf_ipu_ops.reporting.layer_names import layers_of

LOOP = "net/lstm/while"
EXPECTED = {
    "x": "",
    "Add": "",
    "Add/y": "",
    "net/dense/MatMul": "dense",
    "net/dense/Gelu/mul": "dense",
    "net/output/MatMul": "output",
    "net/norm/moments/mean": "norm",
    "StatefulPartitionedCall/net/Conv1/convolution": "Conv1",
    "gradient_tape/net/dense/MatMul/MatMul_1": "dense gradient",
    "gradients_1/net/dense/MatMul_grad/MatMul": "dense gradient",
    f"{LOOP}/body/_1/{LOOP}/lstm_cell/Tanh": "lstm",
    f"Func/{LOOP}/body/_1/output/_57": "lstm",
    "compile_loss/mean_squared_error/sub": "mean_squared_error",
    "adam/Sub": "adam",
    "adam/Sub/ReadVariableOp": "adam",
}


@pytest.mark.parametrize(("name", "layer"), EXPECTED.items())
def test_layer(name, layer):
    assert str(layers_of(EXPECTED)[name]) == layer


def test_a_large_nested_model_is_opened():
    names = ["outer/head/MatMul", *(f"outer/backbone/block{i}/Conv2D" for i in range(9))]
    assert [layer.name for layer in layers_of(names).values()] == ["head", *(f"block{i}" for i in range(9))]


def test_a_layer_called_on_its_own_is_no_model():
    assert {layer.name for layer in layers_of(["norm/sub", "norm/mul", "norm/moments/mean"]).values()} == {"norm"}
