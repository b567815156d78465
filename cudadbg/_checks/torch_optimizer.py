"""Stopping an optimizer step until the deferred checks have answered."""

import functools
import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from .._torch import internals

_optimizers: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
_trainers: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()
_this_thread = threading.local()
_untraced = internals.private.untraced


def install(gate: Callable[[], None]) -> None:
    """`gate` raises if the step must not happen. Call this once."""

    def before_step(
        optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        _trainers.add(threading.current_thread())
        gate()
        # A closure makes its checks inside the step. args[0] is the optimizer.
        if callable(kwargs.get("closure")):
            kwargs = {**kwargs, "closure": _then(kwargs["closure"], untraced_gate)}
        elif len(args) > 1 and callable(args[1]):
            args = (args[0], _then(args[1], untraced_gate), *args[2:])
        return args, kwargs

    def before_scaler(scaler: Any) -> None:
        if scaler.is_enabled():
            _this_thread.scaler = weakref.ref(scaler)
            gate()

    untraced_gate = _untraced(gate)
    register_optimizer_step_pre_hook(_untraced(before_step))
    # The hook alone comes too late: by then the scaler has marked the gradients as unscaled.
    scaler = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)
    for name in ("unscale_", "step"):
        setattr(scaler, name, _first(_untraced(before_scaler), getattr(scaler, name)))


def _first(action: Callable[[Any], None], method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def gated(self: Any, *args: Any, **kwargs: Any) -> Any:
        action(self)
        return method(self, *args, **kwargs)

    return gated


def _then(closure: Callable[..., Any], action: Callable[[], None]) -> Callable[..., Any]:
    def gated(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        action()
        return loss

    return gated


def abandon_step() -> None:
    """An error is about to skip scaler.update(). The next gradients must not pass for unscaled."""
    scaler = getattr(_this_thread, "scaler", lambda: None)()
    if scaler is not None:
        internals.forget_unscaled_gradients(scaler)


def has_ungated_step() -> bool:
    """Whether some thread is in the closure of a step that began before the gate was installed."""
    step, gated = Optimizer.profile_hook_step(lambda: None).__code__, training_threads()
    return any(
        frame.f_code is step
        for thread in sys._current_frames().keys() - gated
        for frame in _frames_of(thread)
    )


def _frames_of(thread: int) -> Iterator[FrameType]:
    frame = sys._current_frames().get(thread)
    while frame:
        yield frame
        frame = frame.f_back


def training_threads() -> set[int]:
    return {thread.ident for thread in list(_trainers) if thread.ident}


def _subclasses(base: type) -> Iterator[type]:
    subclass: type
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def has_optimizers(count: int) -> bool:
    """Whether at least that many exist. It may search the heap, so ask only after a failure."""
    if len(_optimizers) < count:
        used = list(filter(internals.has_had_an_instance, _subclasses(Optimizer)))
        referrers = gc.get_referrers(*used) if used else []
        _optimizers.update(item for item in referrers if type(item) in used)
    return len(_optimizers) >= count
