"""Reporting the deferred failures that nobody collected, and failing the process for them."""

import contextlib
from collections.abc import Callable

from .._bad_values import message, pending
from .._errors import latest
from .._gpu import streams
from .._native import core
from .._process import lifecycle, notices, patches
from .._text import layout

# A stuck GPU must not keep the process alive, least of all one that a watchdog is ending.
_SECONDS_TO_WAIT = 60.0
_SECONDS_TO_WAIT_IF_FAILING = 2.0
_MOST_SHOWN_IN_FULL = 3


def _wait(seconds: float) -> bool:
    """Returns whether the checks finished in time. On a dead context, none is still running."""
    with contextlib.suppress(core.DriverError):
        if not core.wait_for_checks(seconds):
            return False
        for device in core.devices_with_graphs():
            streams.wait_for_device(device, seconds)
    return True


def _report(seconds: float = _SECONDS_TO_WAIT) -> None:
    finished = False
    with contextlib.suppress(KeyboardInterrupt):  # it ends the wait, and the process is ending
        finished = _wait(seconds)
    if not finished:
        notices.say(
            "cudadbg: the GPU has not finished some deferred checks, so their result is unknown."
        )
    core.collect()
    if not (failed := pending.take(lambda _: True)):
        return
    core.fail_at_exit()
    checks = "a deferred check" if len(failed) == 1 else f"{len(failed):,} deferred checks"
    notices.say(
        f"cudadbg: {checks} failed, and the program ended before the error could be raised."
    )
    errors = [message.to_error(each, late=True) for each in failed[:_MOST_SHOWN_IN_FULL]]
    for error in errors:
        notices.say(f"cudadbg.CheckError: {latest.record(error)}")
    for part in message.also_failed(failed[_MOST_SHOWN_IN_FULL:]):
        notices.say(layout.part_as_text(part))
    notices.say("Call cudadbg.flush() to get such an error as an exception.")
    latest.announce_ending(errors[0])


def _exit_at_once(original: Callable[[int], object], status: int) -> None:
    """Reports before os._exit, with which multiprocessing ends its children. It skips atexit."""
    try:
        _report(_SECONDS_TO_WAIT_IF_FAILING if status else _SECONDS_TO_WAIT)
    finally:
        original(1 if status == 0 and core.fails_at_exit() else status)


def start() -> None:
    lifecycle.at_exit(lifecycle.ExitStep.UNCOLLECTED_CHECKS, _report)
    patches.IMMEDIATE_EXIT.wrap(_exit_at_once)
