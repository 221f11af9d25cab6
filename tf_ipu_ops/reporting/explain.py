"""Says what the pass would do to a function, a Keras model or an export, without running it."""

from __future__ import annotations

import os
import textwrap
from pathlib import Path
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from tf_ipu_ops import compat
from tf_ipu_ops.custom_ops.cpu import runtime
from tf_ipu_ops.grappler import control, tracing
from tf_ipu_ops.grappler.ipu import rewriting as ipu_rewriting
from tf_ipu_ops.grappler.options import Options
from tf_ipu_ops.grappler.record import Record
from tf_ipu_ops.reporting.report import Report

UNKNOWN_SIZE = 32


class Call(NamedTuple):
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    """Any may be a `tf.TensorSpec`."""

    def examples(self, batch: int = UNKNOWN_SIZE) -> tuple[Any, ...]:
        """Arguments to run it on. `batch` stands in for unknown leading sizes."""
        return tuple(
            tf.nest.map_structure(lambda x: _example(x, batch) if isinstance(x, tf.TensorSpec) else x, self.args)
        )


def explain(fn: Any, *args: Any, **options: Any) -> Report:
    """The report on what would really run for `fn(*args)`. It changes no variable.

    Args:
        fn: A function, a Keras model, or the path of a Keras file or a SavedModel folder.
        *args: Its arguments, of which any may be a `tf.TensorSpec`. A model takes `x` for inference, or `x, y` for
            its training step. Without any, the shapes that `fn` declares are used. Open sizes stay open.
        **options: `fuse`, `inplace`, `patterns`, `inplace_priorities`, `precision` and `keep_float32`.
    """
    return explain_call(as_call(fn, args), Options.parse("explain", options) if options else None)


def explain_call(call: Call, options: Options | None) -> Report:
    try:
        if compat.graphcore():
            args = call.examples()  # Graphcore's compiler needs every size.
            with tracing.harmless(call.function, call.args):
                record = ipu_rewriting.rehearse(call.function, args, options or Options())
        else:
            record = control.rehearse(call.function, call.args, options)
    except tracing.TracingError as failure:
        error = failure.__cause__
        cause = textwrap.shorten(str(error).rpartition(f"{type(error).__name__}: ")[2], 300)
        raise ValueError(
            f"explain cannot trace {call.name} as one graph for these arguments ({type(error).__name__}: {cause}). "
            "To see what the pass does to the graphs that it runs, call tf_ipu_ops.enable(), run it, and read "
            "tf_ipu_ops.reports()."
        ) from error
    report = Report(**{**vars(record), "function": call.name})
    if not report.original_graph_def.node:
        report.note = runtime.unavailable_reason() or "The pass did not see this function. Any warning above says why."
    return report


def as_call(target: Any, args: Sequence[Any] = ()) -> Call:
    """What `explain(target, *args)` is about."""
    if isinstance(target, (str, os.PathLike)):
        return _stored_call(Path(target), args)
    if isinstance(target, compat.keras.Model):
        return _model_call(target, args)
    if hasattr(target, "signatures") and not callable(target):
        return _export_call("export", target, args)
    if isinstance(target, tf.types.experimental.ConcreteFunction):
        return _concrete_call(target, args)
    if callable(target):
        declared = getattr(target, "input_signature", None) or ()
        return Call(getattr(target, "__name__", type(target).__name__), target, tuple(args or declared))
    raise TypeError(f"explain needs a function, a Keras model or the path of a saved one. Received: {target!r}")


def _stored_call(path: Path, args: Sequence[Any]) -> Call:
    if not path.exists():
        raise FileNotFoundError(f"explain found no file or folder at {path}.")
    if path.is_dir() and tf.saved_model.contains_saved_model(str(path)):
        return _export_call(path.resolve().name, tf.saved_model.load(str(path)), args)
    if path.is_dir() or path.suffix not in (".keras", ".h5"):
        raise ValueError(f"explain needs a .keras or .h5 file, or a folder with a saved_model.pb. Received: {path}")
    try:
        model = compat.keras.models.load_model(path, compile=len(args) > 1)
    except (TypeError, ValueError) as error:
        cause = textwrap.shorten(str(error).rpartition("Exception encountered:")[2], 200)
        raise ValueError(
            f"Keras cannot load {path}: {cause}\nIf the model has layers of your own, load it yourself and pass it to "
            "explain, or explain the folder that `model.export` writes."
        ) from error
    return _model_call(model, args)


