"""Building the library against the SDK that is enabled."""

from __future__ import annotations

import os
import shutil

import numpy as np
import pytest

import tf_ipu_ops
from tests.ipu.conftest import stand_in_only
from tf_ipu_ops import cache
from tf_ipu_ops.custom_ops.poplar import build


@pytest.fixture
def names(monkeypatch):
    """Makes `library_path` give the name that it would cache the library under."""
    monkeypatch.setattr(cache, "built_file", lambda name, _: name)
    monkeypatch.setattr(build, "_library", build._library.__wrapped__)


def test_a_second_process_finds_the_library(monkeypatch):
    path = build.library_path()
    monkeypatch.setattr(build, "_library", build._library.__wrapped__)
    monkeypatch.setattr(build, "_build", lambda *_: pytest.fail("It was built again."))
    assert path.is_absolute()
    assert build.library_path() == path


def test_the_name_follows_the_sources_the_flags_and_the_sdk(names, monkeypatch, tmp_path):
    monkeypatch.setattr(build, "SOURCES", shutil.copytree(build.SOURCES, tmp_path / "src"))
    seen = [build.library_path()]
    (build.SOURCES / "map.hpp").write_text("")
    seen.append(build.library_path())
    for variable, value in (("CXXFLAGS", "-g"), ("POPLAR_SDK_ENABLED", str(tmp_path))):
        monkeypatch.setenv(variable, value)
        seen.append(build.library_path())
    assert len(set(seen)) == 4


def test_first_use_without_an_sdk_says_how_to_enable_one(run, monkeypatch):
    monkeypatch.delenv("POPLAR_SDK_ENABLED")
    with pytest.raises(build.SdkError, match=r"POPLAR_SDK_ENABLED is not set\. Run `source"):
        run(tf_ipu_ops.tanh, np.float32([1, 2]))


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(build.SdkError, match="'no-such-compiler' was not found"):
        build.library_path()


@stand_in_only
def test_missing_headers_are_explained(monkeypatch, tmp_path):
    monkeypatch.setenv("POPLAR_SDK_ENABLED", str(tmp_path))
    monkeypatch.setenv("CPATH", os.devnull)
    with pytest.raises(build.SdkError, match=r"(?s)only partly enabled.*poplar/Tensor\.hpp"):
        build.library_path()
