"""The host's time to capture a CUDA graph with the recorder on, beside that without it."""

import contextlib
import time
from collections.abc import Callable, Iterator

import torch

import cudadbg

from ._harness import Figure, best_samples
from ._language_model import Size
from .graph_replay import decoding, training

NEEDS = "gpu"


def _sampler(step: Callable[[], object], *, is_recorded: bool) -> Callable[[], float]:
    stream = torch.cuda.Stream()

    def sample() -> float:
        graph = torch.cuda.CUDAGraph()
        with cudadbg.watch(checks=False) if is_recorded else contextlib.nullcontext():
            with torch.cuda.stream(stream):
                step()
            start = time.perf_counter()
            with torch.cuda.graph(graph, stream=stream):
                step()
            return time.perf_counter() - start

    return sample


def measure() -> Iterator[Figure]:
    size = Size(4, width=64, heads=2, vocabulary=64, batch=1, tokens=8)
    for name, make in {"a training step": training, "one token": decoding}.items():
        step = make(size)
        samplers = (_sampler(step, is_recorded=each) for each in (True, False))
        recorded, plain = best_samples(*samplers, seconds=3)
        yield Figure(f"capture of {name}, recorded", recorded, "not recorded", plain)
