"""IPython and Jupyter, which never call sys.excepthook."""

import sys
from collections.abc import Callable
from typing import Any

from .._checks import deferred
from .._errors.types import CheckError, DeviceFault, Error
from .._faults import investigate
from .._isolate import api as isolate_api
from .._process import cells
from .._process.patches import Patch
from .._text import layout

_RECOVERY = (
    "A restart loses your variables. To keep them, put the GPU work in a function, and run that in "
    "a fresh process: `model = cudadbg.isolated(train, data)`."
)

_shell: Any = None
# Set once the fault has been shown in full. It outlives %reload_ext, as the dead context does.
_reminder: str | None = None
_was_shown_with_an_error = False
_isolated_calls_seen = 0


def _shows_html() -> bool:
    return hasattr(_shell, "kernel")


def _show(text: str, html: str) -> None:
    if _shows_html():
        sys.stdout.flush()
        sys.stderr.flush()
        _shell.display_pub.publish({"text/plain": text, "text/html": html})
    else:
        print(text, file=sys.stderr)


def _word_reminder(fault: DeviceFault) -> str:
    title = str(fault).partition(" on cuda:")[0]
    where = ""
    if fault.origin:
        launched = "launched" if fault.certainty == "exact" else "most likely launched"
        where = f", {launched} by {layout.place(fault.origin.user_frame)}"
    elif fault.noticed_at:
        where = f", noticed at {layout.place(fault.noticed_at.user_frame)}"
    return (
        f"cudadbg: this session has lost the GPU ({title}{where}). See `cudadbg.last_error()`, "
        "then restart or use `cudadbg.isolated`."
    )


def _is_own(error: BaseException | None, fault: DeviceFault | None) -> bool:
    """Whether `error` tells of this process's fault, rather than an isolated one's."""
    return (
        isinstance(error, DeviceFault)
        and fault is not None
        and not isolate_api.came_from_child(error)
    )


def _own_fault(error: BaseException | None) -> DeviceFault | None:
    if isinstance(error, RuntimeError) and not isolate_api.came_from_child(error):
        investigate.behind(error)  # so that its line counts as where the fault was noticed
    last = investigate.last_error()
    return last if isinstance(last, DeviceFault) else None


def _show_deferred_failure() -> None:
    """Or the cell would seem to have worked, and the corrected one would get the error."""
    if isinstance(failure := deferred.settle("cell"), CheckError):
        from .._text import error_card

        _show(error_card.text(failure), error_card.card(failure))


def _after_cell(result: Any) -> None:
    global _reminder, _was_shown_with_an_error, _isolated_calls_seen
    used_isolated = _isolated_calls_seen != isolate_api.calls
    _isolated_calls_seen = isolate_api.calls
    error = getattr(result, "error_in_exec", None)
    if not isinstance(error, KeyboardInterrupt):
        _show_deferred_failure()
    fault = _own_fault(error)
    if fault is None and not isinstance(error, Error):
        _reminder, _was_shown_with_an_error = None, False
        return
    from .._text import error_card

    is_own = _is_own(error, fault)
    if isinstance(error, Error) and _shows_html():
        advice = [_RECOVERY] if is_own else []
        _show(error_card.text(error, *advice), error_card.card(error, *advice))
    if fault is None:
        return
    # The first misleading traceback gets the whole report, even if a quiet cell has had it.
    is_echo = isinstance(error, RuntimeError) and not used_isolated
    if _reminder is None or (is_echo and not _was_shown_with_an_error):
        _reminder, _was_shown_with_an_error = _word_reminder(fault), is_echo
        if not is_own:
            _show(error_card.text(fault, _RECOVERY), error_card.card(fault, _RECOVERY))
    elif not (is_own or used_isolated):
        _show(_reminder, error_card.reminder(_reminder))


def _show_traceback(
    original: Callable[..., object], kind: type, error: BaseException, entries: list[str]
) -> None:
    """Cuts the message to its headline, as the card that follows has all of it."""
    # In a widget's callback no cell ends, and so no card follows.
    if isinstance(error, Error) and _is_ending_a_cell(error):
        message = str(error)
        entries = [entry.replace(message, message.partition("\n")[0]) for entry in entries]
    original(kind, error, entries)


def _is_ending_a_cell(error: BaseException) -> bool:
    result = _shell and _shell.displayhook.exec_result
    return getattr(result, "error_in_exec", None) is error


_shorter_tracebacks = Patch("_showtraceback", _show_traceback)


def start() -> None:
    global _shell
    if _shell is None and (shell := cells.shell()) is not None:
        _shell = shell
        _shell.events.register("post_run_cell", _after_cell)
        if _shows_html():
            _shorter_tracebacks.apply(_shell)


def stop() -> None:
    global _shell
    if _shell is not None:
        _shell.events.unregister("post_run_cell", _after_cell)
        _shorter_tracebacks.undo()
        _shell = None


def load_ipython_extension(shell: object) -> None:
    """For `%load_ext cudadbg`."""
    from .api import watch

    watch()


def unload_ipython_extension(shell: object) -> None:
    from .api import unwatch

    unwatch()
