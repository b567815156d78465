"""The host time of a check that does not wait, beside the torch._assert_async idiom."""

import time
from collections.abc import Callable, Iterator

import torch

import cudadbg

from ._harness import Figure, best_samples
from ._labels import CLASSES, labels

NEEDS = "gpu"

# Few enough that neither cudadbg's slots nor the driver's launch queue fill up and force a wait.
_CALLS = 100


def assert_async(y: torch.Tensor) -> None:
    torch._assert_async((((y >= 0) & (y < CLASSES)) | (y == -100)).all())


def _host_time(function: Callable[[], object]) -> Callable[[], float]:
    def sample() -> float:
        start = time.perf_counter()
        for _ in range(_CALLS):
            function()
        elapsed = time.perf_counter() - start
        torch.cuda.synchronize()
        cudadbg.flush()
        return elapsed / _CALLS

    return sample


def measure(seconds: float = 2.0) -> Iterator[Figure]:
    y = torch.from_numpy(labels(256)).cuda()
    deferred, safe, idiom = best_samples(
        _host_time(lambda: cudadbg.check_targets(y, CLASSES, defer=True)),
        _host_time(lambda: cudadbg.safe_targets(y, CLASSES)),
        _host_time(lambda: assert_async(y)),
        seconds=seconds,
    )
    peer = "the _assert_async idiom"
    yield Figure("check_targets(defer=True), 256 int64", deferred, peer, idiom, at_most=1 / 5)
    yield Figure("safe_targets, 256 int64", safe, peer, idiom)
