"""scan_targets(): find the samples whose targets a loss would refuse."""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any, SupportsIndex

from .._checks.specs import whole_number
from .result import ScanReport


def scan_targets(
    dataset: Any,
    n_classes: SupportsIndex,
    *,
    ignore_index: SupportsIndex | None = -100,
    key: Hashable | Callable[[Any], Any] | None = None,
) -> ScanReport:
    """Check every target in a Dataset, a DataLoader, an array or a list, on the host.

    `key` picks the target from a sample: an index, a dict key or a function.
    """
    from tqdm import tqdm

    from . import sources
    from .tally import TargetTally

    classes = whole_number("n_classes", n_classes, 1)
    exempt = None if ignore_index is None else whole_number("ignore_index", ignore_index)
    source = sources.open_source(dataset, key)
    tally = TargetTally(classes, exempt)
    bar = tqdm(total=source.size, desc="Scanning targets", unit=" samples", delay=1, leave=False)
    with bar, contextlib.closing(source.blocks) as blocks:
        for numbers, targets in blocks:
            tally.add(numbers, targets)
            bar.update(len(numbers))
    return tally.report(source.notes, source.locate)
