"""The failed deferred checks that the core has collected, and that nobody has reported yet."""

import operator
from collections.abc import Callable

from .._native import core
from .._process import lifecycle

Filter = Callable[[core.BadValue], bool]

_ORDER = operator.attrgetter("order")
_state = lifecycle.State()
lifecycle.on_reset.append(core.failed.clear)


def peek(wanted: Filter) -> list[core.BadValue]:
    """Lists those that are wanted, earliest first."""
    return sorted(filter(wanted, core.failed), key=_ORDER)


def take(wanted: Filter) -> list[core.BadValue]:
    """Removes and returns them. The caller must report them."""
    with _state.lock:
        # The core may append meanwhile, which moves nothing.
        places = [place for place, bad_value in enumerate(core.failed) if wanted(bad_value)]
        return sorted((core.failed.pop(place) for place in reversed(places)), key=_ORDER)


def take_one(bad_value: core.BadValue) -> bool:
    return bool(take(lambda other: other is bad_value))
