"""The recorder's cost on the host, and its memory."""

import mmap
import subprocess
import sys
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import cudadbg

from ._harness import SIMULATED, Figure, best_samples

NEEDS = "gpu"

DEPTH = 22
# Fewer than a stream's queue holds, so that only the host is timed.
CALLS = 200


def _depth() -> int:
    return len(cudadbg._core.current_stack()) - 1


def _at_depth(function: Callable[[], float]) -> float:
    # Three more frames follow: `function`, Timer.timeit, and the loop that holds the statement.
    return function() if _depth() >= DEPTH - 3 else _at_depth(function)


def _resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def _sampler(*, requires_grad: bool = False) -> Callable[[], float]:
    x = torch.ones(16, device="cuda", requires_grad=requires_grad)
    timer = timeit.Timer("x + x", globals={"x": x})

    def sample() -> float:
        timer.timeit(CALLS)
        torch.cuda.synchronize()
        return _at_depth(lambda: timer.timeit(CALLS) / CALLS)

    return sample


def _watched(sample: Callable[[], float]) -> Callable[[], float]:
    def watched() -> float:
        with cudadbg.watch(checks=False):
            return sample()

    return watched


def _backward_sample() -> float:
    y = x = torch.ones(16, device="cuda", requires_grad=True)
    for _ in range(CALLS):
        y = y.neg()
    loss = y.sum()
    torch.cuda.synchronize()
    return timeit.timeit(lambda: torch.autograd.grad(loss, x), number=1) / CALLS


def _autograd_times() -> Iterator[Figure]:
    sample = _sampler(requires_grad=True)
    on, off = best_samples(_watched(sample), sample, seconds=3)
    yield Figure("x + x recorded, with an autograd node", on, "not recorded", off, at_most=1.3)
    on, off = best_samples(_watched(_backward_sample), _backward_sample, seconds=2)
    yield Figure("a node's backward recorded", on, "not recorded", off, at_most=1.3)


def _times() -> Iterator[Figure]:
    sample = _sampler()

    # A process cannot go back to never having been watched, so a twin takes turns with it.
    command = [sys.executable, "-m", __spec__.name]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as twin:

        def never_watched() -> float:
            twin.stdin.write(b"\n")
            return float(twin.stdout.readline())

        never_watched()
        on, off, never = best_samples(_watched(sample), sample, never_watched, seconds=5)
    yield Figure(f"x + x recorded, {DEPTH} frames deep", on, "not recorded", off, at_most=1.2)
    yield Figure("x + x after unwatch()", off, "never watched", never, at_most=1.05)


def _memory() -> Iterator[Figure]:
    scope = {"x": torch.ones(16, device="cuda")}
    millions = 10 if SIMULATED else 2  # a real GPU's time is better spent on other topics
    with cudadbg.watch(checks=False):
        timeit.timeit("x + x", globals=scope, number=10**6)
        before = _resident()
        timeit.timeit("x + x", globals=scope, number=(millions - 1) * 10**6)
        grown = _resident() - before
        yield Figure(f"growth from 1 M to {millions} M launches", grown, unit="B", at_most=2**20)

        for cell in range(130_000):  # the first 30,000 fill the ring and the caches
            before = _resident() if cell == 30_000 else before
            exec(compile("x + x", f"<cell {cell}>", "exec"), scope)
        grown = _resident() - before
        yield Figure("growth over 100,000 fresh cells", grown, unit="B", at_most=2**20)

        scope["x"].requires_grad_()
        timeit.timeit("x + x", globals=scope, number=200_000)  # fills the table of nodes
        before = _resident()
        timeit.timeit("x + x", globals=scope, number=10**6)
        yield Figure("growth over 1 M more nodes", _resident() - before, unit="B", at_most=2**20)


def measure() -> Iterator[Figure]:
    yield from _times()
    yield from _autograd_times()
    yield from _memory()


if __name__ == "__main__":
    answer = _sampler()
    for _ in sys.stdin:
        print(answer(), flush=True)
