"""Which sample holds a bad value, or at least which batch was in use."""

import sys
import traceback

from ..._bad_values.causes import Failure, Finding
from ..._torch import internals
from . import history


def _has_batches() -> bool:
    """Whether a batch may be in use. A check inside a dataset is about one that is yet to come."""
    history.file_inbox()
    if not history.trails:
        return False
    callers = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return all(frame.f_globals.get("__name__") != internals.LOADER_ITERATORS for frame in callers)


def find(failure: Failure) -> Finding | None:
    if not _has_batches():
        return None
    from . import search

    return search.for_bad_value(failure)


def find_non_finite(failure: Failure, tensor: object) -> Finding | None:
    """Names the samples behind the NaN or infinity in `tensor`, if it is a DataLoader's data."""
    if not _has_batches():
        return None
    from . import search

    return search.for_non_finite(failure, tensor)
