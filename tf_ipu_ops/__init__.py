"""Custom ops and a graph pass that make TensorFlow models faster and leaner.

Every op of the table is a function here (`relu`, `gelu`, `pow`, ...) and a Keras layer in `layers`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable

from tf_ipu_ops import formulas, functions, layers
from tf_ipu_ops.custom_ops.cpu.runtime import SlowPathWarning
from tf_ipu_ops.functions import elementwise
from tf_ipu_ops.grappler import PassFailedWarning, disable, enable, enabled, optimize
from tf_ipu_ops.reporting.explain import explain
from tf_ipu_ops.reporting.report import reports
from tf_ipu_ops.strategy import IPUStrategy

globals().update(functions.FUNCTIONS)
__all__ = [
    "IPUStrategy",
    "PassFailedWarning",
    "SlowPathWarning",
    "disable",
    "elementwise",
    "enable",
    "enabled",
    "explain",
    "formulas",
    "layers",
    "optimize",
    "reports",
]
__all__ += functions.FUNCTIONS

if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., Any]: ...
