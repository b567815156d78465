"""What a guard's rule asks of an operand."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from .._checks.specs import INTEGERS
from .._native import core
from .reasons import Reason

FLOATS = core.KIND_FLOAT


class Demand(NamedTuple):
    """Each of `values` must be in low..high, or equal `exempt`."""

    values: Tensor
    # What a deferred check hands the op: a number for each bad value, or a function that makes
    # the whole argument. With None the check waits.
    substitute: float | Callable[[], Tensor] | None
    # The op's argument, by its name in the schema; with a position, an entry of a list.
    argument: str | tuple[str, int]
    low: float | None
    high: float | None
    # On failure, reason(case, *facts) words it.
    reason: Callable[..., Reason]
    facts: tuple[object, ...] = ()
    owner: int = 0  # id() of the tensor that sets the bound, to find its module by
    exempt: int | None = None
    shape: tuple[int, ...] | None = None  # the caller's, if PyTorch has since reshaped `values`
    kinds: int = INTEGERS
    composite: str | None = None  # the op that called this one, on a tensor of its own making


# A rule's parameters are named as in the op's schema, and one with a default may be missing there.
Demands = Sequence[Demand]
Rule = Callable[..., Demands]
