"""Which call raises a deferred failure, and what else goes into its error."""

import math
import os
import threading
from collections.abc import Callable

from .._bad_values import message as bad_value_message
from .._errors import latest
from .._errors.types import CheckError, DeviceFault, Error
from .._faults import investigate
from .._native import core
from .._process import after_import
from .._torch import state as torch_state
from . import at_exit

Problem = Callable[[], Exception]
Owner = Callable[[core.BadValue], bool]

_SECONDS_TO_SEE_A_FAULT = 2.0
_STEP_STOPPED = (
    "The optimizer step was stopped before it changed a weight. To skip this batch, catch this "
    "error, zero the gradients and go on."
)

# Whether a failure found later is sure to stop the optimizer and to be reported at exit.
armed = False
_has_deferred = False
_arming = threading.RLock()


def arm() -> bool:
    """Sets up the gate and the report at exit. False: too late for the check just queued."""
    global armed, _has_deferred
    with _arming:
        if not _has_deferred:
            after_import.call("torch", _install_gate)
            _has_deferred = True
        gate = torch_state.gate_if_installed()
        armed = at_exit.start() and not (gate and gate.has_ungated_step())
        return armed


def _install_gate() -> None:
    from . import torch_optimizer

    torch_optimizer.install(_at_the_gate)


def _disarm() -> None:
    global armed, _arming
    armed, _arming = False, threading.RLock()


at_exit.after_report.append(_disarm)
os.register_at_fork(after_in_child=_disarm)


def _anyone(bad_value: core.BadValue) -> bool:
    return True


def _all_but(threads: set[int]) -> Owner:
    return lambda bad_value: bad_value.thread not in threads


def _other_threads() -> set[int]:
    """Those that can raise their own failures: not autograd's, which Python did not start."""
    if torch_state.is_in_backward():
        return set()  # autograd does not say which thread it is working for
    started = (t for t in threading.enumerate() if not isinstance(t, threading._DummyThread))
    return {t.ident for t in started if t.ident} - {threading.get_ident()}


def _this_thread() -> Owner:
    return _all_but(_other_threads())


def _this_training_loop() -> Owner:
    """Also a thread that only prepares batches, if this is the only loop it can be feeding."""
    others, gate = _other_threads(), torch_state.gate_if_installed()
    matters = any(bad_value.thread in others for bad_value in latest.pending())
    if matters and not (gate and gate.has_optimizers(2)):
        others &= gate.training_threads() if gate else set()
    return _all_but(others)


def _is_capturing() -> bool:
    """Whether this thread is. Another's capture is no reason to hold an error back."""
    try:
        return any(
            core.is_capturing(device, stream)
            for device in investigate.devices_in_use()
            for stream in torch_state.current_streams(device)
        )
    except core.DriverError:
        return False  # a dead context, which whoever asked is about to meet


def _wait_for_verdicts() -> None:
    core.wait_for_checks(math.inf)
    # A replay leaves no event behind its checks, but this thread's work is queued after it.
    for device in core.devices_with_graphs():
        for stream in torch_state.current_streams(device):
            core.wait_stream(device, stream, math.inf)
    core.collect()


def _wait_for_harm(owner: Owner) -> None:
    """A kernel may be about to die of a bad value, and DeviceFault should then carry its check."""
    unprotected = {f.device for f in latest.pending() if owner(f) and not f.replaced}
    for device in unprotected:
        for stream in torch_state.current_streams(device):
            core.wait_stream(device, stream, _SECONDS_TO_SEE_A_FAULT)


def _is_whole_step(error: CheckError) -> bool:
    """One bad batch can fail several checks, and those left over would stop the next batch."""
    gate = torch_state.gate_if_installed()
    return error.op is not None or bool(gate and gate.has_optimizers(1))


def _finish(error: CheckError, others: list[core.BadValue], advice: str | None) -> CheckError:
    if gate := torch_state.gate_if_installed():
        gate.abandon_step()
    if len(others) == 1 and bad_value_message.is_echo(others[0], error):
        others = []
    return latest.note(
        bad_value_message.extend(error, *bad_value_message.also_failed(others), advice)
    )


