"""Stand-in for `tensorflow.python.ipu`."""

from . import (
    config,
    cross_replica_ops,
    custom_ops,
    ipu_infeed_queue,
    ipu_outfeed_queue,
    ipu_strategy,
    keras_extensions,
    utils,
)
from .functional_ops import outlined_function

__all__ = [
    "config",
    "cross_replica_ops",
    "custom_ops",
    "ipu_infeed_queue",
    "ipu_outfeed_queue",
    "ipu_strategy",
    "outlined_function",
    "utils",
]

keras_extensions.install()
