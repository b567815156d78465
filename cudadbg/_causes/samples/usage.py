"""Which batches may have been in use when a check was made, judged by when each was given."""

import threading
from typing import NamedTuple

from ..._native import core
from . import history
from .history import Batch, Trail


class Candidates(NamedTuple):
    likely: list[Batch]
    recent: list[Batch]  # the last ones of the other loaders, which seem to be at rest
    older: list[Batch]


def _is_running(trail: Trail, last: Batch, order: int, *, is_latest: bool) -> bool:
    is_in_step = order - last.order <= trail.longest_gap * trail.ahead
    if trail.is_open(order):
        return is_latest or is_in_step
    # A loader that is read ahead runs out before its last batches are used.
    return is_in_step and (trail.ahead > 1 or trail.ended_at is None)


def _takes_over(later: Batch, last: Batch) -> bool:
    is_same_data = later.trail.dataset() is last.trail.dataset() or last.trail.dataset() is None
    is_whole_loop_later = later.trail.started_at > last.order
    return is_same_data and is_whole_loop_later and later.trail is not last.trail


def candidates(bad_value: core.BadValue) -> Candidates:
    # A graph's check has the order of its capture.
    order = core.latest_order() + 1 if bad_value.graph else bad_value.order
    with history.state.lock:
        kept = [[each for each in trail.batches if each.order < order] for trail in history.trails]
    kept = [batches for batches in kept if batches]
    open_ones = (batches[-1] for batches in kept if batches[-1].trail.is_open(order))
    latest = max((last.order for last in open_ones), default=None)
    found = Candidates([], [], [])
    for batches in kept:
        last, ahead = batches[-1], batches[-1].trail.ahead
        if last.thread not in (bad_value.thread, threading.main_thread().ident):
            ahead = len(batches)  # a thread of the program's fetches at a pace of its own
        is_running = _is_running(last.trail, last, order, is_latest=last.order == latest)
        # A loop that was left, as by an error, is over once another has begun on the same data.
        is_running &= not any(_takes_over(other[-1], last) for other in kept)
        (found.likely if is_running else found.recent).extend(batches[-ahead:])
        found.older.extend(batches[:-ahead])
    return found
