"""Runs layer 3's work now or, while the stream is being captured, at every replay."""

import itertools

import torch

from .. import native
from .aliases import PlainDispatch, each_tensor

_numbers = itertools.count(1)
_captured = {}


def replay(number):
    native.settle()
    step, addresses, if_freed = _captured[number]
    with PlainDispatch():
        (step if all(map(native.is_allocated, addresses)) else if_freed)()


_replay_callback = native.StepCallback(replay)


def current_stream(device):
    return torch._C._cuda_getCurrentRawStream(device.index)


def _addresses(arguments):
    tensors = []
    each_tensor(tensors.append, list(arguments.values()))
    dense = [x for x in tensors if x.is_cuda and x.layout == torch.strided and x.numel()]
    return [x.data_ptr() for x in dense if not x._is_zerotensor()]


def perform(step, device, arguments, if_freed):
    """Queued work on device memory is applied first, since a step reads and writes at once.

    A replay calls `if_freed` instead, once the memory of any of the op's arguments is gone.
    """
    if native.settle():
        number = next(_numbers)
        if native.capture_step(current_stream(device), number, _replay_callback):
            _captured[number] = step, _addresses(arguments), if_freed
            while released := native.next_released_step():
                del _captured[released]
            return
    step()
