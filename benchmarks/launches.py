"""What one check asks of the GPU, as counted by the simulator."""

from collections.abc import Callable, Iterator

import cudasim
import torch

import cudadbg

from ._harness import Figure
from ._labels import CLASSES, idiom, labels

NEEDS = "simulator"


def _count(function: Callable[[], object]) -> dict[str, int]:
    function()  # the first call loads kernels and fills caches
    before = cudasim.counts()
    function()
    return {name: count - before[name] for name, count in cudasim.counts().items()}


def measure() -> Iterator[Figure]:
    y = torch.from_numpy(labels(256)).cuda()
    ours = _count(lambda: cudadbg.check_targets(y, CLASSES))
    theirs = _count(lambda: idiom(y))
    for counter, limit in (("launches", 1), ("copies", 0), ("memsets", 0), ("allocations", 0)):
        yield Figure(f"check_targets, {counter}", ours[counter], unit="", at_most=limit)
    for counter in ("launches", "copies"):
        yield Figure(f"the PyTorch idiom, {counter}", theirs[counter], unit="")
