from __future__ import annotations

import sys

import pytest

from tf_ipu_ops.reporting.picture import Picture


@pytest.fixture
def picture(tmp_path, monkeypatch):
    """On a machine whose only programs are those in `tmp_path`."""
    monkeypatch.setenv("PATH", str(tmp_path))
    return Picture(body=["a -> größe\n"])


@pytest.mark.parametrize(("kind", "start"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF")])
def test_needs_no_program(picture, kind, start):
    assert picture.pipe(kind).startswith(start)


def test_notebook_needs_no_program(picture):
    assert ">größe<" in picture._repr_mimebundle_()["image/svg+xml"]


def test_without_the_library_it_asks_for_the_program(picture, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    with pytest.raises(OSError, match=r"pygraphviz, which did not load.*apt install graphviz"):
        picture.pipe("svg")
    (tmp_path / "dot").write_text('#!/bin/sh\n/bin/cat >/dev/null; echo "$@"')
    (tmp_path / "dot").chmod(0o700)
    assert picture.pipe("svg") == b"-Kdot -Tsvg\n"
