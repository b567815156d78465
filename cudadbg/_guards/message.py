"""The wording of a guard's failure."""

import math
from collections.abc import Callable

from .._bad_values.spec import Passed, Wording, unravel
from .._native import core
from . import module_paths
from .reasons import Case, Reason, Shape

# These reach a guarded op of another name.
_WRAPPERS = ("cross_entropy", "linear_cross_entropy", "max_unpool1d", "embedding", "embedding_bag")


def _name(argument: str | tuple[str, int]) -> str:
    if isinstance(argument, tuple):
        return "index"  # the dimension in the message tells which
    return "input" if argument == "self" else argument


def _shown(path: str | None) -> str | None:
    """Makes a path read as a name. A Sequential's parts have bare numbers."""
    return f"module {path}" if path and path[0].isdigit() else path


def _as_called(op: str, bad_value: core.BadValue) -> str:
    names = [f.function for f in bad_value.stack if f.filename.endswith("torch/nn/functional.py")]
    if names and names[-1] in _WRAPPERS and names[-1] != op:
        return f"{names[-1]} (through {op})"
    return {"index": "indexing", "index_put": "index_put (x[index] = ...)"}.get(op, op)


def word(
    argument: str | tuple[str, int],
    explain: Callable[..., Reason],
    facts: tuple[object, ...],
    owner: int,
    passed: Shape | None,
    expanded: Shape | None,
    waited: bool,
    bad_value: core.BadValue,
) -> Wording:
    """Words a failure. All but `bad_value` is bound as the check is made, and holds no tensor.

    `expanded` is the operand's shape, if the check read it without its repeats.
    """
    spec, op = bad_value.spec, bad_value.spec.function
    paths = module_paths.running(owner) if waited else module_paths.search(owner, bad_value.stack)
    case = Case(bad_value, _shown(paths.module), _shown(paths.tensor))
    reason = explain(case, *facts)
    name = (reason.name or _name(argument)) + reason.derived

    shape = tuple(expanded or bad_value.shape)
    repeats = math.prod(shape) // math.prod(bad_value.shape)
    index = unravel(bad_value.position, bad_value.shape)
    if passed is not None:
        index, shape = unravel(_ravel(index, shape), passed), tuple(passed)

    place = f", in {case.module}," if case.module and not case.tensor else ""
    return Wording(
        name,
        reason.text,
        reason.hint,
        *(reason.bounds or (spec.low, spec.high)),
        op=op,
        module=paths.module,
        rule=f"{_as_called(op, bad_value)}{place} needs {name} to be {reason.allowed}.",
        passed=Passed(index, shape, repeats),
        has_extremes=reason.has_extremes,
    )


def _ravel(index: tuple[int, ...], shape: tuple[int, ...]) -> int:
    return sum(step * math.prod(shape[axis + 1 :]) for axis, step in enumerate(index))
