"""Standing around the replays of PyTorch's CUDA graphs."""

import contextlib
import functools
import weakref
from collections.abc import Callable

import torch

from .._bad_values.graph import GraphNotes
from .._errors.raising import Problem, from_the_caller
from .._process import patches
from .._torch import internals
from . import captures, compiled_calls

Replay = Callable[[GraphNotes, Callable[[], object], bool], Problem | None]

_notes: weakref.WeakKeyDictionary[object, GraphNotes] = weakref.WeakKeyDictionary()


def install(replay_with: Replay) -> None:
    """Has `replay_with` launch each graph that holds a guard or an optimizer step."""
    if torch.version.cuda is None:
        return

    def end_capture(end: Callable[..., object], graph: object, /, *args: object) -> object:
        notes = captures.current()
        _notes.pop(graph, None)  # it may have been reset, and captured again
        if notes and (notes.has_guard or notes.has_step):
            _notes[graph] = notes
        return end(graph, *args)

    def replay(launch: Callable[[object], object], graph: object, /) -> None:
        if (notes := _notes.get(graph)) is None:
            launch(graph)
            return
        # Inductor must finish its own bookkeeping, so its replays raise at the end of the call.
        call = None if notes.has_step else compiled_calls.current()
        problem = replay_with(notes, functools.partial(launch, graph), call is not None)
        if call:
            call.problem = call.problem or problem
        elif problem:
            with from_the_caller:
                raise problem.take()

    with contextlib.suppress(AttributeError):  # in an older PyTorch
        internals.never_trace(end_capture)
        internals.never_trace(replay)
    patches.GRAPH_END.wrap(end_capture)
    # In the base class, which a method that is bound or wrapped already still calls.
    patches.GRAPH_REPLAY.wrap(replay)
