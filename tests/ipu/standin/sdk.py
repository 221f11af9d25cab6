"""Builds the stand-in, and enables it as the SDK's own script enables the real one."""

from __future__ import annotations

import concurrent.futures
import ctypes
import functools
import hashlib
import importlib
import os
import subprocess
import sys
from pathlib import Path

import filelock
import tensorflow as tf

HERE = Path(__file__).parent
BUILDS = HERE.parents[2] / "build" / "ipu-standin"
LIBRARIES = ("poplar", "poputil", "popops", "popnn", "plugin")  # Each may need those before it.


@functools.lru_cache(maxsize=None)
def directory() -> Path:
    """Where the built libraries are."""
    sources = sorted(path for path in HERE.rglob("*.[ch]pp") if path.name != "user_op.cpp")
    path = BUILDS / _digest(sources)
    path.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(BUILDS / "lock"), concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(lambda build: build(), [functools.partial(_build_libraries, path), _build_user_op]))
    return path


def enable() -> None:
    """Makes the stand-in visible to the compiler, the loader and `import`."""
    os.environ.update(POPLAR_SDK_ENABLED=str(directory()), CPATH=str(HERE / "include"), LIBRARY_PATH=str(directory()))
    importlib.import_module("tensorflow.python").__path__.append(str(HERE / "python"))
    sys.path.append(str(HERE / "addons"))
    plugin()


@functools.lru_cache(maxsize=None)
def plugin() -> ctypes.CDLL:
    """Loads every library, so that the loader knows them by name, and returns the plugin."""
    return [ctypes.CDLL(str(directory() / f"lib{name}.so")) for name in LIBRARIES][-1]


def user_op_path() -> Path:
    return BUILDS / f"user_op-{_digest([HERE / 'src/user_op.cpp', HERE / 'src/plugin.hpp'])}.so"


def _digest(paths: list[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]


def _compile(output: Path, *arguments: str | Path) -> None:
    if not output.exists():
        partial = output.with_suffix(".partial")
        subprocess.run(["g++", "-shared", "-fPIC", *arguments, "-o", partial], check=True)
        os.replace(partial, output)


def _build_libraries(path: Path) -> None:
    for index, name in enumerate(LIBRARIES):
        flags = ["-std=c++17", "-O1", "-Wall", f"-I{HERE}/include", f"-L{path}", f"-Wl,-soname,lib{name}.so"]
        links = [f"-l{earlier}" for earlier in LIBRARIES[:index]]
        _compile(path / f"lib{name}.so", *flags, HERE / "src" / f"{name}.cpp", *links, "-ldl")


def _build_user_op() -> None:
    # Only TensorFlow's Python extension exports XLA. An empty library with the plugin's name stands in while linking.
    stub = BUILDS / "stub.so"
    _compile(stub, "-xc++", os.devnull, "-Wl,-soname,libplugin.so")
    extension = Path(tf.sysconfig.get_lib(), "python", "_pywrap_tensorflow_internal.so")
    flags = ["-std=c++14", "-DNDEBUG", "-w", *tf.sysconfig.get_compile_flags(), "-Wl,--no-as-needed"]
    _compile(user_op_path(), *flags, HERE / "src/user_op.cpp", stub, extension, *tf.sysconfig.get_link_flags())
