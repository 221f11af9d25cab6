"""Chains of elementwise ops, alone and with their gradient."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from benchmarks import timing, workloads
from benchmarks.forms import FUNCTION_FORMS
from benchmarks.suite import VS_BETTER, VS_STOCK, Ratio, Row, Suite

SIZES = {"1K": 1_000, "1M": 1_000_000, "16M": 16_000_000}


def measure(name: str, dtype: str, size: int, seconds: float) -> Row:
    random = np.random.default_rng(0)
    arrays = [random.uniform(low, 2, size).astype(dtype) for low in (0.1, -2)]
    x, y = map(tf.constant, arrays)
    forms = {form: wrap(workloads.KERNELS[name]) for form, wrap in FUNCTION_FORMS.items()}
    forms["copy"] = tf.function(lambda x, y: (-x, -y) if name.endswith("+grad") else x + y)
    candidates = {form: functools.partial(function, x, y) for form, function in forms.items()}
    if size > SIZES["1K"] and importlib.util.find_spec("torch"):
        candidates["torch"] = _compiled_by_torch(name, arrays, expected=candidates["stock"]())
    return timing.interleaved(candidates, seconds)


def _compiled_by_torch(name: str, arrays: list[np.ndarray], expected: object) -> Callable[[], object]:
    import torch
    from torch.nn import functional

    forward = {
        "five_op_chain": lambda x, y: torch.reciprocal(1 + (1 + functional.softsign(torch.tanh(torch.relu(x)))) ** y),
        "power": lambda x, y: x**y,
        "gelu": lambda x, y: functional.gelu(x * y),
        "mish": lambda x, y: (x + y) * torch.tanh(functional.softplus(x + y)),
    }[name.partition("+")[0]]

    def with_gradient(x, y):
        value, pull_back = torch.func.vjp(lambda x: forward(x, y), x)
        return [value, *pull_back(y)]

    torch.compiler.reset()  # Or it would give up compiling after a few shapes.
    compiled = torch.compile(with_gradient if name.endswith("+grad") else forward, dynamic=False, fullgraph=True)
    call = functools.partial(compiled, *map(torch.tensor, arrays))
    for got, wanted in zip(tf.nest.flatten(call()), tf.nest.flatten(expected)):
        np.testing.assert_allclose(got[:1000].numpy(), wanted[:1000], rtol=1e-3, atol=1e-4)
    return call


SUITE = Suite(
    "Milliseconds a call. `copy` moves the same bytes through one trivial op; `torch` is `torch.compile`.",
    {
        f"{name} {dtype} {label}": functools.partial(measure, name, dtype, size)
        for label, size in SIZES.items()
        for dtype in ("float32", "float64")
        for name in workloads.KERNELS
    },
    ratios=(VS_STOCK, VS_BETTER, Ratio("vs torch", ("torch",))),
    groups=("1K", "1M,16M"),
    seconds=0.7,
)
