"""The gate, which holds an optimizer step back until the deferred checks have answered."""

import threading
import weakref
from collections.abc import Callable, Hashable

from .._process import lifecycle
from .._torch import internals
from . import training


class _State(lifecycle.State):
    # A pickled optimizer class brings the gate along, to a process that may never set these.
    raise_if_failed: Callable[[], None] = staticmethod(lambda: None)
    stop_deferring: Callable[[], None] = staticmethod(lambda: None)


state = _State()
# The steps under way that could change a weight at any moment. No check is deferred meanwhile.
open_steps: set[Hashable] = set()
_this_thread = threading.local()


def before_step(optimizer: object) -> None:
    training.note(optimizer)  # gc.freeze() hides an older one from training.start()
    state.raise_if_failed()


def before_scaler(scaler: object) -> None:
    _this_thread.scaler = weakref.ref(scaler)
    state.raise_if_failed()


def open_step(step: Hashable) -> None:
    open_steps.add(step)
    state.stop_deferring()


def abandon_step() -> None:
    """Resets the scaler, whose update() an error is about to skip."""
    if (scaler := getattr(_this_thread, "scaler", lambda: None)()) is not None:
        internals.forget_unscaled_gradients(scaler)
