"""Running one check. The guards run theirs in the core, and share only conclude()."""

from typing import TypeVar

from .._arrays import adapt, copies, refusals
from .._bad_values import spec as naming
from .._errors.raising import Problem
from .._faults import investigate
from .._native import core
from . import deferred, owners, specs

T = TypeVar("T")

_failed = core.failed


class OwnFailure(Problem):
    """The check that was just made has failed, rather than an earlier one or the driver.

    Its error is made only when it is taken, as that takes the deferred failures along.
    """

    def __init__(self, bad_value: core.BadValue, values: object) -> None:
        self._bad_value, self._values = bad_value, values
        self.operands: tuple[object, ...] = ()

    def take(self) -> Exception:
        # It lets go of the tensors, as it may outlive the error in a caller's frame.
        values, operands, self._values, self.operands = self._values, self.operands, None, ()
        return deferred.own_error(self._bad_value, values, operands)


def submit(
    x: object,
    spec: core.CheckSpec,
    defer: bool = False,
    copy: object = None,
    substitute: float | None = None,
) -> Problem | None:
    """Checks x, and returns what to raise now: this check's own failure, or an earlier one.

    A GPU array is copied to the contiguous `copy`, with `substitute` for each bad value.
    """
    try:
        result = core.check(x, spec, defer, copy, substitute)
        if result is NotImplemented:
            target = None if copy is None else adapt.adapt(copy)
            result = core.check(adapt.adapt(x), spec, defer, target, substitute)
    except core.DriverError as error:
        return Problem(investigate.from_driver_error(error, "check"))
    except refusals.REFUSALS as refusal:
        return _refused(refusal, spec)
    return None if result is None and not _failed else conclude(result, spec, x)


def conclude(
    result: core.BadValue | int | None, spec: core.CheckSpec, values: object = None
) -> Problem | None:
    """Takes what the core gave for a check, and returns what to raise now."""
    if type(result) is core.BadValue:
        return OwnFailure(result, values)
    if result is not None:
        if result == core.CAPTURED:
            deferred.note_captured(spec)
            return None
        if not (deferred.state.is_armed or deferred.arm()):
            return deferred.wait_for_failure("check")
    return deferred.collected_failure("check", in_guard=owners.is_guard(spec)) if _failed else None


def submit_and_copy(x: T, spec: core.CheckSpec, substitute: int | None) -> tuple[T, Problem | None]:
    """Defers a check, and makes a safe copy of x. With no `substitute` to put in it, it waits."""
    try:
        copy, is_blank = copies.make(x)
    except refusals.REFUSALS as refusal:
        return x, _refused(refusal, spec)
    return copy, submit(x, spec, substitute is not None, copy if is_blank else None, substitute)


def _refused(refusal: core.Refusal | refusals.UnusableArray, spec: core.CheckSpec) -> Problem:
    action = f"check {naming.name_of(spec, core.current_stack(), 'this input')}"
    if isinstance(refusal, core.Refusal) and refusal.reason == "kind":
        refusal = refusals.UnusableArray(TypeError, specs.wrong_dtype(refusal.detail, spec))
    return Problem(refusals.to_error(refusal, action))
