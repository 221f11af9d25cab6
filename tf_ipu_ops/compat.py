"""Version differences, and every private TensorFlow import."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import inspect
import traceback
from typing import TYPE_CHECKING, Any, Callable, Iterator, Sequence

import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph_api
from tensorflow.python.data.ops import iterator_ops
from tensorflow.python.distribute import device_util, distribute_lib
from tensorflow.python.eager import cancellation, context, core, def_function, execute
from tensorflow.python.framework import function_def_to_graph, op_def_registry, ops
from tensorflow.python.ops import control_flow_ops, gen_array_ops, gen_resource_variable_ops, resource_variable_ops
from tensorflow.python.saved_model import function_deserialization, save_context
from tensorflow.python.util import _pywrap_util_port

pfor = importlib.import_module("tensorflow.python.ops.parallel_for.pfor")  # In 2.6 a function hides the module.

TF_VERSION = tuple(int(part) for part in tf.__version__.split(".")[:2])
XLA_CLAMP_DROPS_NAN = TF_VERSION < (2, 22)  # It does in 2.6 and does not in 2.22.
CAST_TO_UINT8_THROUGH_UINT16 = ("float64", "float16") if TF_VERSION >= (2, 21) else ("float64",)

keras = tf.keras  # Keras 3; tf_keras under TF_USE_LEGACY_KERAS=1; Keras 2.6 on TensorFlow 2.6.
KERAS_3: bool

if not TYPE_CHECKING:

    def __getattr__(name):
        """The first use of `tf.keras` settles which Keras it is. The pass must leave that to the script under `run`."""
        if name != "KERAS_3":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, hasattr(keras, "KerasTensor"))


EagerTensor = ops.EagerTensor
ResourceVariable = resource_variable_ops.ResourceVariable
dtype_number, shape_tuple = EagerTensor._datatype_enum, EagerTensor._shape_tuple  # Faster than .dtype and .shape.
eager_context = context.context

if TF_VERSION >= (2, 13):
    from tensorflow.python.eager.record import stop_recording as stop_recording
else:
    from tensorflow.python.eager.tape import stop_recording as stop_recording

Function, OwnedIterator = def_function.Function, iterator_ops.OwnedIterator
HAS_FUNCTION_TYPES = TF_VERSION >= (2, 16)  # The workings of tf.function that direct_call.py knows.
if HAS_FUNCTION_TYPES:
    from tensorflow.core.function import trace_type as trace_type
    from tensorflow.python.eager.polymorphic_function import atomic_function as atomic_function
    from tensorflow.python.eager.polymorphic_function import concrete_function as concrete_function
    from tensorflow.python.eager.polymorphic_function import function_context as function_context
    from tensorflow.python.eager.polymorphic_function import function_type_utils as function_type_utils
    from tensorflow.python.eager.polymorphic_function import polymorphic_function as polymorphic_function

uses_onednn: Callable[[], bool] = _pywrap_util_port.IsMklEnabled
nothing_records: Callable[[], bool] = pywrap_tfe.TFE_Py_TapeSetIsEmpty


def eager_function_context() -> Any:
    """What decides the trace of an eager call beside its arguments. Mostly that is nothing, and quick to tell."""
    if ops.get_default_graph()._distribution_strategy_stack or save_context.in_save_context():
        return function_context.make_function_context()
    return None


def is_watched(x: tf.Tensor) -> bool:
    """Whether a gradient tape or a forward accumulator follows `x`."""
    return bool(pywrap_tfe.TFE_Py_TapeSetPossibleGradientTypes([x]))


def record(name: str, y: tf.Tensor, operands: Sequence[tf.Tensor], backward: Callable[[tf.Tensor], Any]) -> None:
    """Puts one step on the active tapes and accumulators, which keep no tensor alive but through `backward`."""
    pywrap_tfe.TFE_Py_TapeSetRecordOperation(name, [y], list(operands), backward, None)


def execute_unrecorded(op_type: str, inputs: list[tf.Tensor], attributes: Any, ctx: Any, device: str) -> tf.Tensor:
    """Runs a raw op eagerly, unseen by tapes: they would keep all of a custom op's inputs and outputs."""
    if execute.execute is execute.quick_execute:  # Otherwise op callbacks, such as check_numerics, are on.
        return execute_plainly(op_type, inputs, attributes, ctx, device, 1)[0]
    return execute.execute(op_type, 1, inputs, attributes, ctx)[0]


