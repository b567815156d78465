"""The public checks' arguments as a CheckSpec, and the wording of their failures."""

import math
import numbers
import operator
import sys
from typing import Any, SupportsIndex

from .._bad_values.spec import Wording, name_of, values_of
from .._catalog import hints
from .._native import core
from .._origin import RawStack

Bound = float | None
Rule = tuple[str, Bound, Bound, int | None, str | None]  # as a compiled op's arguments carry it

LARGEST_FLOAT = sys.float_info.max
INTEGERS = core.KIND_SIGNED | core.KIND_UNSIGNED
_WHOLE_NUMBERS = INTEGERS | core.KIND_BOOL
_REAL_NUMBERS = _WHOLE_NUMBERS | core.KIND_FLOAT


def make(rule: Rule, traced: RawStack | None = None) -> core.CheckSpec:
    """Makes a spec from numbers and text, which is all that a compiled graph can hold."""
    function, low, high, exempt, name = rule
    kinds, wording = FUNCTIONS[function]
    return core.CheckSpec(kinds, low, high, exempt, function, wording, name, traced)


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


def bound(argument: str, value: Any, inward: float) -> float | None:
    """Gives an int of 64 bits or a float. Any other number is rounded toward the other bound."""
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
    near = float(max(-LARGEST_FLOAT, min(value, LARGEST_FLOAT)))
    is_inside = near >= value if inward > 0 else near <= value
    return near if is_inside else math.nextafter(near, inward)


def wrong_dtype(dtype: str, spec: core.CheckSpec) -> str:
    cause = "indices must be integers. Convert whole numbers with .long()."
    if dtype.startswith("complex"):
        cause = "complex numbers have no order. Check its real and imaginary parts."
    elif dtype == "bool":
        cause = "a bool array is a mask, not a list of indices."
    elif spec.wording is _word_targets:
        cause = (
            "class targets must be integers. Convert whole numbers with .long(); check "
            "probabilities with check_range(x, 0, 1)."
        )
    return f"Its dtype is {dtype}, but {cause}"


def _word_targets(bad_value: core.BadValue) -> Wording:
    last, ignore_index = int(bad_value.spec.high or 0), bad_value.spec.exempt
    requirement = f"targets must be in 0..{last}"
    if ignore_index is not None:
        requirement += f" or equal ignore_index={ignore_index}"
    hint = hints.for_targets(values_of(bad_value), last + 1, ignore_index)
    return Wording(name_of(bad_value.spec, bad_value.stack, "targets"), requirement, hint, 0, last)


def _word_indices(bad_value: core.BadValue) -> Wording:
    low, last = bad_value.spec.low, int(bad_value.spec.high or 0)
    requirement = f"indices must be in {low}..{last}" if last >= 0 else "the size is 0"
    hint = hints.for_indices(values_of(bad_value), last + 1)
    name = name_of(bad_value.spec, bad_value.stack, "indices")
    return Wording(name, requirement, hint, low, last)


def _word_range(bad_value: core.BadValue) -> Wording:
    low, high = bad_value.spec.low, bad_value.spec.high
    if low is None:
        requirement = "not be NaN" if high is None else f"be at most {high}"
    else:
        requirement = f"be at least {low}" if high is None else f"be between {low} and {high}"
    hint = hints.for_range(values_of(bad_value), low, high)
    name = name_of(bad_value.spec, bad_value.stack, "x")
    return Wording(name, f"values must {requirement}", hint, low, high)


def _word_finite(bad_value: core.BadValue) -> Wording:
    hint = hints.for_range(values_of(bad_value), None, None)
    name = name_of(bad_value.spec, bad_value.stack, "x")
    return Wording(name, "values must be finite", hint, None, None, "not finite")


FUNCTIONS = {
    "check_targets": (_WHOLE_NUMBERS, _word_targets),
    "safe_targets": (_WHOLE_NUMBERS, _word_targets),
    "check_indices": (INTEGERS, _word_indices),
    "safe_indices": (INTEGERS, _word_indices),
    "check_range": (_REAL_NUMBERS, _word_range),
    "check_finite": (_REAL_NUMBERS, _word_finite),
}
