"""Python runs this as it starts, in the script of `run` and in each of its workers. See `../launch.py`.

It turns the pass on once the process has imported TensorFlow for itself. Until then it imports nothing that the script
could notice, and it never imports Keras: the script may yet set the variables that choose one.
"""

from __future__ import annotations

import atexit
import importlib.machinery
import importlib.util
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

_HERE = os.path.dirname(__file__)
_PACKAGE = "tf_ipu_ops"


def _package_spec() -> Any:
    return importlib.machinery.PathFinder.find_spec(_PACKAGE, [os.path.abspath(f"{_HERE}/../../..")])


class _Run:
    """An import finder, which sees when the imports of TensorFlow and of the package begin and end."""

    def __init__(self, settings: str, journal: str) -> None:
        self._settings, self._journal = settings, journal
        self._open_imports = 0
        self._is_on = False
        self._bare_package = importlib.util.module_from_spec(_package_spec())

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name == _PACKAGE:
            spec = _package_spec()
            spec.loader.create_module = lambda spec: self._bare_package  # It has the submodules that we imported.
        elif name == "tensorflow":
            finders = (finder for finder in sys.meta_path[sys.meta_path.index(self) :] if finder is not self)
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        else:
            return None
        if spec and spec.loader:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: self._watch(execute, module)
        return spec

    def _watch(self, execute: Any, module: ModuleType) -> None:
        self._open_imports += 1
        try:
            execute(module)
        finally:
            self._open_imports -= 1
        if not self._open_imports and not self._is_on:
            self._is_on = True
            try:
                self._import("recorder").start(self._journal, self._settings)
            except Exception as error:  # The script's `import tensorflow` has succeeded, and must not fail for us.
                self._import("journal").note_problem(self._journal, f"{type(error).__name__}: {error}")

    def _import(self, name: str) -> Any:
        """A module of `running`, without the package's `__init__`, which binds the layers to a Keras."""
        is_ours = _PACKAGE not in sys.modules
        sys.modules.setdefault(_PACKAGE, self._bare_package)
        try:
            return importlib.import_module(f"{_PACKAGE}.running.{name}")
        finally:
            if is_ours:
                del sys.modules[_PACKAGE]

    def sum_up(self, script_pid: int) -> None:
        if os.getpid() == script_pid:
            self._import("journal").close(self._journal)


def _start() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != _HERE]
    prefix, _, rest = os.environ.get("TF_IPU_OPS_RUN", "").partition("\n")
    if prefix == sys.prefix:  # A Python of another environment may lack what the package needs.
        script_pid, settings, journal = rest.split("\n", 2)
        run = _Run(settings, journal)
        sys.meta_path.insert(0, run)
        atexit.register(run.sum_up, int(script_pid))  # The first to be registered runs last.
    hidden = importlib.machinery.PathFinder.find_spec(__name__)
    if hidden and hidden.loader:
        sys.modules[__name__] = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(sys.modules[__name__])


if __name__ == "sitecustomize":
    _start()
