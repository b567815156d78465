"""IPython and Jupyter, which never call sys.excepthook."""

import sys
from collections.abc import Callable
from typing import Any

from .._catalog import error_codes
from .._checks import deferred
from .._errors import latest, types
from .._errors.types import CheckError, DeviceFault, Error
from .._faults import investigate
from .._faults.api import last_error
from .._process import cells, lifecycle, notices, patches
from .._text import call_sites, error_card, layout

_RECOVERY = (
    "A restart loses your variables. To keep them, put the GPU work in a function, and run that in "
    "a fresh process: `model = cudadbg.isolated(train, data)`."
)


class _State(lifecycle.State):
    shell: Any = None
    # Set once the fault has been shown in full. It outlives %reload_ext, as the dead context does.
    reminder: str | None = None
    was_shown_with_an_error = False
    isolated_calls_seen = 0


_state = _State()


def _shows_html() -> bool:
    return hasattr(_state.shell, "kernel")


def _show(text: str, html: str) -> None:
    if _shows_html():
        sys.stdout.flush()
        sys.stderr.flush()
        _state.shell.display_pub.publish({"text/plain": text, "text/html": html})
    else:
        notices.say(text)


def _show_error(error: Error, *advice: str) -> None:
    text = layout.text(f"cudadbg.{type(error).__name__}: {error}", *advice)
    _show(text, types.card(error, *advice))


def _word_reminder(fault: DeviceFault) -> str:
    title, where = error_codes.fatal(fault.code or 0).title, ""
    if fault.origin:
        launched = "launched" if fault.certainty == "exact" else "most likely launched"
        where = f", {launched} by {call_sites.place(fault.origin.user_frame)}"
    elif fault.noticed_at:
        where = f", noticed at {call_sites.place(fault.noticed_at.user_frame)}"
    return (
        f"cudadbg: this session has lost the GPU ({title}{where}). See `cudadbg.last_error()`, "
        "then restart or use `cudadbg.isolated`."
    )


def _own_fault(error: BaseException | None) -> DeviceFault | None:
    if isinstance(error, RuntimeError) and not latest.came_from_child(error):
        investigate.fault_behind(error)  # so that its line counts as where the fault was noticed
    return last if isinstance(last := last_error(), DeviceFault) else None


def _after_cell(result: object) -> None:
    used_isolated = _state.isolated_calls_seen != latest.state.isolated_calls
    _state.isolated_calls_seen = latest.state.isolated_calls
    error = getattr(result, "error_in_exec", None)
    # Left for later, a failure would let this cell pass, and fail the corrected one.
    problem = None if isinstance(error, KeyboardInterrupt) else deferred.wait_for_failure("cell")
    if problem and isinstance(failure := problem.take(), CheckError):
        _show_error(failure)
    fault = _own_fault(error)
    is_own = bool(fault) and isinstance(error, DeviceFault) and not latest.came_from_child(error)
    if isinstance(error, Error) and _shows_html():
        _show_error(error, *[_RECOVERY] * is_own)
    if fault is None:
        _state.reminder, _state.was_shown_with_an_error = None, False
        return
    # The first misleading traceback gets the whole report, even if a quiet cell has had it.
    is_effect = isinstance(error, RuntimeError) and not used_isolated
    if _state.reminder is None or (is_effect and not _state.was_shown_with_an_error):
        _state.reminder, _state.was_shown_with_an_error = _word_reminder(fault), is_effect
        if not is_own:
            _show_error(fault, _RECOVERY)
    elif not (is_own or used_isolated):
        _show(_state.reminder, error_card.reminder(_state.reminder))


def _show_traceback(
    original: Callable[..., object], kind: type, error: BaseException, entries: list[str]
) -> None:
    """Cuts the message to its headline, as the card that follows has all of it."""
    # In a widget's callback no cell ends, and so no card follows.
    result = _state.shell.displayhook.exec_result if patches.AFTER_CELL.is_installed else None
    if isinstance(error, Error) and getattr(result, "error_in_exec", None) is error:
        entries = [entry.replace(str(error), types.message_of(error).headline) for entry in entries]
    original(kind, error, entries)


def start() -> None:
    if not patches.AFTER_CELL.is_installed and (shell := cells.shell()) is not None:
        _state.shell, hook = shell, ("post_run_cell", _after_cell)
        patches.AFTER_CELL.install(
            lambda: shell.events.register(*hook), lambda: shell.events.unregister(*hook)
        )
        if _shows_html():
            patches.CELL_TRACEBACK.wrap(_show_traceback, shell)
