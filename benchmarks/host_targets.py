"""check_targets on int64 NumPy arrays, in one thread."""

import re
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path

import cudadbg

from ._harness import Figure, best_cpu_times
from ._labels import CLASSES, idiom, labels

NEEDS = "host"


def _peak_resident_bytes() -> int:
    match = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) * 1024


def _extra_memory(function: Callable[[], object]) -> int:
    """tracemalloc is exact but blind to malloc. The resident peak sees that, in whole pages."""
    function()
    tracemalloc.start()
    function()
    _, traced = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    _peak_resident_bytes()  # its own first call takes memory
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _peak_resident_bytes()
    function()
    return max(traced, _peak_resident_bytes() - before)


def _large(count: int) -> Iterator[Figure]:
    a = labels(count)
    name = f"check_targets, {count:,} int64"
    ours, maximum = best_cpu_times(
        lambda: cudadbg.check_targets(a, CLASSES), lambda: a.max(), seconds=2
    )
    yield Figure(name, ours, "a.max()", maximum, at_most=1.1)
    # Apart, because the idiom's temporaries push the array out of the cache.
    ours, exact = best_cpu_times(lambda: cudadbg.check_targets(a, CLASSES), lambda: idiom(a))
    yield Figure(name, ours, "the NumPy idiom", exact)


def measure() -> Iterator[Figure]:
    small = labels(256)
    ours, extremes = best_cpu_times(
        lambda: cudadbg.check_targets(small, CLASSES), lambda: (small.min(), small.max())
    )
    yield Figure("check_targets, 256 int64", ours, "a.min(), a.max()", extremes, at_most=0.5)
    yield from _large(2**18)
    yield from _large(2**24)

    large = labels(2**24)
    at_large = _extra_memory(lambda: cudadbg.check_targets(large, CLASSES))
    at_small = _extra_memory(lambda: cudadbg.check_targets(small, CLASSES))
    name = f"extra memory, {large.size:,} int64"
    yield Figure(name, at_large, "at 256", at_small, unit="B", at_most=1)
    yield Figure(name, at_large, "the NumPy idiom", _extra_memory(lambda: idiom(large)), unit="B")
