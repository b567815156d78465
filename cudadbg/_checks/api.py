"""The range checks.

With defer=True a check of a GPU array does not wait. Its failure is raised by a later cudadbg call,
and at the latest by the next optimizer step.
"""

import math
import numbers
import operator
import sys
from typing import Any, SupportsFloat, SupportsIndex, TypeVar

from .._bad_values import message as bad_value_message
from .._bad_values.message import Note, Wording, name_of
from .._catalog import hints
from .._native import core
from .run import submit, submit_and_copy

T = TypeVar("T")

_INTEGERS = core.KIND_SIGNED | core.KIND_UNSIGNED
_WHOLE_NUMBERS = _INTEGERS | core.KIND_BOOL
_REAL_NUMBERS = _WHOLE_NUMBERS | core.KIND_FLOAT
_LARGEST_FLOAT = sys.float_info.max
_HIGH, _EXEMPT = 2, 3  # places in a note


def check_targets(
    x: T,
    n_classes: SupportsIndex,
    *,
    ignore_index: SupportsIndex | None = -100,
    name: str | None = None,
    defer: bool = False,
) -> T:
    """Raise CheckError unless each value is in [0, n_classes) or is ignore_index. Returns x."""
    problem = submit(x, _targets_note("check_targets", n_classes, ignore_index, name), defer)
    if problem is None:
        return x
    del x
    raise problem()


def check_indices(
    x: T,
    size: SupportsIndex,
    *,
    allow_negative: bool = False,
    name: str | None = None,
    defer: bool = False,
) -> T:
    """Raise CheckError unless each value is in [0, size), or [-size, size). Returns x."""
    problem = submit(x, _indices_note("check_indices", size, allow_negative, name), defer)
    if problem is None:
        return x
    del x
    raise problem()


def check_range(
    x: T,
    min: SupportsFloat | None = None,
    max: SupportsFloat | None = None,
    *,
    name: str | None = None,
    defer: bool = False,
) -> T:
    """Raise CheckError unless min <= value <= max for each value. NaN fails. Returns x."""
    low, high = _bound("min", min, math.inf), _bound("max", max, -math.inf)
    if low is not None and high is not None and low > high and min != max:
        raise ValueError(f"min={min} is greater than max={max}, so no value could pass.")
    problem = submit(x, (_REAL_NUMBERS, low, high, None, _word_range, "check_range", name), defer)
    if problem is None:
        return x
    del x
    raise problem()


def check_finite(x: T, *, name: str | None = None, defer: bool = False) -> T:
    """Raise CheckError if any value is NaN or infinite. Returns x."""
    note = (
        _REAL_NUMBERS,
        -_LARGEST_FLOAT,
        _LARGEST_FLOAT,
        None,
        _word_finite,
        "check_finite",
        name,
    )
    problem = submit(x, note, defer)
    if problem is None:
        return x
    del x
    raise problem()


def safe_targets(
    x: T,
    n_classes: SupportsIndex,
    *,
    ignore_index: SupportsIndex | None = -100,
    name: str | None = None,
) -> T:
    """A deferred check_targets that returns a copy, with ignore_index (or 0) for each bad value."""
    note = _targets_note("safe_targets", n_classes, ignore_index, name)
    copy: T
    copy, problem = submit_and_copy(x, note, 0 if note[_EXEMPT] is None else note[_EXEMPT])
    if problem is None:
        return copy
    del x, copy
    raise problem()


def safe_indices(
    x: T, size: SupportsIndex, *, allow_negative: bool = False, name: str | None = None
) -> T:
    """A deferred check_indices that returns a copy, with 0 for each bad value."""
    note = _indices_note("safe_indices", size, allow_negative, name)
    copy: T
    copy, problem = submit_and_copy(x, note, 0 if note[_HIGH] >= 0 else None)
    if problem is None:
        return copy
    del x, copy
    raise problem()


