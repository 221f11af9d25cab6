"""Settings for the whole suite."""

from __future__ import annotations

import contextlib
import os
import warnings

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

with contextlib.suppress(ImportError):
    import hypothesis

    _patient = hypothesis.settings(deadline=None, suppress_health_check=list(hypothesis.HealthCheck), print_blob=True)
    hypothesis.settings.register_profile("quick", _patient, max_examples=60, derandomize=True, database=None)
    hypothesis.settings.register_profile("fuzz", _patient, max_examples=int(os.environ.get("FUZZ_EXAMPLES", "5000")))
    hypothesis.settings.load_profile("quick")


def _fail_if_the_pass_fails():
    """Users get a warning and their original graph. A test fails, unless it expects that with `pytest.warns`.

    The warning is recorded rather than raised, because the pass runs on a thread of its own.
    """
    try:
        with warnings.catch_warnings(record=True) as caught:
            return (yield)
    finally:  # Also if the test has failed, since this is then the likely cause.
        for warning in caught:
            if warning.category.__name__ == "PassFailedWarning":
                pytest.fail(f"The pass failed: {warning.message}", pytrace=False)
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    return (yield from _fail_if_the_pass_fails())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    return (yield from _fail_if_the_pass_fails())


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """Points this process and its children at a cache that does not exist yet, and returns its path."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.delenv("TF_IPU_OPS_CACHE_MB", raising=False)
    return tmp_path / "xdg" / "tf_ipu_ops"
