"""The range checks.

With defer=True a check of a GPU array does not wait. Its failure is raised by a later cudadbg call,
and at the latest by the next optimizer step.
"""

import math
from typing import Any, SupportsFloat, SupportsIndex, TypeVar

from .._errors.raising import Problem, from_the_caller
from .._gpu import streams
from .._native import core
from .._torch import internals
from . import deferred, specs
from .run import submit, submit_and_copy
from .specs import FUNCTIONS, LARGEST_FLOAT, Bound, whole_number

T = TypeVar("T")


def check_targets(
    x: T,
    n_classes: SupportsIndex,
    *,
    ignore_index: SupportsIndex | None = -100,
    name: str | None = None,
    defer: bool = False,
) -> T:
    """Raise CheckError unless each value is in [0, n_classes) or is ignore_index. Returns x."""
    last = whole_number("n_classes", n_classes, 1) - 1
    if ignore_index is None or (type(ignore_index) is int and ignore_index == -100):
        exempt = ignore_index  # checking the default would add a tenth to a small check's time
    else:
        exempt = whole_number("ignore_index", ignore_index)
    problem = _check(x, "check_targets", 0, last, exempt, name, defer)
    if problem is None:
        return x
    with from_the_caller:
        raise problem.take()


def check_indices(
    x: T,
    size: SupportsIndex,
    *,
    allow_negative: bool = False,
    name: str | None = None,
    defer: bool = False,
) -> T:
    """Raise CheckError unless each value is in [0, size), or [-size, size). Returns x."""
    size = whole_number("size", size, 0)
    low = max(-size, -(2**63)) if allow_negative else 0
    problem = _check(x, "check_indices", low, size - 1, None, name, defer)
    if problem is None:
        return x
    with from_the_caller:
        raise problem.take()


def check_range(
    x: T,
    min: SupportsFloat | None = None,
    max: SupportsFloat | None = None,
    *,
    name: str | None = None,
    defer: bool = False,
) -> T:
    """Raise CheckError unless min <= value <= max for each value. NaN fails. Returns x."""
    low, high = specs.bound("min", min, math.inf), specs.bound("max", max, -math.inf)
    if low is not None and high is not None and low > high and min != max:
        raise ValueError(f"min={min} is greater than max={max}, so no value could pass.")
    problem = _check(x, "check_range", low, high, None, name, defer)
    if problem is None:
        return x
    with from_the_caller:
        raise problem.take()


def check_finite(x: T, *, name: str | None = None, defer: bool = False) -> T:
    """Raise CheckError if any value is NaN or infinite. Returns x."""
    problem = _check(x, "check_finite", -LARGEST_FLOAT, LARGEST_FLOAT, None, name, defer)
    if problem is None:
        return x
    with from_the_caller:
        raise problem.take()


def safe_targets(
    x: T,
    n_classes: SupportsIndex,
    *,
    ignore_index: SupportsIndex | None = -100,
    name: str | None = None,
) -> T:
    """A deferred check_targets that returns a copy, with ignore_index (or 0) for each bad value."""
    last = whole_number("n_classes", n_classes, 1) - 1
    exempt = None if ignore_index is None else whole_number("ignore_index", ignore_index)
    rule = ("safe_targets", 0, last, exempt, name)
    copy, problem = _check_and_copy(x, rule, 0 if exempt is None else exempt)
    if problem is None:
        return copy
    with from_the_caller:
        raise problem.take()


def safe_indices(
    x: T, size: SupportsIndex, *, allow_negative: bool = False, name: str | None = None
) -> T:
    """A deferred check_indices that returns a copy, with 0 for each bad value."""
    size = whole_number("size", size, 0)
    low = max(-size, -(2**63)) if allow_negative else 0
    rule = ("safe_indices", low, size - 1, None, name)
    copy, problem = _check_and_copy(x, rule, 0 if size > 0 else None)
    if problem is None:
        return copy
    with from_the_caller:
        raise problem.take()


def flush() -> None:
    """Wait for every deferred check, from any thread, and raise the earliest failure.

    During a graph capture it does nothing.
    """
    if problem := deferred.wait_for_any_failure():
        with from_the_caller:
            raise problem.take()


def ensure_healthy() -> None:
    """Wait for all queued GPU work, and raise DeviceFault if a context is dead.

    It does nothing in a process that has not used a GPU. During a graph capture it does not wait.
    """
    fault = deferred.as_problem("health check", streams.wait_for_all)
    if problem := fault or deferred.finished_failure("health check"):
        with from_the_caller:
            raise problem.take()


def _check(
    x: object,
    function: str,
    low: Bound,
    high: Bound,
    exempt: int | None,
    name: str | None,
    defer: bool,
) -> Problem | None:
    kinds, wording = FUNCTIONS[function]  # as specs.make does, with one call less
    return submit(x, core.CheckSpec(kinds, low, high, exempt, function, wording, name), defer)


def _check_and_copy(x: T, rule: specs.Rule, substitute: int | None) -> tuple[T, Problem | None]:
    return submit_and_copy(x, specs.make(rule), substitute)


def _traced_check(x: object, *arguments: Any) -> Problem | None:
    from . import torch_ops

    return torch_ops.check(x, arguments[:-1], defer=arguments[-1])


def _traced_copy(x: T, rule: specs.Rule, substitute: int | None) -> tuple[T, Problem | None]:
    from . import torch_ops

    return torch_ops.check_and_copy(x, rule, substitute)


# torch.compile cannot trace a CheckSpec, and asking if it is at work would slow every check.
internals.trace_instead(_check, _traced_check)
internals.trace_instead(_check_and_copy, _traced_copy)