def execute_plainly(op_type: str, inputs: list[tf.Tensor], attributes: Any, ctx: Any, device: str, count: int) -> Any:
    """The `count` outputs of a raw op, which neither tapes nor op callbacks see."""
    try:
        return pywrap_tfe.TFE_Py_Execute(ctx._context_handle, device, op_type, inputs, attributes, count)
    except core._NotOkStatusException as error:
        raise tf.errors.exception_type_from_error_code(error.code)(None, None, error.message) from None


def nothing_intercepts() -> bool:
    """Whether a function's call would go past no op callback and no cancellation manager."""
    return execute.execute is execute.quick_execute and cancellation.context() is None


def eager_constant(value: Any, dtype: int | None, ctx: Any) -> tf.Tensor:
    """`tf.constant` without its layers of Python. An eager context must exist already."""
    return EagerTensor(value, ctx.device_name, dtype)


def read_variable(variable: tf.Variable) -> tf.Tensor:
    """`tf.convert_to_tensor(variable)`, eagerly, in half the time."""
    return gen_array_ops.identity(variable)


def set_string_attribute(node: tf.Operation, name: str, value: str) -> None:
    node._set_attr(name, attr_value_pb2.AttrValue(s=value.encode()))


def gradient_function(node: tf.Operation) -> Any:
    """The function that differentiates `node`, or None if this process has none."""
    try:
        return ops.get_gradient_function(node)
    except LookupError:
        return None


def set_unsaved_gradient(node: tf.Operation, function: Callable[..., Any]) -> None:
    """Has `function` differentiate `node`, without a trace of it in the graph's definition."""
    node._gradient_function = function


def is_control_flow_body(graph: tf.Graph) -> bool:
    return getattr(graph, "is_control_flow_graph", False)


def extend_vectorizer(op_type: str, convert: Callable[[Any], Any]) -> None:
    """Lets `convert` vectorize nodes of `op_type`. Where it returns None, TensorFlow's converter does."""
    stock = pfor._pfor_converter_registry[op_type]
    pfor._pfor_converter_registry[op_type] = lambda inputs: convert(inputs) or stock(inputs)


def stacked(x: tf.Tensor) -> Any:
    """`x` as a vectorizer's result whose first axis runs over the iterations."""
    return pfor.wrap(x, True)


def is_keras_tensor(x: object) -> bool:
    """Whether `x` is a symbolic value of a functional model. Keras 2 does not export the class."""
    return type(x).__name__.endswith("KerasTensor")


def keras_version() -> tuple[int, ...]:
    """Its major and minor number, or just (2,)."""
    return tuple(int(part) for part in keras.version().split(".")[:2]) if hasattr(keras, "KerasTensor") else (2,)


def saved_as_registered(function: Any) -> Any:
    """Keras 3.0 to 3.6 save an activation by its `__name__`, and would load their own function of that name instead."""
    if (3, 0) <= keras_version() < (3, 7):
        function.__name__ = keras.utils.get_registered_name(function)
    return function


def skip_autograph(function: Any) -> Any:
    """Keeps AutoGraph out of `function`, without the wrapper that `do_not_convert` costs every eager call."""
    function.autograph_info__ = None
    return function


class SingleReplicaExtended(distribute_lib._DefaultDistributionExtended):
    """The default strategy's workings, which wrap no dataset or variable, with a scope that Keras remembers."""

    _scope = distribute_lib.StrategyExtendedV2._scope
    worker_devices = parameter_devices = ("/job:localhost/replica:0/task:0/device:CPU:0",)

    def variable_created_in_scope(self, v: Any) -> bool:
        return v._distribute_strategy in (None, self._container_strategy_weakref())


class _ObservedVariable(resource_variable_ops.ResourceVariable):
    _on_read: Callable[[], None]

    def _read_variable_op(self, *args: Any, **kwargs: Any) -> tf.Tensor:
        self._on_read()
        return super()._read_variable_op(*args, **kwargs)


def call_when_read(variable: Any, callback: Callable[[], None]) -> Any:
    """Has a plain `variable` call `callback` whenever Python reads it."""
    if type(variable) is resource_variable_ops.ResourceVariable:
        variable.__class__, variable._on_read = _ObservedVariable, callback
    return variable


