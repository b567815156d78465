"""Whose a deferred failure is: which thread's, and whether an optimizer step must meet it."""

import threading
import weakref

from .._bad_values import pending
from .._native import core
from .._torch import state as torch_state
from . import training

_trainers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
# The guards' failures that were raised in some other thread than their own.
_unseen: weakref.WeakKeyDictionary[threading.Thread, core.BadValue] = weakref.WeakKeyDictionary()


def is_guard(spec: core.CheckSpec) -> bool:
    return spec.facts is not None


def note_step() -> None:
    """Counts this thread as one that trains, and gives it back a failure that it has not seen."""
    _trainers.add(thread := threading.current_thread())
    if _unseen and (bad_value := _unseen.pop(thread, None)):
        core.failed.append(bad_value)


def note_raised(bad_values: list[core.BadValue]) -> None:
    """Keeps a guard's failure for its own thread, whose next step would use the replaced values."""
    others = _other_threads()
    for bad_value in bad_values:
        if is_guard(bad_value.spec) and (thread := others.get(pending.thread_of(bad_value))):
            _unseen.setdefault(thread, bad_value)


def threads_that_stepped() -> set[int]:
    return {
        thread.ident for thread in threading.enumerate() if thread.ident and thread in _trainers
    }


def _other_threads() -> dict[int, threading.Thread]:
    """Lists those that can raise their own failures: not autograd's, which Python did not start."""
    if torch_state.is_in_backward():
        return {}  # autograd does not say which thread it is working for
    started = (t for t in threading.enumerate() if not isinstance(t, threading._DummyThread))
    return {t.ident: t for t in started if t.ident and t.ident != threading.get_ident()}


def of_anyone(_: core.BadValue) -> bool:
    return True


def of_this_thread() -> pending.Filter:
    others = _other_threads()
    return lambda bad_value: pending.thread_of(bad_value) not in others


def of_this_call(own: core.BadValue | None = None) -> pending.Filter:
    """Leaves the guards' failures to the training step, if this call is no part of that.

    It may be serving a request between two steps, and its error may be caught there. But if its
    `own` failure is on the very same value, it is looking at the same batch.
    """
    ours = of_this_thread()
    if not training.optimizers or training.is_under_way():
        return ours
    if own and any(_facts(own) == _facts(bad_value) for bad_value in pending.peek(ours)):
        return ours
    return lambda bad_value: ours(bad_value) and not is_guard(bad_value.spec)


def _facts(bad_value: core.BadValue) -> tuple[object, ...]:
    return bad_value.position, bad_value.bad_count, bad_value.nans or bad_value.value


def of_this_loop(*, at_gate: bool) -> pending.Filter:
    """Includes the threads that have never stepped, which may be working for this one.

    Their explicit checks count if there is no other optimizer that they could be feeding. Their
    guards count at the gate, which lets no doubtful step through.
    """
    others, trainers = _other_threads(), threads_that_stepped()
    is_alone = len(training.optimizers) <= 1

    def is_ours(bad_value: core.BadValue) -> bool:
        if (thread := pending.thread_of(bad_value)) not in others:
            return True
        return thread not in trainers and (at_gate if is_guard(bad_value.spec) else is_alone)

    return is_ours
