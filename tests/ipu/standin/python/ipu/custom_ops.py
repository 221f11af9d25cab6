"""Stand-in for `precompiled_user_op` and the gradient that Graphcore registers for it."""

import tensorflow as tf

from .raw_ops import raw_ops

_user_op = raw_ops.ipu_user_op


def precompiled_user_op(
    inputs,
    library_path,
    gp_path="",
    outs=None,
    name="UserOp",
    op_name="Build",
    separate_gradients=False,
    inputs_with_gradients=None,
    attributes=None,
    gradient_attributes=None,
):
    if any(text and not isinstance(text, str) for text in (attributes, gradient_attributes)):
        raise ValueError("Attributes must be strings.")
    return _user_op(
        inputs,
        library_path=library_path,
        gp_path=gp_path,
        op_name=op_name,
        name=name,
        separate_gradients=separate_gradients,
        gradient_size=0,
        partial_derivative_index=0,
        inputs_with_gradients=list(range(len(inputs))) if inputs_with_gradients is None else inputs_with_gradients,
        attributes=attributes,
        gradient_attributes=gradient_attributes,
        **(outs or {"output_types": [], "output_shapes": []}),
    )


@tf.RegisterGradient("IpuUserOp")
def _joint_gradient(op, *gradients):
    indices = sorted(op.get_attr("inputs_with_gradients"))
    inherited = ("library_path", "gp_path", "separate_gradients", "inputs_with_gradients")
    results = _user_op(
        [*gradients, *op.outputs, *op.inputs],
        output_types=[op.inputs[i].dtype for i in indices],
        output_shapes=[op.inputs[i].shape for i in indices],
        op_name=op.get_attr("op_name") + b"_grad",
        gradient_size=len(gradients),
        partial_derivative_index=0,
        attributes=op.get_attr("gradient_attributes"),
        **{name: op.get_attr(name) for name in inherited},
    )
    by_index = dict(zip(indices, results))
    return [by_index.get(i) for i in range(len(op.inputs))]
