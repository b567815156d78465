"""The failed deferred checks that the core has collected, and that nobody has reported yet."""

import operator
import threading
from collections.abc import Callable
from typing import Protocol

from .._native import core
from .._process import lifecycle

Filter = Callable[[core.BadValue], bool]

_ORDER = operator.attrgetter("order")
_state = lifecycle.State()
lifecycle.on_reset.append(core.failed.clear)


def thread_of(bad_value: core.BadValue) -> int:
    """Gives the thread that made the check or replayed its graph, or 0 if that is not known."""
    return bad_value.graph.thread if bad_value.graph else bad_value.thread


class Awaiter(Protocol):
    thread: int
    is_awaited: bool  # it is about to raise its failures, which no other thread may take


def awaiter_of(bad_value: core.BadValue) -> Awaiter | None:
    """Gives the graph or the compiled call that the check belongs to."""
    return bad_value.graph or getattr(bad_value.spec.facts, "call", None)


def _is_free(bad_value: core.BadValue) -> bool:
    awaiter = awaiter_of(bad_value)
    return not (awaiter and awaiter.is_awaited and awaiter.thread != threading.get_ident())


def peek(wanted: Filter) -> list[core.BadValue]:
    """Lists those that are wanted, earliest first."""
    return sorted((each for each in core.failed if _is_free(each) and wanted(each)), key=_ORDER)


def take(wanted: Filter) -> list[core.BadValue]:
    """Removes and returns them. The caller must report them."""
    with _state.lock:
        # The core may append meanwhile, which moves nothing.
        places = [at for at, each in enumerate(core.failed) if _is_free(each) and wanted(each)]
        return sorted((core.failed.pop(place) for place in reversed(places)), key=_ORDER)


def take_one(bad_value: core.BadValue) -> bool:
    return bool(take(lambda other: other is bad_value))
