"""Whether the program is training, which is when an optimizer step can stop a failure in time."""

import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterator

from .._process import lifecycle, patches
from .._torch import internals
from .._torch import state as torch_state

# The id of each live optimizer. The core keeps this very object, so it is never replaced.
optimizers: set[int] = set()
_references: dict[int, "weakref.ref[object]"] = {}


class _Thread(threading.local):
    trains = False  # it has made or stepped an optimizer. Any other may be serving requests.
    is_in_compiled_forward = False  # which has a backward, though grad mode is off inside it


this_thread = _Thread()


class _State(lifecycle.State):
    has_started = False


_state = _State()


def start() -> None:
    """Fills `optimizers`, and keeps it up to date from now on. PyTorch must be loaded."""
    if _state.has_started:
        return
    with _state.lock:
        if not _state.has_started:
            patches.NEW_OPTIMIZER.wrap(_set_up_and_note)
            # An optimizer that is older than the patch can be found only on the heap.
            if classes := set(_classes_in_use(sys.modules["torch.optim"].Optimizer)):
                for item in gc.get_referrers(*classes):
                    if type(item) in classes:
                        note(item)
            _state.has_started = True


def note(optimizer: object) -> None:
    """Counts an optimizer until it is freed. It goes by id, as it may define its own equality."""
    this_thread.trains = True
    if (key := id(optimizer)) not in optimizers:
        # The callback uses no global, since it may run while the interpreter is clearing them.
        discard, pop = optimizers.discard, _references.pop
        _references[key] = weakref.ref(optimizer, lambda _: (discard(key), pop(key, None)))
        optimizers.add(key)


def is_under_way() -> bool:
    """Whether an op that this thread runs now can be expected to lead to an optimizer step."""
    if not torch_state.is_loaded():
        return False
    start()
    has_backward = this_thread.is_in_compiled_forward or sys.modules["torch"].is_grad_enabled()
    is_forward = this_thread.trains and has_backward
    return bool(optimizers) and (is_forward or torch_state.is_in_backward())


def _set_up_and_note(set_up: Callable[[object], object], optimizer: object) -> None:
    set_up(optimizer)
    note(optimizer)


def _classes_in_use(base: type) -> Iterator[type]:
    subclass: type
    for subclass in base.__subclasses__():
        if internals.has_had_an_instance(subclass):
            yield subclass
        yield from _classes_in_use(subclass)
