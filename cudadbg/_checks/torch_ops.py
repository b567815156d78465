"""The checks as PyTorch ops, which is what torch.compile puts in its graphs.

Dynamo imports this file while it traces the first check.
"""

import functools
import json
from collections.abc import Callable
from typing import Any

import torch

from .. import _origin
from .._bad_values import message as bad_value_message
from .._bad_values.message import Note
from .._torch import internals
from . import api, run
from .deferred import Problem

_RULE = "Tensor x, str function, Scalar? low, Scalar? high, Scalar? exempt, str? name, str site"
_library = torch.library.Library("cudadbg", "DEF")  # type: ignore[no-untyped-call]
_untraced: Callable[[Callable[..., Any]], Callable[..., Any]] = torch.compiler.disable


@functools.lru_cache(maxsize=4096)
def _frames(site: str) -> tuple[tuple[Any, ...], ...]:
    return tuple(map(tuple, json.loads(site)))


def _note(function: str, low: Any, high: Any, exempt: Any, name: str | None, site: str) -> Note:
    kinds, word = api.FUNCTIONS[function]
    return (kinds, low, high, exempt, word, function, name, bad_value_message.Traced(_frames(site)))


def _check(x: torch.Tensor, *arguments: Any) -> None:
    *rule, defer = arguments
    if problem := run.submit(x, _note(*rule), defer):
        del x
        raise problem()


def _safe_copy(x: torch.Tensor, *arguments: Any) -> Any:
    *rule, substitute = arguments
    copy, problem = run.submit_and_copy(x, _note(*rule), substitute)
    if problem:
        del x, copy
        raise problem()
    return copy.contiguous()


def _define(schema: str, kernel: Any, fake: Any) -> None:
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
    """The frames being traced, which will not exist when the graph runs.

    As text, they are part of the graph, and stay right when it comes from a cache.
    """
    frames: list[tuple[object, ...]] = []
    for code, line, positions in internals.frames_being_traced():
        _, *span = (-1 if at is None else at for at in positions or (None,) * 4)
        frames.insert(0, (code.co_filename, line, code.co_name, *span))
        if _origin.is_ours(code.co_filename):
            frames.clear()
    return json.dumps(frames)


def _rule(note: Note) -> tuple[Any, ...]:
    _, low, high, exempt, _, function, name = note
    return (function, low, high, exempt, None if name is None else str(name), _site())


# What is not a tensor cannot be in a graph.
_submit_outside = _untraced(lambda *arguments: run.submit(*arguments))
_copy_outside = _untraced(lambda *arguments: run.submit_and_copy(*arguments))


def submit(x: object, note: Note, defer: bool) -> Problem | None:
    if not isinstance(x, torch.Tensor):
        problem: Problem | None = _submit_outside(x, note, defer)
        return problem
    torch.ops.cudadbg.check(x.detach(), *_rule(note), bool(defer))
    return None


def submit_and_copy(x: Any, note: Note, substitute: int | None) -> tuple[Any, Problem | None]:
    if not isinstance(x, torch.Tensor):
        outcome: tuple[Any, Problem | None] = _copy_outside(x, note, substitute)
        return outcome
    return torch.ops.cudadbg.safe_copy(x.detach(), *_rule(note), substitute), None
