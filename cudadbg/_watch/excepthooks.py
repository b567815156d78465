"""Showing the report beside an exception that nobody caught. The exception is left as it is."""

import threading
from collections.abc import Callable
from types import TracebackType

from .._faults import investigate
from .._process import notices, patches
from .._reports import switch as reports


def _show(error: BaseException | None) -> None:
    if patches.MAIN_EXCEPTHOOK.is_wanted and (fault := investigate.fault_behind(error)):
        notices.say(f"\ncudadbg.DeviceFault: {fault}")


def _in_main_thread(
    original: Callable[..., object],
    kind: type[BaseException],
    error: BaseException,
    traceback: TracebackType | None,
) -> None:
    # First, since the other ranks are already failing and this one is about to be terminated.
    reports.uncaught(error, in_main_thread=True)
    original(kind, error, traceback)
    _show(error)


def _in_other_thread(original: Callable[..., object], details: threading.ExceptHookArgs) -> None:
    reports.uncaught(details.exc_value, in_main_thread=False)
    original(details)
    _show(details.exc_value)


def start() -> None:
    patches.MAIN_EXCEPTHOOK.wrap(_in_main_thread)
    patches.THREAD_EXCEPTHOOK.wrap(_in_other_thread)
