"""Times a model as stock, under XLA and with the pass, and says what a narrow precision does to its results."""

from __future__ import annotations

import functools
import zipfile
from typing import Any, Mapping

import numpy as np
import tensorflow as tf

from tf_ipu_ops import grappler, timing
from tf_ipu_ops.reporting.explain import Call

_TOO_CLOSE_TO_CALL = 1.03


def stored_inputs(call: Call, path: str) -> tuple[Any, ...]:
    """The arguments of a saved model's `call` from an .npz file: by name if they have names, or else in order."""
    if not zipfile.is_zipfile(path):
        raise ValueError(f"There is no .npz file, as `numpy.savez` writes, at {path}.")
    with np.load(path) as file:
        arrays = dict(file)
    (specs,) = call.args
    flat = tf.nest.flatten(specs)
    is_named = isinstance(specs, dict) and len(flat) > 1
    if len(arrays) != len(flat) or (is_named and arrays.keys() != specs.keys()):
        wanted = f"the arrays {sorted(specs)}" if is_named else f"one array for each of its {len(flat)} inputs"
        raise ValueError(f"{call.name} needs {wanted}, but {path} holds {list(arrays)}.")
    names = sorted(specs) if is_named else list(arrays)
    for name, spec in zip(names, flat):
        x = arrays[name]
        is_whole = x.dtype.kind in "biu" or (x.dtype.kind == "f" and spec.dtype.is_floating)
        if not spec.shape.is_compatible_with(x.shape) or x.size == 0 or not (is_whole or spec.dtype == tf.string):
            raise ValueError(
                f"{call.name} needs {spec.dtype.name} of shape {spec.shape}, but {name} in {path} is {x.dtype} of "
                f"shape {x.shape}."
            )
    tensors = [tf.cast(arrays[name], spec.dtype) for name, spec in zip(names, flat)]
    return (tf.nest.pack_sequence_as(specs, tensors),)


def race(call: Call, inputs: tuple[Any, ...], options: Mapping[str, Any], seconds: float, are_real: bool) -> str:
    def optimized(**changes: Any) -> Any:
        return grappler.optimize(call.function, input_signature=call.args, **{**options, **changes})

    precision = options["precision"]
    forms = {
        "stock": tf.function(call.function, input_signature=call.args),
        "XLA": tf.function(call.function, input_signature=call.args, jit_compile=True),
        "the pass": optimized(precision="float32"),
        **({} if precision == "float32" else {precision: optimized()}),
    }
    calls = {name: functools.partial(function, *inputs) for name, function in forms.items()}
    lines = []
    try:
        calls["XLA"]()
    except tf.errors.OpError:
        del calls["XLA"]
        lines.append("XLA cannot compile it.")
    times = timing.interleaved(calls, seconds)
    lines += [f"{name:9}{time:10.3f} ms{times['stock'] / time:7.2f}x" for name, time in times.items()]
    first, second = sorted(times, key=times.__getitem__)[:2]
    lead = times[second] / times[first]
    verdict = f"{first}, {lead:.2f}x ahead of {second}" if lead > _TOO_CLOSE_TO_CALL else f"{first} and {second}, level"
    lines.append(f"Fastest: {verdict}.")
    if precision != "float32":
        source = "your inputs" if are_real else "made-up inputs (give real ones with --inputs FILE.npz)"
        speed = times["the pass"] / times[precision]
        lines.append(f"\n{precision} runs at {speed:.2f}x the pass's float32. On {source}, it differs from that by:")
        results = zip(*(tf.nest.flatten(calls[name]()) for name in (precision, "the pass")))
        lines += [f"output {i}: {_difference(*pair)}" for i, pair in enumerate(results)]
    return "\n".join(lines)


def cosines(actual: Any, expected: Any) -> Any:
    """Between the vectors along the last axis. Two that are all zeros agree."""

    def dot(x: Any, y: Any) -> Any:
        return np.einsum("...i,...i->...", x, y, dtype=float)

    sizes = dot(actual, actual), dot(expected, expected)
    lengths = np.sqrt(sizes[0] * sizes[1])
    return np.where(lengths == 0, sizes[0] == sizes[1], dot(actual, expected) / np.where(lengths == 0, 1, lengths))


def _difference(actual: tf.Tensor, expected: tf.Tensor) -> str:
    if not actual.shape.is_compatible_with(expected.shape):
        return f"the shape {actual.shape} for {expected.shape}"
    if not expected.dtype.is_floating or expected.shape.num_elements() == 0:
        return f"{np.count_nonzero(actual.numpy() != expected.numpy()):,} of {expected.shape.num_elements():,} elements"
    x, y = (tf.cast(tensor, "float64").numpy() for tensor in (actual, expected))
    text = f"at most {np.abs(x - y).max():.3g}, where values reach {np.abs(y).max():.3g}"
    if y.ndim == 0 or y.shape[-1] == 1:
        return text
    agreement, is_same = cosines(x, y), x.argmax(-1) == y.argmax(-1)
    return (
        f"{text}; cosine {agreement.mean():.5f} on average and {agreement.min():.5f} at worst; "
        f"the same largest element in {is_same.mean():.1%} of rows"
    )
