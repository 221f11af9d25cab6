"""The on-disk cache of machine code: private to its user, limited in size, and never needed for correctness.

An entry is named by a digest of all that went into it, appears by an atomic rename, and is checked against a
checksum before use. So concurrent writers agree, and a damaged entry is a miss.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import logging
import os
import shutil
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path

import filelock

DEFAULT_LIMIT_MB = 128
_CHECKSUM_BYTES = 32
_BLOCK_BYTES = 4096
_TRIMS_PER_FILL = 16


def digest(*parts: str | bytes) -> str:
    """A name for the sequence `parts`."""
    checksums = (_checksum(part.encode() if isinstance(part, str) else part) for part in parts)
    return _checksum(b"".join(checksums)).hex()[:32]


def location() -> Path:
    """Where the cache belongs. The XDG specification says to ignore a relative path."""
    home = os.environ.get("XDG_CACHE_HOME", "")
    return Path(home if os.path.isabs(home) else os.path.expanduser("~/.cache"), "tf_ipu_ops")


def limit_bytes() -> int:
    """The size to which the cache is trimmed."""
    text = os.environ.get("TF_IPU_OPS_CACHE_MB") or str(DEFAULT_LIMIT_MB)
    if not text.isdecimal():
        raise ValueError(f"TF_IPU_OPS_CACHE_MB must be a whole number of megabytes. Received: {text!r}")
    return int(text) << 20


def directory() -> Path:
    """`location()`, created if need be. Raises OSError if it cannot be, or if another user could plant code in it."""
    path = location()
    try:
        status = path.stat()
    except FileNotFoundError:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError("another user can write to it")
    return path


def read(name: str) -> bytes | None:
    """What `write` stored under `name`, or None if it is missing or damaged."""
    try:
        path = directory() / name
        entry = path.read_bytes()
    except OSError:
        return None
    data = entry[_CHECKSUM_BYTES:]
    if entry[:_CHECKSUM_BYTES] != _checksum(data):
        return None
    _mark_used(path)
    return data


def write(name: str, data: bytes) -> None:
    """Stores `data` under `name`, if the disk allows."""
    try:
        _store(name, _checksum(data) + data)
    except OSError as error:
        _log_once(explain_unusable(error))


def built_file(name: str, build: Callable[[Path], object]) -> Path:
    """The path of the file `name`, which `build(path)` writes if the cache has no intact copy.

    `name` must hold a digest of the build's inputs. `build` may leave other files beside `path`. Processes that want
    the same file wait for one build. If the cache cannot take the file, it lasts as long as this process.
    """
    if _is_intact(name):
        return location() / name
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(filelock.FileLock(directory() / f"{name}.lock", mode=0o600))
        if _is_intact(name):
            return location() / name
        built = _scratch_directory() / name
        build(built)
        data = built.read_bytes()
        try:
            _store(name, data)
        except OSError as error:
            _log_once(explain_unusable(error))
        write(f"{name}.sum", _checksum(data))
        return location() / name if _is_intact(name) else built


def log_file(name: str, text: str) -> Path:
    """Stores `text` for people to read, and returns its path. It outlasts the process even if the cache is unusable."""
    try:
        _store(name, text.encode())
        return location() / name
    except OSError:
        with tempfile.NamedTemporaryFile(prefix="tf_ipu_ops-", suffix=".log", delete=False) as file:
            file.write(text.encode())
        return Path(file.name)


def size_bytes() -> int:
    """The space that the cache takes on disk."""
    return sum(size for _, size, _ in _entries())


def trim() -> None:
    """Deletes the least recently used files, those that a killed writer left among them, down to the limit."""
    entries = sorted(_entries())
    excess = sum(size for _, size, _ in entries) - limit_bytes()
    for _, size, path in entries:
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        excess -= size


def explain_unusable(error: OSError) -> str:
    return (
        f"tf_ipu_ops cannot use its cache {location()} ({error.strerror or error}), so each process compiles again. "
        "Set XDG_CACHE_HOME to a directory that only you can write to."
    )


def _checksum(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def _is_intact(name: str) -> bool:
    expected, path = read(f"{name}.sum"), location() / name
    try:
        intact = expected is not None and expected == _checksum(path.read_bytes())
    except OSError:
        return False
    if intact:
        _mark_used(path)
    return intact


def _mark_used(path: Path) -> None:
    with contextlib.suppress(OSError):  # A read-only cache still serves.
        os.utime(path)


def _store(name: str, entry: bytes) -> None:
    # Listing the cache is slow, so a write does it with a chance in proportion to its size. That trims it
    # _TRIMS_PER_FILL times for each limit's worth of bytes, however they are spread over processes.
    chance = int.from_bytes(_checksum(entry)[:4], "little") / 2**32
    if chance * limit_bytes() <= _TRIMS_PER_FILL * max(len(entry), _BLOCK_BYTES):
        trim()
    folder = directory()
    descriptor, partial = tempfile.mkstemp(suffix=".partial", dir=folder)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(entry)
        os.replace(partial, folder / name)
    except BaseException:
        Path(partial).unlink(missing_ok=True)
        raise


def _entries() -> list[tuple[float, int, Path]]:
    """(time of last use, bytes on disk, path) of each file."""
    entries = []
    for path in directory().iterdir():
        with contextlib.suppress(FileNotFoundError):  # Another process may be trimming too.
            status = path.lstat()
            if stat.S_ISREG(status.st_mode):
                entries.append((status.st_mtime, max(status.st_size, status.st_blocks * 512), path))
    return entries


def _scratch_directory() -> Path:
    path, owner = tempfile.mkdtemp(prefix="tf_ipu_ops-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # Not in a forked child.
            shutil.rmtree(path, ignore_errors=True)

    return Path(path)


@functools.lru_cache(maxsize=None)
def _log_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)
