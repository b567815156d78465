"""Turning the guards on and off. This file does not import PyTorch."""

import sys

from .._checks import deferred
from .._process import after_import, notices, patches
from .._torch import internals
from .settings import settings


def start(*, defer: bool) -> None:
    settings.defer, settings.on = defer, True
    deferred.set_guards_defer(defer)
    after_import.call("torch", _install)
    after_import.call(internals.DYNAMO, _listen_for_compiling)


def stop() -> None:
    settings.on = False
    deferred.set_guards_defer(False)
    after_import.cancel("torch", _install)
    after_import.cancel(internals.DYNAMO, _listen_for_compiling)


def _install() -> None:
    torch = sys.modules["torch"]
    if patches.ATEN_KERNELS.is_installed or torch.version.cuda is None:
        return
    if not hasattr(getattr(torch, "library", None), "get_kernel"):
        notices.say_once(
            f"the guards need PyTorch 2.9 or later, and this is {torch.__version__}, so watch() "
            "will not stop a bad index or label. It still records launches, and check_targets "
            "and the other checks still work."
        )
        return
    patches.ATEN_KERNELS.install(_override_kernels)


def _override_kernels() -> None:
    try:
        from . import overrides

        overrides.install()
    except (AttributeError, ImportError) as error:  # this may be the end of the user's import
        notices.say_once(
            f"the guards do not work with PyTorch {sys.modules['torch'].__version__} ({error}), so "
            "watch() only records launches."
        )


def _say_compiled(*_: object) -> None:
    is_guarding = settings.on and patches.ATEN_KERNELS.is_installed
    if is_guarding and sys.modules["torch"].cuda.is_initialized():
        notices.say_once(
            "kernels made by torch.compile bypass the guards. Put safe_targets or safe_indices "
            "in the compiled code, or run once with TORCHDYNAMO_DISABLE=1."
        )


def _listen_for_compiling() -> None:
    def listen() -> None:
        internals.private.compile_callbacks.register_start_callback(_say_compiled)
        if internals.private.compile_counters.get("stats", {}).get("unique_graphs"):
            _say_compiled()

    patches.COMPILE_START.install(listen)