def is_plain_variable(variable: object) -> bool:
    """Whether `variable` is one tensor on one device, which `assign_variable` may set."""
    return type(variable) in (ResourceVariable, _ObservedVariable, polymorphic_function.UnliftedInitializerVariable)


VariableSpec = resource_variable_ops.VariableSpec
assign_variable = gen_resource_variable_ops.assign_variable_op


def next_tensors(iterator: Any) -> list[tf.Tensor]:
    """The flat tensors of a dataset's next element, eagerly. `next` spends longer on their structure than on them."""
    try:
        return tf.raw_ops.IteratorGetNext(
            iterator=iterator._iterator_resource,
            output_types=iterator._flat_output_types,
            output_shapes=iterator._flat_output_shapes,
        )
    except tf.errors.OutOfRangeError:
        raise StopIteration from None


def is_default_strategy(strategy: Any) -> bool:
    return type(strategy) is distribute_lib._DefaultDistributionStrategy


def graphcore() -> Any:
    """The module `tensorflow.python.ipu`, or None unless this TensorFlow is Graphcore's."""
    name = "tensorflow.python.ipu"
    return importlib.import_module(name) if TF_VERSION == (2, 6) and importlib.util.find_spec(name) else None


OUTSIDE_COMPILATION = "_xla_outside_compilation"
"""The attribute of nodes that Graphcore's compiler hands back to the host."""

_INFERRED_SHAPES = "_xla_inferred_shapes"  # On every node of a pipeline stage or an outlined function.


def key_ipu_traces_by_device() -> None:
    """Makes Graphcore's strategies trace a function anew for the IPU, so that the host never runs that trace."""
    graphcore().ipu_strategy.IPUExtendedV1._retrace_functions_for_each_device = True


def is_registered_op(name: str) -> bool:
    return op_def_registry.get(name) is not None


def is_saving() -> bool:
    """Whether traces are being made for a SavedModel."""
    return bool(save_context.in_save_context())


@functools.lru_cache(maxsize=None)
def drop_when_loaded(attribute: str) -> None:
    """From now on, the functions of a SavedModel lose `attribute` from their nodes as they are loaded."""
    fix = function_deserialization.fix_node_def

    def fix_and_drop(node: Any, *args: Any, **kwargs: Any) -> None:
        if attribute in node.attr:
            del node.attr[attribute]
        fix(node, *args, **kwargs)

    function_deserialization.fix_node_def = fix_and_drop


def is_tracing_for_ipu() -> bool:
    """Whether ops traced now will be compiled for an IPU, and for nothing else."""
    if is_saving():
        return False
    is_keyed_by_device = tf.distribute.get_strategy().extended._retrace_functions_for_each_device
    graph = ops.get_default_graph()
    while graph is not None:
        if OUTSIDE_COMPILATION in graph._attr_scope_map:
            return False
        probe = device_util._FakeOperation()
        graph._apply_device_functions(probe)
        if probe.device:
            return _is_ipu(probe.device)
        if not (is_keyed_by_device or getattr(graph, "is_control_flow_graph", False)):
            return False  # The device is the caller's, and another caller may reuse the trace.
        graph = getattr(graph, "outer_graph", None)
    return _is_ipu(device_util.current())


def _is_ipu(device: str) -> bool:
    return bool(tf.DeviceSpec.from_string(device).device_type == "IPU")


def clone_function(function: Any, around: Callable[..., Any]) -> Any:
    """A tf.function like `function`, but with traces of its own, made by `around(python_function, *args, **kwargs)`."""
    return skip_autograph(function._clone(decorate(function.python_function, around)))


def decorate(function: Callable[..., Any], around: Callable[..., Any]) -> Any:
    """Calls `around(function, ...)`. TensorFlow sees the signature of `function`, and applies AutoGraph to it alone."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(wrapper.__wrapped__, *args, **kwargs)  # type: ignore[attr-defined]

    return tf.__internal__.decorator.make_decorator(function, wrapper)


def is_tf_function(function: object) -> bool:
    """Whether `function` is a tf.function that can be traced again."""
    return isinstance(function, tf.__internal__.function.Function)


def forget_unfinished_first_traces() -> None:
    """Lets each tf.function whose first trace is on this thread's stack make variables again, once that has failed."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is def_function.Function._initialize.__code__:
            frame.f_locals["self"]._variable_creation_config = frame.f_locals["self"]._stateful_fn = None


