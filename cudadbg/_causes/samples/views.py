"""Whether the array that failed a check is a field of a batch, or a part of one.

The bad value alone shows nothing, as any field may happen to hold that number. So all the values
must agree or, if the array has gone, all that the check recorded of them.
"""

import itertools
import math
from collections.abc import Iterator

import numpy

from ..._native import core
from . import sketches
from .alive import Values
from .sketches import Array

IGNORED = -100  # what losses take for no label, and programs put in or take out on the way
_FEWEST_IN_ANY_ORDER = 3
_MOST_PARTS = 10_000
_ENOUGH_VALUES = 16  # fewer may agree with one of a field's many parts by chance


class Checked:
    """What is known of the array that failed."""

    def __init__(self, bad_value: core.BadValue, values: Values | None) -> None:
        self.bad_value = bad_value
        self.value, self.position = bad_value.value, bad_value.position
        self.size = math.prod(bad_value.shape)
        self.values: Array | None = None
        if values is not None and values.array.size == self.size:
            self.values = values.array.reshape(-1)
            self._drop_repeats(values.array)

    def _drop_repeats(self, array: Array) -> None:
        """Takes out the last axis if it is expanded, as the index of a gather often is."""
        if array.ndim > 2 and array.shape[-1] > 1 and sketches.are_equal(array, array[..., :1]):
            self.values, self.size = array[..., 0].reshape(-1), self.size // array.shape[-1]
            self.position //= array.shape[-1]

    def is_like(self, view: Array) -> bool:
        if not sketches.same(view.flat[self.position], self.value):
            return False
        flat = view.reshape(-1)
        if self.values is None:
            return self._has_the_tally_of(flat)
        is_same = sketches.same(flat, self.values)
        if self.value != IGNORED:
            is_same |= equals(flat, IGNORED) | equals(self.values, IGNORED)
        return bool(is_same.all())

    def _has_the_tally_of(self, flat: Array) -> bool:
        bad_value, spec = self.bad_value, self.bad_value.spec
        was_replaced = spec.exempt != IGNORED and self.value != IGNORED and equals(flat, IGNORED)
        is_counted = ~(equals(flat, spec.exempt) | was_replaced)
        wide = flat.astype("float64")
        low, high = (-math.inf if spec.low is None else spec.low), spec.high
        is_bad = is_counted & ~((wide >= low) & (wide <= (math.inf if high is None else high)))
        if is_bad.argmax() != self.position or is_bad.sum() != bad_value.bad_count:
            return False
        good, recorded = _range(flat[is_counted & ~is_bad]), bad_value.good_range
        if numpy.any(was_replaced) and good and recorded:
            good = min(good[0], recorded[0]), good[1]  # as by a start token, or by padding
        return good == recorded and _range(flat[is_bad & (flat == flat)]) == bad_value.bad_range

    def may_agree_by_chance(self, field: Array, parts: int) -> bool:
        """Whether one of that many parts might seem to be it, were the field's values shuffled."""

        def share(value: object) -> float:
            return float(sketches.same(field, value).mean())

        if self.size >= _ENOUGH_VALUES or self.size == 1:
            return self.size == 1
        if self.values is not None:
            return parts * math.prod(map(share, self.values[~equals(self.values, IGNORED)])) > 0.001
        low, high = ends = self.bad_value.good_range or (self.value, self.value)
        others, inside = self.size - 1, float(((field >= low) & (field <= high)).mean())
        has_ends = math.prod(min(others * share(end) / (inside or 1), 1) for end in {*ends})
        return parts * share(self.value) * inside**others * has_ends > 0.01

    def is_made_of(self, field: Array) -> bool:
        """Whether it has the field's values in another order, or without the field's padding."""
        if self.values is None or self.size < _FEWEST_IN_ANY_ORDER or field.size < self.size:
            return False
        flat = field.reshape(-1)
        if flat.size > self.size:
            flat = flat[~sketches.same(flat, commonest(flat))]
        return flat.size == self.size and sketches.are_equal(*map(numpy.sort, (flat, self.values)))


def equals(values: Array, number: int | None) -> Array:
    fits = number is not None and (number >= 0 or values.dtype.kind in "if")
    return values == number if fits else numpy.zeros(values.shape, bool)


def _range(values: Array) -> tuple[float, float] | None:
    return (values.min().item(), values.max().item()) if values.size else None


def commonest(values: Array) -> Array:
    distinct, counts = numpy.unique(values, return_counts=True)
    return numpy.asarray(distinct[counts.argmax()])


def _shifted(field: Array, step: int) -> Array:
    """Moves the labels along their rows, as a language model does."""
    moved = numpy.roll(field, step, -1)
    moved[..., 0 if step > 0 else -1] = IGNORED
    return moved


def _slices(shape: tuple[int, ...], size: int) -> Iterator[tuple[slice, ...]]:
    """Yields each cut along one axis that leaves `size` elements."""
    for axis, length in enumerate(shape):
        kept, rest = divmod(size * length, math.prod(shape))
        if not rest:
            for start in range(length - kept + 1):
                yield (*[slice(None)] * axis, slice(start, start + kept))


def find(checked: Checked, field: Array) -> Array | None:
    """Marks where the field holds the bad value, in the part of it that the checked array is."""
    field = sketches.cast(field, checked.bad_value.dtype)
    holds = numpy.asarray(sketches.same(field, checked.value))
    if field.size < checked.size or not holds.any():
        return None
    turns = [(field, holds)]
    if field.ndim > 1:  # a model may want the sequence first
        turns.append((field.swapaxes(0, 1), holds.swapaxes(0, 1)))
    if field.size == checked.size:
        can_shift = field.ndim > 1 and field.shape[-1] > 2 and field.dtype.kind == "i"
        shifts = (_shifted(field, step) for step in (-1, 1) if can_shift)
        if any(map(checked.is_like, itertools.chain((view for view, _ in turns), shifts))):
            return holds
    else:
        for view, marks in turns:
            cuts = list(itertools.islice(_slices(view.shape, checked.size), _MOST_PARTS))
            if checked.may_agree_by_chance(field, len(cuts)):
                break
            for cut in cuts:
                if checked.is_like(view[cut]):
                    inside = marks[cut].copy()
                    marks[...] = False
                    marks[cut] = inside
                    return holds
    return None


def find_in_any_order(checked: Checked, field: Array) -> Array | None:
    """Does the same for a field that was shuffled, or stripped of its padding."""
    field = sketches.cast(field, checked.bad_value.dtype)
    holds = numpy.asarray(sketches.same(field, checked.value))
    return holds if holds.any() and checked.is_made_of(field) else None
