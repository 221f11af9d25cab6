"""Calls a `tf.function` without matching its arguments to a trace anew each time.

That matching takes several times as long as a small function runs. So the first call with given shapes and values goes
through TensorFlow, and later ones straight to the trace that it chose.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from typing import Any, Callable, Hashable, NamedTuple

import numpy as np
import tensorflow as tf

from tf_ipu_ops import compat
from tf_ipu_ops.custom_ops.cpu.shortcut import Shortcut

_MAX_SIGNATURES = 1024
_RETRACING_WINDOW = 10
"""The number of calls that TensorFlow looks back on when it warns of frequent retracing."""
_SMALL_ARRAY_BYTES = 1 << 15
"""Copying one twice takes less than finding out whether once has done."""
_HANDLES = (tf.resource.as_datatype_enum, tf.variant.as_datatype_enum)
_SCALARS = (bool, int, float, str, bytes)


def function(python_function: Callable[..., Any], source: Any, **settings: Any) -> Any:
    """`tf.function(python_function, **settings)`, but cheaper to call. Its retracing counts as that of `source`."""
    made = tf.function(python_function, **settings)
    made._key_for_call_stats = getattr(source, "__code__", python_function)  # Otherwise all wrappers would share one.
    if compat.HAS_FUNCTION_TYPES:
        made.__class__ = Function
    return made


def set_everywhere(wanted: bool) -> bool:
    """Sets whether every `tf.function` and concrete function is called in this way. Returns the last setting."""
    global _everywhere
    before, _everywhere = _everywhere, wanted
    for owner, stock, direct in _CALLS:
        if owner.__call__ is (stock if wanted else direct):  # Another library's change must stay.
            owner.__call__ = direct if wanted else stock
    return before


class Traces:
    """The trace that one `tf.function` runs for each kind of arguments. It does not keep that function alive."""

    stock_call = staticmethod(compat.Function.__call__)

    def __init__(self, function: Any = None) -> None:
        self.owner = weakref.ref(function) if function is not None else lambda: None
        self._by_signature: dict[Hashable, _Trace | None] = {}
        self._by_outline: dict[tuple[Hashable, _Callee], _Trace] = {}
        self._callees: dict[bytes, _Callee] = {}
        self._tracing_count = 0
        self._calls_to_report = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    @classmethod
    def as_method(cls) -> Callable[..., Any]:
        """A `__call__` for functions that keep their traces themselves. AutoGraph takes it for TensorFlow's."""

        @functools.wraps(cls.stock_call)
        def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            traces = self.__dict__.get("_direct_traces")
            if traces is None or traces.owner() is not self:  # A copy has traces of its own.
                traces = self.__dict__["_direct_traces"] = cls(self)
            return traces.call(self, args, kwargs)

        return __call__

    @compat.skip_autograph
    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        ctx = compat.eager_context()
        if not ctx.executing_eagerly() or not self._runs_a_trace(function):
            return self.stock_call(function, *args, **kwargs)
        arguments: _Arguments | None
        try:
            arguments = _Arguments(function, args, kwargs)
            is_current = self._tracing_count == self._count(function)  # A newer trace may fit better.
            trace = None
            if is_current:
                trace = self._by_signature.get(arguments.signature) or self._for_new_shapes(arguments)
            inputs = trace.tensors(arguments.leaves, ctx) if trace else []
        except Exception:  # TensorFlow says what is wrong with the arguments, if anything is.
            arguments = trace = None
        if trace is None:
            return self._call_and_learn(function, args, kwargs, arguments)
        if self._calls_to_report > 0:
            self._calls_to_report -= 1
            self._report(function)
        return trace.callee.run(inputs, ctx)

    def _for_new_shapes(self, arguments: _Arguments) -> _Trace | None:
        """A trace with open sizes that has taken such arguments before, if no other could take these."""
        if not self._by_outline or len(self._callees) != self._tracing_count:
            return None
        fitting = [callee for callee in self._callees.values() if callee.fits(arguments.leaves)]
        trace = self._by_outline.get((arguments.outline, fitting[0])) if len(fitting) == 1 else None
        if trace and len(self._by_signature) < _MAX_SIGNATURES:
            self._by_signature[arguments.signature] = trace
        return trace

    def _call_and_learn(self, function: Any, args: Any, kwargs: Any, arguments: _Arguments | None) -> Any:
        self._calls_to_report = _RETRACING_WINDOW
        result = self.stock_call(function, *args, **kwargs)
        count = self._count(function)
        if count != self._tracing_count or len(self._by_signature) >= _MAX_SIGNATURES:
            self._by_signature, self._by_outline, self._tracing_count = {}, {}, count
        if arguments and arguments.signature not in self._by_signature:
            with contextlib.suppress(Exception):  # The call has been made, and later ones can go the same way.
                # A call that has changed its own arguments no longer tells which trace they had.
                if arguments.describes(function, args, kwargs):
                    self._by_signature[arguments.signature] = None
                    if trace := self._find(function, args, kwargs, arguments.leaves):
                        self._by_signature[arguments.signature] = trace
                        self._by_outline[arguments.outline, trace.callee] = trace
        return result

    def _find(self, function: Any, args: Any, kwargs: Any, leaves: list[Any]) -> _Trace | None:
        """The trace that has just run, or None if its inputs were not `leaves`, as when a default is a tensor."""
        concrete, inputs = self._match(function, args, kwargs)
        if concrete is None or len(inputs) != len(leaves):
            return None
        conversions = []
        for position, (leaf, tensor) in enumerate(zip(leaves, inputs)):
            if leaf is not tensor:
                if tf.is_tensor(leaf) or np.shape(leaf) != compat.shape_tuple(tensor):
                    return None
                conversions.append((position, compat.dtype_number(tensor)))
        name = concrete._inference_function.name
        return _Trace(self._callees.get(name) or self._callees.setdefault(name, _Callee(concrete)), conversions)

    def _match(self, function: Any, args: Any, kwargs: Any) -> tuple[Any, list[tf.Tensor]]:
        """The concrete function that TensorFlow runs for these arguments, and the inputs that it makes of them."""
        if function._function_captures.capture_types:
            return None, []
        bound = function._function_type.bind_with_defaults(args, kwargs, function._default_values)
        concrete = function._get_concrete_function_garbage_collected(*bound.args, **bound.kwargs)
        return concrete, concrete.function_type.unpack_inputs(concrete.function_type.bind(*bound.args, **bound.kwargs))

    def _runs_a_trace(self, function: Any) -> bool:
        return not function._run_functions_eagerly

    def _count(self, function: Any) -> int:
        return len(function._function_cache)

    def _report(self, function: Any) -> None:
        detector = compat.polymorphic_function._frequent_tracing_detector_manager
        detector.called_without_tracing(function._key_for_call_stats)


