"""The wording of a guard's failure."""

import math

from .._bad_values import message as bad_value_message
from .._bad_values.message import Wording
from .._native import core
from . import module_paths
from .reasons import Case, Reason

# These reach a guarded op of another name.
_WRAPPERS = ("cross_entropy", "linear_cross_entropy", "max_unpool1d", "embedding", "embedding_bag")


def _name(argument: str | tuple[str, int]) -> str:
    if isinstance(argument, tuple):
        return "index"  # the dimension in the message tells which
    return "input" if argument == "self" else argument


def _shown(path: str | None) -> str | None:
    """A bare number, as a Sequential's parts have, would not read as a name."""
    return f"module {path}" if path and path[0].isdigit() else path


def _as_called(op: str, bad_value: core.BadValue) -> str:
    names = [
        name for file, _, name, *_ in bad_value.stack if file.endswith("torch/nn/functional.py")
    ]
    if names and names[-1] in _WRAPPERS and names[-1] != op:
        return f"{names[-1]} (through {op})"
    return {"index": "indexing", "index_put": "index_put (x[index] = ...)"}.get(op, op)


def word(bad_value: core.BadValue) -> Wording:
    """After the fields of every note come a Demand's terms, and whether the check waited."""
    terms, waited, *rest = bad_value.note[bad_value_message.NAME + 1 :]
    argument, low, high, explain, facts, owner, exempt, passed, _, composite = terms
    op = composite or bad_value.note[bad_value_message.FUNCTION]
    module, tensor = (
        module_paths.running(owner) if waited else module_paths.search(owner, bad_value.stack)
    )
    case = Case(
        bad_value,
        bad_value_message.values_of(bad_value),
        low,
        high,
        exempt,
        _shown(module),
        _shown(tensor),
    )
    reason: Reason = explain(case, *facts)
    name = (reason.name or _name(argument)) + reason.derived

    # The check may have read an expanded operand without its repeats.
    shape = tuple(rest[0]) if rest else bad_value.shape
    repeats = math.prod(shape) // math.prod(bad_value.shape)
    index = bad_value_message.unravel(bad_value.position, bad_value.shape)
    if passed is not None:
        index, shape = bad_value_message.unravel(_ravel(index, shape), passed), tuple(passed)

    low, high = reason.bounds or (low, high)
    place = f", in {case.module}," if module and not tensor else ""
    return Wording(
        name,
        reason.text,
        reason.hint,
        low,
        high,
        op=op,
        module=module,
        rule=f"{_as_called(op, bad_value)}{place} needs {name} to be {reason.allowed}.",
        passed=bad_value_message.Passed(index, shape, repeats),
        has_extremes=reason.has_extremes,
    )


def _ravel(index: tuple[int, ...], shape: tuple[int, ...]) -> int:
    return sum(step * math.prod(shape[axis + 1 :]) for axis, step in enumerate(index))
