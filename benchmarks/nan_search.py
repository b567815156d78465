"""What the search for a NaN's birth adds to a loop that catches the error to skip each batch."""

import contextlib
import time
from collections.abc import Callable, Iterator

import torch

import cudadbg
from cudadbg._bad_values import causes

from ._harness import Figure, best_samples

NEEDS = "host"

_SECONDS_A_SAMPLE = 1.0


def _time_of_a_step(step: Callable[[], object], *, searches: bool) -> Callable[[], float]:
    def sample() -> float:
        finders = list(causes.finders)
        causes.finders[:] = finders if searches else []
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < _SECONDS_A_SAMPLE:
            with contextlib.suppress(cudadbg.CheckError):
                step()
            count += 1
        causes.finders[:] = finders
        return (time.perf_counter() - start) / count

    return sample


def measure(seconds: float = 6.0) -> Iterator[Figure]:
    layers = (torch.nn.TransformerEncoderLayer(16, 2, 32) for _ in range(6))
    model = torch.nn.Sequential(*layers)
    x = torch.full((8, 4, 16), torch.nan)

    def step() -> None:
        cudadbg.check_finite(model(x).sum())

    samplers = _time_of_a_step(step, searches=True), _time_of_a_step(step, searches=False)
    with cudadbg.watch(checks=False):
        searched, plain = best_samples(*samplers, seconds=seconds, rounds=3)
    yield Figure("A step that fails on NaN", searched, "with no search", plain)
