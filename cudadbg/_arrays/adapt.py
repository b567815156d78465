"""Adapts whatever a caller passes to something that the C core can read."""

import numbers
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from .._gpu import streams
from .._native import core
from .._torch import state as torch_state
from .refusals import BROKEN, UnusableArray

if TYPE_CHECKING:
    from numpy.typing import NDArray

T = TypeVar("T")

_DLPACK_CUDA_DEVICES = (2, 13)  # plain and managed memory
_NUMPY_MAX_RANK = 64
_TYPESTR_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}


def is_ndarray(x: object) -> bool:
    """Tests without importing NumPy, which may be half imported by another thread."""
    return isinstance(x, getattr(sys.modules.get("numpy"), "ndarray", ()))


def is_foreign(x: object) -> bool:
    """Whether `x` is an array of some library other than NumPy and PyTorch."""
    if is_ndarray(x) or torch_state.is_tensor(x) or isinstance(x, type):
        return False
    protocols = ("__dlpack__", "__dlpack_c_exchange_api__", "__cuda_array_interface__")
    attributes = getattr(x, "__dict__", ())
    return any(hasattr(type(x), name) or name in attributes for name in protocols)


def adapt(x: object) -> object:
    """Gives what core.check reads. Raises UnusableArray, core.Refusal or core.DriverError."""
    if torch_state.is_tensor(x):
        from . import torch_tensors

        if cause := torch_tensors.why_unreadable(x):
            raise UnusableArray(TypeError, cause)
        return _guarded(torch_tensors.export, x)
    if is_foreign(x):
        return export(x)
    import numpy  # first: the C API imports a submodule, which can deadlock with another thread

    core.enable_numpy()
    return x if isinstance(x, numpy.ndarray) else from_values(x)


def export(x: object) -> core.Array:
    return _guarded(_export_foreign, x)


def download(x: object) -> "tuple[NDArray[Any], str]":
    """Copies another library's array to the host, and gives its dtype. bfloat16 comes as uint16."""
    import numpy

    exported = x if isinstance(x, core.Array) else export(x)
    facts = exported.describe()
    stored = "uint16" if facts.dtype == "bfloat16" else facts.dtype
    if facts.span == 0:
        return numpy.empty(facts.shape, stored), facts.dtype
    memory = numpy.empty(facts.span, "uint8")
    core.download(exported, memory.data)
    array: NDArray[Any] = numpy.ndarray(facts.shape, stored, memory, facts.offset, facts.strides)
    return (array if array.flags.forc else array.copy()), facts.dtype


def _guarded(exporter: Callable[[T], core.Array], x: T) -> core.Array:
    try:
        return exporter(x)
    except (core.Refusal, core.DriverError, UnusableArray, MemoryError):
        raise
    except Exception as error:
        cause = _why_jax_cannot_export(x) or (
            f"Its type, {type(x).__name__}, failed to export it: {type(error).__name__}: {error}"
        )
        raise UnusableArray(TypeError, cause) from error


def _why_jax_cannot_export(x: Any) -> str | None:
    """Words the usual reasons, as JAX's own errors name only its internals."""
    jax: Any = sys.modules.get("jax")
    if not hasattr(jax, "Array") or not isinstance(x, jax.Array):
        return None
    if isinstance(x, jax.core.Tracer):
        return "It is traced by jax.jit, grad or vmap. Use it before or after the transform."
    if x.is_deleted():
        return "It has been deleted, or donated to a jitted function, so it has no values."
    if len(x.devices()) > 1:
        return "It is sharded over several devices. Pass jax.device_get(x)."
    return None


def _export_foreign(x: Any) -> core.Array:
    if (array := core.from_exchange(x)) is not None:
        return array
    if not hasattr(x, "__dlpack__"):
        return _from_cuda_interface(x, x.__cuda_array_interface__)
    options: dict[str, int] = {}
    if x.__dlpack_device__()[0] in _DLPACK_CUDA_DEVICES:
        options["stream"] = _producer_stream(x)
    try:
        capsule = x.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # a producer from before DLPack 1.0
        capsule = x.__dlpack__(**options)
    return core.from_capsule(capsule, options.get("stream", streams.LEGACY))


