"""Names the faults of an installation that keep TensorFlow from being imported: there is none, or there are two."""

from __future__ import annotations

import collections
import importlib.metadata
import importlib.util


def import_tensorflow() -> None:
    """Imports it, or raises an error that gives the cause."""
    try:
        from tensorflow import version  # noqa: F401  An uninstall can leave an empty folder, which imports.
    except Exception as error:
        cause = problem()
        if cause:
            raise ImportError(cause) from error
        raise


def problem() -> str | None:
    """What is wrong with the installed TensorFlow and how to fix it, or None if there is exactly one."""
    for versions in _tensorflows_by_folder().values():
        if len(versions) > 1:
            pins = [f"{name}=={version}" for name, version in sorted(versions.items())]
            return (
                f"{len(pins)} TensorFlows have overwritten each other's files: {' and '.join(pins)}. Remove them all, "
                f"then install the one that you want:\npip uninstall {' '.join(sorted(versions))}\n"
                f"pip install {pins[-1]}"
            )
    if getattr(importlib.util.find_spec("tensorflow"), "origin", None) is None:
        return (
            "tf_ipu_ops needs TensorFlow, and there is none. Run `pip install tensorflow` or "
            "`uv pip install tensorflow`; tensorflow-cpu and other builds serve too."
        )
    return None


def _tensorflows_by_folder() -> dict[str, dict[str, str]]:
    """The distributions that own TensorFlow's files. On some platforms `tensorflow` only requires another."""
    found: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for distribution in importlib.metadata.distributions():
        if "\ntensorflow/__init__.py," in f"\n{distribution.read_text('RECORD')}":
            found[str(distribution.locate_file(""))][distribution.metadata["Name"]] = distribution.version
    return found
