"""What following the samples adds to a batch of a DataLoader whose data is in memory."""

import functools
import time
import tracemalloc
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data

import cudadbg

from ._harness import Figure, best_samples

NEEDS = "host"
_BATCHES = 66


def _padded(samples: list[Any]) -> object:
    texts, labels = zip(*samples, strict=True)
    return torch.nn.utils.rnn.pad_sequence(list(texts), batch_first=True), torch.tensor(labels)


def _loader(size: int, *shapes: tuple[int, ...]) -> data.DataLoader[Any]:
    """Makes one of floats with the first shape, and integers with each other."""
    rows = size * _BATCHES
    integers = (torch.randint(10, (rows, *shape)) for shape in shapes[1:])
    dataset = data.TensorDataset(torch.rand(rows, *shapes[0]), *integers)
    return data.DataLoader(dataset, size, shuffle=True)


def _seconds_per_batch(loader: data.DataLoader[Any]) -> float:
    batches = iter(loader)
    next(batches)
    start = time.thread_time()
    count = sum(1 for _ in batches)
    return (time.thread_time() - start) / count


def _watched(loader: data.DataLoader[Any], **settings: Any) -> float:
    with cudadbg.watch(checks=False, record=False, **settings):
        _seconds_per_batch(loader)
        return _seconds_per_batch(loader)


def _unwatched(loader: data.DataLoader[Any]) -> float:
    """Times it with none of the patches, two of which outlast watch()."""
    kind = type(iter(loader))
    patched = vars(kind)["_next_data"]
    setattr(kind, "_next_data", getattr(patched, "__wrapped__", patched))  # noqa: B010
    try:
        _seconds_per_batch(loader)
        return _seconds_per_batch(loader)
    finally:
        setattr(kind, "_next_data", patched)  # noqa: B010


def _held(loader: data.DataLoader[Any]) -> int:
    with cudadbg.watch(checks=False, record=False, defer=True):
        tracemalloc.start()
        for _ in range(10):
            _seconds_per_batch(loader)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return peak


def measure() -> Iterator[Figure]:
    texts: Any = [(torch.randint(999, (20 + n % 99,)), n % 10) for n in range(32 * _BATCHES)]
    loaders = {
        "32 rows and labels": _loader(32, (16,), ()),
        "8 rows and labels": _loader(8, (16,), ()),
        "64 small images": _loader(64, (3, 32, 32), ()),
        "16 texts of 512 tokens": _loader(16, (), (512,), (512,), (512,)),
        "8 images and masks": _loader(8, (3, 128, 128), (128, 128)),
        "32 texts, own collate_fn": data.DataLoader(texts, 32, collate_fn=_padded),
    }
    for name, loader in loaders.items():
        ours, plain = best_samples(
            functools.partial(_watched, loader), functools.partial(_unwatched, loader), seconds=2
        )
        yield Figure(f"a batch of {name}", ours, "unwatched", plain, at_most=1.05)
    held = _held(loaders["8 images and masks"])
    yield Figure("memory held, with defer=True", held, unit="B", at_most=64 * 2**20)
