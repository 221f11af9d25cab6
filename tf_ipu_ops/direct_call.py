"""Calls a `tf.function` without matching its arguments to a trace anew each time.

That matching takes several times as long as a small function runs. So the first call with given shapes and values goes
through TensorFlow, and later ones straight to the trace that it chose.
"""

from __future__ import annotations

import inspect
from typing import Any, Callable, Hashable

import numpy as np
import tensorflow as tf

from tf_ipu_ops import compat

_MAX_SIGNATURES = 1024
_RETRACING_WINDOW = 10
"""The number of calls that TensorFlow looks back on when it warns of frequent retracing."""
_HANDLES = (tf.resource.as_datatype_enum, tf.variant.as_datatype_enum)
_SCALARS = (bool, int, float, str, bytes)


def function(python_function: Callable[..., Any], source: Any, **settings: Any) -> Any:
    """`tf.function(python_function, **settings)`, but cheaper to call. Its retracing counts as that of `source`."""
    made = tf.function(python_function, **settings)
    made._key_for_call_stats = getattr(source, "__code__", python_function)  # Otherwise all wrappers would share one.
    if compat.HAS_FUNCTION_TYPES:
        made.__class__ = Function
    return made


class Function(compat.Function):
    @compat.skip_autograph
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        traces = self.__dict__.get("_direct_traces") or self.__dict__.setdefault("_direct_traces", Traces())
        return traces.call(self, args, kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_direct_traces"}


class Traces:
    """The trace that one `tf.function` runs for each kind of arguments. It does not keep that function alive."""

    def __init__(self) -> None:
        self._by_signature: dict[Hashable, _Trace | None] = {}
        self._tracing_count = 0
        self._direct_calls = 0

    @compat.skip_autograph
    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        ctx = compat.eager_context()
        if not ctx.executing_eagerly() or function._run_functions_eagerly:
            return compat.Function.__call__(function, *args, **kwargs)
        arguments: _Arguments | None
        try:
            arguments = _Arguments(function, args, kwargs)
            is_current = self._tracing_count == len(function._function_cache)  # A newer trace may fit better.
            trace = self._by_signature.get(arguments.signature) if is_current else None
            inputs = trace.tensors(arguments.leaves, ctx) if trace else []
        except Exception:  # TensorFlow says what is wrong with the arguments, if anything is.
            arguments = trace = None
        if trace is None:
            return self._call_and_learn(function, args, kwargs, arguments)
        self._direct_calls += 1
        return trace.run(inputs, ctx)

    def _call_and_learn(self, function: Any, args: Any, kwargs: Any, arguments: _Arguments | None) -> Any:
        detector = compat.polymorphic_function._frequent_tracing_detector_manager
        for _ in range(min(self._direct_calls, _RETRACING_WINDOW)):
            detector.called_without_tracing(function._key_for_call_stats)
        self._direct_calls = 0
        result = compat.Function.__call__(function, *args, **kwargs)
        count = len(function._function_cache)
        if count != self._tracing_count or len(self._by_signature) >= _MAX_SIGNATURES:
            self._by_signature, self._tracing_count = {}, count
        # A call that has changed its own arguments no longer tells which trace they had.
        if arguments and arguments.signature not in self._by_signature and arguments.describes(function, args, kwargs):
            self._by_signature[arguments.signature] = _Trace.find(function, args, kwargs, arguments.leaves)
        return result


class _Arguments:
    """A call's tensors and arrays in the order of a trace's inputs, and a signature that decides the trace."""

    __slots__ = ("_context", "_scalars_are_data", "leaves", "signature")

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.leaves: list[Any] = []
        self._context = None
        self._scalars_are_data = _has_input_signature(function)
        signature = [compat.function_context.make_function_context(), *map(self._describe, args)]
        if kwargs:
            signature += [(name, self._describe(kwargs[name])) for name in _in_input_order(function, kwargs)]
        self.signature = tuple(signature)

    def describes(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return self.signature == _Arguments(function, args, kwargs).signature

    def _describe(self, value: Any) -> Any:
        kind = type(value)
        if kind is compat.EagerTensor and (dtype := compat.dtype_number(value)) not in _HANDLES:
            self.leaves.append(value)
            return dtype, compat.shape_tuple(value)
        if kind is tuple or kind is list:
            return kind, *map(self._describe, value)
        if kind is dict:
            return kind, *[(name, self._describe(value[name])) for name in sorted(value)]
        if kind is np.ndarray or isinstance(value, np.generic):
            self.leaves.append(value)
            return kind, value.dtype, value.shape
        if kind in _SCALARS and self._scalars_are_data:
            self.leaves.append(value)
            return kind
        if value is None or kind in _SCALARS:
            return kind, value
        self._context = self._context or compat.trace_type.InternalTracingContext()
        own_type = getattr(kind, "__tf_tracing_type__", None)
        trace_type = own_type(value, self._context) if own_type else compat.trace_type.from_value(value, self._context)
        self.leaves += trace_type.to_tensors(value)
        return trace_type


def _has_input_signature(function: Any) -> bool:
    """`function.input_signature` is worked out on every use."""
    known = function.__dict__.get("_has_input_signature")
    if known is None:
        known = function._has_input_signature = bool(function.input_signature)
    return known


def _in_input_order(function: Any, kwargs: dict[str, Any]) -> list[str]:
    """Parameters that could have been passed by position come first, and the others follow by name."""
    if len(kwargs) == 1:
        return list(kwargs)
    parameters = function._function_type.parameters
    either = inspect.Parameter.POSITIONAL_OR_KEYWORD
    first = [name for name, parameter in parameters.items() if name in kwargs and parameter.kind is either]
    return first + sorted(kwargs.keys() - first)


class _Trace:
    def __init__(self, concrete: Any, conversions: list[tuple[int, int]]) -> None:
        self._concrete = concrete
        self._conversions = conversions
        self._function = concrete._inference_function
        self._type = self._function.function_type
        self._output_count = len(self._type.flat_outputs)
        self._explaining_errors = compat.atomic_function.InterpolateRuntimeError(self._function)
        self._is_plain = not any(map(callable, concrete._captured_inputs)) and not any(
            output.dtype.as_datatype_enum in _HANDLES for output in self._type.flat_outputs
        )

    @classmethod
    def find(cls, function: Any, args: Any, kwargs: Any, leaves: list[Any]) -> _Trace | None:
        """The trace that has just run, or None if its inputs were not `leaves`, as when a default is a tensor."""
        if function._function_captures.capture_types:
            return None
        bound = function._function_type.bind_with_defaults(args, kwargs, function._default_values)
        concrete = function._get_concrete_function_garbage_collected(*bound.args, **bound.kwargs)
        inputs = concrete.function_type.unpack_inputs(concrete.function_type.bind(*bound.args, **bound.kwargs))
        if len(inputs) != len(leaves):
            return None
        conversions = []
        for position, (leaf, tensor) in enumerate(zip(leaves, inputs)):
            if leaf is not tensor:
                if tf.is_tensor(leaf) or np.shape(leaf) != compat.shape_tuple(tensor):
                    return None
                conversions.append((position, compat.dtype_number(tensor)))
        return cls(concrete, conversions)

    def tensors(self, leaves: list[Any], ctx: Any) -> list[tf.Tensor]:
        for position, dtype in self._conversions:
            leaf = leaves[position]
            # A tensor would share the array's memory, which its owner may go on to change.
            leaves[position] = compat.eager_constant(leaf.copy() if type(leaf) is np.ndarray else leaf, dtype, ctx)
        return leaves

    def run(self, inputs: list[tf.Tensor], ctx: Any) -> Any:
        if not (self._is_plain and compat.nothing_records()):
            return self._concrete._call_flat(inputs, self._concrete.captured_inputs)
        with self._explaining_errors:
            outputs = ctx.call_function(
                self._function.name, inputs + self._concrete._captured_inputs, self._output_count
            )
        return self._type.pack_output(outputs)
