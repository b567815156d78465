"""Giving the trace's answer to a check or guard that has failed on a NaN or an infinity."""

import math
import sys

from ..._bad_values import pending
from ..._bad_values.causes import Failure, Finding
from ..._native import core
from ..._torch.internals import private
from ..samples import finder as samples
from . import flow, judge, message, switch

_SECONDS_TO_WAIT = 10.0


def is_own(failure: Failure) -> bool:
    return judge.story_of(failure.bad_value) is not None


def find_sample(failure: Failure, story: message.Story | None = None) -> Finding | None:
    """Names the sample behind a NaN that came in with the data."""
    from . import torch_names

    story = story or judge.story_of(failure.bad_value)
    if not story or story.born_at or story.born_in:
        return None
    tensor = torch_names.live_tensor(story.birth.operand)
    return None if tensor is None else samples.find_non_finite(failure, tensor)


def _mark_of(values: object) -> flow.Mark | None:
    from . import torch_names

    if not (storage := torch_names.storage_of(values)):
        return None
    with private.no_torch_function():
        start = private.tensor_base.data_ptr(values)
    marks = judge.nans.marks_in(storage, start, sys.maxsize)
    return max(marks, key=lambda mark: mark.birth.source, default=None)


def _story_behind(failure: Failure) -> message.Story | None:
    core.wait_for_checks(_SECONDS_TO_WAIT)
    mark = next(filter(None, map(_mark_of, (failure.values, *failure.operands))), None)
    for bad_value in judge.failures():
        story = judge.story_of(bad_value)
        assert story
        # Without the tensor, only the order ties the two: the NaN came first, in this thread.
        is_before = bad_value.thread == failure.bad_value.thread and not mark
        is_before = is_before and (failure.is_late or failure.values is not None)
        if story.birth is mark.birth if mark else is_before:
            pending.take_one(bad_value)  # this error reports it
            return story
    return message.tell(mark) if mark else None


def find(failure: Failure) -> Finding | None:
    bad_value = failure.bad_value
    is_non_finite = bad_value.nans or not math.isfinite(bad_value.value)
    if not (is_non_finite and switch.state.has_started) or bad_value.device == core.ON_HOST:
        return None
    story = _story_behind(failure)
    # The search of what is left behind can do better than "no traced op made it".
    if not story or (story.birth.source is flow.Source.FOUND and not story.born_in):
        return None
    facts: dict[str, object] = {"born_at": story.born_at, "born_in": story.born_in}
    parts = (f"The trace found where it began: {story.headline}.", *story.parts)
    if sample := find_sample(failure, story):
        parts, facts = (*parts, *sample.parts), facts | dict(sample.facts)
    return Finding(parts, facts, replaces_hint=True)
