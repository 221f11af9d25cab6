"""Says what the pass would do to a function, without running it."""

from __future__ import annotations

from typing import Any, Callable

from tf_ipu_ops.grappler import control
from tf_ipu_ops.grappler.options import Options
from tf_ipu_ops.grappler.report import Report


def explain(fn: Callable[..., Any], *args: Any, **options: Any) -> Report:
    """The report on what would really run for `fn(*args)`. It changes no variable."""
    return control.rehearse(fn, args, Options.parse("explain", options) if options else None)
