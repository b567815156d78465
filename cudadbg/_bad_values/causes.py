"""Adding the cause to a CheckError. The packages above this one know how to look for it."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from .._errors import types
from .._errors.types import CheckError
from .._native import core
from .._text import layout


class Failure(NamedTuple):
    """A failed check, as it is handed to what looks for its cause. Nothing may keep it."""

    error: CheckError
    bad_value: core.BadValue
    is_late: bool  # the program has moved on, so this thread's frames are not those of the check
    values: object = None  # the array that was checked, if the check waited
    operands: tuple[object, ...] = ()  # the arguments of a guarded op, if its guard waited


class Finding(NamedTuple):
    parts: tuple[layout.Part, ...]
    facts: Mapping[str, object] = {}  # attributes of the error
    replaces_hint: bool = False  # the hint only guesses at what has now been found


# None may raise anything but KeyboardInterrupt.
finders: list[Callable[[Failure], Iterable[Finding]]] = []


def add(failure: Failure) -> None:
    """Looks for the cause, and puts it in the error, after the facts and before the advice."""
    findings = [finding for finder in finders for finding in finder(failure)]
    if not findings:
        return
    error, message = failure.error, types.message_of(failure.error)
    end_of_facts = 1 + isinstance(error.op, str)  # a guard states its rule above the summary
    rest = message.parts[end_of_facts:]
    if any(finding.replaces_hint for finding in findings):
        rest = tuple(part for part in rest if not str(part).startswith("Hint: "))
    found = (part for finding in findings for part in finding.parts)
    facts = layout.Message(message.headline, message.parts[:end_of_facts])
    types.set_message(error, facts.plus(*found, *rest))
    for finding in findings:
        vars(error).update(finding.facts)