def _model_call(model: Any, args: Sequence[Any]) -> Call:
    if len(args) <= 1:
        return Call(model.name, lambda x: model(x, training=False), tuple(args) or (_input_specs(model),))
    if getattr(model, "optimizer", None) is None:
        raise ValueError(
            f"explain takes (x, y) to mean a training step, but {model.name} is not compiled. Compile it, or pass all "
            f"of its inputs as one list or dict. Received {len(args)} arguments."
        )
    return Call(f"{model.name}.train_step", lambda *data: model.train_step(data), tuple(args))


def _input_specs(model: Any) -> Any:
    if not getattr(model, "inputs", None):
        raise ValueError(f"explain needs an example input or a tf.TensorSpec, as {model.name} declares no keras.Input.")
    inputs = model.inputs if isinstance(model, compat.keras.Sequential) else model.input
    specs = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), inputs)
    return specs[0] if isinstance(specs, list) and len(specs) == 1 else specs


def _export_call(name: str, export: Any, args: Sequence[Any]) -> Call:
    if not export.signatures:
        raise ValueError(f"explain needs a signature, and {name} has none. Load it and pass one of its functions.")
    key = "serving_default" if "serving_default" in export.signatures else min(export.signatures)
    call = _signature_call(name, export.signatures[key], args)
    return call._replace(function=lambda inputs: export.signatures[key](**inputs))  # The export holds the variables.


def _concrete_call(function: Any, args: Sequence[Any]) -> Call:
    name, (positional, named) = Record(function.name.decode()).title, function.structured_input_signature
    if named and not positional:
        return _signature_call(name, function, args)
    if args:
        _check_fit(name, positional[: len(args)], tuple(args))
    return Call(name, lambda inputs: function(*inputs[0], **inputs[1]), ((positional, named),))


def _signature_call(name: str, signature: Any, args: Sequence[Any]) -> Call:
    """Inputs come as one dict, or in the order of their names. One graph serves all, so they are only checked."""
    specs = dict(sorted(signature.structured_input_signature[1].items()))
    is_named = len(args) == 1 and isinstance(args[0], dict)
    given = args[0] if is_named else dict(zip(specs, args)) if args else specs
    if given.keys() != specs.keys() or len(args) > len(specs):
        raise ValueError(
            f"explain needs the inputs {list(specs)} for {name}. Received: {list(given) if is_named else len(args)}"
        )
    for key, spec in specs.items():
        _check_fit(name, [spec], [given[key]])
    return Call(name, lambda inputs: signature(**inputs), (specs,))


def _check_fit(name: str, specs: Sequence[Any], args: Sequence[Any]) -> None:
    for spec, x in zip(specs, args):
        if isinstance(spec, tf.TensorSpec) and not spec.shape.is_compatible_with(np.shape(x)):
            raise ValueError(f"explain needs the shape {spec.shape} for {spec.name} of {name}. Received: {np.shape(x)}")


def _example(spec: tf.TensorSpec, batch: int) -> tf.Tensor:
    """Floats are in [0, 1) and all else is zero, so that a model can also take them as indices."""
    if spec.shape.rank is None:
        raise ValueError(f"explain cannot make up an input of unknown rank. Received: {spec}")
    shape = [size if size is not None else UNKNOWN_SIZE if axis else batch for axis, size in enumerate(spec.shape)]
    if spec.dtype.is_floating:
        return tf.cast(np.random.default_rng(0).uniform(0, 0.99, shape), spec.dtype)
    return tf.zeros(shape, spec.dtype)
