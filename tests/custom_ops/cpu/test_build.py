from __future__ import annotations

import ctypes

import pytest
import tensorflow as tf

from tf_ipu_ops.custom_ops.cpu import build


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch, empty_cache):
    """Two tiny sources in place of the shim's. One needs a symbol of TensorFlow's."""
    folder = tmp_path / "shim"
    folder.mkdir()
    (folder / "base.h").write_text("#ifndef BASE\n#define BASE 40\n#endif\nint base();\n")
    (folder / "base.cc").write_text('#include "base.h"\nint base() { return BASE; }\n')
    (folder / "answer.cc").write_text(
        '#include "base.h"\nextern "C" unsigned long TF_DataTypeSize(int);\n'
        'extern "C" int answer() { return base() + TF_DataTypeSize(19); }  // Two bytes: TF_HALF.\n'
    )
    monkeypatch.setattr(build, "SOURCES", folder)
    monkeypatch.setattr(build, "PREBUILT", tmp_path / "prebuilt")
    monkeypatch.delenv("CXXFLAGS", raising=False)
    return folder


def answer() -> int:
    return ctypes.CDLL(str(build.shim_path())).answer()


def test_builds_once_and_links_to_tensorflow(monkeypatch):
    assert answer() == 42
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert answer() == 42


def test_honours_cxxflags(monkeypatch):
    name = build.shim_name()
    monkeypatch.setenv("CXXFLAGS", "-DBASE=5 -g")
    assert build.shim_name() != name
    assert answer() == 7


@pytest.mark.parametrize("file", ["base.h", "base.cc"])
def test_name_follows_the_sources(sources, file):
    name = build.shim_name()
    (sources / file).write_text("// Changed.\n")
    assert build.shim_name() != name


@pytest.mark.parametrize("attribute", ["VERSION", "GIT_VERSION", "COMPILER_VERSION"])
def test_name_follows_the_tensorflow_build(monkeypatch, attribute):
    name = build.shim_name()
    monkeypatch.setattr(tf.version, attribute, "another")
    assert build.shim_name() != name


def test_name_ignores_where_tensorflow_is_installed(monkeypatch):
    name, flags = build.shim_name(), tf.sysconfig.get_compile_flags()
    moved = [flag.replace(tf.sysconfig.get_include(), "/elsewhere") for flag in flags]
    monkeypatch.setattr(tf.sysconfig, "get_include", lambda: "/elsewhere")
    monkeypatch.setattr(tf.sysconfig, "get_compile_flags", lambda: moved)
    assert build.shim_name() == name


def test_wheels_shim_serves_only_its_own_tensorflow(monkeypatch):
    build.PREBUILT.mkdir()
    prebuilt = build.PREBUILT / build.shim_name()
    prebuilt.touch()
    monkeypatch.setenv("PATH", "")
    assert build.shim_path() == prebuilt
    monkeypatch.setattr(tf.version, "VERSION", "9.9.9")
    with pytest.raises(build.BuildError, match=r"compiler .* was not found.*`make wheel` built for TensorFlow 9\.9\.9"):
        build.shim_path()


def test_compile_error_is_quoted(sources):
    (sources / "base.cc").write_text("#error out of order\n")
    with pytest.raises(build.BuildError, match="out of order"):
        build.shim_path()
