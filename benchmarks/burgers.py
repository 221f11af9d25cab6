"""DeepXDE on Burgers' equation, set up as in its own example: a library that knows nothing of the pass."""

from __future__ import annotations

import contextlib
import importlib.util
import io
import logging
import os

import keras
import numpy as np

from benchmarks import timing
from benchmarks.forms import FUNCTION_FORMS, called_as
from benchmarks.suite import Row, Suite

ITERATIONS_A_TURN = 500
TURNS = 4


def measure(seconds: float) -> Row:
    return timing.in_new_process(_train)  # DeepXDE changes TensorFlow's global settings.


def _train() -> Row:
    os.environ["DDE_BACKEND"] = "tensorflow"
    logging.disable(logging.WARNING)  # AutoGraph remarks at length on the lambdas inside DeepXDE.
    with contextlib.redirect_stdout(io.StringIO()):
        models = {form: _model(use_xla=form == "XLA") for form in FUNCTION_FORMS}
        turns = {form: called_as(form, model.train, iterations=ITERATIONS_A_TURN) for form, model in models.items()}
        times = timing.interleaved(turns, seconds=0, min_rounds=TURNS)
    losses = {f"{form} loss": float(models[form].train_state.best_loss_train) for form in ("stock", "ours")}
    return {**{form: time / ITERATIONS_A_TURN for form, time in times.items()}, **losses}


def _model(use_xla: bool):
    """u_t + u u_x = (0.01 / pi) u_xx on [-1, 1], from u = -sin(pi x), with u = 0 at both ends."""
    import deepxde as dde

    def residual(points, u):
        u_x, u_t = (dde.grad.jacobian(u, points, j=axis) for axis in (0, 1))
        return u_t + u * u_x - 0.01 / np.pi * dde.grad.hessian(u, points, i=0, j=0)

    keras.utils.set_random_seed(0)
    dde.config.enable_xla_jit(use_xla)
    domain = dde.geometry.GeometryXTime(dde.geometry.Interval(-1, 1), dde.geometry.TimeDomain(0, 0.99))
    conditions = [
        dde.icbc.DirichletBC(domain, lambda points: 0, lambda _, at_end: at_end),
        dde.icbc.IC(domain, lambda points: -np.sin(np.pi * points[:, :1]), lambda _, at_start: at_start),
    ]
    data = dde.data.TimePDE(domain, residual, conditions, num_domain=2540, num_boundary=80, num_initial=160)
    model = dde.Model(data, dde.nn.FNN([2, 20, 20, 20, 1], "tanh", "Glorot normal"))
    model.compile("adam", lr=1e-3)
    return model


SUITE = Suite(
    f"Milliseconds an iteration of DeepXDE's `train`, and the best loss in {(TURNS + 2) * ITERATIONS_A_TURN:,} "
    "iterations from the same seed.",
    {"deepxde": measure} if importlib.util.find_spec("deepxde") else {},
)
