"""Training steps under watch(), with both the guards and the recorder, beside plain ones."""

from collections.abc import Iterator

from ._harness import Figure
from ._models import LAUNCH_BOUND, for_each_model, plain, step_times, watched

NEEDS = "real gpu"


def measure(batch: int = 8, side: int = 224, seconds: float = 2) -> Iterator[Figure]:
    def figures(name: str) -> Iterator[Figure]:
        samplers = plain, watched(), watched(defer=True)
        alone, waiting, deferred = step_times(name, batch, side, seconds, *samplers)
        limit = None if name == LAUNCH_BOUND else 1.02
        yield Figure(f"{name}, watch()", waiting, "a plain step", alone)
        yield Figure(f"{name}, watch(defer=True)", deferred, "a plain step", alone, at_most=limit)

    return for_each_model(figures)
