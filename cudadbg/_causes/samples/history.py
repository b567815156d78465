"""The latest batches that each DataLoader gave. It holds sketches of them, and never a batch."""

import collections
import threading
import weakref
from collections.abc import MutableMapping
from typing import Any, NamedTuple

from ..._checks import deferred
from ..._native import core
from ..._process import lifecycle

MOST_BYTES = 44 << 20
_MOST_BATCHES = 512  # of one loader
_SPARE_BATCHES = 8  # besides those that it is known to fetch ahead
_MOST_TRAILS = 16
_BYTES_PER_BATCH, _BYTES_PER_INDEX = 600, 48
# The largest field that is copied whole. A larger one must still be alive at the failure.
_SMALL, _WHILE_DEFERRING, _FOR_A_RESCUE = 32 << 10, 1 << 20, 4 << 20


class Batch(NamedTuple):
    trail: "Trail"
    number: int  # in this epoch, from 0
    keys: object  # what the sampler drew, a range of positions for a stream, or None if not known
    sketch: object
    samples: object  # a sketch of each sample, IN_ORDER, or None if a collate_fn worked unseen
    order: int  # of the latest check before it was given
    thread: int
    size: int  # bytes


IN_ORDER = "in order"  # row i of each field is sample i


class Trail:
    """One iterator of a DataLoader. Its pace is measured in checks, as a failure's time is."""

    def __init__(self, iterator: object, dataset: object, *, is_stream: bool) -> None:
        self.iterator = weakref.ref(iterator)
        self.dataset = weakref.ref(dataset) if type(dataset).__weakrefoffset__ else lambda: None
        self.kind = type(dataset).__name__
        self.is_stream = is_stream
        self.batches: collections.deque[Batch] = collections.deque()
        self.size = 0
        self.position = 0  # of a stream's next sample
        # Batches that come with no check in between were fetched before any of them was used.
        self.burst = self.ahead = 0
        self.longest_gap = 0
        self.order, self.started_at = -1, core.latest_order()
        self.ended_at: int | None = None
        # None stops the core from logging its batches.
        self.limits: tuple[int, int, int, bool, bool] | None = None

    def new_limits(self) -> tuple[int, int, int, bool, bool]:
        """Gives how much of a batch is copied."""
        floats = _FOR_A_RESCUE if state.rescues else _SMALL
        integers = max(floats, _WHILE_DEFERRING if _is_late() else 0)
        room = max(MOST_BYTES // (self.ahead + 4), _WHILE_DEFERRING)
        return integers, floats, room, state.rescues, True

    def positions(self, number: int, keys: object, rows: int) -> range | int | None:
        """Numbers a stream's samples. None: the stream began before it was followed."""
        start = self.position if number else 0
        if number and not start:
            return None
        if type(keys) is not list:
            self.position = start + 1
            return start
        self.position = start + min(max(rows, 1), len(keys))
        return range(start, self.position)

    def append(self, batch: Batch) -> None:
        if batch.order == self.order:
            self.burst += 1
        else:
            if self.burst and batch.number:
                self.longest_gap = max(self.longest_gap, batch.order - self.order)
            self.order, self.burst = batch.order, 1
        if self.burst > self.ahead:
            self.ahead = self.burst
        self.ended_at = None
        self.batches.append(batch)
        self.size += batch.size

    def is_open(self, order: int) -> bool:
        """Whether the program could still draw from it when that check was made."""
        return self.iterator() is not None if self.ended_at is None else self.ended_at >= order


class _State(lifecycle.State):
    is_on = defers = rescues = False
    generation = 0  # an iterator from before the last stop has missed some batches
    size = 0


state = _State()
trails: list[Trail] = []  # the one that gave a batch last is last
# The batches that are not yet in their trails. Filing many at once costs less than one at a time.
inbox: list[tuple[Any, ...]] = []
# For a rescue: each error's batches, and whether the bad value was found in them.
failed_on: MutableMapping[BaseException, tuple[list[Batch], bool]] = weakref.WeakKeyDictionary()


def forget() -> None:
    with state.lock:
        for trail in trails:
            trail.batches.clear()
            trail.limits = None
        trails.clear()
        inbox.clear()
        state.size = 0
        state.generation += 1


lifecycle.in_forked_child.append(forget)


def file_inbox() -> None:
    with state.lock:
        if not state.is_on:
            inbox.clear()  # another thread may have logged a batch as the last stop came
        is_late, main = _is_late(), threading.main_thread().ident
        while inbox:
            trail, number, keys, (sketch, size, rows), (samples, more), order, thread = inbox.pop(0)
            size += (
                more
                + _BYTES_PER_BATCH
                + (len(keys) * _BYTES_PER_INDEX if type(keys) is list else 0)
            )
            if trail.is_stream:
                keys = trail.positions(
                    number, keys, len(samples) if type(samples) is list else rows
                )
            trail.append(Batch(trail, number, keys, sketch, samples, order, thread, size))
            state.size += size
            if not trails or trails[-1] is not trail:
                _put_last(trail)
            # A thread of the program's may run any distance ahead.
            most = _MOST_BATCHES if is_late or thread != main else trail.ahead + _SPARE_BATCHES
            if len(trail.batches) > most or len(trail.batches) > _MOST_BATCHES:
                _drop_oldest(trail)
        while state.size > MOST_BYTES:
            _drop_oldest(max(trails, key=lambda each: each.size * (1 + (not each.iterator()))))
        for trail in trails:
            trail.limits = trail.new_limits()


def _is_late() -> bool:
    return state.defers or deferred.state.has_deferred


def _drop_oldest(trail: Trail) -> None:
    size = trail.batches.popleft().size
    trail.size -= size
    state.size -= size


def _put_last(trail: Trail) -> None:
    trails[:] = [*(each for each in trails if each is not trail), trail]
    if len(trails) > _MOST_TRAILS:
        dropped = next((each for each in trails if not each.iterator()), trails[0])
        trails.remove(dropped)
        dropped.limits = None
        while dropped.batches:
            _drop_oldest(dropped)
