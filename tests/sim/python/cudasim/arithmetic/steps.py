"""Runs layer 3's work now or, while the stream is being captured, at every replay."""

import itertools

import torch

from .. import native
from .aliases import PlainDispatch

_numbers = itertools.count(1)
_captured = {}


def replay(number):
    native.settle()
    with PlainDispatch():
        _captured[number]()


_replay_callback = native.StepCallback(replay)


def current_stream(device):
    return torch._C._cuda_getCurrentRawStream(device.index)


def perform(step, device):
    """Queued work on device memory is applied first, since a step reads and writes at once."""
    if native.settle():
        number = next(_numbers)
        if native.capture_step(current_stream(device), number, _replay_callback):
            _captured[number] = step
            while released := native.next_released_step():
                del _captured[released]
            return
    step()
