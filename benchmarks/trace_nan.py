"""The host time that trace_nan=True adds to a training step, beside PyTorch's anomaly mode."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import torch
from torch import nn
from torch.nn import functional as F

import cudadbg

from ._harness import Figure, best_samples

NEEDS = "gpu"

Step = Callable[[], None]
_waited = [0.0]


def _step(model: nn.Module, *shape: int) -> Step:
    """The tensors are tiny, so that the time is the host's."""
    x, y = torch.zeros(shape).cuda(), torch.zeros(shape[0], dtype=torch.int64).cuda()
    optimizer = torch.optim.AdamW(model.cuda().parameters())
    optimizer.register_step_pre_hook(_wait_untimed)

    def step() -> None:
        optimizer.zero_grad()
        logits = model(x).flatten(1)
        _wait_untimed()
        F.cross_entropy(logits, y).backward()
        _wait_untimed()
        optimizer.step()

    return step


def _wait_untimed(*_: object) -> None:
    """Comes before each of cudadbg's own waits, in which a simulator would run the kernels."""
    start = time.perf_counter()
    torch.cuda.synchronize()
    _waited[0] += time.perf_counter() - start


def _timed(step: Step, mode: Callable[[], AbstractContextManager[object]]) -> Callable[[], float]:
    def sample() -> float:
        with cudadbg.watch(), mode():
            step()
            torch.cuda.synchronize()
            _waited[0], start = 0.0, time.perf_counter()
            step()
            return time.perf_counter() - start - _waited[0]

    return sample


def measure() -> Iterator[Figure]:
    warnings.filterwarnings("ignore", "Anomaly Detection has been enabled")
    layers = (nn.TransformerEncoderLayer(16, 2, 32, batch_first=True) for _ in range(4))
    blocks = ((nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()) for _ in range(8))
    steps = {
        "a transformer's step": _step(nn.Sequential(*layers), 2, 4, 16),
        "a CNN's step": _step(nn.Sequential(*(nn.Sequential(*b) for b in blocks)), 2, 4, 4, 4),
    }
    modes = (
        contextlib.nullcontext,
        lambda: cudadbg.watch(trace_nan=True),
        torch.autograd.detect_anomaly,
    )
    for name, step in steps.items():
        plain, ours, theirs = best_samples(*(_timed(step, mode) for mode in modes), seconds=4)
        added = f"{name}, added by trace_nan=True"
        yield Figure(added, ours - plain, "anomaly mode", theirs - plain, at_most=0.2)
        yield Figure(f"{name} with trace_nan=True", ours, "under plain watch()", plain)
