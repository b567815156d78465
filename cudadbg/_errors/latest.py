"""The one owner of the failures that this process has met."""

import copy
import os
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

from .._native import core
from .types import CheckError, DeviceFault

Failure = TypeVar("Failure", CheckError, DeviceFault)

# The raised error has a traceback, and so frames and tensors. Only a bare copy is held on to.
_last: CheckError | DeviceFault | None = None
_last_as_raised: "weakref.ref[CheckError | DeviceFault] | None" = None
_lock = threading.RLock()


def note(error: Failure) -> Failure:
    """Makes this the last error, unless a fault already is: all that follows one is its echo."""
    global _last, _last_as_raised
    if not isinstance(_last, DeviceFault):
        _last, _last_as_raised = copy.copy(error), weakref.ref(error)
    return error


def last() -> CheckError | DeviceFault | None:
    as_raised = _last_as_raised and _last_as_raised()
    # A copy again, as the caller may raise it.
    return as_raised or copy.copy(_last)


def pending() -> list[core.BadValue]:
    """The failed deferred checks that have been collected and not yet reported, earliest first."""
    return sorted(core.failed, key=lambda bad_value: bad_value.order)


def take(wanted: Callable[[core.BadValue], bool]) -> list[core.BadValue]:
    """Removes those from the pending ones. The caller must report them."""
    with _lock:
        # The C core may append meanwhile, which moves nothing.
        places = [place for place, bad_value in enumerate(core.failed) if wanted(bad_value)]
        taken = [core.failed.pop(place) for place in reversed(places)]
    return sorted(taken, key=lambda bad_value: bad_value.order)


def take_one(bad_value: core.BadValue) -> bool:
    return bool(take(lambda other: other is bad_value))


def forget() -> None:
    global _last, _last_as_raised, _lock
    core.failed.clear()
    _lock = threading.RLock()
    _last = _last_as_raised = None


os.register_at_fork(after_in_child=forget)
