"""One call of compiled code, whose guards do not wait one by one. Its end raises their failure."""

import threading
from collections.abc import Callable
from typing import TypeVar

from .._bad_values import causes, message, pending
from .._errors.raising import Problem
from .._faults import investigate
from .._native import core
from . import captures, late_errors, owners, replays, stalls, training

T = TypeVar("T")

_NOTICER = "compiled call"


class Call:
    has_checks = False  # that it must wait for
    problem: Problem | None = None  # from a CUDA graph that it replayed

    def __init__(self, *, is_awaited: bool, has_backward: bool, uses_graphs: bool) -> None:
        self.has_backward = has_backward
        self.uses_graphs = uses_graphs  # Inductor's own, whose records an exception would upset
        self.is_awaited = is_awaited  # no other thread may take its failures meanwhile
        self.thread = threading.get_ident()


class _Thread(threading.local):
    call: Call | None = None


_this_thread = _Thread()


def current() -> Call | None:
    return _this_thread.call


def keep_from_backward() -> bool:
    """Sees to it, if it can, that no backward follows a failure in the graph being captured.

    A guard may then give its op a substitute, though backward would have got the original.
    """
    if (call := current()) is None or (call.has_backward and not call.uses_graphs):
        return False
    if notes := captures.current(may_add=True):
        notes.never_defers |= call.has_backward
    return notes is not None


def make(
    run: Callable[[], T], *, has_backward: bool, uses_graphs: bool
) -> tuple[T | None, Problem | None]:
    """Runs the code, and gives its result and what to raise in place of that."""
    outer, was_in_forward = _this_thread.call, training.this_thread.is_in_compiled_forward
    training.this_thread.is_in_compiled_forward = has_backward
    defers = replays.state.guards_defer and training.is_under_way()
    call = _this_thread.call = Call(
        is_awaited=not defers, has_backward=has_backward, uses_graphs=uses_graphs
    )
    try:
        try:
            result = run()
        except Exception:
            # It may only be the effect of a replaced value, where eager code would have stopped.
            if problem := _finish(call):
                return None, problem
            raise
        return result, _finish(call)
    finally:
        call.is_awaited = False
        _this_thread.call, training.this_thread.is_in_compiled_forward = outer, was_in_forward


def _finish(call: Call) -> Problem | None:
    problem, call.problem = call.problem, None
    if not call.has_checks:
        return problem
    return late_errors.as_problem(_NOTICER, lambda: _own_failure(call, problem))


def _own_failure(call: Call, from_graph: Problem | None) -> Exception | None:
    def is_own(bad_value: core.BadValue) -> bool:
        return not bad_value.graph and pending.awaiter_of(bad_value) is call

    try:
        stalls.wait(core.wait_for_checks, "a guard in compiled code")
    except core.DriverError as failure:
        if not core.is_sticky(failure.code):
            raise
        core.collect()  # PyTorch tells of a dead context, as it would without the guards
    if not (core.failed and (own := pending.peek(is_own))):
        return from_graph.take() if from_graph else None
    if fault := investigate.find(_NOTICER):
        return fault
    error = message.to_error(first := own[0], late=False)
    causes.add(causes.Failure(error, first, is_late=False))
    # As with a guard that waits, the batch's other failures would stop the next batch.
    taken = pending.take(owners.of_this_call(first)) + pending.take(is_own)
    return late_errors.finish(error, first, [other for other in taken if other is not first])
