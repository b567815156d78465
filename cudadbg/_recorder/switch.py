"""Turning the flight recorder on and off, with the parts of it that live in Python."""

import _imp
import contextlib
import ctypes
import os
import sys
from typing import Any

from .._gpu import xid
from .._native import core
from .._process import after_import
from .._process.patches import Patch
from .._text import layout

_after_extension_load = Patch("create_dynamic", core.call_and_rescan)
_after_ctypes_load = Patch("_dlopen", core.call_and_rescan)
_around_backward = Patch("_engine_run_backward", core.call_as_backward)

_FALLBACKS = {
    core.MARK_BY_KERNEL: (
        "this driver refuses stream writes, so the recorder marks progress with a tiny kernel "
        "after each launch, which is slower."
    ),
    core.MARK_NOT_AT_ALL: (
        "this driver refuses both kinds of progress marker, so the recorder can only list the "
        "launches since the last wait. watch(sync=True) still finds the exact line."
    ),
}


def _on_marking(way: int) -> None:
    """First called once the program has a context of its own."""
    xid.listen()
    if way in _FALLBACKS:
        layout.say_once(_FALLBACKS[way])


def _before_triton_launch(metadata: Any) -> None:
    if metadata is not None:
        core.announce_launch(metadata.data["stream"] or 0)


def _after_triton_launch(metadata: Any) -> None:
    if metadata is not None:
        core.announce_launched(metadata.data["name"])


def _set_triton_hooks(on: bool) -> None:
    triton = sys.modules["triton"]
    # Before Triton 3.4 the hooks belong to a class, and before 3.5 each holds only one function.
    owner = triton.knobs.runtime if hasattr(triton, "knobs") else triton.compiler.CompiledKernel
    hooks = {"launch_enter_hook": _before_triton_launch, "launch_exit_hook": _after_triton_launch}
    for name, hook in hooks.items():
        current = getattr(owner, name)
        if hasattr(current, "add"):
            (current.add if on else current.remove)(hook)
        elif current in (None, hook):
            setattr(owner, name, hook if on else None)


def _hook_triton() -> None:
    try:
        _set_triton_hooks(True)
    except AttributeError:
        layout.say_once("this version of Triton has no launch hook, so its kernels go unrecorded.")


def _hook_torch() -> None:
    _around_backward.apply(sys.modules.get("torch.autograd"))


def start(*, sync: bool) -> None:
    _after_extension_load.apply(_imp)
    _after_ctypes_load.apply(ctypes)
    if missed := core.record(True, sync, _on_marking):
        layout.say_once(f"{missed} launch functions could not be hooked, and go unrecorded.")
    after_import.call("torch", _hook_torch)
    after_import.call("triton", _hook_triton)


def stop() -> None:
    core.record(False, False, _on_marking)
    for patch in (_after_extension_load, _after_ctypes_load, _around_backward):
        patch.undo()
    after_import.cancel("torch", _hook_torch)
    after_import.cancel("triton", _hook_triton)
    if sys.modules.get("triton") is not None:
        with contextlib.suppress(AttributeError):
            _set_triton_hooks(False)


os.register_at_fork(after_in_child=xid.forget)
