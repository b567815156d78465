"""Which call raises a deferred failure, and what else goes into its error."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable

from .._bad_values import message, pending
from .._bad_values.graph import GraphNotes
from .._errors import latest
from .._errors.raising import Problem
from .._errors.types import CheckError, DeviceFault, Error
from .._faults import investigate
from .._gpu import streams
from .._native import core
from .._process import after_import, lifecycle
from .._torch import state as torch_state
from . import at_exit, captures, gate, owners, replay_ends, training

_SECONDS_TO_SEE_A_FAULT = 2.0
# An exception that is already on its way out is not held up for long by a stuck GPU.
_SECONDS_TO_WAIT_AFTER_AN_ERROR = 10.0
_NOT_REPLAYED = "It is an earlier batch that failed. This call of replay() did not run the graph."


class _State(lifecycle.State):
    is_armed = False  # a failure found later is sure to stop the optimizer, and to show at exit
    has_deferred = False
    guards_defer = False  # watch(defer=True) is in effect
    guards_deferred = False  # it has been, since a graph with an optimizer step was last replayed
    has_ungated_step: Callable[[], bool] | None = None  # None once no such step is left


state = _State()


def arm() -> bool:
    """Sets up the gate and the report at exit. False: too late for the check just queued."""
    with state.lock:
        if not state.has_deferred:
            after_import.call("torch", _install_patches)
            state.has_deferred = True
        if lifecycle.is_exiting():
            return False
        lifecycle.at_exit(lifecycle.ExitStep.STOP_DEFERRING, _disarm)
        at_exit.start()
        if state.has_ungated_step and not state.has_ungated_step():
            state.has_ungated_step = None
        state.is_armed = not (state.has_ungated_step or gate.open_steps)
        return state.is_armed


def _disarm() -> None:
    with state.lock:
        state.is_armed = False


lifecycle.in_forked_child.append(_disarm)


def set_guards_defer(defer: bool) -> None:
    """Notes whether the guards are on with defer=True, which a replay follows too."""
    state.guards_defer = defer
    if defer:
        state.guards_deferred = True
        # Now, since an optimizer step may be captured before any check has been deferred.
        after_import.call("torch", _install_patches)


def note_captured(spec: core.CheckSpec) -> None:
    """Notes a check that has just gone into the graph that this thread is capturing."""
    if not state.is_armed:
        arm()
    captures.note_check(is_guard=owners.is_guard(spec))


@functools.cache
def _install_patches() -> None:
    from . import torch_graphs, torch_optimizer

    gate.state.raise_if_failed, gate.state.stop_deferring = _stop_step_if_failed, _disarm
    torch_optimizer.install()
    torch_graphs.install(_replay)
    state.has_ungated_step = torch_optimizer.has_ungated_step


def _stop_step_if_failed() -> None:
    if torch_state.is_capturing():
        captures.note_step()
        return
    owners.note_step()
    if problem := wait_for_failure("optimizer step", at_gate=True):
        raise problem.take()


def _wait_for_verdicts() -> None:
    core.wait_for_checks(math.inf)
    replay_ends.wait()
    # Other replays leave no event behind their checks, but this thread's work is queued after them.
    for device in core.devices_with_graphs():
        streams.wait_for_current(device)
    core.collect()


def _takes_the_others(error: CheckError) -> bool:
    """Whether it is a batch's error. The batch's other failures would stop the next batch."""
    return error.op is not None or bool(training.optimizers)


def _finish(
    error: CheckError, first: core.BadValue, others: list[core.BadValue], *, at_gate: bool = False
) -> CheckError:
    """Adds the batch's other failures and the advice to the error of the `first`."""
    gate.abandon_step()
    owners.note_raised([first, *others])
    advice = message.advice([first, *others], at_gate=at_gate)
    if len(others) == 1 and message.is_repeat(others[0], error):
        others = []
    message.extend(error, *message.also_failed(others), *advice)
    return latest.record(error)


def as_problem(noticer: str, find: Callable[[], Error | None]) -> Problem | None:
    """Runs a step that may wait. `noticer` names the cudadbg call, should it meet a fault."""
    try:
        error = find()
    except core.DriverError as failure:
        error = investigate.from_driver_error(failure, noticer)
    return None if error is None else Problem(error)


def _take_earliest(ours: pending.Filter, noticer: str, *, at_gate: bool = False) -> Error | None:
    """Takes the earliest failure. Every wait comes before that, so that Ctrl-C loses none."""
    while first := next(iter(pending.peek(ours)), None):
        error = message.to_error(first, late=True)
        if takes_the_others := at_gate or _takes_the_others(error):
            _wait_for_verdicts()
        # A kernel may be about to die of a bad value, and its fault should carry the check.
        for device in {bad.device for bad in pending.peek(ours) if not bad.replaced}:
            streams.wait_for_current(device, _SECONDS_TO_SEE_A_FAULT)
        if fault := investigate.find(noticer):
            return fault
        if pending.take_one(first):  # or another thread was quicker
            others = pending.take(ours) if takes_the_others else []
            return _finish(error, first, others, at_gate=at_gate)
    return None


