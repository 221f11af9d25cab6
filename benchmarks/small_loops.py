"""More loops, mostly over small tensors, among them TensorFlow Probability's Dormand-Prince solver and NUTS."""

from __future__ import annotations

from benchmarks import iterations, loops

SUITE = loops.suite(iterations.WORKLOADS)
