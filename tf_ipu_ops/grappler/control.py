"""The ways to turn the pass on, and the choice of options for each function that TensorFlow is about to run."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import inspect
import json
import uuid
from typing import Any, Callable, Iterator

import tensorflow as tf

from tf_ipu_ops import compat, direct_call
from tf_ipu_ops.custom_ops import binding
from tf_ipu_ops.grappler import hook, pipeline, repeats, tracing
from tf_ipu_ops.grappler.graph import Graph
from tf_ipu_ops.grappler.options import PACKAGE_OPS_ONLY, Options
from tf_ipu_ops.grappler.record import Record, Runs

_OPTIONS_ATTRIBUTE = "_ipu_options"
_REHEARSAL_ATTRIBUTE = "_ipu_rehearsal"
"""The shim cancels a function that has it, once the pass has seen that function."""
_PROCESS = uuid.uuid4().hex
"""Marks travel with exports. Those of another process mean nothing here."""
_ITERATOR_PREFIX = "__inference__remote_"
"""A distributed dataset makes several such functions in every epoch, which would crowd the user's out of `records`."""

_everywhere: Options | None = None
_records: collections.deque[Record] = collections.deque(maxlen=64)
_explained: dict[str, Record] = {}

observers: list[Callable[[Record], None]] = []
"""They are given all that `remember` is."""


def enable(**options: Any) -> None:
    """Applies the pass to every function that first runs from now on, Keras's `fit` and `predict` among them.

    Args:
        **options: `fuse`, `inplace`, `patterns`, `inplace_priorities`, `precision` and `keep_float32`.
    """
    _set_everywhere(Options.parse("enable", options))


def disable() -> None:
    """Undoes `enable`. A function that has already run keeps the form that it had."""
    if _everywhere is not None:
        _set_everywhere(None)


@contextlib.contextmanager
def enabled(**options: Any) -> Iterator[None]:
    """`enable` for the length of a `with` block."""
    before = _everywhere
    enable(**options)
    try:
        yield
    finally:
        _set_everywhere(before)


def _set_everywhere(options: Options | None) -> None:
    global _everywhere
    _everywhere = options
    if _start():
        hook.want_every_function(options is not None)


def optimize(fn: Callable[..., Any] | None = None, *, input_signature: Any = None, **options: Any) -> Any:
    """`fn` as a `tf.function` with the pass. It is also a decorator, with or without options.

    Args:
        fn: A Python function or method, a `tf.function`, whose settings are kept, or a Keras model.
        input_signature: As for `tf.function`.
        **options: `fuse`, `inplace`, `patterns`, `inplace_priorities`, `precision` and `keep_float32`.
    """
    parsed = Options.parse("optimize", options)
    if fn is None:
        return functools.partial(optimize, input_signature=input_signature, **options)
    if not callable(fn):
        raise TypeError(f"optimize needs a function or a model. Received: {fn!r}")
    settings = compat.tracing_settings(fn)
    if input_signature is not None:
        settings["input_signature"] = input_signature
    return direct_call.function(_marked(fn, compat.traced_body(fn), parsed), fn, autograph=False, **settings)


def rehearse(fn: Callable[..., Any], args: tuple[Any, ...], options: Options | None) -> Record:
    """The record of `fn(*args)`, which is prepared as for a real call and then not run.

    A `tf.TensorSpec` among `args` keeps its open sizes.
    With no `options`, those apply that `fn` was optimized with, or else `enable`'s, or else the defaults.
    """
    ticket = uuid.uuid4().hex
    marked = _marked(fn, compat.autograph(fn), options, ticket)
    function = tf.function(marked, autograph=False, **compat.tracing_settings(fn))
    if not _start():
        return Record(function.python_function.__name__)
    with tracing.harmless(fn, args):
        concrete = function.get_concrete_function(*args)
    with contextlib.suppress(tf.errors.CancelledError):
        concrete(*tracing.stand_ins(args))
    return _explained.pop(ticket, None) or Record(function.python_function.__name__)


def records() -> list[Record]:
    """The records of the last 64 functions that the pass has seen, oldest first."""
    return list(_records)


def remember(record: Record) -> None:
    _records.append(record)
    for observe in observers:
        observe(record)


def _marked(fn: Any, body: Callable[..., Any], options: Options | None, ticket: str = "") -> Callable[..., Any]:
    """A function that marks its trace and calls `body`, with the name and parameters of `fn`."""

    def marked(*args: Any, **kwargs: Any) -> Any:
        mark_trace(options, ticket)
        return body(*args, **kwargs)

    marked.__name__, marked.__doc__ = getattr(fn, "__name__", type(fn).__name__), fn.__doc__
    source = inspect.unwrap(fn, stop=inspect.ismethod)
    if inspect.ismethod(source) or inspect.isfunction(source):
        marked.__signature__ = inspect.signature(source if inspect.ismethod(source) else fn)  # type: ignore[attr-defined]
    return marked


def mark_trace(options: Options | None, ticket: str = "") -> None:
    """Asks for the pass on the function that is being traced, and on any function that it is inlined into."""
    graph = tf.compat.v1.get_default_graph()
    if tf.executing_eagerly() or not hasattr(graph, "control_outputs") or not _start():
        return
    fields = options and {**vars(options), "patterns": sorted(options.patterns)}
    compat.drop_when_loaded(_OPTIONS_ATTRIBUTE)  # An export runs here as it does in any other process.
    mark = tf.no_op("ipu_options")
    compat.set_string_attribute(mark, _OPTIONS_ATTRIBUTE, json.dumps([_PROCESS, ticket, fields]))
    if ticket:
        compat.set_string_attribute(mark, _REHEARSAL_ATTRIBUTE, ticket)
    graph.control_outputs.append(mark)


def _start() -> bool:
    return hook.start(_handle)


def _handle(graph: Graph, function: str) -> hook.Answer:
    """The options of the outermost mark hold."""
    nodes = [node for node in graph if _OPTIONS_ATTRIBUTE in node.attributes]
    nodes.sort(key=lambda node: (node.name.count("/"), node.name))
    marks = [
        mark[1:] for mark in (json.loads(node.attribute(_OPTIONS_ATTRIBUTE)) for node in nodes) if mark[0] == _PROCESS
    ]
    ticket = next((ticket for ticket, _ in marks if ticket), None)
    chosen = [Options.parse("optimize", fields) for _, fields in marks if fields]
    options = chosen[0] if chosen else _everywhere or (Options() if ticket else PACKAGE_OPS_ONLY)
    if ticket:
        _explained[ticket] = dataclasses.replace(
            pipeline.run(graph, options, function), runs=functools.partial(Runs, 0)
        )
        return hook.Answer()
    record, tally, is_new = repeats.run_once(graph, options, function)
    is_listed = options is not PACKAGE_OPS_ONLY and not function.startswith(_ITERATOR_PREFIX)
    if is_new and is_listed:
        remember(record)
    rewritten = None if record.graph_def is record.original_graph_def else record.graph_def
    return hook.Answer(rewritten, tally.number if tally and (is_listed or rewritten) else 0)


binding.before_first_mark.append(_start)  # type: ignore[arg-type]
