"""Builds the shim: the C++ library through which TensorFlow calls the pass and runs generated code."""

from __future__ import annotations

import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

import tensorflow as tf

from tf_ipu_ops import cache

SOURCES = Path(__file__).with_name("shim")
PREBUILT = Path(__file__).with_name("prebuilt")

# TensorFlow's headers must lay its classes out as its release build did, even if CXXFLAGS adds a sanitizer.
_RELEASE_LAYOUT = ("-DNDEBUG", "-DNDEBUG_SANITIZER", "-U__SANITIZE_ADDRESS__")
_FLAGS = ("-O2", "-fPIC", "-pthread", "-fvisibility-inlines-hidden", "-w", *_RELEASE_LAYOUT)
_TENSORFLOW_LIBRARIES = ("libtensorflow_framework.so.2", "libtensorflow_cc.so.2")


class BuildError(RuntimeError):
    """The shim cannot be built. The message gives the cause and the fix."""


def shim_path() -> Path:
    """The shim for the installed TensorFlow: the wheel's if it fits, else the cache's, which is built if need be."""
    if platform.system() != "Linux":
        raise BuildError(f"The shim builds on Linux only, not on {platform.system()}. Use a Linux container or WSL.")
    name = shim_name()
    prebuilt = PREBUILT / name
    return prebuilt if prebuilt.is_file() else cache.built_file(name, _build)


def shim_name() -> str:
    """A file name that changes with the sources, the flags and the TensorFlow build, but not with where they are."""
    sources = [path for path in sorted(SOURCES.iterdir()) if path.suffix in (".cc", ".h")]
    key = cache.digest(
        *(part for path in sources for part in (path.name.encode(), path.read_bytes())),
        *(flag for flag in _flags() if flag != f"-I{tf.sysconfig.get_include()}"),
        repr((tf.version.VERSION, tf.version.GIT_VERSION, tf.version.COMPILER_VERSION, platform.machine())),
        repr(sorted(tf.sysconfig.get_build_info().items())),
    )
    return f"shim-{key}.so"


def compiler() -> list[str]:
    """The command that runs the C++ compiler."""
    command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if shutil.which(command[0]) is None:
        raise BuildError(
            f"The C++ compiler {command[0]!r} was not found. Install one (apt install g++), name one in CXX, or "
            f"install a wheel that `make wheel` built for TensorFlow {tf.version.VERSION}."
        )
    return command


def _flags() -> list[str]:
    return [*tf.sysconfig.get_compile_flags(), *_FLAGS, *shlex.split(os.environ.get("CXXFLAGS", ""))]


def _build(output: Path) -> None:
    command = [*compiler(), *_flags()]
    # Linking against TensorFlow's huge libraries is slow, so empty ones with the same sonames stand in. The loader
    # finds the real ones already in the process.
    stubs = [output.with_name(name) for name in _TENSORFLOW_LIBRARIES if Path(tf.sysconfig.get_lib(), name).exists()]
    for stub in stubs:
        _run([*command, "-shared", "-xc++", os.devnull, f"-Wl,-soname,{stub.name}", "-o", stub])
    # One translation unit, because most of the time goes into TensorFlow's headers.
    unit = output.with_name("shim.cc")
    unit.write_text("".join(f"#include <{source.name}>\n" for source in sorted(SOURCES.glob("*.cc"))))
    _run([*command, "-shared", f"-I{SOURCES}", unit, "-Wl,--no-as-needed", *stubs, "-o", output])


def _run(command: Sequence[str | Path]) -> None:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        raise BuildError(
            f"The shim did not compile against TensorFlow {tf.version.VERSION}. It needs g++ 9 or later, or clang++ "
            f"(choose with CXX), and room in the temporary directory.\n$ {shlex.join(map(str, command))}\n"
            f"{result.stderr[:6000]}"
        )
