"""The one owner of the failures that this process has met."""

import copy
import os
import weakref
from typing import TypeVar

from ._errors import CheckError, DeviceFault

Failure = TypeVar("Failure", CheckError, DeviceFault)

# The raised error has a traceback, and so frames and tensors. Only a bare copy is held on to.
_last: CheckError | DeviceFault | None = None
_last_as_raised: "weakref.ref[CheckError | DeviceFault] | None" = None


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


def forget() -> None:
    global _last, _last_as_raised
    _last = _last_as_raised = None


os.register_at_fork(after_in_child=forget)
