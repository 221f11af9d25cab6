"""Makes Keras's `fit`, `evaluate`, `predict` and `*_on_batch` cost little more than the steps inside them.

`patches.py` alone changes Keras. `keras3.py` and `keras2.py` say where, and with what.
"""

from __future__ import annotations

from tf_ipu_ops.keras_calls.patches import add_strategy, findings, set_everywhere

__all__ = ["add_strategy", "findings", "set_everywhere"]
