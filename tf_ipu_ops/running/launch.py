"""Replaces this process with `python SCRIPT`, so that its signals, its exit status and its imports are the script's."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Mapping, NoReturn, Sequence

_STARTUP = Path(__file__).with_name("startup")


def become(script: Sequence[str], options: Mapping[str, object], whole_reports: bool) -> NoReturn:
    """`script` is its path and its arguments. See `startup/sitecustomize.py` for the other half."""
    descriptor, journal = tempfile.mkstemp(prefix="tf_ipu_ops-", suffix=".journal")
    os.close(descriptor)
    settings = json.dumps([options, whole_reports])
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, (str(_STARTUP), os.environ.get("PYTHONPATH")))),
        "TF_IPU_OPS_RUN": "\n".join((sys.prefix, str(os.getpid()), settings, journal)),
    }
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    unbuffered = ["-u"] * getattr(sys.stdout, "write_through", False)
    os.execve(sys.executable, [sys.executable, *flags, *unbuffered, "--", *script], environment)
