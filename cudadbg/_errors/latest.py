"""The last error that this process met, and who is told when one ends it, or its use of the GPU."""

import copy
import weakref
from collections.abc import Callable
from typing import TypeVar

from .._process import lifecycle
from .types import CheckError, DeviceFault

Recorded = TypeVar("Recorded", CheckError, DeviceFault)

_FROM_CHILD = "_cudadbg_isolated"


class _State(lifecycle.State):
    # The raised error has a traceback, and so frames and tensors. Only a bare copy is held on to.
    bare_copy: CheckError | DeviceFault | None = None
    as_raised: "weakref.ref[CheckError | DeviceFault] | None" = None
    isolated_calls = 0


state = _State()
lifecycle.on_reset.append(state.clear)

# No listener may raise. A fault is announced when it is found, since the program may catch it.
fault_listeners: list[Callable[[DeviceFault], None]] = []
# These two are also told whether the error has been printed already.
ending_listeners: list[Callable[[BaseException | None, bool], None]] = []
# Each may save files whose paths begin with the given text. True: it has added to the message.
rescuers: list[Callable[[BaseException, str, bool], bool]] = []
# These hear of a guard's failure that has long been pending, and None once it no longer is.
uncollected_listeners: list[Callable[[CheckError | None], None]] = []


def record(error: Recorded) -> Recorded:
    """Makes this the last error, unless a fault already is: all that follows one is its effect."""
    if not isinstance(state.bare_copy, DeviceFault):
        state.bare_copy, state.as_raised = copy.copy(error), weakref.ref(error)
    return error


def last() -> CheckError | DeviceFault | None:
    # A copy again, as the caller may raise it.
    return (state.as_raised and state.as_raised()) or copy.copy(state.bare_copy)


def announce_fault(fault: DeviceFault) -> None:
    for listener in fault_listeners:
        listener(fault)


def announce_ending(error: BaseException | None, *, was_shown: bool = False) -> None:
    for listener in ending_listeners:
        listener(error, was_shown)


def announce_uncollected(error: CheckError | None) -> None:
    for listener in uncollected_listeners:
        listener(error)


def mark_as_from_child(error: BaseException) -> None:
    vars(error)[_FROM_CHILD] = True


def came_from_child(error: BaseException | None) -> bool:
    """Whether isolated() raised it. Such an error says nothing of this process's own context."""
    return hasattr(error, _FROM_CHILD)
