"""`make tsan`: builds harness.cc with ThreadSanitizer and runs it. The first race ends it with an error."""

from __future__ import annotations

import os
import subprocess
import tempfile
from pathlib import Path

import tensorflow as tf

from tf_ipu_ops.compiler import plan_format
from tf_ipu_ops.custom_ops.cpu import build

HERE = Path(__file__).parent

with tempfile.TemporaryDirectory() as folder:
    Path(folder, "plan_format.h").write_text(plan_format.header())
    program = Path(folder, "harness")
    includes = [f"-I{path}" for path in (HERE / "standin", build.SOURCES, folder)]
    flags = ["-fsanitize=thread", "-O1", "-g", "-pthread", "-DNDEBUG", "-w", *tf.sysconfig.get_compile_flags()]
    abseil = [*tf.sysconfig.get_link_flags(), f"-Wl,-rpath,{tf.sysconfig.get_lib()}"]
    subprocess.run([*build.compiler(), *includes, *flags, HERE / "harness.cc", *abseil, "-o", program], check=True)
    raise SystemExit(subprocess.run([program], env={**os.environ, "TSAN_OPTIONS": "halt_on_error=1"}).returncode != 0)
