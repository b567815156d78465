"""The latest batches that each DataLoader gave. It holds sketches of them, and never a batch."""

import collections
import threading
import weakref
from typing import NamedTuple

from ..._checks import deferred
from ..._native import core
from ..._process import lifecycle

MOST_BYTES = 48 << 20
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
        self.generation = state.generation
        self.batches: collections.deque[Batch] = collections.deque()
        self.size = 0
        self.drawn: dict[int, object] = {}  # by task
        self.position = 0  # of a stream's next sample
        # Batches that come with no check in between were fetched before any of them was used.
        self.burst = self.ahead = 0
        self.longest_gap = 0
        self.order = -1
        self.ended_at: int | None = None

    def is_open(self, order: int) -> bool:
        """Whether the program could still draw from it when that check was made."""
        return self.iterator() is not None if self.ended_at is None else self.ended_at >= order


class _State(lifecycle.State):
    is_on = defers = rescues = False
    generation = 0  # a trail from before the last stop has missed some batches
    size = 0
    latest: Trail | None = None


state = _State()
trails: list[Trail] = []  # the one that gave a batch last is last
# The batches of each error that a rescue may yet have to save.
failed_on: "weakref.WeakKeyDictionary[BaseException, list[Batch]]" = weakref.WeakKeyDictionary()


def forget() -> None:
    with state.lock:
        for trail in trails:
            trail.batches.clear()
        trails.clear()
        state.size, state.latest = 0, None
        state.generation += 1


lifecycle.in_forked_child.append(forget)


def add(trail: Trail, batch: object, number: int, keys: object, samples: object, size: int) -> None:
    """Keeps a sketch of the batch. `size` is that of `samples`."""
    is_late = state.defers or deferred.state.has_deferred
    floats = _FOR_A_RESCUE if state.rescues else _SMALL
    integers = _WHILE_DEFERRING if is_late and not state.rescues else floats
    room = max(MOST_BYTES // (trail.ahead + 4), _WHILE_DEFERRING)
    sketch, own_size, rows = core.sketch(batch, integers, floats, room, True)
    if trail.is_stream:
        start = trail.position if number else 0
        if type(keys) is list:
            rows = len(samples) if type(samples) is list else min(max(rows, 1), len(keys))
        trail.position = start + (rows if type(keys) is list else 1)
        keys = range(start, trail.position) if type(keys) is list else start
        keys = keys if start or not number else None  # the stream began before watch()
        trail.position *= keys is not None
    size += (
        own_size + _BYTES_PER_BATCH + (len(keys) * _BYTES_PER_INDEX if type(keys) is list else 0)
    )
    order, thread = core.latest_order(), threading.get_ident()
    with state.lock:
        if order == trail.order:
            trail.burst += 1
        else:
            if trail.burst and number:
                trail.longest_gap = max(trail.longest_gap, order - trail.order)
            trail.order, trail.burst = order, 1
        if trail.burst > trail.ahead:
            trail.ahead = trail.burst
        trail.ended_at = None
        batches = trail.batches
        batches.append(Batch(trail, number, keys, sketch, samples, order, thread, size))
        trail.size += size
        state.size += size
        if state.latest is not trail:
            _put_last(trail)
        # A thread of the program's may run any distance ahead.
        is_unpaced = is_late or thread != threading.main_thread().ident
        if len(batches) > _MOST_BATCHES or (
            len(batches) > trail.ahead + _SPARE_BATCHES and not is_unpaced
        ):
            _drop_oldest(trail)
        while state.size > MOST_BYTES:
            _drop_oldest(max(trails, key=lambda each: each.size * (1 + (not each.iterator()))))


def _drop_oldest(trail: Trail) -> None:
    size = trail.batches.popleft().size
    trail.size -= size
    state.size -= size


def _put_last(trail: Trail) -> None:
    state.latest = trail
    trails[:] = [*(each for each in trails if each is not trail), trail]
    if len(trails) > _MOST_TRAILS:
        dropped = next((each for each in trails if not each.iterator()), trails[0])
        trails.remove(dropped)
        while dropped.batches:
            _drop_oldest(dropped)
