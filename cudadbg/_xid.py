"""Xid events, which tell a GPU that broke from a program that crashed on it."""

import contextlib
from typing import Any

from . import _core

# The rest, such as 13, 31 and 43, are what a program's own faults look like to the driver.
HARDWARE_EVENTS = {
    48: "an uncorrectable memory error",
    64: "a failure to retire bad memory",
    74: "an NVLink error",
    79: "the GPU falling off the bus",
    94: "a contained memory error",
    95: "an uncontained memory error",
    119: "a firmware timeout",
    120: "a firmware error",
    140: "an unrecovered memory error",
}
_MOST_EVENTS = 256

_events: Any = None
_seen: dict[str, int] = {}


def listen() -> None:
    """NVML reports only the events that come after this. It does not start CUDA."""
    global _events
    if _events is not None:
        return
    try:
        import pynvml
    except ImportError:  # as in an offline build
        return
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        _events = pynvml.nvmlEventSetCreate()
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError):
                gpu = pynvml.nvmlDeviceGetHandleByIndex(index)
                pynvml.nvmlDeviceRegisterEvents(gpu, pynvml.nvmlEventTypeXidCriticalError, _events)


def forget() -> None:
    """An event set does not survive a fork."""
    global _events
    _events = None


def hardware_event(device: int) -> str | None:
    """What went wrong with this CUDA device's hardware since listen(), if anything did."""
    if _events is None:
        return None
    import pynvml

    with contextlib.suppress(pynvml.NVMLError):  # a timeout ends the loop
        for _ in range(_MOST_EVENTS):
            event = pynvml.nvmlEventSetWait(_events, 0)
            if event.eventData in HARDWARE_EVENTS:
                _seen[pynvml.nvmlDeviceGetUUID(event.device)] = event.eventData
    if not _seen:
        return None
    try:
        gpu = pynvml.nvmlDeviceGetHandleByPciBusId(_core.identity(device)[1])
        xid = _seen.get(pynvml.nvmlDeviceGetUUID(gpu))
    except (pynvml.NVMLError, _core.DriverError):  # a lost GPU cannot say which it is
        xid = next(iter(_seen.values()))
    return None if xid is None else f"The driver reported {HARDWARE_EVENTS[xid]} (Xid {xid})."
