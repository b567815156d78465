"""Host checks of every dtype and of shuffled axes, in one thread."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import cudadbg

from ._harness import Figure, best_cpu_times
from ._labels import CLASSES, labels

NEEDS = "host"

_WHOLE = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
_FLOATS = ["float16", "bfloat16", "float32", "float64"]
_MIB = 2**20


def _against_a_read(dtype: str, mebibytes: int) -> Figure:
    # NumPy's max of 64-bit words is a vectorised loop that does next to nothing but read.
    words = np.empty(mebibytes * _MIB // 8, np.uint64)
    x: Any = (
        words.view(dtype) if dtype != "bfloat16" else torch.from_numpy(words).view(torch.bfloat16)
    )
    x[:] = 1
    check: Callable[[], object] = functools.partial(cudadbg.check_finite, x)
    if dtype in _WHOLE:
        check = functools.partial(cudadbg.check_targets, x, 2)
    ours, read = best_cpu_times(check, words.max, seconds=0.5)
    return Figure(f"{dtype}, {mebibytes} MiB", ours, "a plain read", read, at_most=1.1)


def _against_contiguous() -> Iterator[Figure]:
    a = labels(2**21)
    views = {
        "transposed": a.reshape(1024, -1).T,
        "permuted": a.reshape(16, 4, 128, -1).transpose(0, 2, 3, 1),
        "reversed": a[::-1],
    }
    checks = [functools.partial(cudadbg.check_targets, x, CLASSES) for x in (a, *views.values())]
    contiguous, *others = best_cpu_times(*checks, seconds=1)
    for name, ours in zip(views, others, strict=True):
        yield Figure(f"{name} int64, 16 MiB", ours, "contiguous", contiguous, at_most=1.1)


def measure() -> Iterator[Figure]:
    for mebibytes in (2, 128):  # in the cache, and beyond it
        for dtype in _WHOLE + _FLOATS:
            yield _against_a_read(dtype, mebibytes)
    yield from _against_contiguous()
