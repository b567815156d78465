"""The checks as PyTorch ops, which is what torch.compile puts in its graphs.

Dynamo imports this file while it traces the first check.
"""

import functools
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _origin
from .._errors.raising import Problem, from_the_caller
from .._native import core
from .._torch import internals
from . import run, specs

_RULE = "Tensor x, str function, Scalar? low, Scalar? high, Scalar? exempt, str? name, str site"
_library = torch.library.Library("cudadbg", "DEF")  # type: ignore[no-untyped-call]
_untraced: Callable[[Callable[..., object]], Callable[..., Any]] = torch.compiler.disable


@functools.lru_cache(maxsize=4096)
def _frames(site: str) -> tuple[core.StackFrame, ...]:
    return tuple(map(core.StackFrame, json.loads(site)))


def _check(x: Tensor, *arguments: Any) -> None:
    *rule, site, defer = arguments
    if problem := run.submit(x, specs.make(tuple(rule), _frames(site)), defer):
        with from_the_caller:
            raise problem.take()


def _safe_copy(x: Tensor, *arguments: Any) -> Tensor:
    *rule, site, substitute = arguments
    copy, problem = run.submit_and_copy(x, specs.make(tuple(rule), _frames(site)), substitute)
    if problem:
        with from_the_caller:
            raise problem.take()
    return copy.contiguous()


def _define(schema: str, kernel: Callable[..., object], fake: Callable[..., object]) -> None:
    name = _library.define(schema)  # type: ignore[no-untyped-call]
    _library.impl(name, _untraced(kernel), "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"cudadbg::{name}", fake, lib=_library)
    # Or the op would be dropped when its result is unused, and a check has no result.
    op = getattr(torch.ops.cudadbg, name).default
    torch.fx.node.has_side_effect(op)
    internals.keep_in_order(op)


# Later versions say this themselves. Without it, PyTorch 2.8's Inductor drops the checks.
torch.fx.node.has_side_effect(internals.private.sink_tokens)
_define(f"check({_RULE}, bool defer) -> ()", _check, lambda *_: None)
_define(
    f"safe_copy({_RULE}, Scalar? substitute) -> Tensor",
    _safe_copy,
    lambda x, *_: torch.empty_like(x, memory_format=torch.contiguous_format),
)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _site() -> str:
    """Describes the frames being traced, which will not exist when the graph runs.

    As text, they are part of the graph, and stay right when it comes from a cache.
    """
    frames: list[tuple[object, ...]] = []
    for code, line, positions in internals.frames_being_traced():
        _, *span = (-1 if at is None else at for at in positions or (None,) * 4)
        frames.insert(0, (code.co_filename, line, code.co_name, *span))
        if _origin.is_ours(code.co_filename):
            frames.clear()
    return json.dumps(frames)


# What is not a tensor cannot be in a graph.
_check_outside = _untraced(lambda x, rule, defer: run.submit(x, specs.make(rule), defer))
_copy_outside = _untraced(lambda x, rule, value: run.submit_and_copy(x, specs.make(rule), value))


def _op_arguments(rule: specs.Rule) -> tuple[object, ...]:
    *bounds, name = rule
    return (*bounds, None if name is None else str(name), _site())


def check(x: object, rule: specs.Rule, defer: bool) -> Problem | None:
    if not isinstance(x, Tensor):
        problem: Problem | None = _check_outside(x, rule, defer)
        return problem
    torch.ops.cudadbg.check(x.detach(), *_op_arguments(rule), bool(defer))
    return None


def check_and_copy(
    x: object, rule: specs.Rule, substitute: int | None
) -> tuple[Any, Problem | None]:
    if not isinstance(x, Tensor):
        outcome: tuple[object, Problem | None] = _copy_outside(x, rule, substitute)
        return outcome
    return torch.ops.cudadbg.safe_copy(x.detach(), *_op_arguments(rule), substitute), None