def collected_failure(noticer: str, *, was_asked: bool = False) -> Problem | None:
    """Takes a failure that the core has already collected, if this call should raise one.

    `was_asked` says that the program called for failures, so none is left to the optimizer step.
    """
    if not core.failed or torch_state.is_in_backward():
        return None
    ours = owners.of_this_thread() if was_asked else owners.of_this_call()
    if not pending.peek(ours) or streams.this_thread_is_capturing():
        return None
    return as_problem(noticer, lambda: _take_earliest(ours, noticer))


def finished_failure(noticer: str, *, was_asked: bool = False) -> Problem | None:
    """Does the same for a call that has made no check, and so has collected nothing."""
    if state.has_deferred:
        core.collect()
    return collected_failure(noticer, was_asked=was_asked)


def wait_for_failure(noticer: str, *, at_gate: bool = False) -> Problem | None:
    """Waits for the deferred checks, and takes this training loop's earliest failure."""

    def find() -> Error | None:
        _wait_for_verdicts()
        if not core.failed:
            return None
        return _take_earliest(owners.of_this_loop(at_gate=at_gate), noticer, at_gate=at_gate)

    may_wait = state.has_deferred and not streams.this_thread_is_capturing()
    return as_problem(noticer, find) if may_wait else None


def wait_for_any_failure() -> Problem | None:
    """Waits for every thread's deferred checks, and takes the earliest failure."""

    def find() -> Error | None:
        _wait_for_verdicts()
        for device in core.devices_with_graphs():
            streams.wait_for_device(device)  # a replay may be on any stream
        core.collect()
        return investigate.find("flush") or _take_earliest(owners.of_anyone, "flush")

    return None if streams.this_thread_is_capturing() else as_problem("flush", find)


def own_error(bad_value: core.BadValue) -> CheckError:
    """Makes the error of a check that waited. It is raised there, whatever failed before it."""
    error = message.to_error(bad_value, late=False)
    # A host check is often caught on the spot, to skip one sample, and must not hide the others.
    may_take = state.has_deferred and bad_value.device != core.ON_HOST
    if may_take and _takes_the_others(error) and not streams.this_thread_is_capturing():
        with contextlib.suppress(core.DriverError):  # the next call meets that, and the failures
            _wait_for_verdicts()
            if others := pending.take(owners.of_this_call(bad_value)):
                return _finish(error, bad_value, others)
    message.extend(error, *message.advice([bad_value], at_gate=False))
    return latest.record(error)


def _replay(graph: GraphNotes, launch: Callable[[], object]) -> Problem | None:
    """Launches a graph that holds a guard or an optimizer step, and finds what replay() raises."""
    if torch_state.is_capturing():
        launch()  # it runs nothing now, and a wait would spoil the capture
        return None
    defers = (
        state.guards_defer
        and (graph.is_training or graph.steps_after_check)
        and training.is_under_way()
        and (state.is_armed or arm())
    )
    if problem := _failure_before_replay(graph, defers=defers):
        return problem
    if not graph.has_guard:
        launch()
        return None
    graph.thread, graph.was_deferred = threading.get_ident(), defers
    if defers:
        launch()
        replay_ends.mark(graph)
        return None
    try:
        graph.is_awaited = True
        launch()
        return as_problem("graph replay", lambda: _own_failure(graph))
    finally:
        graph.is_awaited = False


def _failure_before_replay(graph: GraphNotes, *, defers: bool) -> Problem | None:
    """Stops a replay that would step the optimizer, or go on training, after a deferred failure."""
    if is_gate := graph.has_step and state.guards_deferred:
        state.guards_deferred = state.guards_defer
        owners.note_step()
    elif torch_state.is_in_backward() or not (
        graph.was_deferred or (defers and replay_ends.exist())
    ):
        return None
    if not (problem := wait_for_failure("graph replay", at_gate=is_gate)):
        return None
    if isinstance(error := problem.take(), CheckError):
        message.extend(error, _NOT_REPLAYED)
    return Problem(error)


def _own_failure(graph: GraphNotes) -> Error | None:
    """Waits for the replay that this thread has just launched, and takes its failures."""
    try:
        streams.wait_for_current(graph.device)
    except core.DriverError as failure:
        core.collect()
        is_explained = pending.peek(lambda bad: bad.graph is graph and not bad.replaced)
        if core.is_sticky(failure.code) and not is_explained:
            return None  # PyTorch tells of a dead context, as it would without the guards
        raise
    core.collect()
    if not (own := pending.peek(lambda bad_value: bad_value.graph is graph)):
        return None
    batch = owners.of_this_call(own[0])
    if graph.is_training:
        _wait_for_verdicts()
    error = message.to_error(own[0], late=True)
    taken = pending.take(lambda bad: bad.graph is graph or (graph.is_training and batch(bad)))
    return _finish(error, own[0], [other for other in taken if other is not own[0]])


def at_end_of_block(error: BaseException | None) -> Problem | None:
    """Finds what a `with` block must raise. `error` may be the effect of a substituted value."""
    if error is None:
        return as_problem("with block", streams.wait_for_all) or wait_for_failure("with block")
    if isinstance(error, DeviceFault) or not isinstance(error, Exception):
        return None
    with contextlib.suppress(core.DriverError):  # the probe tells whether that was a fault
        streams.wait_for_all(_SECONDS_TO_WAIT_AFTER_AN_ERROR)
    if fault := investigate.find(error=error):
        return Problem(fault)
    return None if isinstance(error, CheckError) else finished_failure("with block", was_asked=True)
