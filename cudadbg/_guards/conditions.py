"""When a row of the table applies, as data that the core can test without running Python."""

from collections.abc import Callable
from typing import Any

from .._native import core
from .schemas import Schema


class Condition:
    """A test of an op's arguments. Conditions combine with &, | and ~."""

    def __init__(self, kind: int, *parts: Any) -> None:
        self.kind, self.parts = kind, parts

    def __and__(self, other: "Condition") -> "Condition":
        return Condition(core.CONDITION_ALL, self, other)

    def __or__(self, other: "Condition") -> "Condition":
        return Condition(core.CONDITION_ANY, self, other)

    def __invert__(self) -> "Condition":
        return Condition(core.CONDITION_NOT, self)


def equals(
    argument: str, *choices: object, read: Callable[[Any], object] | None = None
) -> Condition:
    """Holds if the argument, or what the C function `read` gives for it, is one of `choices`."""
    return Condition(core.CONDITION_IS, argument, read, choices)


def says(function: Callable[[], bool]) -> Condition:
    """Holds if this C function returns True."""
    return Condition(core.CONDITION_IS, None, function, (True,))


def encode(condition: Condition | bool, schema: Schema) -> object:
    """Gives it in the form that csrc/guards/conditions.h describes."""
    if isinstance(condition, bool):
        return condition
    if condition.kind != core.CONDITION_IS:
        return (condition.kind, *(encode(part, schema) for part in condition.parts))
    argument, read, choices = condition.parts
    place = core.NOWHERE if argument is None else schema.place(argument)
    return (condition.kind, place, read, choices)
