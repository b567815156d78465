"""Showing the report beside an exception that nobody caught. The exception is left as it is."""

import sys
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any

from .._faults import investigate
from .._process.patches import Patch
from .._reports import switch as reports
from . import notebook

_showing = False


def _show(error: BaseException | None) -> None:
    if _showing and (fault := investigate.behind(error)) and sys.stderr is not None:
        print(f"\ncudadbg.DeviceFault: {fault}", file=sys.stderr, flush=True)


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


def _in_other_thread(original: Callable[..., object], details: Any) -> None:
    reports.uncaught(details.exc_value, in_main_thread=False)
    original(details)
    _show(details.exc_value)


_main_hook = Patch("excepthook", _in_main_thread)
_thread_hook = Patch("excepthook", _in_other_thread)


def start() -> None:
    global _showing
    _showing = True
    _main_hook.apply(sys)
    _thread_hook.apply(threading)
    notebook.start()


def stop() -> None:
    global _showing
    _showing = False
    _main_hook.undo()
    _thread_hook.undo()
    notebook.stop()
