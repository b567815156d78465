"""The failed deferred checks that the core has collected, and that nobody has reported yet."""

import operator
import threading
from collections.abc import Callable

from .._native import core
from .._process import lifecycle

Filter = Callable[[core.BadValue], bool]

_ORDER = operator.attrgetter("order")
_state = lifecycle.State()
lifecycle.on_reset.append(core.failed.clear)


def thread_of(bad_value: core.BadValue) -> int:
    """Gives the thread that made the check or replayed its graph, or 0 if that is not known."""
    return bad_value.graph.thread if bad_value.graph else bad_value.thread


def _is_free(bad_value: core.BadValue) -> bool:
    graph = bad_value.graph
    return not (graph and graph.is_awaited and graph.thread != threading.get_ident())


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
