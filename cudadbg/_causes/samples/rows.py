"""From the places in a field that hold a bad value to the samples that put it there."""

import collections
import operator
from collections.abc import Callable
from typing import Any

import numpy

from . import history, sketches, views
from .history import Batch
from .sketches import Array, Field, Path

Test = Callable[[Array], Array]  # marks the bad values

_LEAST_OVERLAP = 0.5


def indices(batch: Batch) -> list[int]:
    """Lists the batch's indices in its dataset. It is empty if the keys are no numbers."""
    keys: Any = batch.keys if isinstance(batch.keys, list | range) else [batch.keys]
    try:
        return list(map(operator.index, keys))
    except TypeError:
        return []


def holders(batch: Batch, field: Array, holds: Array, is_bad: Test) -> list[int]:
    """Gives the indices of the samples that are seen to hold what `holds` marks in the field."""
    keys = indices(batch)
    if not isinstance(batch.keys, list | range):
        return keys  # the loader makes no batches, so all of it is one sample
    if isinstance(batch.samples, list) and len(batch.samples) == len(keys):
        samples = [dict(sketches.fields(sample)) for sample in batch.samples]
        rows = _by_values(samples, field, is_bad) or _by_probes(samples, field, holds)
    elif batch.samples == history.IN_ORDER and field.shape[:1] == (len(keys),):
        rows = _marked_rows(holds)
    else:
        rows = []
    return list(dict.fromkeys(keys[row] for row in rows))


def _marked_rows(holds: Array) -> list[int]:
    return [int(row) for row in numpy.flatnonzero(holds.reshape(len(holds), -1).any(1))]


def _by_values(samples: list[dict[Path, Field]], field: Array, is_bad: Test) -> list[int]:
    """Finds the part of the samples that the field was made of, in whatever order or shape."""
    parts: dict[Path, dict[int, Array]] = collections.defaultdict(dict)
    for row, sample in enumerate(samples):
        for path, each in sample.items():
            if (whole := each.whole()) is not None:
                parts[path][row] = sketches.cast(whole, field.dtype.name).reshape(-1)
    flat = field.reshape(-1)
    # A collate_fn may give each sample's array as it is, as for detection.
    for part in parts.values():
        rows = [
            row for row, x in part.items() if x.size == flat.size and sketches.are_equal(x, flat)
        ]
        if rows and (flat.size > 1 or len(parts) == 1 or _are_ragged(part)):
            return rows
    if not parts:
        return []
    scores = {path: _overlap(numpy.concatenate([*x.values()]), flat) for path, x in parts.items()}
    best = max(scores, key=scores.__getitem__)
    if scores[best] < _LEAST_OVERLAP:
        return []
    return [row for row, values in parts[best].items() if is_bad(values).any()]


def _are_ragged(part: dict[int, Array]) -> bool:
    return len({values.size for values in part.values()}) > 1


def _overlap(loaded: Array, collated: Array) -> float:
    """Gives the share of their values that both have, apart from the padding."""
    if collated.size > loaded.size:
        padding = views.commonest(collated)
        loaded, collated = (x[~sketches.same(x, padding)] for x in (loaded, collated))
    _, codes = numpy.unique(numpy.concatenate([loaded, collated]), return_inverse=True)
    kinds = int(codes.max(initial=0)) + 1
    counts = [numpy.bincount(x, minlength=kinds) for x in numpy.split(codes, [loaded.size])]
    return float(numpy.minimum(*counts).sum() / max(numpy.maximum(*counts).sum(), 1))


def _by_probes(samples: list[dict[Path, Field]], field: Array, holds: Array) -> list[int]:
    """Matches rows to samples that were too large to copy."""
    if field.shape[:1] != (len(samples),):
        return []

    def is_from(row: int, sample: int, path: Path) -> bool:
        part = samples[sample].get(path)
        return part is not None and part.agrees_with(field[row], field.dtype.name)

    every = range(len(samples))
    for path, part in samples[0].items():
        if part.whole() is None:
            if all(is_from(row, row, path) for row in every):
                return _marked_rows(holds)
            found = [[s for s in every if is_from(row, s, path)] for row in _marked_rows(holds)]
            if all(len(sources) == 1 for sources in found):
                return [sources[0] for sources in found]
    return []
