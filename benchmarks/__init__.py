"""Speed and memory beside stock TensorFlow and XLA. Run `python -m benchmarks --help`."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
