"""What a rule in Python asks of an operand, and how the core calls such a rule."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._checks.specs import INTEGERS
from .._torch.internals import private
from .reasons import Case, Reason
from .rows import Subject
from .schemas import Schema


class Demand(NamedTuple):
    """Each of `values` must be in low..high, or equal `exempt`."""

    values: Tensor
    # What the op gets if the check does not wait: a number for each bad value, or a function that
    # makes the whole argument. With None the check always waits.
    substitute: float | Callable[[], Tensor] | None
    argument: str  # by its name in the schema
    low: float | None
    high: float | None
    reason: Callable[[Case], Reason]
    sizes: tuple[int, ...] = ()  # for `reason`
    source: str | None = None  # the argument that sets the bound, to find its module by
    exempt: int | None = None
    passed: tuple[int, ...] | None = None  # the caller's shape, if PyTorch has reshaped `values`
    kinds: int = INTEGERS

    def encode(self, schema: Schema) -> tuple[object, ...]:
        """Gives it in the form of a Demand in csrc/guards/call.h."""
        return (
            Subject(self.argument, self.reason),
            *(self.values, self.low, self.high, self.exempt, self.substitute),
            *(self.sizes, self.passed, self.kinds),
            schema.place(self.argument),
            schema.place(self.source or self.argument),
        )


Demands = Sequence[Demand]
Rule = Callable[..., Demands]  # its parameters are named as in the op's schema


def bind(rule: Rule, schema: Schema) -> Callable[[Sequence[Any]], list[object]]:
    """Gives the function that the core calls with the op's arguments."""
    places = [schema.place(name) for name in inspect.signature(rule).parameters]

    def derive(arguments: Sequence[Any]) -> list[object]:
        return [each.encode(schema) for each in rule(*(_plain(arguments[at]) for at in places))]

    return derive


def _plain(value: object) -> object:
    """Gives a subclass's tensor as a plain one, since the subclass may have a .shape of its own."""
    is_subclass = type(value) is not Tensor and issubclass(type(value), Tensor)
    return private.tensor_base.detach(value) if is_subclass else value
