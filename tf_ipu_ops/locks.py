"""Locks that a forked child never inherits from a thread that it does not have."""

from __future__ import annotations

import os
import threading


def fork_safe() -> threading.RLock:
    """A global lock. `fork` takes all of them, newest first, so whoever nests two must do so in that order."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock
