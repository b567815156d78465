"""What has happened. Nothing here makes a driver call or lets queued work complete."""

import contextlib
import ctypes
import os
from typing import NamedTuple

from . import native

_COUNTERS = ("launches", "syncs", "copies", "memsets", "allocations", "markers")
_KINDS = ("kernel", "own", "library", "graph", "copy", "memset")


class _Fields(NamedTuple):
    name: str  # a kernel's is mangled
    stream: int  # 0 is the legacy stream
    device: int
    kind: str


class Launch(_Fields):
    """`computed` is False for a launch that is only a name. It is not part of the tuple."""

    computed: bool = False


def parse_launch(record):
    kind, device, stream, computed, name = record.decode().rstrip("\n").split(" ", 4)
    launch = Launch(name, int(stream), int(device), _KINDS[int(kind)])
    launch.computed = computed == "1"
    return launch


def counts():
    values = (ctypes.c_uint64 * len(_COUNTERS))()
    native.counts(values)
    return dict(zip(_COUNTERS, values, strict=True))


@contextlib.contextmanager
def _log(open_log, close_log, parse):
    entries = []
    begin = open_log()
    try:
        yield entries
    finally:
        entries.extend(map(parse, close_log(begin).splitlines()))


def launch_log():
    """`with launch_log() as log`: once the block has ended, `log` lists every thread's launches."""
    return _log(native.open_launch_log, native.close_launch_log, parse_launch)


def call_log():
    """`with call_log() as log`: once the block has ended, `log` names its driver and NVML calls."""
    return _log(native.open_call_log, native.close_call_log, bytes.decode)


def call_counts():
    """How often each driver or NVML function has been called in this process."""
    pairs = (line.split() for line in native.call_counts().decode().splitlines())
    return {name: int(count) for name, count in pairs}


def driver_loaded():
    try:
        ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def initialised():
    return native.initialised()


def has_context(device=0):
    return native.context_error(device) >= 0


def context_error(device=0):
    """The sticky error, or 0. A fault that is still queued does not count."""
    return max(native.context_error(device), 0)
