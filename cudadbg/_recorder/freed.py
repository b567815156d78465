"""The memory that a graph's launches were given, and that has been freed since."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from .._native import core
from . import graph_blocks
from .graph_blocks import Blocks

# Given back to the driver; handed out again; or kept by PyTorch's allocator, unused.
Fate = Literal["released", "reused", "cached"]


class Use(NamedTuple):
    launch: core.RecordedLaunch
    start: int
    size: int | None  # known only for a block of PyTorch's
    fate: Fate
    is_sure: bool  # the address was a pointer, and not a word of a struct


def _fate(address: int, then: Blocks, now: Blocks) -> Fate | None:
    if not now.held.at(address):
        return "released"
    # Graphs that share a pool free and reuse one another's blocks by design.
    if then.in_private_pools.at(address):
        return None
    if (block := now.in_use.at(address)) is None:
        return "cached"
    return None if block == then.in_use.at(address) else "reused"


def _uses(launches: Iterable[core.CapturedOperands], then: Blocks | None) -> Iterator[Use]:
    now = graph_blocks.now() if then else None
    last_free = {start: number for number, start in core.freed_allocations()}
    for each in launches:
        for address, allocation, is_sure in each.addresses:
            block = then.in_use.at(address) if then else None
            fate = _fate(address, then, now) if block and then and now else None
            if last_free.get(allocation, -1) >= each.free_count:
                fate = "released"
            if fate:
                start, size = block or (allocation, None)
                yield Use(each.launch, start, size, fate, is_sure)


def uses(serial: int, launches: Iterable[core.CapturedOperands]) -> list[Use]:
    """Lists them in the order of capture."""
    found = _uses(launches, graph_blocks.at_capture(serial))
    return sorted(found, key=lambda use: use.launch.number)
