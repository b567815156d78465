"""Turning the guards on and off. This file does not import PyTorch."""

import sys
import threading

from .._process import after_import
from .._text import layout
from .._torch import internals


class Switch:
    """Read by every override. They are never removed: that crashes a thread that is in the op."""

    on = False
    defer = False


switch = Switch()
_installed = threading.Event()


def start(*, defer: bool) -> None:
    switch.defer, switch.on = defer, True
    after_import.call("torch", _install)
    after_import.call(internals.DYNAMO, _listen_for_compiling)


def stop() -> None:
    switch.on = False
    after_import.cancel("torch", _install)
    after_import.cancel(internals.DYNAMO, _listen_for_compiling)


def _install() -> None:
    torch = sys.modules["torch"]
    if _installed.is_set() or torch.version.cuda is None:
        return
    if not hasattr(getattr(torch, "library", None), "get_kernel"):
        layout.say_once(
            f"the guards need PyTorch 2.9 or later, and this is {torch.__version__}, so watch() "
            "will not stop a bad index or label. It still records launches, and check_targets "
            "and the other checks still work."
        )
        return
    _installed.set()
    try:
        from . import overrides

        overrides.install()
    except (AttributeError, ImportError) as error:  # this may be the end of the user's import
        layout.say_once(
            f"the guards do not work with PyTorch {torch.__version__} ({error}), so watch() only "
            "records launches."
        )


def _say_compiled(*_: object) -> None:
    if switch.on and _installed.is_set() and sys.modules["torch"].cuda.is_initialized():
        layout.say_once(
            "kernels made by torch.compile bypass the guards. Put safe_targets or safe_indices "
            "in the compiled code, or run once with TORCHDYNAMO_DISABLE=1."
        )


def _listen_for_compiling() -> None:
    callbacks = internals.private.compile_callbacks
    if _say_compiled not in callbacks.start_callbacks:
        callbacks.register_start_callback(_say_compiled)
        if internals.private.compile_counters.get("stats", {}).get("unique_graphs"):
            _say_compiled()
