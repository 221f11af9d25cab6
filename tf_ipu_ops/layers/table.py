"""A layer for each op of the table."""

from __future__ import annotations

import inspect
from typing import Any, Mapping

from tf_ipu_ops import ops
from tf_ipu_ops.layers.base import OpLayer, register_with_keras
from tf_ipu_ops.ops import Op

_ARGUMENT_NAMES = {("Pow", "y"): "exponent"}


def _layer_class(op: Op) -> type:
    """Its arguments are the op's, after the first. An operand left at None is an input of the layer."""
    fixable = {_ARGUMENT_NAMES.get((op.name, name), name): name for name in op.inputs[1:]}
    defaults = {**dict.fromkeys(fixable), **op.parameters}
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature(
        [
            inspect.Parameter("self", kind),
            *(inspect.Parameter(name, kind, default=default) for name, default in defaults.items()),
            inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD),
        ]
    )

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            given = signature.bind(self, *args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"The {op.name} layer has the arguments {list(defaults)}: {error}.") from None
        constants = {operand: given[name] for name, operand in fixable.items() if given.get(name) is not None}
        bound = op.bind(**{name: given[name] for name in op.parameters if name in given})
        OpLayer.__init__(self, bound, constants, **given.get("kwargs", {}))

    def get_config(self: Any) -> dict[str, Any]:
        return {**OpLayer.get_config(self), **{name: getattr(self, name) for name in defaults}}

    def argument(name: str) -> property:
        if name in fixable:
            return property(lambda self: self._constants_config().get(fixable[name]))
        return property(lambda self: self.op.parameters[name])

    vars(__init__)["__signature__"] = signature
    usage = f" Call it on a list of {op.arity} tensors, or fix `{'`, `'.join(fixable)}` as numbers." if fixable else ""
    namespace = {
        "__init__": __init__,
        "__module__": "tf_ipu_ops.layers",
        "__doc__": f"{op.doc}\n\nThe layer for `tf_ipu_ops.{op.python_name}`.{usage}",
        "get_config": get_config,
        **{name: argument(name) for name in defaults},
    }
    return register_with_keras(type(OpLayer)(op.name, (OpLayer,), namespace))  # type: ignore[misc]


_by_op = {op: _layer_class(op) for op in dict.fromkeys(ops.FUNCTIONS.values())}
LAYERS: Mapping[str, type] = {
    "".join(word.capitalize() for word in name.split("_")): _by_op[op] for name, op in ops.FUNCTIONS.items()
}
