"""Finding a batch's fields among the tensors that the program still holds."""

import collections
import math
import time
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any, NamedTuple

from ..._arrays import adapt, refusals
from ..._native import core
from ..._torch import internals
from ..._torch import state as torch_state
from ..._torch.internals import private
from .. import live
from . import sketches
from .history import Batch
from .sketches import Array, Field

_MOST_BYTES = 2 << 30
_FEWEST_TELLING_VALUES = 3  # a mask, or one label, could be any batch's


class Values(NamedTuple):
    """A tensor's values, on the host."""

    array: Array
    dtype: str


def _outline(shape: Iterable[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


class Alive:
    """The tensors of some frames. One is read only if it has the shape of a batch's field."""

    def __init__(
        self, frames: Sequence[FrameType], *, reads_gpu: bool = True, seconds: float = 1.0
    ) -> None:
        self._frames, self._reads_gpu = frames, reads_gpu
        self._by_outline: dict[tuple[int, ...], list[tuple[int, Any]]] | None = None
        self._read: dict[int, tuple[object, Values | None]] = {}
        self._room, self._deadline = _MOST_BYTES, time.monotonic() + seconds

    def read(self, array: object) -> Values | None:
        """Copies it to the host with no op of PyTorch's, and so with no memory on the GPU."""
        if id(array) not in self._read:
            self._read[id(array)] = array, self._download(array)
        return self._read[id(array)][1]

    def _download(self, array: object) -> Values | None:
        try:
            adapted: Any = adapt.adapt(array)
            if adapt.is_ndarray(adapted):
                return Values(adapted, adapted.dtype.name) if adapted.dtype.kind in "biuf" else None
            facts = adapted.describe()
            size = max(facts.span, math.prod(facts.shape))
            is_in_reach = self._reads_gpu or facts.device == core.ON_HOST
            if not is_in_reach or size > self._room or time.monotonic() > self._deadline:
                return None
            self._room -= size
            stored, dtype = adapt.download(adapted)
        except (core.DriverError, *refusals.REFUSALS):
            return None
        return Values(sketches.as_numbers(stored, dtype), dtype)

    def _like(self, field: Field) -> list[tuple[int, Any]]:
        """Lists the tensors of its shape, each with its frame's depth."""
        if self._by_outline is None:
            self._by_outline, seen = collections.defaultdict(list), set[int]()
            variables = [live.variables(frame) for frame in self._frames]  # keeps the ids in use
            with private.no_torch_function():
                for depth, named in enumerate(variables):
                    for _, tensor in live.tensors(named, seen):
                        if not (tensor.is_nested or live.is_lazy(tensor)):
                            self._by_outline[_outline(tensor.shape)].append((depth, tensor))
        return self._by_outline.get(_outline(field.shape), [])

    def copies(self, field: Field) -> list[tuple[int, Any, Values]]:
        """Lists the tensors that agree with what was kept of the field, innermost frame first."""
        found = []
        for depth, tensor in self._like(field):
            is_itself = not isinstance(field.data, bytes) and field.data() is tensor
            if (is_itself or isinstance(field.data, bytes)) and (values := self.read(tensor)):
                # A mask that was made of the field would agree with it, once that is cast to bool.
                is_cut = values.dtype == "bool" != field.dtype or (
                    "float" in field.dtype and "int" in values.dtype and not _is_whole(field)
                )
                if is_itself or (not is_cut and field.agrees_with(*values)):
                    found.append((depth, tensor, values))
        return found

    def contents(self, field: Field) -> Array | None:
        """Gives all of the field: the copy that was kept, or else the program's own."""
        if (whole := field.whole()) is not None:
            return whole
        if not isinstance(field.data, bytes):
            values = self.read(tensor) if torch_state.is_tensor(tensor := field.data()) else None
            return values.array if values and values.array.shape == field.shape else None
        found = [values for _, tensor, values in self.copies(field) if _is_sure(field, tensor)]
        # One that was not cast is the better copy. If those differ, the probes have not told.
        best = [values for values in found if values.dtype == field.dtype] or found
        arrays = [values.array.reshape(field.shape) for values in best]
        agree = all(sketches.are_equal(other, arrays[0]) for other in arrays[1:])
        return arrays[0] if arrays and agree else None

    def in_use(self, batches: Sequence[Batch]) -> list[Batch]:
        """Picks those whose data the innermost frame holds, of the frames that hold any."""
        depths: dict[int, int] = {}
        for number, batch in enumerate(batches):
            for _, field in sketches.fields(batch.sketch):
                if _is_telling(field):
                    for depth, *_ in self.copies(field)[:1]:
                        depths[number] = min(depth, depths.get(number, depth))
        nearest = min(depths.values(), default=None)
        return [batches[number] for number, depth in depths.items() if depth == nearest]


def _is_sure(field: Field, tensor: Any) -> bool:
    """Whether a tensor that agrees with a field's probes can be taken for it."""
    if field.checksum is not None:
        return True
    with private.no_torch_function():
        is_unchanged = tensor.is_inference() or internals.version_of(tensor) == 0
        kept = field.kept()
        return is_unchanged and (
            tensor.is_cpu or (kept is not None and bool((kept != kept[0]).any()))
        )


def _is_whole(field: Field) -> bool:
    kept = field.kept()
    return kept is not None and bool((kept == kept.round()).all())


def _is_telling(field: Field) -> bool:
    kept = field.kept()
    return kept is None or len(set(kept[:1024].tolist())) >= _FEWEST_TELLING_VALUES
