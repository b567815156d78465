"""Reporting the deferred failures that nobody collected, and failing the process for them."""

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable

from .._bad_values import message as bad_value_message
from .._errors import latest
from .._faults import investigate
from .._native import core
from .._process.patches import Patch
from .._reports import switch as reports

# A stuck GPU must not keep the process alive, least of all one that a watchdog is ending.
_SECONDS_TO_WAIT = 60.0
_SECONDS_TO_WAIT_IF_FAILING = 2.0
_MOST_SHOWN_IN_FULL = 3

after_report: list[Callable[[], None]] = []
_failing_process: int | None = None


def _wait(seconds: float) -> bool:
    """False if some checks are still running. On a dead context, none is."""
    with contextlib.suppress(core.DriverError):
        if not core.wait_for_checks(seconds):
            return False
        for device in core.devices_with_graphs():
            investigate.wait_for_device(device, seconds)
    return True


def _say(text: str) -> None:
    # A closed or broken stream must not cost the exit status too.
    with contextlib.suppress(OSError, ValueError):
        if sys.stderr is not None:
            print(text, file=sys.stderr, flush=True)


def _report(seconds: float) -> None:
    global _failing_process
    finished = False
    with contextlib.suppress(KeyboardInterrupt):  # it ends the wait, and the process is ending
        finished = _wait(seconds)
    if not finished:
        _say("cudadbg: the GPU has not finished some deferred checks, so their result is unknown.")
    core.collect()
    bad_values = latest.take(lambda _: True)
    if not bad_values:
        return
    _failing_process = os.getpid()
    core.fail_at_exit()
    checks = "a deferred check" if len(bad_values) == 1 else f"{len(bad_values):,} deferred checks"
    _say(f"cudadbg: {checks} failed, and the program ended before the error could be raised.")
    errors = [
        bad_value_message.to_error(each, late=True) for each in bad_values[:_MOST_SHOWN_IN_FULL]
    ]
    for error in errors:
        _say(f"cudadbg.CheckError: {error}")
    for line in bad_value_message.also_failed(bad_values[_MOST_SHOWN_IN_FULL:]):
        _say(line)
    _say("Call cudadbg.flush() to get such an error as an exception.")
    reports.failed(errors[0])


def _at_normal_exit() -> None:
    for action in after_report:
        action()
    _report(_SECONDS_TO_WAIT)


def _exit_at_once(original: Callable[[int], object], status: int) -> None:
    """multiprocessing ends its forked children with os._exit, which skips atexit."""
    try:
        _report(_SECONDS_TO_WAIT_IF_FAILING if status else _SECONDS_TO_WAIT)
    finally:
        original(1 if status == 0 and _failing_process == os.getpid() else status)


_os_exit = Patch("_exit", _exit_at_once)


def start() -> bool:
    """False inside an atexit handler, when the report may already be over."""
    main = threading.main_thread()
    if threading.get_ident() == main.ident and not main.is_alive():
        return False
    atexit.unregister(_at_normal_exit)
    atexit.register(_at_normal_exit)
    _os_exit.apply(os)
    return True
