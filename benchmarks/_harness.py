"""What a topic uses: timing, and the figures it yields."""

import dataclasses
import math
import os
import time
import timeit
from collections.abc import Callable

SIMULATED = os.environ.get("CUDASIM") == "1"

# Short enough that some samples fit between a busy neighbour's time slices.
_SAMPLE_SECONDS = 0.0005


@dataclasses.dataclass(frozen=True)
class Figure:
    """Our value, beside a peer's if there is one.

    The target is on value / peer_value, or on the value itself if there is no peer.
    Units "s" and "B" are shown with a prefix; any other is shown as it is.
    """

    name: str
    value: float
    peer: str | None = None
    peer_value: float | None = None
    unit: str = "s"
    at_most: float | None = None
    at_least: float | None = None

    @property
    def ratio(self) -> float | None:
        return self.value / self.peer_value if self.peer_value else None

    @property
    def met(self) -> bool | None:
        if self.at_most is None and self.at_least is None:
            return None
        judged = self.value if self.peer is None else self.ratio
        if judged is None:
            return self.at_least is None and self.value == 0
        too_high = self.at_most is not None and judged > self.at_most
        return not too_high and (self.at_least is None or judged >= self.at_least)


def best_samples(
    *samplers: Callable[[], float], seconds: float = 0.5, rounds: int = 7
) -> list[float]:
    """The least that each sampler returns, in at least `rounds` rounds and `seconds` seconds.

    Noise only adds time, so the least is the best estimate. The samplers take turns, in rotating
    order, so that a slow spell or a cold cache falls on all of them alike. Use this directly when
    each sample needs untimed set-up, such as starting a watch.
    """
    best = [math.inf] * len(samplers)
    deadline = time.monotonic() + seconds
    done = 0
    while done < rounds or time.monotonic() < deadline:
        for turn in range(len(samplers)):
            which = (done + turn) % len(samplers)
            best[which] = min(best[which], samplers[which]())
        done += 1
    return best


def sampler(
    function: Callable[[], object], clock: Callable[[], float] = time.perf_counter
) -> Callable[[], float]:
    """Warms `function` up, and returns what times one batch of calls, in seconds per call."""
    timer = timeit.Timer(function, timer=clock)
    calls = math.ceil(_SAMPLE_SECONDS / min(timer.repeat(3, 1)))
    return lambda: timer.timeit(calls) / calls


def best_times(
    *functions: Callable[[], object], seconds: float = 0.5, rounds: int = 7
) -> list[float]:
    """Seconds per call for each function. One that queues GPU work must wait for it itself."""
    return best_samples(*map(sampler, functions), seconds=seconds, rounds=rounds)


def best_cpu_times(*functions: Callable[[], object], seconds: float = 0.5) -> list[float]:
    """best_times for functions that compute in the calling thread and never wait.

    A call that is longer than a time slice always includes a busy neighbour's turn. The thread's
    own clock leaves that out, but some sandboxes advance it only every few milliseconds.
    """
    is_fine = len({time.thread_time() for _ in range(100)}) > 50
    clock = time.thread_time if is_fine else time.perf_counter
    return best_samples(*(sampler(function, clock) for function in functions), seconds=seconds)