def replace_input(node: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    node._update_input(index, tensor)


def xla_placement(node: tf.Operation) -> tuple[Any, ...]:
    """What decides where and how XLA compiles `node`: its device, its control flow, and its scopes' attributes."""
    attributes = node.node_def.attr
    scopes = {name: attributes[name] for name in attributes if name.lower().startswith("_xla")}
    scopes.pop(_INFERRED_SHAPES, None)
    return node.device, node._control_flow_context, scopes


@contextlib.contextmanager
def placed_like(node: tf.Operation) -> Iterator[None]:
    """Gives the nodes made meanwhile the graph and the `xla_placement` of `node`.

    They always get a control flow context. Without one, `tf.function` would chain the stateful among them behind every
    stateful node that was made before, including those that will read them.
    """
    graph = node.graph
    device, control_flow, scopes = xla_placement(node)
    with graph.as_default(), graph.device(None), graph.device(device), graph._attr_scope(scopes):
        outer = graph._get_control_flow_context()
        graph._set_control_flow_context(control_flow or control_flow_ops.XLAControlFlowContext())
        try:
            yield
        finally:
            graph._set_control_flow_context(outer)


def note_shape_like(node: tf.Operation, y: tf.Tensor) -> None:
    """Stamps `y` with its shape if `node` has such a stamp. XLA needs it to send a value to the host."""
    if _INFERRED_SHAPES in node.node_def.attr:
        y.op._set_shape_list_attr(_INFERRED_SHAPES, [y.shape])


def copy_function(node: tf.Operation, name: str) -> Any:
    """A FuncGraph of the function `name`, which `node` calls, with the shapes that were known when it was traced."""
    graph = node.graph
    while graph._get_function(name) is None:
        graph = graph.outer_graph
    function = graph._get_function(name)
    definition = type(function.definition)()
    definition.CopyFrom(function.definition)
    traced = {op.name: op for op in function.graph.get_operations()}
    for node_def in definition.node_def:
        if node_def.name in traced:
            shapes = node_def.attr["_output_shapes"].list.shape
            del shapes[:]
            shapes.extend(y.shape.as_proto() for y in traced[node_def.name].outputs)
    with graph.as_default():
        copy = function_def_to_graph.function_def_to_graph(definition, [x.shape for x in function.graph.inputs])
    copy.function_attributes = dict(definition.attr)
    return copy


def define_function(node: tf.Operation, copy: Any) -> str:
    """Adds what `copy_function` returned to the graph of `node`, under a new name."""
    from tensorflow.python.eager.function import _EagerDefinedFunction  # TensorFlow 2.6.

    name = f"{copy.name}_ipu{ops.uid()}"
    _EagerDefinedFunction(name, copy, copy.inputs, copy.outputs, copy.function_attributes).add_to_graph(node.graph)
    return name


def set_attribute(node: tf.Operation, name: str, value: Any) -> None:
    node._set_attr(name, value)


def autograph(function: Any) -> Any:
    """`function` as `tf.function` would convert it, for a caller that is not itself converted."""
    enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    # Of a Keras model, only the user's own methods need converting.
    convert = autograph_api.convert(recursive=True, user_requested=inspect.isfunction(function), conversion_ctx=enabled)
    return convert(function)


def tracing_settings(function: Any) -> dict[str, Any]:
    """The arguments of `tf.function` that decide when `function` is traced again."""
    relaxes = "reduce_retracing" if TF_VERSION >= (2, 9) else "experimental_relax_shapes"
    return {
        "input_signature": getattr(function, "input_signature", None),
        relaxes: getattr(function, f"_{relaxes}", False),
    }


def traced_body(function: Any) -> Any:
    """What a new `tf.function` must call to take the place of `function`.

    A `tf.function` in a class body is opened up, as only the outermost one is bound to each instance. One that is
    loaded, already bound or compiled by XLA is more than its Python function, and is called whole.
    """
    is_bound = inspect.ismethod(inspect.unwrap(function, stop=inspect.ismethod))
    is_loaded = hasattr(function, "concrete_functions")
    if not isinstance(function, Function) or is_loaded or is_bound or function._jit_compile:
        return autograph(function)
    return autograph(function.python_function) if function._autograph else function.python_function