def _claim(owner: Owner, noticer: str, *, at_gate: bool = False) -> Error | None:
    """Every wait comes before a failure is taken, so that Ctrl-C loses none."""
    while first := next(filter(owner, latest.pending()), None):
        error = bad_value_message.describe(first, late=True)
        whole_step = at_gate or _is_whole_step(error)
        try:
            if whole_step:
                _wait_for_verdicts()
            _wait_for_harm(owner)
        except core.DriverError as failure:
            call, code, device = failure.args
            return investigate.from_driver_error(call, code, device, noticer)
        if dead := investigate.find_dead():
            return investigate.build(*dead, noticer)
        if latest.take_one(first):  # or another thread was quicker
            others = latest.take(owner) if whole_step else []
            return _finish(error, others, _STEP_STOPPED if at_gate else None)
    return None


def _as_problem(error: Error | None) -> Problem | None:
    return None if error is None else [error].pop


def due(noticer: str) -> Problem | None:
    """What makes the error for a failure that has been collected, if this call should raise one."""
    if not core.failed or torch_state.is_in_backward():
        return None
    owner = _this_thread()
    if not any(map(owner, latest.pending())) or _is_capturing():
        return None
    return _as_problem(_claim(owner, noticer))


def poll(noticer: str) -> Problem | None:
    """The same, for a call that has made no check, and so has collected nothing."""
    if not _has_deferred:
        return None
    core.collect()
    return due(noticer)


def own_error(bad_value: core.BadValue) -> CheckError:
    """For a check that waited. It is raised on its own line, whatever failed before it."""
    error = bad_value_message.describe(bad_value, late=False)
    # A host check is often caught on the spot, to skip one sample, and must not hide the others.
    on_gpu = bad_value.device != core.ON_HOST
    if not (_has_deferred and on_gpu and _is_whole_step(error)) or _is_capturing():
        return latest.note(error)
    try:
        _wait_for_verdicts()
    except core.DriverError:
        return latest.note(error)  # the next call meets that, with the failures still queued
    others = latest.take(_this_thread())
    return _finish(error, others, None) if others else latest.note(error)


def wait_and_claim(noticer: str, *, at_gate: bool = False) -> Problem | None:
    if _is_capturing():
        return None
    try:
        _wait_for_verdicts()
    except core.DriverError as error:
        call, code, device = error.args
    else:
        if not core.failed:
            return None
        return _as_problem(_claim(_this_training_loop(), noticer, at_gate=at_gate))
    return _as_problem(investigate.from_driver_error(call, code, device, noticer))


def _at_the_gate() -> None:
    if problem := wait_and_claim("optimizer step", at_gate=True):
        raise problem()


def leave_block() -> None:
    investigate.wait_for_all("with block")
    if _has_deferred and (problem := wait_and_claim("with block")):
        raise problem()


def settle(noticer: str) -> Error | None:
    """Waits for this thread's deferred checks, and gives their error instead of raising it."""
    problem = wait_and_claim(noticer) if _has_deferred else None
    error = problem and problem()
    assert error is None or isinstance(error, Error)
    return error


def behind(error: BaseException) -> Error | None:
    """What an exception leaving a block may be only the effect of, such as a substituted value."""
    if isinstance(error, DeviceFault) or not isinstance(error, Exception):
        return None
    if fault := investigate.behind(error, wait=True):
        return fault
    if isinstance(error, CheckError) or not (problem := poll("with block")):
        return None
    cause = problem()
    assert isinstance(cause, Error)
    return cause


def ensure_healthy() -> None:
    """Wait for all queued GPU work, and raise DeviceFault if a context is dead.

    It does nothing in a process that has not used a GPU. During a graph capture it does not wait.
    """
    investigate.wait_for_all("health check")
    if problem := poll("health check"):
        raise problem()


def flush() -> None:
    """Wait for every deferred check, from any thread, and raise the earliest failure.

    During a graph capture it does nothing.
    """
    if _is_capturing():
        return
    try:
        _wait_for_verdicts()
        for device in core.devices_with_graphs():
            investigate.wait_for_device(device)  # a replay may be on any stream
        core.collect()
    except core.DriverError as error:
        call, code, device = error.args
    else:
        if dead := investigate.find_dead():
            raise investigate.build(*dead, "flush")
        if problem := _as_problem(_claim(_anyone, "flush")):
            raise problem()
        return
    raise investigate.from_driver_error(call, code, device, "flush")
