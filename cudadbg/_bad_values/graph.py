"""What is known of a CUDA graph that holds checks or an optimizer step."""


class GraphNotes:
    """The core keeps these as long as the graph, and gives them back as BadValue.graph."""

    has_check = False
    has_guard = False
    is_training = False  # a guard was captured in training
    never_defers = False  # a bad value would take the backward that follows it out of bounds
    has_step = False  # of an optimizer
    steps_after_check = False  # so a failure is known only after the weights have changed

    # Of the latest replay, if the graph has a guard.
    thread = 0
    is_awaited = False  # replay() is about to raise its failures, which no other call may take
    is_unanswered = False  # it was deferred, or its wait was interrupted

    def __init__(self, device: int) -> None:
        self.device = device
