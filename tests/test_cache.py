from __future__ import annotations

import errno
import os
import signal
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tf_ipu_ops import cache

pytestmark = pytest.mark.usefixtures("empty_cache")


def start(code: str) -> subprocess.Popen:
    """A process that runs `code` with the cache module alone, which spares it importing TensorFlow."""
    prelude = f"import os, runpy, sys, time, types; cache = types.SimpleNamespace(**runpy.run_path({cache.__file__!r}))"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", f"{prelude}\n{code}"], text=True, **pipes)


def writes(data: bytes):
    return lambda path: path.write_bytes(data)


def must_not_build(path: Path):
    pytest.fail(f"{path.name} was built again")


def test_digest_tells_apart_where_parts_end():
    assert cache.digest("ab", "c") != cache.digest("a", "bc")
    assert cache.digest("ab", "c") == cache.digest(b"ab", b"c")


def test_reads_what_it_wrote(empty_cache):
    assert cache.read("a") is None
    cache.write("a", b"code")
    assert cache.read("a") == b"code"
    assert [path.name for path in empty_cache.iterdir()] == ["a"]


def test_relative_xdg_path_is_ignored(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache.location() == tmp_path / ".cache" / "tf_ipu_ops"


def test_builds_a_file_once(empty_cache):
    assert cache.built_file("lib.so", writes(b"code")) == empty_cache / "lib.so"
    assert cache.built_file("lib.so", must_not_build).read_bytes() == b"code"


def test_failed_build_leaves_nothing_to_find():
    def fail(path):
        path.write_bytes(b"half")
        raise RuntimeError("compiler")

    with pytest.raises(RuntimeError, match="compiler"):
        cache.built_file("lib.so", fail)
    assert cache.built_file("lib.so", writes(b"whole")).read_bytes() == b"whole"


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"], ids=["empty", "cut", "changed"]
)
def test_damaged_entry_is_a_miss(empty_cache, damage):
    cache.write("a", b"code")
    cache.built_file("lib.so", writes(b"first"))
    for path in (empty_cache / "a", empty_cache / "lib.so"):
        path.write_bytes(damage(path.read_bytes()))
    assert cache.read("a") is None
    assert cache.built_file("lib.so", writes(b"second")).read_bytes() == b"second"
    assert cache.built_file("lib.so", must_not_build).read_bytes() == b"second"


def test_two_processes_share_one_build():
    code = """
def build(path):
    print("built")
    time.sleep(0.3)
    path.write_text("code")
print("ready", flush=True)
input()
print(cache.built_file("lib.so", build).read_text())
"""
    processes = [start(code), start(code)]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 2
    for process in processes:
        print(file=process.stdin, flush=True)
    assert sorted(process.communicate()[0] for process in processes) == ["built\ncode\n", "code\n"]


def test_concurrent_writers_never_hide_or_tear_an_entry():
    code = """
for _ in range(200):
    cache.write("a", bytes([{}]) * 50_000)
    assert cache.read("a") in (bytes([1]) * 50_000, bytes([2]) * 50_000)
"""
    processes = [start(code.format(byte)) for byte in (1, 2)]
    assert [(process.communicate()[1], process.returncode) for process in processes] == [("", 0)] * 2


@pytest.mark.parametrize("call", ["cache.write('a', bytes(9000))", "cache.built_file('a', build)"])
def test_kill_in_mid_write(empty_cache, monkeypatch, tmp_path, call):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    code = f"""
import resource, signal
def die_after_1000_bytes():
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
def build(path):
    path.write_bytes(bytes(9000))
    die_after_1000_bytes()
{"die_after_1000_bytes()" if "write" in call else ""}
{call}
"""
    process = start(code)
    process.communicate()
    assert process.returncode == -signal.SIGXFSZ
    assert [path.stat().st_size for path in empty_cache.glob("*.partial")] == [1000]
    assert cache.read("a") is None
    assert cache.built_file("a", writes(b"whole")).read_bytes() == b"whole"  # The dead process's lock is free.


def test_disk_that_fills_in_mid_write(empty_cache):
    code = """
import resource
def build(path):
    path.write_bytes(bytes(9000))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
path = cache.built_file("lib.so", build)
cache.write("a", bytes(9000))
print(path, path.stat().st_size, cache.read("a"))
"""
    output, log = start(code).communicate()
    path, size, entry = output.split()
    assert (size, entry) == ("9000", "None")
    assert not Path(path).parent.exists()
    assert not list(empty_cache.glob("*.partial"))
    assert log.count("cannot use its cache") == 1


def test_read_only_cache_still_serves(empty_cache, monkeypatch, caplog):
    cache.write("a", b"code")
    cache.built_file("old.so", writes(b"old"))

    def refuse(*args, **kwargs):  # Permission bits would not stop root.
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(tempfile, "mkstemp", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    monkeypatch.setattr(cache.filelock.FileLock, "acquire", refuse)
    cache.write("b", b"code")
    assert (cache.read("a"), cache.read("b")) == (b"code", None)
    assert cache.built_file("old.so", must_not_build).read_bytes() == b"old"
    assert cache.built_file("new.so", writes(b"new")).read_bytes() == b"new"
    assert caplog.text.count("Read-only file system") == 1


def test_cache_that_cannot_be_created(empty_cache, caplog):
    empty_cache.parent.write_text("a file")
    assert cache.built_file("lib.so", writes(b"code")).read_bytes() == b"code"
    assert "XDG_CACHE_HOME" in caplog.text


def test_is_private_whatever_the_umask(empty_cache):
    previous = os.umask(0)
    try:
        cache.built_file("lib.so", writes(b"code"))
    finally:
        os.umask(previous)
    assert stat.S_IMODE(empty_cache.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in empty_cache.iterdir()} == {0o600}


@pytest.mark.parametrize("fault", ["group", "world", "owner"])
def test_takes_no_code_from_where_others_can_write(empty_cache, monkeypatch, caplog, fault):
    cache.write("a", b"planted")
    cache.built_file("lib.so", writes(b"planted"))
    if fault == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: empty_cache.stat().st_uid + 1)
    else:
        empty_cache.chmod({"group": 0o770, "world": 0o707}[fault])
    assert cache.read("a") is None
    assert cache.built_file("lib.so", writes(b"ours")).read_bytes() == b"ours"
    assert "another user can write" in caplog.text


def test_stays_near_its_limit(monkeypatch):
    monkeypatch.setenv("TF_IPU_OPS_CACHE_MB", "1")
    for index in range(400):
        cache.write(str(index), f"{index:16000}".encode())
        assert index % 10 or cache.size_bytes() < 1.5 * 2**20
    assert cache.size_bytes() > 0.9 * 2**20


def test_evicts_the_least_recently_used(empty_cache, monkeypatch):
    for age, name in enumerate("abc"):
        cache.write(name, bytes(400_000))
        os.utime(empty_cache / name, (age, age))
    cache.read("a")
    monkeypatch.setenv("TF_IPU_OPS_CACHE_MB", "1")
    cache.trim()
    assert sorted(path.name for path in empty_cache.iterdir()) == ["a", "c"]


def test_file_larger_than_the_limit_is_still_delivered(monkeypatch):
    monkeypatch.setenv("TF_IPU_OPS_CACHE_MB", "0")
    assert cache.built_file("lib.so", writes(b"code")).read_bytes() == b"code"


def test_bad_limit_is_named(monkeypatch):
    monkeypatch.setenv("TF_IPU_OPS_CACHE_MB", "1G")
    with pytest.raises(ValueError, match=r"TF_IPU_OPS_CACHE_MB.*'1G'"):
        cache.write("a", b"code")
