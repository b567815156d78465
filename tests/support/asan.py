"""Forking under ASan. Unlike glibc's, gcc 12's allocator may stay locked in a forked child."""

import contextlib
import ctypes
import os
import threading
import time
from pathlib import Path

_MOST_SECONDS = 1


def _another_thread_is_awake():
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
            state = (task / "stat").read_text().rpartition(") ")[2][0]
            if state != "S" and int(task.name) != threading.get_native_id():
                return True
    return False


def _let_threads_settle():
    """A thread that has just started takes that lock often, and needs no GIL to do so."""
    deadline = time.monotonic() + _MOST_SECONDS
    while _another_thread_is_awake() and time.monotonic() < deadline:
        time.sleep(0.001)


def protect_forks():
    """Does nothing without ASan, so the other runs still fork at awkward moments."""
    if hasattr(ctypes.CDLL(None), "__asan_init"):
        os.register_at_fork(before=_let_threads_settle)
