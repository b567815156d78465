"""The ways out of a process that skip atexit: os._exit, and the exec family."""

import os
from collections.abc import Callable

from . import patches

# Each is told whether the process is ending with a failure. An exec can fail, and the program then
# goes on, so an action must leave it able to.
_actions: list[Callable[[bool], object]] = []


def _run(is_failing: bool) -> None:
    for action in _actions:
        action(is_failing)


def _before_exit(*args: object, **kwargs: object) -> None:
    _run(any((*args, *kwargs.values())))


def _before_exec(*args: object, **kwargs: object) -> None:
    _run(False)


def call_first(action: Callable[[bool], object]) -> None:
    if action in _actions:
        return
    _actions.append(action)
    patches.BEFORE_EXIT.precede(_before_exit)
    # The rest of the family calls these two.
    patches.BEFORE_EXECV.precede(_before_exec)
    takes_descriptors = list(os.supports_fd)
    patches.BEFORE_EXECVE.precede(_before_exec)
    os.supports_fd.clear()  # it holds execve, whose hash has changed
    os.supports_fd.update(takes_descriptors)
