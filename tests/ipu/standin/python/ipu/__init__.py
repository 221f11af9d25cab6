"""Stand-in for `tensorflow.python.ipu`."""

from . import config, custom_ops, ipu_strategy

__all__ = ["config", "custom_ops", "ipu_strategy"]
