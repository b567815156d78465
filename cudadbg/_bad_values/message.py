"""A failed check's facts -> CheckError."""

import collections
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import _origin
from .._catalog import hints
from .._errors import latest
from .._errors.types import CheckError
from .._native import core
from .._text import layout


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


# A note is what core.check takes, and hands back in a BadValue:
#     (kinds, low, high, exempt, word, function, name, ...)
# It is a plain tuple, since one is made for every check. `word` runs only on failure.
# `function` is what the user called, and `name` is their name for the array, or None.
Note = tuple[Any, ...]
Word = Callable[[core.BadValue], Wording]
WORD, FUNCTION, NAME = 4, 5, 6


_MOST_PLACES_LISTED = 5


class Traced(NamedTuple):
    """Ends the note of a compiled check: the frames that torch.compile traced to reach it."""

    frames: tuple[tuple[Any, ...], ...]


def stack_of(note: Note, running: _origin.RawStack) -> _origin.RawStack:
    if not isinstance(note[-1], Traced) or not note[-1].frames:
        return running
    # The compiled function is both running and traced, and only the trace knows its line.
    traced, outer = note[-1].frames, list(running)
    same = [i for i, frame in enumerate(outer) if (frame[0], frame[2]) == traced[0][0:3:2]]
    return (*outer[: same[-1] if same else None], *traced)


def name_of(note: Note, stack: _origin.RawStack, default: str) -> str:
    return str(
        note[NAME] or _origin.argument_source(stack_of(note, stack), note[FUNCTION]) or default
    )


def values_of(bad_value: core.BadValue) -> hints.Values:
    return hints.Values(bad_value.bad_range, bad_value.good_range, bad_value.nans, bad_value.dtype)


def unravel(position: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    index = []
    for size in reversed(shape):
        position, step = divmod(position, size)
        index.append(step)
    return tuple(reversed(index))


def _summary(bad_value: core.BadValue, wording: Wording, passed: Passed) -> str:
    total, count = math.prod(passed.shape), bad_value.bad_count * passed.repeats
    where = "host" if bad_value.device == core.ON_HOST else f"cuda:{bad_value.device}"
    noun = "value" if total == 1 else "values"
    verb = "is" if count == 1 else "are"
    text = f"{count:,} of {total:,} {noun} {verb} {wording.trouble}"
    text += f" ({bad_value.dtype}, shape {passed.shape}, {where})"
    if bad_value.nans:
        text += f"; {bad_value.nans * passed.repeats:,} NaN"
    extremes = values_of(bad_value).extremes
    if extremes and total > 1 and wording.has_extremes:
        low, high = (layout.number(end, (wording.min, wording.max)) for end in extremes)
        text += f"; the {'other ' if bad_value.nans else ''}values run from {low} to {high}"
    return text


def _origin_of(bad_value: core.BadValue) -> _origin.Origin | None:
    return _origin.from_stack(stack_of(bad_value.note, bad_value.stack))


def _closing(bad_value: core.BadValue, origin: _origin.Origin | None, late: bool) -> str | None:
    lines = []
    if late and bad_value.thread == 0:
        lines.append("This check failed in a replay of a CUDA graph.")
    elif late:
        lines.append("This check was deferred.")
    elif isinstance(bad_value.note[-1], Traced):
        lines.append("This check is in compiled code.")
    if lines and origin:
        lines[0] += f" It was made at:\n{layout.call_site(origin)}"
    if not late and bad_value.device != core.ON_HOST:
        lines.append("The GPU is unharmed; no restart is needed.")
    elif bad_value.replaced:
        lines.append("The bad values were replaced in a copy, so results made from it are wrong.")
    return "\n".join(lines)


def to_error(bad_value: core.BadValue, *, late: bool) -> CheckError:
    return latest.note(describe(bad_value, late=late))


def describe(bad_value: core.BadValue, *, late: bool) -> CheckError:
    """`late`: the error is not raised on the line that made the check, so it must name it."""
    wording: Wording = bad_value.note[WORD](bad_value)
    passed = wording.passed or Passed(unravel(bad_value.position, bad_value.shape), bad_value.shape)
    index = passed.first_bad
    element = f"{wording.name}[{', '.join(map(str, index))}]" if index else wording.name
    value = layout.number(bad_value.value, (wording.min, wording.max))
    origin = _origin_of(bad_value)
    text = layout.message(
        f"{element} = {value}, but {wording.requirement}",
        wording.rule,
        _summary(bad_value, wording, passed),
        wording.hint and f"Hint: {wording.hint}",
        _closing(bad_value, origin, late),
    )
    return CheckError(
        text,
        origin=origin,
        value=bad_value.value,
        index=index,
        count=bad_value.bad_count * passed.repeats,
        shape=passed.shape,
        min=wording.min,
        max=wording.max,
        op=wording.op,
        module=wording.module,
    )


def headline(error: CheckError) -> str:
    return str(error).partition("\n")[0]


def is_echo(bad_value: core.BadValue, error: CheckError) -> bool:
    """An op's backward is guarded too, and fails on the same value."""
    same_value = error.op is not None and (bad_value.value, bad_value.bad_count) == (
        error.value,
        error.count,
    )
    return same_value and headline(describe(bad_value, late=True)) == headline(error)


def also_failed(bad_values: list[core.BadValue]) -> list[str]:
    """Lines for the failures that are reported along with another: one for each call site."""
    if not bad_values:
        return []
    by_stack = collections.defaultdict(list)
    for bad_value in bad_values:
        by_stack[tuple(stack_of(bad_value.note, bad_value.stack))].append(bad_value)
    checks = "check" if len(bad_values) == 1 else "checks"
    lines = [f"{len(bad_values):,} other deferred {checks} failed too:"]
    for first, *repeats in list(by_stack.values())[:_MOST_PLACES_LISTED]:
        error = describe(first, late=True)
        place = f"{layout.place(error.origin.user_frame)}: " if error.origin else ""
        more = f" (and {len(repeats):,} more there)" if repeats else ""
        lines.append(f"  {place}{headline(error)}{more}")
    if len(by_stack) > _MOST_PLACES_LISTED:
        lines.append(f"  and at {len(by_stack) - _MOST_PLACES_LISTED:,} more places")
    return lines


def extend(error: CheckError, *lines: str | None) -> CheckError:
    error.args = (layout.message(str(error), *lines),)
    return error
