"""What happens once a guard has waited for a second: signal handlers run, and later it says why."""

import torch

from .. import _origin
from .._native import core
from .._process import lifecycle, notices
from .._text import call_sites
from .._torch.internals import private

_SECONDS_BEFORE_NOTICE = 3
# The dispatcher turns these off on its way down to a kernel, and inference mode does as well.
_AUTOGRAD_KEYS = (
    "AutogradFunctionality",
    "AutogradOther",
    "AutogradNestedTensor",
    "ADInplaceOrView",
)


class _State(lifecycle.State):
    has_spoken = False


_state = _State()


def while_waiting(op: str | None, seconds: float) -> None:
    """`op` is None if the op would wait here without its guard too."""
    if op and seconds >= _SECONDS_BEFORE_NOTICE and not _state.has_spoken:
        _state.has_spoken = True
        notices.say(_notice(op))
    excluded = private.excluded_keys()
    for key in () if torch.is_inference_mode_enabled() else _AUTOGRAD_KEYS:
        excluded = excluded.remove(getattr(torch.DispatchKey, key))
    # A handler gets PyTorch as the program's own line has it, not as it is inside an op.
    with private.force_keys(private.included_keys(), excluded), private.with_torch_function():
        core.handle_signals()


def _notice(op: str) -> str:
    origin = _origin.here()
    place = f" at {call_sites.place(origin.user_frame)}" if origin else ""
    return (
        f"cudadbg: the guard of {op}{place} has waited {_SECONDS_BEFORE_NOTICE} s for the GPU to "
        "finish the work that is queued before it. That is harmless if the GPU is only busy. If "
        "that work needs this program to go on first, as a send or receive between ranks can, the "
        "wait will never end. In that case, put `with cudadbg.watch(checks=False):` around the "
        "code from where that work is queued to where it is awaited."
    )
