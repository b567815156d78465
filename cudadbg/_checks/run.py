"""Running one check. The public checks and the guards all come through here."""

import functools
from typing import Any

from .._arrays import adapt, copies
from .._bad_values import message as bad_value_message
from .._bad_values.message import Note
from .._faults import investigate
from .._native import core
from .._torch import internals
from . import deferred
from .deferred import Problem

_failed = core.failed


def submit(
    x: object, note: Note, defer: bool = False, copy: object = None, substitute: float | None = None
) -> Problem | None:
    """Returns what makes the error to raise now: this check's own, or an earlier deferred one.

    The caller must raise it, and first deletes x, so that no frame of ours keeps a tensor alive.
    A GPU array is copied to the contiguous `copy`, with `substitute` for each bad value.
    A `substitute` with no `copy` says that the caller is replacing the values itself.
    """
    try:
        bad_value = core.check(x, note, defer, copy, substitute)
        if bad_value is NotImplemented:
            target = None if copy is None else adapt.adapt(copy)
            bad_value = core.check(adapt.adapt(x), note, defer, target, substitute)
    except core.DriverError as error:
        call, code, device = error.args
        return functools.partial(investigate.from_driver_error, call, code, device, "check")
    except (core.Refusal, adapt.Unreadable) as refusal:
        worded = [word_refusal(refusal, note)]
        return worded.pop
    if bad_value is None:
        return deferred.due("check") if _failed else None
    if type(bad_value) is core.BadValue:
        return functools.partial(deferred.own_error, bad_value)
    is_armed = deferred.armed or deferred.arm()
    if bad_value == core.CAPTURED:
        return None
    if not is_armed:
        return deferred.wait_and_claim("check")
    return deferred.due("check") if _failed else None


def is_own_failure(problem: Problem) -> bool:
    """Whether the check that was just made has failed, rather than an earlier one or the driver."""
    return isinstance(problem, functools.partial) and problem.func is deferred.own_error


def submit_and_copy(x: Any, note: Note, substitute: int | None) -> tuple[Any, Problem | None]:
    """A deferred check, and a safe copy of x. With no `substitute` to make it safe, it waits."""
    try:
        copy, is_blank = copies.make(x)
    except (core.Refusal, adapt.Unreadable) as refusal:
        return None, [word_refusal(refusal, note)].pop
    return copy, submit(x, note, substitute is not None, copy if is_blank else None, substitute)


def _submit_traced(x: object, note: Note, defer: bool = False) -> Problem | None:
    from . import torch_ops

    return torch_ops.submit(x, note, defer)


def _copy_traced(x: Any, note: Note, substitute: int | None) -> tuple[Any, Problem | None]:
    from . import torch_ops

    return torch_ops.submit_and_copy(x, note, substitute)


# torch.compile traces these instead. Asking "is this being compiled?" would slow every check.
internals.trace_instead(submit, _submit_traced)
internals.trace_instead(submit_and_copy, _copy_traced)


def word_refusal(refusal: core.Refusal | adapt.Unreadable, note: Note) -> Exception:
    action = f"check {bad_value_message.name_of(note, core.current_stack(), 'this input')}"
    if refusal.args[0] != "kind":
        return adapt.word_refusal(refusal, action)
    dtype = refusal.args[1]
    if dtype.startswith("complex"):
        cause = "complex numbers have no order. Check its real and imaginary parts."
    elif dtype == "bool":
        cause = "a bool array is a mask, not a list of indices."
    elif str(note[bad_value_message.FUNCTION]).endswith("_targets"):
        cause = (
            "class targets must be integers. Convert whole numbers with .long(); check "
            "probabilities with check_range(x, 0, 1)."
        )
    else:
        cause = "indices must be integers. Convert whole numbers with .long()."
    return TypeError(f"Cannot {action}. Its dtype is {dtype}, but {cause}")
