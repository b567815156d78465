"""check_targets and safe_targets on CUDA tensors. Each time includes the wait for the answer."""

from collections.abc import Iterator

import torch

import cudadbg

from ._harness import Figure, best_times
from ._labels import CLASSES, idiom, labels

NEEDS = "real gpu"

# Few enough for int8.
NARROW_CLASSES = 100


def measure(large_bytes: int = 2**30, seconds: float = 0.5) -> Iterator[Figure]:
    y = torch.from_numpy(labels(256)).cuda()
    ours, theirs = best_times(
        lambda: cudadbg.check_targets(y, CLASSES), lambda: idiom(y), seconds=seconds
    )
    yield Figure("check_targets, 256 int64", ours, "the PyTorch idiom", theirs, at_most=1 / 3)

    narrow = labels(256)
    narrow[narrow >= 0] %= NARROW_CLASSES
    for dtype in ("int64", "int32", "int16", "int8"):
        y = torch.from_numpy(narrow.astype(dtype)).cuda()
        yield from bandwidths(y.repeat(large_bytes // y.nbytes), dtype, seconds)


def bandwidths(large: torch.Tensor, dtype: str, seconds: float) -> Iterator[Figure]:
    target = torch.empty_like(large)
    # It starts one element past an aligned address, and its copy does not.
    sliced = large[1:]

    def copy() -> None:
        target.copy_(large)
        torch.cuda.synchronize()

    def safe_copy(source: torch.Tensor) -> None:
        cudadbg.safe_targets(source, NARROW_CLASSES)
        cudadbg.flush()

    copying, checking, whole, shifted = best_times(
        copy,
        lambda: cudadbg.check_targets(large, NARROW_CLASSES),
        lambda: safe_copy(large),
        lambda: safe_copy(sliced),
        seconds=seconds,
    )
    gigabytes = large.nbytes / 1e9
    for call, bandwidth, at_least in (
        ("check_targets", gigabytes / checking, 0.9),
        ("safe_targets", 2 * gigabytes / whole, 0.9),
        ("safe_targets of a slice", 2 * gigabytes / shifted, None),
    ):
        yield Figure(
            f"{call}, {large.nbytes / 2**30:g} GiB {dtype}",
            bandwidth,
            "a copy, bytes read and written",
            2 * gigabytes / copying,
            unit="GB/s",
            at_least=at_least,
        )
