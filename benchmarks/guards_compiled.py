"""The host time that a guard adds to a call of compiled code."""

import types
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import cudadbg

from ._harness import Figure, best_samples, sampler

NEEDS = "gpu"


def look_up(table: Tensor, ids: Tensor) -> Tensor:
    return table[ids] * 2


def _compiled_call() -> Callable[[], float]:
    # Dynamo keeps what it has compiled with the code object, so each needs its own.
    compiled = torch.compile(types.FunctionType(look_up.__code__.replace(), globals()))
    table, ids = torch.ones(8, 1, device="cuda"), torch.arange(8).cuda()
    return sampler(lambda: (compiled(table, ids), torch.cuda.synchronize()))


def measure(seconds: float = 2) -> Iterator[Figure]:
    unguarded = _compiled_call()
    with cudadbg.watch(record=False):
        guarded = _compiled_call()
    alone, waiting = best_samples(unguarded, guarded, seconds=seconds)
    yield Figure("a compiled call of one guarded kernel", waiting, "with no guard", alone)
