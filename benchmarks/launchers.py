"""What the recorder adds to a launch of Inductor's, and how long watch() takes to start."""

import os
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterator

import torch

import cudadbg

from ._harness import SIMULATED, Figure, best_samples

NEEDS = "gpu"

# Fewer than a stream's queue holds, so that only the host is timed.
CALLS = 200
STARTS = 3
START = """
import time, torch, cudadbg
torch.ones(1, device="cuda")
start = time.perf_counter()
cudadbg.watch()
print(time.perf_counter() - start)
"""


def _kernel_launch() -> Callable[[], object]:
    """Compiles one kernel, and gives the call of it that the generated code makes."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    calls, run = [], CachingAutotuner.run

    def note(*args: object, **kwargs: object) -> object:
        calls.append((args, kwargs))
        return run(*args, **kwargs)

    CachingAutotuner.run = note
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(16, device="cuda"))
    finally:
        CachingAutotuner.run = run
    [(args, kwargs)] = calls
    return lambda: run(*args, **kwargs)


def _launch() -> Figure:
    timer = timeit.Timer(_kernel_launch())

    def plain() -> float:
        timer.timeit(CALLS)
        torch.cuda.synchronize()
        return timer.timeit(CALLS) / CALLS

    def recorded() -> float:
        with cudadbg.watch(checks=False):
            return plain()

    on, off = best_samples(recorded, plain, seconds=3)
    return Figure("an Inductor launch, recorded", on, "not recorded", off, at_most=1.5)


def _start() -> Figure:
    command = [sys.executable, "-c", START]
    seconds = min(float(subprocess.check_output(command)) for _ in range(STARTS))
    return Figure("the first watch(), with PyTorch loaded", seconds, at_most=0.3)


def measure() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TORCHINDUCTOR_COMPILE_THREADS="1")
        if SIMULATED:
            # The kernel then has no PTX. Interpreting that would hide the cost of the launch.
            os.environ.update(TRITON_DISABLE_LINE_INFO="1")
        yield _launch()
    yield _start()
