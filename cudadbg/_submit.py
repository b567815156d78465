"""Running one check. The public checks and the guards all come through here."""

import functools
from collections.abc import Callable

from . import _arrays, _core, _faults, _findings
from ._findings import Note

Problem = Callable[[], Exception]

_failed = _core.failed


def submit(
    x: object, note: Note, defer: bool = False, copy: object = None, substitute: float | None = None
) -> Problem | None:
    """Returns what makes the error to raise now: this check's own, or an earlier deferred one.

    The caller must raise it, and first deletes x, so that no frame of ours keeps a tensor alive.
    A GPU array is copied to the contiguous `copy`, with `substitute` for each bad value.
    """
    try:
        finding = _core.check(x, note, defer, copy, substitute)
        if finding is NotImplemented:
            target = None if copy is None else _arrays.adapt(copy)
            finding = _core.check(_arrays.adapt(x), note, defer, target, substitute)
    except _core.DriverError as error:
        call, code, device = error.args
        return functools.partial(_faults.from_driver_error, call, code, device, "check")
    except (_core.Refusal, _arrays.Unreadable) as refusal:
        worded = [word_refusal(refusal, note)]
        return worded.pop
    if finding is None:
        return functools.partial(_findings.to_error, _failed.pop(0), late=True) if _failed else None
    assert isinstance(finding, _core.Finding)
    return functools.partial(_findings.to_error, finding, late=False)


def word_refusal(refusal: _core.Refusal | _arrays.Unreadable, note: Note) -> Exception:
    action = f"check {_findings.name_of(note, _core.current_stack(), 'this input')}"
    if refusal.args[0] != "kind":
        return _arrays.word_refusal(refusal, action)
    dtype = refusal.args[1]
    if dtype.startswith("complex"):
        cause = "complex numbers have no order. Check its real and imaginary parts."
    elif dtype == "bool":
        cause = "a bool array is a mask, not a list of indices."
    elif str(note[_findings.FUNCTION]).endswith("_targets"):
        cause = (
            "class targets must be integers. Convert whole numbers with .long(); check "
            "probabilities with check_range(x, 0, 1)."
        )
    else:
        cause = "indices must be integers. Convert whole numbers with .long()."
    return TypeError(f"Cannot {action}. Its dtype is {dtype}, but {cause}")
