"""Custom ops and a graph pass that make TensorFlow models faster and leaner.

Every op of the table is a function here (`relu`, `gelu`, `pow`, ...) and a Keras layer in `layers`.
"""

from __future__ import annotations

import sys
import traceback
from typing import TYPE_CHECKING, Any, Callable

from tf_ipu_ops import installation


def _is_command_line() -> bool:
    """Whether `python -m tf_ipu_ops` is starting. Its `run` and `doctor` must begin without TensorFlow."""
    *_, (outermost, _) = traceback.walk_stack(sys._getframe())
    return outermost.f_code.co_name == "_run_module_as_main" and outermost.f_locals.get("mod_name") == __name__


if not _is_command_line():
    installation.import_tensorflow()

    from tf_ipu_ops import formulas, functions, layers
    from tf_ipu_ops.custom_ops.cpu.runtime import SlowPathWarning
    from tf_ipu_ops.functions import elementwise
    from tf_ipu_ops.grappler import PassFailedWarning, optimize
    from tf_ipu_ops.reporting.explain import explain
    from tf_ipu_ops.reporting.report import reports
    from tf_ipu_ops.strategy import IPUStrategy
    from tf_ipu_ops.switch import disable, enable, enabled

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
