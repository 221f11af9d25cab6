"""Builds the library that Graphcore's TensorFlow loads, against the Poplar SDK that is enabled."""

from __future__ import annotations

import functools
import os
import shlex
import shutil
import subprocess
from pathlib import Path

from tf_ipu_ops import cache

SOURCES = Path(__file__).with_name("src")

# The enabled SDK supplies the search paths. std::string crosses the plugin's boundary with the compiler's default ABI,
# so TensorFlow's own flags must stay out.
_FLAGS = ("-std=c++17", "-O2", "-shared", "-fPIC")
_LIBRARIES = ("-lpopnn", "-lpopops", "-lpoputil", "-lpoplar")
_ENABLE = "Run `source <SDK directory>/enable`, or `source <SDK directory>/poplar-*/enable.sh`, and start Python again."


class SdkError(RuntimeError):
    """The Poplar library cannot be built. The message gives the cause and the fix."""


def sdk_enabled() -> bool:
    return bool(os.environ.get("POPLAR_SDK_ENABLED"))


def library_path() -> Path:
    """The library, which is built if the cache lacks it."""
    if not sdk_enabled():
        raise SdkError(f"No Poplar SDK is enabled: POPLAR_SDK_ENABLED is not set. {_ENABLE}")
    compiler = shlex.split(os.environ.get("CXX", "")) or ["g++"]
    command = (*compiler, *_FLAGS, *shlex.split(os.environ.get("CXXFLAGS", "")))
    return _library(os.path.realpath(os.environ["POPLAR_SDK_ENABLED"]), command)


@functools.lru_cache(maxsize=None)
def _library(sdk: str, command: tuple[str, ...]) -> Path:
    # Graphcore's cache of executables knows a library by its path alone, so the name must change with the contents.
    key = cache.digest(sdk, *command, *_LIBRARIES, *(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]pp"))))
    return cache.built_file(f"poplar-{key}.so", functools.partial(_build, sdk, command))


def _build(sdk: str, command: tuple[str, ...], output: Path) -> None:
    if shutil.which(command[0]) is None:
        raise SdkError(f"The C++ compiler {command[0]!r} was not found. Install g++ 9 or later, or name one in CXX.")
    arguments = [*command, *map(str, sorted(SOURCES.glob("*.cpp"))), "-o", str(output), *_LIBRARIES]
    result = subprocess.run(arguments, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        raise SdkError(
            f"The Poplar library did not compile against the SDK in {sdk}. If headers or libraries are missing, the "
            f"SDK is only partly enabled. {_ENABLE}\n$ {shlex.join(arguments)}\n{result.stderr[:6000]}"
        )