def whole_number(argument: str, value: SupportsIndex, smallest: int = -(2**63)) -> int:
    if type(value) is not int:
        try:
            if isinstance(value, bool):
                raise TypeError
            value = operator.index(value)
        except TypeError:
            raise TypeError(f"{argument} must be an integer, not {value!r:.60}.") from None
    if value < smallest:
        raise ValueError(f"{argument} must be at least {smallest}, but it is {value}.")
    if value >= 2**64:
        raise ValueError(f"{argument} must fit in 64 bits.")
    return value


def _targets_note(
    function: str, n_classes: SupportsIndex, ignore_index: SupportsIndex | None, name: str | None
) -> Note:
    last = whole_number("n_classes", n_classes, 1) - 1
    exempt = None if ignore_index is None else whole_number("ignore_index", ignore_index)
    return (_WHOLE_NUMBERS, 0, last, exempt, _word_targets, function, name)


def _indices_note(
    function: str, size: SupportsIndex, allow_negative: bool, name: str | None
) -> Note:
    size = whole_number("size", size, 0)
    low = max(-size, -(2**63)) if allow_negative else 0
    return (_INTEGERS, low, size - 1, None, _word_indices, function, name)


def _bound(argument: str, value: Any, inward: float) -> float | None:
    """As an int of 64 bits or a float. One that is neither is rounded toward the other bound."""
    if value is None:
        return None
    if type(value) is not int and type(value) is not float:
        if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
            value = value.item()
        if not isinstance(value, numbers.Real):
            raise TypeError(f"{argument} must be one number or None, not {value!r:.60}.")
    if value != value:
        raise ValueError(f"{argument} is NaN. Pass None for no bound.")
    if isinstance(value, float):
        return value
    if isinstance(value, int) and -(2**63) <= value < 2**64:
        return int(value)
    near = float(max(-_LARGEST_FLOAT, min(value, _LARGEST_FLOAT)))
    is_inside = near >= value if inward > 0 else near <= value
    return near if is_inside else math.nextafter(near, inward)


def _word_targets(bad_value: core.BadValue) -> Wording:
    _, _, last, ignore_index, *_ = bad_value.note
    requirement = f"targets must be in 0..{last}"
    if ignore_index is not None:
        requirement += f" or equal ignore_index={ignore_index}"
    hint = hints.for_targets(bad_value_message.values_of(bad_value), last + 1, ignore_index)
    return Wording(name_of(bad_value.note, bad_value.stack, "targets"), requirement, hint, 0, last)


def _word_indices(bad_value: core.BadValue) -> Wording:
    _, low, last, *_ = bad_value.note
    requirement = f"indices must be in {low}..{last}" if last >= 0 else "the size is 0"
    hint = hints.for_indices(bad_value_message.values_of(bad_value), last + 1)
    return Wording(
        name_of(bad_value.note, bad_value.stack, "indices"), requirement, hint, low, last
    )


def _word_range(bad_value: core.BadValue) -> Wording:
    _, low, high, *_ = bad_value.note
    if low is None:
        requirement = "not be NaN" if high is None else f"be at most {high}"
    else:
        requirement = f"be at least {low}" if high is None else f"be between {low} and {high}"
    hint = hints.for_range(bad_value_message.values_of(bad_value), low, high)
    name = name_of(bad_value.note, bad_value.stack, "x")
    return Wording(name, f"values must {requirement}", hint, low, high)


def _word_finite(bad_value: core.BadValue) -> Wording:
    hint = hints.for_range(bad_value_message.values_of(bad_value), None, None)
    name = name_of(bad_value.note, bad_value.stack, "x")
    return Wording(name, "values must be finite", hint, None, None, "not finite")


# What a compiled graph, which holds only numbers and text, needs to make a note again.
FUNCTIONS = {
    "check_targets": (_WHOLE_NUMBERS, _word_targets),
    "safe_targets": (_WHOLE_NUMBERS, _word_targets),
    "check_indices": (_INTEGERS, _word_indices),
    "safe_indices": (_INTEGERS, _word_indices),
    "check_range": (_REAL_NUMBERS, _word_range),
    "check_finite": (_REAL_NUMBERS, _word_finite),
}