def _producer_stream(x: Any) -> int:
    """Asks the CUDA array interface for the producer's stream, which DLPack cannot tell."""
    try:
        return _stream_of(x.__cuda_array_interface__)
    except Exception:  # no such interface, or none for this dtype; __dlpack__ then orders the work
        return streams.LEGACY


def _stream_of(interface: Mapping[str, Any]) -> int:
    stream = interface.get("stream")
    if stream is not None and not 0 < operator.index(stream) < 2**64:
        raise UnusableArray(ValueError, f"{BROKEN}{stream} is not a stream.")
    return streams.LEGACY if stream is None else operator.index(stream)


def _from_cuda_interface(x: object, interface: Mapping[str, Any]) -> core.Array:
    if absent := [key for key in ("shape", "typestr", "data") if key not in interface]:
        raise UnusableArray(ValueError, f"{BROKEN}__cuda_array_interface__ has no {absent[0]!r}.")
    if interface.get("mask") is not None:
        raise UnusableArray(TypeError, "It has a mask. Fill in the masked values first.")
    typestr = interface["typestr"]
    dtype = "bool" if typestr[1:] == "b1" else typestr
    if typestr[:1] in "<|=" and typestr[1:2] in _TYPESTR_KINDS and typestr[2:].isdecimal():
        dtype = f"{_TYPESTR_KINDS[typestr[1]]}{8 * int(typestr[2:])}"
    address = operator.index(interface["data"][0] or 0)
    if not 0 <= address < 2**64:
        raise UnusableArray(ValueError, f"{BROKEN}{address} is not an address.")
    shape, strides = tuple(interface["shape"]), interface.get("strides")
    strides = None if strides is None else tuple(strides)
    return core.from_device_pointer(x, address, dtype, shape, strides, _stream_of(interface))


def from_values(x: object) -> "NDArray[Any]":
    """Makes an array of a number, nested lists or anything with __array__, changing no value."""
    import numpy

    if isinstance(x, Mapping):
        raise UnusableArray(
            TypeError, 'It is a dict. Pass one of its arrays, such as batch["labels"].'
        )
    is_values = isinstance(x, Sequence | numbers.Number) and not isinstance(x, str)
    if not (is_values or hasattr(x, "__array__") or hasattr(x, "__array_interface__")):
        kind = "None" if x is None else f"of type {type(x).__name__}"
        raise UnusableArray(TypeError, f"It is {kind}, not a tensor, an array, a list or a number.")
    _refuse_endless(x)
    try:
        array = numpy.asarray(memoryview(x) if isinstance(x, bytes) else x)
    except (TypeError, ValueError, RuntimeError) as error:
        cause = f"It does not form one array ({error}). Pass its items one by one."
        raise UnusableArray(TypeError, cause) from error
    if is_values and array.size == 0:
        return array.astype(numpy.int64)
    if is_values and array.dtype.kind in "fO":
        _refuse_rounded_integers(x, array)
    return array


def _refuse_endless(x: object) -> None:
    """Refuses a list that contains itself, over which NumPy can take exponential time."""
    for _ in range(_NUMPY_MAX_RANK + 1):
        if not isinstance(x, list | tuple) or not x:
            return
        x = x[0]
    raise UnusableArray(
        ValueError, f"It contains itself, or is nested over {_NUMPY_MAX_RANK} deep."
    )


def _refuse_rounded_integers(x: object, array: "NDArray[Any]") -> None:
    import numpy

    if array.dtype.kind == "f" and not (numpy.abs(array.astype(float)) >= 2.0**53).any():
        return
    given = numpy.asarray(x, dtype=object).ravel().tolist()
    whole = [value for value in given if isinstance(value, int) and not -(2**53) <= value <= 2**53]
    only_ints = all(isinstance(value, int) for value in given)
    if whole and (only_ints or array.dtype.kind == "O" or any(float(n) != n for n in whole)):
        largest = max(whole, key=abs)
        shown = largest if largest.bit_length() < 200 else "an enormous integer"
        raise UnusableArray(
            ValueError, f"It holds {shown}, and no 64-bit dtype fits all its values."
        )
