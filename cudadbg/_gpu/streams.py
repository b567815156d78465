"""Whether a graph capture is open, and waiting for queued work without spoiling one."""

import math
import time

from .._native import core
from .._process import threads
from .._torch import state as torch_state
from . import contexts

LEGACY = 1


def anyone_is_capturing(device: int, streams: list[int]) -> bool:
    """Whether a wait for the whole GPU could spoil a capture, as on one of `streams`."""
    return core.capture_is_open() or any(core.is_capturing(device, s) for s in (LEGACY, *streams))


def this_thread_is_capturing() -> bool:
    try:
        return any(
            core.is_capturing(device, stream)
            for device in contexts.in_use()
            for stream in torch_state.current_streams(device)
        )
    except core.DriverError:
        return False  # a dead context, which whoever asked is about to meet


def wait_for_current(device: int, seconds: float = math.inf) -> bool:
    """Waits for this thread's queued work, and returns whether it was done in time.

    Unlike the driver's own waits, Ctrl-C ends it.
    """
    return all(core.wait_stream(device, s, seconds) for s in torch_state.current_streams(device))


def wait_for_device(device: int, seconds: float = math.inf) -> None:
    """Waits for all queued work, except during a capture, which a wait would spoil."""
    if anyone_is_capturing(device, torch_state.capture_streams(device)):
        core.probe(device)
    # On another thread, since Ctrl-C does not end the driver's own wait.
    elif threads.run_until(time.monotonic() + seconds, lambda: core.synchronize(device)):
        core.note_alive(device)


def wait_for_all(seconds: float = math.inf) -> None:
    for device in contexts.in_use():
        wait_for_device(device, seconds)
