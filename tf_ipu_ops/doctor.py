"""Says which back end will run here and why, and tests it."""

from __future__ import annotations

import os
import platform
import textwrap
import warnings
from typing import Callable

import numpy as np
import tensorflow as tf
from tabulate import tabulate

from tf_ipu_ops import cache, compat, compiler, functions, keras_calls
from tf_ipu_ops.custom_ops.cpu import build, runtime
from tf_ipu_ops.custom_ops.poplar import build as poplar_build
from tf_ipu_ops.reporting.picture import Picture
from tf_ipu_ops.reporting.report import reports
from tf_ipu_ops.reporting.summary import byte_size, counted
from tf_ipu_ops.strategy import IPUStrategy


class Fault(Exception):
    """Something that the user should fix."""


def examine() -> tuple[str, bool]:
    """The findings as a table, and whether all is well."""
    rows, healthy = [], True
    for subject, check in _CHECKS.items():
        try:
            verdict, finding = "ok", check()
        except Exception as error:  # A broken installation is what this is run on.
            verdict, finding = "FAULT", str(error) if isinstance(error, Fault) else f"{type(error).__name__}: {error}"
            healthy = False
        lines = (
            textwrap.fill(line, 90, break_on_hyphens=False, break_long_words=False) for line in finding.splitlines()
        )
        rows.append((subject, verdict, "\n".join(lines)))
    return tabulate(rows, tablefmt="plain"), healthy


def _versions() -> str:
    keras = "Keras 3" if compat.KERAS_3 else "Keras 2"
    return f"Python {platform.python_version()}, TensorFlow {tf.version.VERSION}, {keras}, {platform.platform()}"


def check_cpu() -> str:
    """Builds and loads the shim, even if a build has failed. The runtime warns only if it is off unasked."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", runtime.SlowPathWarning)
        reason = runtime.unavailable_reason(retry=True)
    if reason is None:
        host = compiler.host().target
        processor = f"{host.cpu} with {host.vector_bytes * 8}-bit vectors"
        return f"Generated code runs, for {processor}. Its shim is {build.shim_path()}"
    if any(warning.category is runtime.SlowPathWarning for warning in caught):
        raise Fault(f"Stock TensorFlow ops run. {reason}")
    return f"Stock TensorFlow ops run. {reason}"


def _ipu() -> str:
    if compat.graphcore():
        return f"IPUStrategy runs on Graphcore's TensorFlow, with the Poplar library {poplar_build.library_path()}."
    if poplar_build.sdk_enabled():
        raise Fault("A Poplar SDK is enabled, but this TensorFlow is not Graphcore's. Install the SDK's wheels.")
    return "None, so IPUStrategy runs on the host. For an IPU, enable the Poplar SDK and install its wheels."


def _gpu() -> str:
    count = len(tf.config.get_visible_devices("GPU"))
    return f"{counted(count, 'GPU')}. Ops placed there run in their stock form." if count else "None."


def _keras() -> str:
    return "\n".join(
        f"fit, evaluate and predict of {package} are {f'left alone, as {obstacle}' if obstacle else 'sped up.'}"
        for package, obstacle in keras_calls.findings().items()
    )


def _cache() -> str:
    try:
        if not os.access(cache.directory(), os.W_OK):
            raise PermissionError("it is read-only")
        return f"{cache.location()} holds {byte_size(cache.size_bytes())} of at most {cache.limit_bytes() >> 20} MiB."
    except OSError as error:
        raise Fault(cache.explain_unusable(error)) from None


def _drawing() -> str:
    try:
        Picture().pipe("svg")
    except OSError as error:
        return f"Only to .dot files. {error}"
    return "Graphviz draws pictures."


def _self_test() -> str:
    tanh = functions.FUNCTIONS["tanh"]

    def value_and_gradient(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = x * tanh(x) + tf.exp(x)
        return y, tape.gradient(y, x)

    x = np.linspace(-3, 3, 10_001, dtype="float32")
    expected = (x * np.tanh(x) + np.exp(x), np.tanh(x) + x / np.cosh(x) ** 2 + np.exp(x))
    strategy = IPUStrategy()
    with tf.device("CPU:0"):
        eager = value_and_gradient(tf.constant(x))
        with strategy.scope():
            traced = strategy.run(tf.function(value_and_gradient), (tf.constant(x),))
    np.testing.assert_allclose([eager, traced], [expected] * 2, rtol=1e-4, atol=1e-5)
    if runtime.available() and not any(report.kernels for report in reports()):
        raise Fault("The answers are right, but the pass made no kernel. Any warning above says why.")
    return "Values and gradients match NumPy's, eagerly and under IPUStrategy."


_CHECKS: dict[str, Callable[[], str]] = {
    "Versions": _versions,
    "CPU": check_cpu,
    "IPU": _ipu,
    "GPU": _gpu,
    "Keras": _keras,
    "Cache": _cache,
    "Drawing": _drawing,
    "Self-test": _self_test,
}
