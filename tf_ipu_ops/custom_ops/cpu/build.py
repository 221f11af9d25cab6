"""Builds the shim: the C++ library through which TensorFlow calls the pass and runs generated code."""

from __future__ import annotations

import functools
import os
import platform
import shlex
import shutil
import subprocess
import textwrap
import time
from collections.abc import Sequence
from pathlib import Path

import tensorflow as tf

from tf_ipu_ops import cache
from tf_ipu_ops.compiler import header

SOURCES = Path(__file__).with_name("shim")
PREBUILT = Path(__file__).with_name("prebuilt")

# TensorFlow's headers must lay its classes out as its release build did, even if CXXFLAGS adds a sanitizer.
_RELEASE_LAYOUT = ("-DNDEBUG", "-DNDEBUG_SANITIZER", "-U__SANITIZE_ADDRESS__")
_FLAGS = ("-O2", "-fPIC", "-pthread", "-fvisibility-inlines-hidden", "-w", *_RELEASE_LAYOUT)
_TENSORFLOW_LIBRARIES = ("libtensorflow_framework.so.2", "libtensorflow_cc.so.2")
_RETRY_SECONDS = 24 * 3600  # A failure can have a cause that passes, such as a full disk.
_QUOTED_ERRORS = 3


class BuildError(RuntimeError):
    """The shim cannot be built. The message gives the cause and the fix."""


def shim_path(retry: bool = False) -> Path:
    """The shim for the installed TensorFlow: the wheel's if it fits, else the cache's, which is built if need be.

    A build that has failed in the last day fails again at once, unless the compiler has changed or `retry` is set.
    """
    if platform.system() != "Linux":
        raise BuildError(f"The shim builds on Linux only, not on {platform.system()}. Use a Linux container or WSL.")
    name = shim_name()
    prebuilt = PREBUILT / name
    return prebuilt if prebuilt.is_file() else cache.built_file(name, functools.partial(_build_once, retry))


def shim_name() -> str:
    """A file name that changes with the sources, the flags and the TensorFlow build, but not with where they are."""
    sources = [path for path in sorted(SOURCES.iterdir()) if path.suffix in (".cc", ".h")]
    key = cache.digest(
        *(part for path in sources for part in (path.name.encode(), path.read_bytes())),
        header(),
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


def _build_once(retry: bool, output: Path) -> None:
    command = compiler()
    program = Path(shutil.which(command[0]) or command[0]).resolve()
    attempt = cache.digest(output.name, *command, str(program), str(program.stat().st_mtime_ns))
    earlier = None if retry else cache.read(f"{attempt}.failed")
    if earlier:
        when, _, message = earlier.decode().partition("\n")
        if time.time() - float(when) < _RETRY_SECONDS:
            raise BuildError(message)
    try:
        _build([*command, *_flags()], output)
    except subprocess.CalledProcessError as error:
        log = cache.log_file(f"shim-{attempt}.log", f"$ {shlex.join(map(str, error.cmd))}\n{error.stdout}")
        message = _describe(error, log)
        if error.returncode > 0:  # A compiler that was killed says nothing about the next attempt.
            cache.write(f"{attempt}.failed", f"{time.time()}\n{message}".encode())
        raise BuildError(message) from None


def _describe(error: subprocess.CalledProcessError, log: Path) -> str:
    lines = error.stdout.replace(f"{SOURCES}/", "").splitlines()
    errors = [line for line in lines if "error" in line.lower()] or lines or [f"Exit status {error.returncode}."]
    quoted = "".join(f"  {textwrap.shorten(line, 200)}\n" for line in errors[:_QUOTED_ERRORS])
    return (
        f"The shim did not compile against TensorFlow {tf.version.VERSION}:\n{quoted}The log is {log}\n"
        "The build needs g++ 9 or later, or clang++ (choose with CXX), and room in the temporary directory. "
        "`python -m tf_ipu_ops build` tries again."
    )


def _build(command: Sequence[str], output: Path) -> None:
    # Linking against TensorFlow's huge libraries is slow, so empty ones with the same sonames stand in. The loader
    # finds the real ones already in the process.
    stubs = [output.with_name(name) for name in _TENSORFLOW_LIBRARIES if Path(tf.sysconfig.get_lib(), name).exists()]
    for stub in stubs:
        _run([*command, "-shared", "-xc++", os.devnull, f"-Wl,-soname,{stub.name}", "-o", stub])
    # One translation unit, because most of the time goes into TensorFlow's headers.
    unit = output.with_name("shim.cc")
    unit.write_text("".join(f"#include <{source.name}>\n" for source in sorted(SOURCES.glob("*.cc"))))
    output.with_name("plan_format.h").write_text(header())
    _run([*command, "-shared", f"-I{SOURCES}", f"-I{output.parent}", unit, "-Wl,--no-as-needed", *stubs, "-o", output])


def _run(command: Sequence[str | Path]) -> None:
    subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace", check=True)
