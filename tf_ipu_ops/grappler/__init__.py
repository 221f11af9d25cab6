"""The graph pass: patterns, fusion and in-place selection. `pipeline.py` lists its steps."""

from __future__ import annotations

from tf_ipu_ops.grappler.control import disable, enable, enabled, mark_trace, optimize
from tf_ipu_ops.grappler.hook import PassFailedWarning

__all__ = ["PassFailedWarning", "disable", "enable", "enabled", "mark_trace", "optimize"]
