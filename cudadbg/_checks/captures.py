"""Noting what goes into the CUDA graph that this thread is capturing."""

import contextlib

from .._bad_values.graph import GraphNotes
from .._gpu import contexts
from .._native import core
from .._torch import state as torch_state
from . import training


def current(*, may_add: bool = False) -> GraphNotes | None:
    """Finds the notes on the graph that PyTorch's current stream is capturing."""
    with contextlib.suppress(core.DriverError):  # the capture itself is about to meet that
        for device in contexts.in_use():
            for stream in torch_state.current_streams(device):
                blank = GraphNotes(device) if may_add else None
                if notes := core.graph_notes(device, stream, blank):
                    return notes
    return None


def note_check(*, is_guard: bool) -> None:
    if notes := current(may_add=True):
        notes.has_check = True
        if is_guard:
            notes.has_guard = True
            # With no optimizer known, asking would only start a search that nothing needs.
            notes.is_training |= bool(training.optimizers) and training.is_under_way()


def note_step() -> None:
    if notes := current(may_add=True):
        notes.has_step = True
        notes.steps_after_check = notes.has_check
