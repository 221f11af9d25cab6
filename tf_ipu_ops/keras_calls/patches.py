"""The one module that changes Keras, and puts it back."""

from __future__ import annotations

import functools
import sys
import weakref
from typing import Any, NamedTuple

import tensorflow as tf
import wrapt

from tf_ipu_ops import compat, locks
from tf_ipu_ops.keras_calls import keras2, keras3
from tf_ipu_ops.keras_calls.fingerprints import fingerprint

_KINDS: dict[str, Any] = {"keras": keras3, "tf_keras": keras2}
_ABSENT = object()


class _Change(NamedTuple):
    owner: Any
    name: str
    original: Any
    replacement: Any


_lock = locks.fork_safe()
_everywhere = False
_strategies: weakref.WeakSet[tf.distribute.Strategy] = weakref.WeakSet()
_changes: dict[Any, list[_Change]] = {}
"""For each trainer module that has been dealt with, the places that are now changed."""


def set_everywhere(wanted: bool) -> bool:
    """Sets whether to speed up the calls of models that have no distribution strategy. Returns the last setting."""
    global _everywhere
    before, _everywhere = _everywhere, wanted
    _update()
    return before


def add_strategy(strategy: tf.distribute.Strategy) -> None:
    """Speeds up the calls of models under `strategy`, which must have one replica and leave datasets as they are."""
    _strategies.add(strategy)
    _update()


def findings() -> dict[str, str | None]:
    """For each Keras that has been imported, why it is left alone, or None if its calls can be sped up."""
    with _lock:
        return {package: _obstacle(package) for package in _KINDS if package in sys.modules}


def _applies(strategy: Any) -> bool:
    return _everywhere if compat.is_default_strategy(strategy) else strategy in _strategies


def _update(imported: Any = None) -> None:
    is_wanted = _everywhere or bool(_strategies)
    if is_wanted and imported is None:
        _watch_imports()
    with _lock:
        if not is_wanted:
            while _changes:
                _restore(_changes.popitem()[1])
            return
        for package, kind in _KINDS.items():
            trainer = sys.modules.get(kind.TRAINER)
            if trainer is not None and trainer not in _changes and (trainer is imported or _is_loaded(trainer)):
                _changes[trainer] = [] if _obstacle(package) else _replace(kind.replacements(trainer, _applies))


@functools.lru_cache(maxsize=None)
def _watch_imports() -> None:
    """A script may import its Keras later, and only then choose the back end."""
    for kind in _KINDS.values():
        wrapt.register_post_import_hook(_update, kind.TRAINER)


def _is_loaded(module: Any) -> bool:
    return not getattr(module.__spec__, "_initializing", False)


def _obstacle(package: str) -> str | None:
    kind = _KINDS[package]
    trainer = sys.modules.get(kind.TRAINER)
    if not compat.HAS_FUNCTION_TYPES:
        return "TensorFlow is older than 2.16."
    backend = getattr(sys.modules.get(f"{package}.src.backend.config"), "backend", lambda: "tensorflow")()
    if backend != "tensorflow":
        return f"its back end is {backend}."
    if _changes.get(trainer):
        return None
    try:
        owners = kind.owners(trainer)
    except (AttributeError, KeyError):
        return "its training code is not where it is expected."
    for place, known in kind.FINGERPRINTS.items():
        owner, name = place.split(".")
        function = getattr(owners[owner], name, None)
        found = "-" if function is None else fingerprint(function.__code__) if hasattr(function, "__code__") else "?"
        if found not in known.split():
            return f"{place} is not as expected (its fingerprint is {found})."
    return None


def _replace(replacements: list[tuple[Any, str, Any]]) -> list[_Change]:
    changes = [_Change(owner, name, vars(owner).get(name, _ABSENT), new) for owner, name, new in replacements]
    for change in changes:
        setattr(change.owner, change.name, change.replacement)
    return changes


def _restore(changes: list[_Change]) -> None:
    for owner, name, original, replacement in changes:
        if vars(owner).get(name) is not replacement:
            continue  # Another library has changed the place since, and its change must stay.
        if original is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
