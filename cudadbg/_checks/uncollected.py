"""Printing the deferred failures that no call has raised: once each, and leaving them pending."""

import time

from .._bad_values import causes, message, pending
from .._native import core
from .._process import lifecycle, notices
from .._text import layout
from . import owners

_MOST_SHOWN_IN_FULL = 3


class _Note:
    """What is known of one pending failure. It holds the failure, whose id is its key."""

    def __init__(self, bad_value: core.BadValue) -> None:
        self.bad_value, self.first_seen, self.is_printed = bad_value, time.monotonic(), False


_notes: dict[int, _Note] = {}
lifecycle.on_reset.append(_notes.clear)


def _note(bad_value: core.BadValue) -> _Note:
    return _notes.setdefault(id(bad_value), _Note(bad_value))


def of_guards(*, older_than: float | None = None) -> list[core.BadValue]:
    """Lists the guards' pending failures, earliest first. Age counts from the first such call."""
    core.collect()
    notes = list(map(_note, pending.peek(lambda _: True)))
    for key in _notes.keys() - {id(note.bad_value) for note in notes}:
        _notes.pop(key, None)
    if older_than is not None:
        notes = [note for note in notes if time.monotonic() - note.first_seen > older_than]
    return [note.bad_value for note in notes if owners.is_guard(note.bad_value.spec)]


def show(
    failed: list[core.BadValue], circumstance: str, advice: str, *, with_causes: bool = False
) -> None:
    """Prints the failures, but for those that have been printed before, under one headline."""
    new = [bad_value for bad_value in failed if not _note(bad_value).is_printed]
    for bad_value in new:
        _note(bad_value).is_printed = True
    checks = "a deferred check" if len(failed) == 1 else f"{len(failed):,} deferred checks"
    above = " See above." * (len(new) < len(failed))
    errors = [message.to_error(b, late=True) for b in new[:_MOST_SHOWN_IN_FULL]]
    if with_causes and errors:
        causes.add(causes.Failure(errors[0], new[0], is_late=True))
    lines = [
        f"cudadbg: {checks} failed, and {circumstance}.{above}",
        *(f"cudadbg.CheckError: {error}" for error in errors),
        *map(layout.part_as_text, message.also_failed(new[_MOST_SHOWN_IN_FULL:])),
        advice,
    ]
    notices.say("\n".join(lines))


def show_new(failed: list[core.BadValue], circumstance: str, advice: str) -> None:
    """Does the same, but says nothing at all of those that have been printed."""
    if new := [bad_value for bad_value in failed if not _note(bad_value).is_printed]:
        show(new, circumstance, advice)
