"""The gate, which holds an optimizer step back until the deferred checks have answered."""

import functools
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from .._process import patches
from .._torch import internals
from . import training

Arguments = tuple[tuple[object, ...], dict[str, Any]]


class Gate:
    def __init__(self, raise_if_failed: Callable[[], None]) -> None:
        """Installs the gate in front of every optimizer."""
        training.start()
        untraced = internals.private.untraced
        self._raise_if_failed = untraced(raise_if_failed)
        self._trainers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._this_thread = threading.local()
        # Through partial, since untraced() sets an attribute and a method takes none.
        hook = untraced(functools.partial(Gate._before_step, self))
        before_scaler = untraced(functools.partial(Gate._before_scaler, self))
        patches.OPTIMIZER_STEP.install(lambda: register_optimizer_step_pre_hook(hook))

        def gated(
            method: Callable[..., object], scaler: object, /, *args: object, **kwargs: object
        ) -> object:
            before_scaler(scaler)
            return method(scaler, *args, **kwargs)

        # The hook alone comes too late: by then the scaler has marked the gradients as unscaled.
        for patch in (patches.SCALER_UNSCALE, patches.SCALER_STEP):
            patch.wrap(gated, getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler))

    def _before_step(
        self, optimizer: Optimizer, args: tuple[object, ...], kwargs: dict[str, Any]
    ) -> Arguments:
        training.note(optimizer)  # gc.freeze() hides an older one from start()
        self._trainers.add(threading.current_thread())
        self._raise_if_failed()
        # A closure makes its checks inside the step. args[0] is the optimizer.
        if callable(kwargs.get("closure")):
            kwargs = {**kwargs, "closure": self._gated_closure(kwargs["closure"])}
        elif len(args) > 1 and callable(args[1]):
            args = (args[0], self._gated_closure(args[1]), *args[2:])
        return args, kwargs

    def _gated_closure(self, closure: Callable[..., object]) -> Callable[..., object]:
        raise_if_failed = self._raise_if_failed

        def gated(*args: object, **kwargs: object) -> object:
            loss = closure(*args, **kwargs)
            raise_if_failed()
            return loss

        return gated

    def _before_scaler(self, scaler: torch.amp.GradScaler) -> None:
        if scaler.is_enabled():
            self._this_thread.scaler = weakref.ref(scaler)
            self._raise_if_failed()

    def abandon_step(self) -> None:
        """Resets the scaler, whose update() an error is about to skip."""
        if (scaler := getattr(self._this_thread, "scaler", lambda: None)()) is not None:
            internals.forget_unscaled_gradients(scaler)

    def _threads_that_stepped(self) -> set[int]:
        return {thread.ident for thread in list(self._trainers) if thread.ident}

    def has_ungated_step(self) -> bool:
        """Whether some thread is in the closure of a step that began before there was a gate."""
        step = Optimizer.profile_hook_step(lambda: None).__code__
        gated = self._threads_that_stepped()
        stacks = (top for thread, top in sys._current_frames().items() if thread not in gated)
        return any(frame.f_code is step for top in stacks for frame, _ in traceback.walk_stack(top))

    def possible_trainers(self, threads: set[int]) -> set[int]:
        """Picks those that may have a step of their own coming: all, if optimizers are several."""
        return threads if len(training.optimizers) > 1 else threads & self._threads_that_stepped()
