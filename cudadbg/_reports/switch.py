"""Turning the reports on and off. Their code is not loaded until a folder is named."""

from types import ModuleType

from .._process import lifecycle

DEFAULT_FOLDER = "cudadbg-reports"


class _State(lifecycle.State):
    # `cudadbg run` sets this, as its reports must go on when the program calls watch() itself.
    default_folder: str | None = None
    triggers: ModuleType | None = None


state = _State()


def choose_folder(report_dir: object, *, is_needed: bool) -> str | None:
    if report_dir is None and (state.default_folder or not is_needed):
        return state.default_folder
    from .writer import usable_folder

    return usable_folder(DEFAULT_FOLDER if report_dir is None else report_dir)


def rescue_cell(error: BaseException, *, was_shown: bool) -> None:
    if state.triggers:
        state.triggers.rescue(error, was_shown=was_shown)


def send_to(folder: str | None) -> None:
    if folder is not None:
        from . import triggers

        state.triggers = triggers
        triggers.start(folder)
    elif state.triggers:
        state.triggers.stop()


def leaving_block(error: BaseException | None) -> None:
    if state.triggers and error is not None:
        state.triggers.leaving_block(error)
