"""Times Keras's calls with each form in a process of its own, as Keras has one back end and one state in each."""

from __future__ import annotations

import concurrent.futures
import functools
import gc
import importlib.util
import multiprocessing
import os
import random
import statistics
import time
import timeit
from collections.abc import Callable, Mapping
from typing import Any

from benchmarks.suite import Row

FORMS = ("stock", "XLA", *(["JAX"] if importlib.util.find_spec("jax") else []), "ours")
_BURST_SECONDS = 0.05

Maker = Callable[[], Callable[[], Any]]
_calls: dict[str, tuple[Callable[[], Any], int]] = {}
"""In a worker: its calls, and how many of each make a burst."""


def interleaved(makers: Mapping[str, Maker], seconds: float, min_rounds: int = 5) -> tuple[Row, dict[str, Any]]:
    """Each column's median milliseconds a call, and the result of its first call.

    A column's name begins with its form. The processes take turns in a changing order, and one runs at a time.
    """
    workers = {column: _worker(column.split()[0]) for column in makers}
    started = {column: workers[column].submit(_prepare, column, make) for column, make in makers.items()}
    results = {column: future.result() for column, future in started.items()}
    samples: dict[str, list[float]] = {column: [] for column in makers}
    order, shuffle = list(makers), random.Random(0).shuffle
    deadline = time.perf_counter() + seconds
    while len(samples[order[0]]) < min_rounds or time.perf_counter() < deadline:
        for column in order:
            samples[column].append(workers[column].submit(_turn, column).result())
        shuffle(order)
    for column in makers:
        workers[column].submit(_forget, column).result()
    return {column: statistics.median(times) for column, times in samples.items()}, results


def _worker(form: str) -> concurrent.futures.Executor:
    return _start("stock" if form == "XLA" else form)


@functools.lru_cache(maxsize=None)
def _start(form: str) -> concurrent.futures.Executor:
    return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _set_up, (form,))


def _set_up(form: str) -> None:
    os.environ["KERAS_BACKEND"] = "jax" if form == "JAX" else "tensorflow"
    if form == "ours":
        importlib.import_module("tf_ipu_ops").enable()


def _prepare(column: str, make: Maker) -> Any:
    call = make()
    result = call()
    _calls[column] = call, max(1, int(_BURST_SECONDS / timeit.timeit(call, number=1)))
    return result


def _turn(column: str) -> float:
    """A burst of calls, led by an untimed one that refills the caches unless the call is long."""
    call, repeats = _calls[column]
    if repeats > 1:
        call()
    return timeit.timeit(call, gc.enable, number=repeats) * 1e3 / repeats


def _forget(column: str) -> None:
    del _calls[column]
    gc.collect()