class _ConcreteTraces(Traces):
    """Of a concrete function, such as an export's signature, which is its own only trace."""

    if compat.HAS_FUNCTION_TYPES:
        stock_call = staticmethod(compat.concrete_function.ConcreteFunction.__call__)

    def _match(self, function: Any, args: Any, kwargs: Any) -> tuple[Any, list[tf.Tensor]]:
        bound = compat.function_type_utils.canonicalize_function_inputs(args, kwargs, function.function_type)
        return weakref.proxy(function), function.function_type.unpack_inputs(bound)

    def _runs_a_trace(self, function: Any) -> bool:
        return type(function)._call_impl is compat.concrete_function.ConcreteFunction._call_impl

    def _count(self, function: Any) -> int:
        return 1

    def _report(self, function: Any) -> None:
        """It is never traced again."""


class Function(compat.Function):
    __call__ = Traces.as_method()


_everywhere = False
_CALLS: list[tuple[Any, Any, Any]] = []
"""Each class that `set_everywhere` changes, with its own `__call__` and the direct one."""
if compat.HAS_FUNCTION_TYPES:
    _CALLS.append((compat.Function, Traces.stock_call, Function.__call__))
    _CALLS.append((compat.concrete_function.ConcreteFunction, _ConcreteTraces.stock_call, _ConcreteTraces.as_method()))


