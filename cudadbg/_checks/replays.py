"""Whether the replay of a CUDA graph waits for its guards, and what it raises."""

import functools
import threading
from collections.abc import Callable

from .._bad_values import causes, message, pending
from .._bad_values.graph import GraphNotes
from .._errors.raising import Problem
from .._errors.types import CheckError, Error
from .._gpu import streams
from .._native import core
from .._process import lifecycle
from .._torch import state as torch_state
from . import late_errors, owners, replay_ends, stalls, training

_NOTICER = "graph replay"
_NOT_REPLAYED = "It is an earlier batch that failed. This call of replay() did not run the graph."


class _State(lifecycle.State):
    guards_defer = False  # watch(defer=True) is in effect
    guards_deferred = False  # it has been, since a graph with an optimizer step was last replayed


state = _State()


def run(
    arm: Callable[[], bool], graph: GraphNotes, launch: Callable[[], object], must_launch: bool
) -> Problem | None:
    """Launches a graph that holds a guard or an optimizer step, and finds what replay() raises."""
    if streams.this_thread_is_capturing():
        launch()  # it runs nothing now, and a wait would spoil the capture
        return None
    is_training = (graph.is_training or graph.steps_after_check) and not graph.never_defers
    defers = state.guards_defer and is_training and training.is_under_way() and arm()
    if not must_launch and (problem := _earlier_failure(graph, defers=defers)):
        return problem
    if not graph.has_guard:
        launch()
        return None
    graph.thread, graph.is_unanswered = threading.get_ident(), True
    if defers:
        launch()
        replay_ends.mark(graph)
        return None
    try:
        graph.is_awaited = True
        launch()
        return late_errors.as_problem(_NOTICER, lambda: _own_failure(graph))
    finally:
        graph.is_awaited = False


def _earlier_failure(graph: GraphNotes, *, defers: bool) -> Problem | None:
    """Stops a replay that would step the optimizer, or go on training, after a deferred failure."""
    follows_deferred = graph.is_unanswered or (defers and replay_ends.exist())
    if is_gate := graph.has_step and state.guards_deferred:
        state.guards_deferred = state.guards_defer
        owners.note_step()
    elif not follows_deferred or torch_state.is_in_backward():
        return None
    if not (problem := late_errors.wait_and_take(_NOTICER, at_gate=is_gate)):
        return None
    if isinstance(error := problem.take(), CheckError):
        message.extend(error, _NOT_REPLAYED)
    return Problem(error)


def _own_failure(graph: GraphNotes) -> Error | None:
    """Waits for the replay that this thread has just launched, and takes its failures."""
    try:
        until_done = functools.partial(streams.wait_for_current, graph.device)
        stalls.wait(until_done, "the replay of a guarded graph", stalls.AROUND_THE_CAPTURE)
    except core.DriverError as failure:
        core.collect()
        is_explained = pending.peek(lambda bad: bad.graph is graph and not bad.replaced)
        if core.is_sticky(failure.code) and not is_explained:
            return None  # PyTorch tells of a dead context, as it would without the guards
        raise
    core.collect()
    graph.is_unanswered = False
    if not (own := pending.peek(lambda bad_value: bad_value.graph is graph)):
        return None
    error = message.to_error(first := own[0], late=True)
    causes.add(causes.Failure(error, first, is_late=True))
    if graph.is_training:  # the rest of its batch would stop the next one
        late_errors.wait_for_verdicts()
    batch = owners.of_this_call(first)
    taken = pending.take(lambda bad: bad.graph is graph or (graph.is_training and batch(bad)))
    return late_errors.finish(error, first, [other for other in taken if other is not first])
