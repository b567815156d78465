"""A GPT-2 small training step under the guards, beside a plain one."""

from collections.abc import Iterator

import cudadbg

from ._harness import Figure, best_samples
from .recorder_models import _sample, gpt2_small

NEEDS = "real gpu"


def measure(batch: int = 8, side: int = 224) -> Iterator[Figure]:
    step = gpt2_small(batch, side)

    def watched(**settings: bool) -> float:
        with cudadbg.watch(**settings):
            return _sample(step)

    plain, deferred, waiting = best_samples(
        lambda: _sample(step), lambda: watched(defer=True), watched, seconds=3, rounds=4
    )
    yield Figure("GPT-2 small, watch(defer=True)", deferred, "a plain step", plain, at_most=1.02)
    yield Figure("GPT-2 small, watch()", waiting, "a plain step", plain)
