"""check_targets on CUDA tensors. Each time includes the wait for the answer."""

from collections.abc import Iterator

import torch

import cudadbg

from ._harness import Figure, best_times
from ._labels import CLASSES, idiom, labels

NEEDS = "real gpu"


def measure(large_bytes: int = 2**30) -> Iterator[Figure]:
    y = torch.from_numpy(labels(256)).cuda()
    ours, theirs = best_times(lambda: cudadbg.check_targets(y, CLASSES), lambda: idiom(y))
    yield Figure("check_targets, 256 int64", ours, "the PyTorch idiom", theirs, at_most=1 / 3)

    large = y.repeat(large_bytes // y.nbytes)
    target = torch.empty_like(large)

    def copy() -> None:
        target.copy_(large)
        torch.cuda.synchronize()

    ours, copying = best_times(lambda: cudadbg.check_targets(large, CLASSES), copy)
    gigabytes = large.nbytes / 1e9
    yield Figure(
        f"check_targets, {large.nbytes / 2**30:g} GiB int64",
        gigabytes / ours,
        "a copy, bytes read and written",
        2 * gigabytes / copying,
        unit="GB/s",
        at_least=0.9,
    )
