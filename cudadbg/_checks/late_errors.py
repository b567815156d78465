"""Waiting for the deferred checks, and making one error of a batch's failures."""

import math
from collections.abc import Callable

from .._bad_values import causes, message, pending
from .._errors import latest
from .._errors.raising import Problem
from .._errors.types import CheckError, Error
from .._faults import investigate
from .._gpu import streams
from .._native import core
from . import gate, owners, replay_ends, stalls, training

_SECONDS_TO_SEE_A_FAULT = 2.0


def as_problem(noticer: str, find: Callable[[], Exception | None]) -> Problem | None:
    """Runs a step that may wait. `noticer` names the cudadbg call, should it meet a fault."""
    try:
        error = find()
    except core.DriverError as failure:
        error = investigate.from_driver_error(failure, noticer)
    return None if error is None else Problem(error)


def wait_for_verdicts() -> None:
    core.wait_for_checks(math.inf)
    replay_ends.wait()
    # Other replays leave no event behind their checks, but this thread's work is queued after them.
    for device in core.devices_with_graphs():
        streams.wait_for_current(device)
    core.collect()


def takes_the_others(error: CheckError) -> bool:
    """Whether it is a batch's error. The batch's other failures would stop the next batch."""
    return error.op is not None or bool(training.optimizers)


def finish(
    error: CheckError, first: core.BadValue, others: list[core.BadValue], *, at_gate: bool = False
) -> CheckError:
    """Adds the batch's other failures and the advice to the error of the `first`."""
    graph = first.graph
    # The replay of a graph for inference is no part of the step, which may well go on.
    if at_gate or not (graph and graph.is_awaited) or graph.is_training:
        gate.abandon_step()
    owners.note_raised([first, *others])
    advice = message.advice([first, *others], at_gate=at_gate)
    if len(others) == 1 and message.is_repeat(others[0], error):
        others = []
    message.extend(error, *message.also_failed(others), *advice)
    return latest.record(error)


def take_earliest(ours: pending.Filter, noticer: str, *, at_gate: bool = False) -> Error | None:
    """Takes the earliest failure. Every wait comes before that, so that Ctrl-C loses none."""
    while first := next(iter(pending.peek(ours)), None):
        error = message.to_error(first, late=True)
        if is_batchs := at_gate or takes_the_others(error):
            wait_for_verdicts()
        # A kernel may be about to die of a bad value, and its fault should carry the check.
        for device in {bad.device for bad in pending.peek(ours) if not bad.replaced}:
            streams.wait_for_current(device, _SECONDS_TO_SEE_A_FAULT)
        if fault := investigate.find(noticer):
            return fault
        causes.add(causes.Failure(error, first, is_late=True))
        if pending.take_one(first):  # or another thread was quicker
            return finish(error, first, pending.take(ours) if is_batchs else [], at_gate=at_gate)
    return None


def wait_and_take(noticer: str, *, at_gate: bool) -> Problem | None:
    """Waits for the deferred checks, and takes this training loop's earliest failure."""

    def find() -> Error | None:
        stalls.wait(core.wait_for_checks, f"the {noticer}")
        wait_for_verdicts()
        if not core.failed:
            return None
        return take_earliest(owners.of_this_loop(at_gate=at_gate), noticer, at_gate=at_gate)

    return as_problem(noticer, find)
