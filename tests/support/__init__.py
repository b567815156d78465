"""What the tests share."""

import contextlib
import ctypes
import mmap
import os
import sys
from pathlib import Path

from . import asan

ROOT = Path(__file__).resolve().parents[2]
SIMULATED = os.environ.get("CUDASIM") == "1"

asan.protect_forks()


def resident_bytes():
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def next_line():
    """The number of the line after the caller's."""
    return sys._getframe(1).f_lineno + 1


def launch_log():
    """cudasim.launch_log(). On hardware the log stays empty."""
    if not SIMULATED:
        return contextlib.nullcontext([])
    import cudasim

    return cudasim.launch_log()
