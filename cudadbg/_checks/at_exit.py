"""Reporting the deferred failures that nobody collected, and failing the process for them."""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

from .._bad_values import message, pending
from .._errors import latest
from .._gpu import streams
from .._native import core
from .._process import leaving, lifecycle, notices, patches
from . import uncollected

# A stuck GPU must not keep the process alive, least of all one that a watchdog is ending.
_SECONDS_TO_WAIT = 60.0
_SECONDS_TO_WAIT_IF_FAILING = 2.0
_SECONDS_TO_WAIT_AT_A_SIGNAL = 0.5

ADVICE = "Call cudadbg.flush() to get such an error as an exception."
_ENDED = "the program ended before the error could be raised"


class _State(lifecycle.State):
    has_reported = False  # in os._exit, which goes on to call the built-in


_state = _State()


def _wait(seconds: float) -> bool:
    """Returns whether the checks finished in time. On a dead context, none is still running."""
    with contextlib.suppress(core.DriverError):
        if not core.wait_for_checks(seconds):
            return False
        for device in core.devices_with_graphs():
            streams.wait_for_device(device, seconds)
    return True


def _collect(seconds: float) -> bool:
    finished = False
    with contextlib.suppress(KeyboardInterrupt):  # it ends the wait, and the process is ending
        finished = _wait(seconds)
    if not finished:
        notices.say_once(
            "the GPU has not finished some deferred checks, so their result is unknown."
        )
    core.collect()
    return finished


def _report(seconds: float = _SECONDS_TO_WAIT) -> None:
    is_idle = _collect(seconds)  # or the search for a cause could wait for ever
    if failed := pending.peek(lambda _: True):
        core.fail_at_exit()
        uncollected.show(failed, _ENDED, ADVICE, with_causes=is_idle)
        pending.take(lambda _: True)
        latest.announce_ending(latest.record(message.to_error(failed[0], late=True)))


def _before_leaving(is_failing: bool) -> None:
    """Reports, but leaves the failures pending and the exit status alone: an exec can fail."""
    if _state.has_reported:
        return
    _collect(_SECONDS_TO_WAIT_IF_FAILING if is_failing else _SECONDS_TO_WAIT)
    if failed := pending.peek(lambda _: True):
        uncollected.show_new(failed, _ENDED, ADVICE)
        latest.announce_ending(message.to_error(failed[0], late=True))


def guards_failures_at_signal() -> list[core.BadValue]:
    with contextlib.suppress(core.DriverError, KeyboardInterrupt):
        core.wait_for_checks(_SECONDS_TO_WAIT_AT_A_SIGNAL)
    return uncollected.of_guards()


def _exit_at_once(original: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    """Reports before os._exit, with which multiprocessing ends its children. It skips atexit."""
    given = [*args, *(kwargs.values() if kwargs.keys() == {"status"} else [None] * len(kwargs))]
    if len(given) != 1 or not hasattr(given[0], "__index__"):
        return original(*args, **kwargs)  # which refuses them
    is_failing = operator.index(given[0]) % 256 != 0
    try:
        _report(_SECONDS_TO_WAIT_IF_FAILING if is_failing else _SECONDS_TO_WAIT)
        _state.has_reported = True
    finally:
        if core.fails_at_exit() and not is_failing:
            args, kwargs = (1,), {}
        try:
            result = original(*args, **kwargs)
        finally:
            _state.has_reported = False  # a test's stand-in for os._exit returns or raises
    return result


def start() -> None:
    lifecycle.at_exit(lifecycle.ExitStep.UNCOLLECTED_CHECKS, _report)
    patches.IMMEDIATE_EXIT.wrap(_exit_at_once)
    leaving.call_first(_before_leaving)
    core.note_deferral()