class _Arguments:
    """A call's tensors and arrays in the order of a trace's inputs, and a signature that decides the trace.

    The `outline` is all of that signature but the shapes of those tensors and arrays.
    """

    __slots__ = ("_context", "_scalars_are_data", "_shapes", "leaves", "outline", "signature")

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.leaves: list[Any] = []
        self._shapes: list[tuple[int, ...]] = []
        self._context = None
        self._scalars_are_data, defaults = _declared(function)
        outline = [compat.eager_function_context(), *map(self._describe, args)]
        if kwargs:
            outline += [(name, self._describe(kwargs[name])) for name in _in_input_order(function, kwargs)]
        if defaults:
            outline += map(self._trace_type, defaults)
        self.outline = tuple(outline)
        self.signature = self.outline, *self._shapes

    def describes(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return self.signature == _Arguments(function, args, kwargs).signature

    def _describe(self, value: Any) -> Any:
        kind = type(value)
        if kind is compat.EagerTensor and (dtype := compat.dtype_number(value)) not in _HANDLES:
            self.leaves.append(value)
            self._shapes.append(compat.shape_tuple(value))
            return dtype
        if kind is tuple or kind is list:
            return kind, *map(self._describe, value)
        if kind is dict:
            return kind, *[(name, self._describe(value[name])) for name in sorted(value)]
        if kind is np.ndarray or isinstance(value, np.generic):
            self.leaves.append(value)
            self._shapes.append(value.shape)
            return kind, value.dtype
        if kind in _SCALARS and self._scalars_are_data:
            self.leaves.append(value)
            return kind
        if value is None or kind in _SCALARS:
            return kind, value
        trace_type = self._trace_type(value)
        self.leaves += trace_type.to_tensors(value)
        return trace_type

    def _trace_type(self, value: Any) -> Any:
        self._context = self._context or compat.trace_type.InternalTracingContext()
        own_type = getattr(type(value), "__tf_tracing_type__", None)
        return own_type(value, self._context) if own_type else compat.trace_type.from_value(value, self._context)


def _declared(function: Any) -> tuple[bool, list[Any]]:
    """Whether it has an input signature, which TensorFlow works out on every use, and the defaults that may vary."""
    known: tuple[bool, list[Any]] | None = function.__dict__.get("_declared")
    if known is None:
        defaults = list(filter(_may_vary, getattr(function, "_default_values", {}).values()))
        known = function._declared = bool(getattr(function, "input_signature", None)), defaults
    return known


def _may_vary(default: Any) -> bool:
    """A list can be changed between calls, and a variable has another trace if it is also given as an argument."""
    if type(default) is tuple:
        return any(map(_may_vary, default))
    return tf.nest.is_nested(default) or hasattr(type(default), "__tf_tracing_type__")


def _in_input_order(function: Any, kwargs: dict[str, Any]) -> list[str]:
    """Parameters that could have been passed by position come first, and the others follow by name."""
    if len(kwargs) == 1:
        return list(kwargs)
    parameters = function._function_type.parameters
    either = inspect.Parameter.POSITIONAL_OR_KEYWORD
    first = [name for name, parameter in parameters.items() if name in kwargs and parameter.kind is either]
    return first + sorted(kwargs.keys() - first)


class _Trace(NamedTuple):
    callee: _Callee
    conversions: list[tuple[int, int]]
    """The position of each leaf that is no tensor yet, and the dtype that it is to have."""

    def tensors(self, leaves: list[Any], ctx: Any) -> list[tf.Tensor]:
        for position, dtype in self.conversions:
            leaves[position] = _tensor(leaves[position], dtype, ctx)
        return leaves


def _tensor(leaf: Any, dtype: int, ctx: Any) -> tf.Tensor:
    """It must not share an array's memory, which the owner may go on to change. TensorFlow copies only some arrays."""
    if type(leaf) is not np.ndarray:
        return compat.eager_constant(leaf, dtype, ctx)
    if leaf.nbytes > _SMALL_ARRAY_BYTES and leaf.dtype.kind in "biuf" and not ctx.device_name:
        tensor = compat.eager_constant(leaf, dtype, ctx)
        if not np.may_share_memory(leaf, tensor._numpy()):
            return tensor
    return compat.eager_constant(leaf.copy(), dtype, ctx)


class _Callee:
    """Runs a concrete function on its flat inputs."""

    def __init__(self, concrete: Any) -> None:
        self._concrete = concrete
        self._function = concrete._inference_function
        self._type = self._function.function_type
        self._captures = list(concrete._captured_inputs)
        self._explaining_errors = compat.atomic_function.InterpolateRuntimeError(self._function)
        self._output_types = [output.dtype.as_datatype_enum for output in self._type.flat_outputs]
        has_tensors = all(type(x) is compat.EagerTensor for x in self._captures)
        self._is_plain = has_tensors and not any(dtype in _HANDLES for dtype in self._output_types)
        self._shortcut = Shortcut(self._function.name, self._output_types)

    def fits(self, leaves: list[Any]) -> bool:
        """False only if it cannot take inputs of their shapes."""
        specs = self._concrete.function_type.flat_inputs
        return len(specs) == len(leaves) and all(
            spec.shape.is_compatible_with(getattr(leaf, "shape", ())) for spec, leaf in zip(specs, leaves)
        )

    def run(self, inputs: list[tf.Tensor], ctx: Any) -> Any:
        if self._is_plain and compat.nothing_records() and self._has_its_captures():
            return self._type.pack_output(self._shortcut.call(inputs, ctx, self._call))
        return self._concrete._call_flat(inputs, self._concrete.captured_inputs)

    def _call(self, inputs: list[tf.Tensor], ctx: Any) -> Any:
        with self._explaining_errors:
            return ctx.call_function(self._function.name, inputs + self._captures, len(self._output_types))

    def _has_its_captures(self) -> bool:
        """A concrete function can be given others. Comparing the lists touches no item that is the same object."""
        try:
            return bool(self._concrete._captured_inputs == self._captures)
        except Exception:  # Tensors compare element by element, if they can.
            return False
