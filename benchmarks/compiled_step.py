"""A training step under torch.compile and watch(), beside a plain compiled one."""

import types
from collections.abc import Iterator

import torch
from torch import nn

from ._harness import Figure, best_samples
from ._language_model import Size, loss, model_and_ids
from ._models import Step, plain, watched

NEEDS = "real gpu"


def compiled_step(model: nn.Module, ids: torch.Tensor) -> Step:
    """It is compiled at its first call, and so has guards if that is under watch()."""
    # Dynamo keeps what it has compiled with the code object, so each step needs its own.
    compiled = torch.compile(types.FunctionType(loss.__code__.replace(), loss.__globals__))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)

    def step() -> None:
        optimizer.zero_grad()
        compiled(model, ids).backward()
        optimizer.step()

    return step


def figures(unguarded: Step, guarded: Step, seconds: float) -> Iterator[Figure]:
    samplers = [
        lambda: watched()(guarded),
        lambda: watched(defer=True)(guarded),
        lambda: plain(unguarded),
        lambda: watched(checks=False)(unguarded),
    ]
    for sample in samplers:  # compiling would use up the seconds
        sample()
    waiting, deferred, alone, recorded = best_samples(*samplers, seconds=seconds, rounds=2)
    for name, time in ("recorded", recorded), ("watch()", waiting), ("watch(defer=True)", deferred):
        yield Figure(f"compiled step, {name}", time, "a plain one", alone, at_most=1.02)


def measure(seconds: float = 3) -> Iterator[Figure]:
    model, ids = model_and_ids(Size())
    return figures(compiled_step(model, ids), compiled_step(model, ids), seconds)
