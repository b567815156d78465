"""The copy that safe_targets and safe_indices return, of the argument's own type."""

import copy
import sys
from typing import Any

from .._torch import state as torch_state
from .._torch.internals import private
from . import adapt, refusals

_NO_COPY = "Its type, {}, {}. Convert it with torch.from_dlpack(x), or use defer=True on a check."


def make(x: Any) -> tuple[Any, bool]:
    """Makes the copy, and says whether the check's kernel is to fill it. Raises a refusal."""
    if torch_state.is_tensor(x):
        torch = sys.modules["torch"]
        try:
            if not x.is_cuda:
                return x.clone(), False
            # A tracer cannot see our kernel, and would record a result that nothing ever writes.
            if private.is_tracing() or private.dispatch_modes():
                adapt.adapt(x)  # or the first trace would differ from the one that verifies it
                return x.clone(memory_format=torch.contiguous_format), True
            return torch.empty_like(x, memory_format=torch.contiguous_format), True
        except (RuntimeError, ValueError):
            adapt.adapt(x)  # says why, if it is the kind of tensor that is at fault
            raise
    if not adapt.is_foreign(x):
        adapt.adapt(x)  # refuses what is no array, which may not be copyable either
        return copy.deepcopy(x), False
    if not callable(getattr(x, "copy", None)):
        reason = "has no copy() method to make the safe copy with"
        raise refusals.UnusableArray(TypeError, _NO_COPY.format(type(x).__name__, reason))
    result = x.copy()
    interface = getattr(result, "__cuda_array_interface__", None)
    if result is x or (interface and interface["data"][1]):
        reason = "is read-only, so the safe values cannot be written to a copy"
        raise refusals.UnusableArray(TypeError, _NO_COPY.format(type(x).__name__, reason))
    return result, True
