"""The ends of the replays that did not wait for their guards, on whichever stream they ran."""

import sys
from typing import TYPE_CHECKING

from .._bad_values.graph import GraphNotes
from .._native import core
from .._process import lifecycle

if TYPE_CHECKING:
    import torch

_ends: "dict[GraphNotes, torch.cuda.Event]" = {}
lifecycle.in_forked_child.append(_ends.clear)


def mark(graph: GraphNotes) -> None:
    """Marks the end of the replay that this thread has just launched."""
    _ends[graph] = sys.modules["torch.cuda"].current_stream(graph.device).record_event()


def exist() -> bool:
    return bool(_ends)


def wait() -> None:
    for graph, end in list(_ends.items()):
        core.wait_for_event(graph.device, end.cuda_event)
        if _ends.get(graph) is end:  # or another thread has replayed it since
            _ends.pop(graph, None)
