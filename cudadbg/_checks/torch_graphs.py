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
from . import captures

Replay = Callable[[GraphNotes, Callable[[], object]], Problem | None]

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
        elif problem := replay_with(notes, functools.partial(launch, graph)):
            with from_the_caller:
                raise problem.take()

    with contextlib.suppress(AttributeError):  # in an older PyTorch
        internals.never_trace(end_capture)
        internals.never_trace(replay)
    patches.GRAPH_END.wrap(end_capture)
    # In the base class, which a method that is bound or wrapped already still calls.
    patches.GRAPH_REPLAY.wrap(replay)
