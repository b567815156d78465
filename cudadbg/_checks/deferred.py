"""Which call raises a deferred failure, and what else goes into its error."""

import contextlib
import math
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from .._bad_values import message, pending
from .._errors import latest
from .._errors.raising import Problem
from .._errors.types import CheckError, DeviceFault, Error
from .._faults import investigate
from .._gpu import streams
from .._native import core
from .._process import after_import, lifecycle
from .._torch import state as torch_state
from . import at_exit, training

if TYPE_CHECKING:
    from .torch_optimizer import Gate

_SECONDS_TO_SEE_A_FAULT = 2.0
# An exception that is already on its way out is not held up for long by a stuck GPU.
_SECONDS_TO_WAIT_AFTER_AN_ERROR = 10.0
_STEP_STOPPED = (
    "The optimizer step was stopped before it changed a weight. To skip this batch, catch this "
    "error, zero the gradients and go on."
)


class _State(lifecycle.State):
    is_armed = False  # a failure found later is sure to stop the optimizer, and to show at exit
    has_deferred = False
    gate: "Gate | None" = None


state = _State()


def arm() -> bool:
    """Sets up the gate and the report at exit. False: too late for the check just queued."""
    with state.lock:
        if not state.has_deferred:
            after_import.call("torch", _install_gate)
            state.has_deferred = True
        if lifecycle.is_exiting():
            return False
        lifecycle.at_exit(lifecycle.ExitStep.STOP_DEFERRING, _disarm)
        at_exit.start()
        state.is_armed = not (state.gate and state.gate.has_ungated_step())
        return state.is_armed


def _disarm() -> None:
    state.is_armed = False


lifecycle.in_forked_child.append(_disarm)


def _install_gate() -> None:
    from .torch_optimizer import Gate

    state.gate = Gate(_stop_step_if_failed)


def _stop_step_if_failed() -> None:
    if problem := wait_for_failure("optimizer step", at_gate=True):
        raise problem.take()


def _other_threads() -> set[int]:
    """Lists those that can raise their own failures: not autograd's, which Python did not start."""
    if torch_state.is_in_backward():
        return set()  # autograd does not say which thread it is working for
    started = (t for t in threading.enumerate() if not isinstance(t, threading._DummyThread))
    return {t.ident for t in started if t.ident} - {threading.get_ident()}


def _not_from(threads: set[int]) -> pending.Filter:
    return lambda bad_value: bad_value.thread not in threads


def _from_this_loop() -> pending.Filter:
    """Includes a thread that only prepares batches, if it can be feeding no other loop."""
    others = _other_threads()
    if pending.peek(lambda bad_value: bad_value.thread in others):
        others = state.gate.possible_trainers(others) if state.gate else set()
    return _not_from(others)


def _wait_for_verdicts() -> None:
    core.wait_for_checks(math.inf)
    # A replay leaves no event behind its checks, but this thread's work is queued after it.
    for device in core.devices_with_graphs():
        streams.wait_for_current(device)
    core.collect()


def _takes_the_others(error: CheckError) -> bool:
    """Whether it is a batch's error. The batch's other failures would stop the next batch."""
    return error.op is not None or bool(training.optimizers)


def _with_others(error: CheckError, others: list[core.BadValue], advice: str | None) -> CheckError:
    if state.gate:
        state.gate.abandon_step()
    if len(others) == 1 and message.is_repeat(others[0], error):
        others = []
    message.extend(error, *message.also_failed(others), advice)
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
            return _with_others(error, others, _STEP_STOPPED if at_gate else None)
    return None


def collected_failure(noticer: str) -> Problem | None:
    """Takes a failure that the core has already collected, if this call should raise one."""
    if not core.failed or torch_state.is_in_backward():
        return None
    if not pending.peek(ours := _not_from(_other_threads())) or streams.this_thread_is_capturing():
        return None
    return as_problem(noticer, lambda: _take_earliest(ours, noticer))


def finished_failure(noticer: str) -> Problem | None:
    """Does the same for a call that has made no check, and so has collected nothing."""
    if state.has_deferred:
        core.collect()
    return collected_failure(noticer)


def wait_for_failure(noticer: str, *, at_gate: bool = False) -> Problem | None:
    """Waits for the deferred checks, and takes this training loop's earliest failure."""

    def find() -> Error | None:
        _wait_for_verdicts()
        return _take_earliest(_from_this_loop(), noticer, at_gate=at_gate) if core.failed else None

    may_wait = state.has_deferred and not streams.this_thread_is_capturing()
    return as_problem(noticer, find) if may_wait else None


def wait_for_any_failure() -> Problem | None:
    """Waits for every thread's deferred checks, and takes the earliest failure."""

    def find() -> Error | None:
        _wait_for_verdicts()
        for device in core.devices_with_graphs():
            streams.wait_for_device(device)  # a replay may be on any stream
        core.collect()
        return investigate.find("flush") or _take_earliest(_not_from(set()), "flush")

    return None if streams.this_thread_is_capturing() else as_problem("flush", find)


def own_error(bad_value: core.BadValue) -> CheckError:
    """Makes the error of a check that waited. It is raised there, whatever failed before it."""
    error = message.to_error(bad_value, late=False)
    # A host check is often caught on the spot, to skip one sample, and must not hide the others.
    may_take = state.has_deferred and bad_value.device != core.ON_HOST
    if may_take and _takes_the_others(error) and not streams.this_thread_is_capturing():
        with contextlib.suppress(core.DriverError):  # the next call meets that, and the failures
            _wait_for_verdicts()
            if others := pending.take(_not_from(_other_threads())):
                return _with_others(error, others, None)
    return latest.record(error)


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
    return None if isinstance(error, CheckError) else finished_failure("with block")
