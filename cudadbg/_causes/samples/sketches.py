"""Reading what core.sketch kept of a batch or a sample."""

import math
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray

from ..._native import core

Array = NDArray[Any]
Path = tuple[str | int, ...]

PYTHON_INTS = "int"  # the dtype of a field that was a list
_STORED_AS = {PYTHON_INTS: "int64", "bfloat16": "uint16"}


class Field(NamedTuple):
    """An array of a batch. `data` is all of it, some probes, or a reference to a GPU's tensor."""

    dtype: str
    shape: tuple[int, ...]
    data: "bytes | weakref.ref[Any]"
    checksum: int | None = None  # of all its bytes, for some that were only probed

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def kept(self) -> Array | None:
        if not isinstance(self.data, bytes):
            return None
        stored = numpy.frombuffer(self.data, _STORED_AS.get(self.dtype, self.dtype))
        return as_numbers(stored, self.dtype)

    def whole(self) -> Array | None:
        kept = self.kept()
        return kept.reshape(self.shape) if kept is not None and kept.size == self.size else None

    def agrees_with(self, values: Array, dtype: str) -> bool:
        """Whether what was kept is in `values`, which may have been cast to that dtype."""
        if (kept := self.kept()) is None or values.size != self.size:
            return False
        found = values.reshape(-1) if kept.size == self.size else values.flat[_probes(self.size)]
        if not are_equal(cast(kept, dtype), found):
            return False
        return self.checksum is None or self.checksum == _checksum(
            cast(values, self.dtype), self.dtype
        )


def _checksum(values: Array, dtype: str) -> int | None:
    stored = (values.view("uint32") >> 16).astype("uint16") if dtype == "bfloat16" else values
    sketch: Any = core.sketch(numpy.ascontiguousarray(stored), (0, 0, 0, True, False))[0]
    return Field(*sketch).checksum


def _probes(count: int) -> list[int]:
    """Gives the places of the probes, by the rule in csrc/arrays/sketch.c."""
    share = count // core.SKETCH_PROBES
    return [n * share + n * 2654435761 % share for n in range(core.SKETCH_PROBES)]


def fields(sketch: object, path: Path = ()) -> Iterator[tuple[Path, Field]]:
    """Yields each array and each number, with the keys that lead to it."""
    if type(sketch) is tuple:
        yield path, Field(*sketch)
    elif type(sketch) is float or (type(sketch) is int and -(2**63) <= sketch < 2**63):
        number = numpy.array(sketch)
        yield path, Field(number.dtype.name, (), number.tobytes())
    elif isinstance(sketch, list | dict):
        for key, part in enumerate(sketch) if isinstance(sketch, list) else sketch.items():
            yield from fields(part, (*path, key))


def as_numbers(stored: Array, dtype: str) -> Array:
    """Widens bfloat16, which NumPy can hold only as its bits."""
    return (stored.astype("uint32") << 16).view("float32") if dtype == "bfloat16" else stored


def cast(values: Array, dtype: str) -> Array:
    """Converts them as tensor.to(dtype) would."""
    with numpy.errstate(all="ignore"):
        if dtype != "bfloat16":
            real = values if "complex" in dtype else values.real
            return real.astype(_STORED_AS.get(dtype, dtype), copy=False)
        wide = numpy.array(values.real, "float32")
        bits = wide.view("uint32")
        rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).astype("uint32")
        return numpy.where(numpy.isnan(wide), wide, rounded.view("float32"))


def same(values: Array, others: Any) -> Array:
    """Compares element by element. A NaN is the same as a NaN."""
    result: Array = (values == others) | ((values != values) & (others != others))
    return result


def are_equal(values: Array, others: Array) -> bool:
    return bool(same(values, others).all())
