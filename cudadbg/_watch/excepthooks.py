"""Showing the report beside an exception that nobody caught. The exception is left as it is."""

import sys
import threading
from collections.abc import Callable

from .._errors import latest
from .._errors.types import Error
from .._faults import investigate
from .._process import notices, patches


def _handle(
    error: BaseException | None, is_fatal: bool, show_traceback: Callable[[], object]
) -> None:
    # First, since the other ranks are already failing and this one is about to be terminated.
    if is_fatal and not hasattr(sys, "ps1"):  # a prompt outlives its errors
        latest.announce_ending(error)
    show_traceback()
    if patches.MAIN_EXCEPTHOOK.is_wanted and (fault := investigate.fault_behind(error)):
        notices.say(f"\ncudadbg.DeviceFault: {fault}")


def _in_main_thread(
    original: Callable[..., object], kind: type, error: BaseException, traceback: object
) -> None:
    _handle(error, True, lambda: original(kind, error, traceback))


def _in_other_thread(original: Callable[..., object], details: threading.ExceptHookArgs) -> None:
    _handle(details.exc_value, isinstance(details.exc_value, Error), lambda: original(details))


def start() -> None:
    patches.MAIN_EXCEPTHOOK.wrap(_in_main_thread)
    patches.THREAD_EXCEPTHOOK.wrap(_in_other_thread)
