"""A failed check's facts -> CheckError."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from . import _core, _failures, _hints, _origin, _render
from ._errors import CheckError


class Passed(NamedTuple):
    """The array as the caller passed it, where the check saw it reshaped."""

    first_bad: tuple[int, ...]
    shape: tuple[int, ...]
    repeats: int = 1  # how many of its elements each checked one stands for


class Wording(NamedTuple):
    """What only the maker of a check knows about it."""

    name: str
    requirement: str  # follows "x[3] = 7, but "
    hint: str | None
    min: float | None
    max: float | None
    trouble: str = "out of range"
    op: str | None = None  # set by a guard, and by nothing else
    module: str | None = None
    rule: str | None = None  # a line under the headline
    passed: Passed | None = None
    has_extremes: bool = True


# A note is what _core.check takes, and hands back in a Finding:
#     (kinds, low, high, exempt, word, function, name, ...)
# It is a plain tuple, since one is made for every check. `word` runs only on failure.
# `function` is what the user called, and `name` is their name for the array, or None.
Note = tuple[Any, ...]
Word = Callable[[_core.Finding], Wording]
WORD, FUNCTION, NAME = 4, 5, 6


def name_of(note: Note, stack: _origin.RawStack, default: str) -> str:
    return str(note[NAME] or _origin.argument_source(stack, note[FUNCTION]) or default)


def values_of(finding: _core.Finding) -> _hints.Values:
    return _hints.Values(finding.bad_range, finding.good_range, finding.nans, finding.dtype)


def unravel(position: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    index = []
    for size in reversed(shape):
        position, step = divmod(position, size)
        index.append(step)
    return tuple(reversed(index))


def _summary(finding: _core.Finding, wording: Wording, passed: Passed) -> str:
    total, count = math.prod(passed.shape), finding.bad_count * passed.repeats
    where = "host" if finding.device == _core.ON_HOST else f"cuda:{finding.device}"
    noun = "value" if total == 1 else "values"
    verb = "is" if count == 1 else "are"
    text = f"{count:,} of {total:,} {noun} {verb} {wording.trouble}"
    text += f" ({finding.dtype}, shape {passed.shape}, {where})"
    if finding.nans:
        text += f"; {finding.nans * passed.repeats:,} NaN"
    extremes = values_of(finding).extremes
    if extremes and total > 1 and wording.has_extremes:
        low, high = (_render.number(end, (wording.min, wording.max)) for end in extremes)
        text += f"; the {'other ' if finding.nans else ''}values run from {low} to {high}"
    return text


def to_error(finding: _core.Finding, *, late: bool) -> CheckError:
    """`late`: the error is not raised on the line that made the check, so it must name it."""
    wording: Wording = finding.note[WORD](finding)
    passed = wording.passed or Passed(unravel(finding.position, finding.shape), finding.shape)
    index = passed.first_bad
    element = f"{wording.name}[{', '.join(map(str, index))}]" if index else wording.name
    value = _render.number(finding.value, (wording.min, wording.max))
    origin = _origin.from_stack(finding.stack)
    closing = None
    if late and origin:
        closing = f"This check was deferred. It was made at:\n{_render.call_site(origin)}"
    elif not late and finding.device != _core.ON_HOST:
        closing = "The GPU is unharmed; no restart is needed."
    text = _render.message(
        f"{element} = {value}, but {wording.requirement}",
        wording.rule,
        _summary(finding, wording, passed),
        wording.hint and f"Hint: {wording.hint}",
        closing,
    )
    error = CheckError(
        text,
        origin=origin,
        value=finding.value,
        index=index,
        count=finding.bad_count * passed.repeats,
        shape=passed.shape,
        min=wording.min,
        max=wording.max,
        op=wording.op,
        module=wording.module,
    )
    return _failures.note(error)
