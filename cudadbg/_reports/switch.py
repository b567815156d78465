"""What the rest of cudadbg tells the reports. They are not loaded until a folder is named."""

import sys
from typing import Any

from .._errors.types import Error

_hooks: Any = None
_default_folder: str | None = None


def set_default_folder(folder: str | None) -> None:
    """For `cudadbg run`, whose reports must go on when the program calls watch() itself."""
    global _default_folder
    _default_folder = folder


def choose_folder(report_dir: object) -> str | None:
    if report_dir is None:
        return _default_folder
    from .writer import usable_folder

    return usable_folder(report_dir)


def send_to(folder: str | None) -> None:
    global _hooks
    if folder is not None:
        from . import triggers

        _hooks = triggers
        triggers.start(folder)
    elif _hooks:
        _hooks.stop()


def failed(error: BaseException | None) -> None:
    """This error ends the process, or its use of the GPU. It never raises."""
    if _hooks:
        _hooks.failed(error)


def uncaught(error: BaseException | None, *, in_main_thread: bool) -> None:
    """A prompt outlives its errors, and a process outlives those of its other threads."""
    if not hasattr(sys, "ps1") and (in_main_thread or isinstance(error, Error)):
        failed(error)


def leaving_block(error: BaseException | None) -> None:
    if _hooks and error is not None:
        _hooks.leaving_block(error)
