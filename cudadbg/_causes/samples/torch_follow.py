"""Standing in a DataLoader's iterators, to learn each batch and the indices that it was made of."""

import collections
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils import data

from ..._arrays import torch_tensors
from ..._native import core
from ..._process import notices, patches
from ..._torch import internals
from ..._torch.internals import private
from . import history
from .history import Trail, state

_TRAIL = "_cudadbg_trail"
_PACKAGE = __name__.partition(".")[0] + "."
# For one batch's samples, which may have to cross from a worker.
_LARGEST_INTEGERS, _LARGEST_FLOATS, _ROOM = 32 << 10, 1 << 10, 1 << 20


def _export(tensor: torch.Tensor) -> object:
    with private.no_torch_function():
        return None if torch_tensors.why_unreadable(tensor) else torch_tensors.export(tensor)


core.link_sketches(torch.Tensor, _export, collections.UserDict)
core.enable_numpy()


class _Sealed:
    """Keeps the thread that pins a batch from going through the sketches too."""

    def __init__(self, samples: object, size: int) -> None:
        self.samples, self.size = samples, size


class _Witnessed(NamedTuple):
    batch: object
    before: _Sealed


class _Witness:
    """Sketches the samples before a collate_fn gets them. It may sort them, or drop some."""

    def __init__(self, collate: Callable[[Any], object]) -> None:
        self.collate = collate

    def __call__(self, samples: Any) -> _Witnessed:
        before = _Sealed(history.IN_ORDER, 0)  # the dataset has made the batch itself
        if type(samples) is list:
            try:
                limits = _LARGEST_INTEGERS, _LARGEST_FLOATS, _ROOM
                before = _Sealed(*core.sketch(tuple(samples), *limits, False)[:2])
            except MemoryError:
                before = _Sealed(None, 0)
        try:
            return _Witnessed(self.collate(samples), before)
        except Exception as error:
            _leave_out_this_frame(error)
            raise


class _CollateSetter:
    """Gives a new iterator its witness. Around __init__, cudadbg would be named in its warnings."""

    def __set__(self, iterator: object, collate: Any) -> None:
        # A subclass may take its batches by a way on which nothing would unwrap them.
        is_pytorchs = type(iterator) in (private.plain_iterator, private.workers_iterator)
        is_needed = state.is_on and is_pytorchs and not _keeps_the_order(collate)
        is_a_scan = type(collate).__module__.startswith(_PACKAGE)
        if is_needed and internals.makes_batches(iterator) and not is_a_scan:
            collate = _Witness(collate)
        vars(iterator)[internals.COLLATE_ATTRIBUTE] = collate


def _keeps_the_order(collate: object) -> bool:
    return collate is data.default_collate or collate is data.default_convert


def _leave_out_this_frame(error: BaseException) -> None:
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next


def _trail_of(iterator: object) -> Trail:
    trail: Trail | None = iterator.__dict__.get(_TRAIL)
    if trail is None or trail.generation != state.generation:
        dataset = internals.dataset_of(iterator)
        is_stream = isinstance(dataset, data.IterableDataset)
        trail = vars(iterator)[_TRAIL] = Trail(iterator, dataset, is_stream=is_stream)
    return trail


def _draw(original: Callable[[Any], Any], iterator: Any, /) -> object:
    try:
        keys = original(iterator)
    except Exception as error:
        _leave_out_this_frame(error)
        raise
    if state.is_on:
        trail = _trail_of(iterator)
        has_tasks = isinstance(iterator, private.workers_iterator) and not trail.is_stream
        task = internals.next_task(iterator) if has_tasks else 0
        trail.drawn[task] = keys.copy() if type(keys) is list else _copy_of(keys)
    return keys


def _copy_of(keys: Any) -> object:
    """Copies what a sampler drew, since it may use the same array again."""
    if isinstance(keys, torch.Tensor):
        return keys.tolist() if type(keys) is torch.Tensor and keys.is_cpu else None
    if isinstance(keys, list | tuple | range):
        return list(keys)
    return keys.tolist() if type(keys).__module__ == "numpy" else keys


def _give(original: Callable[[Any], Any], iterator: Any, /) -> object:
    try:
        batch = original(iterator)
    except Exception as error:
        _note_error(iterator, error)
        _leave_out_this_frame(error)
        raise
    return _note(iterator, batch, 0)


def _give_from_workers(original: Callable[[Any], Any], iterator: Any, /) -> object:
    tasks = set(internals.open_tasks(iterator))
    try:
        batch = original(iterator)
    except Exception as error:
        _note_error(iterator, error)
        _leave_out_this_frame(error)
        raise
    # With in_order=False, any task may be the one that has finished.
    tasks -= internals.open_tasks(iterator).keys()
    return _note(iterator, batch, tasks.pop() if len(tasks) == 1 else -1)


def _note_error(iterator: object, error: Exception) -> None:
    if state.is_on and isinstance(error, StopIteration):
        trail = _trail_of(iterator)
        trail.ended_at = core.latest_order() if trail.ended_at is None else trail.ended_at


def _note(iterator: object, batch: Any, task: int) -> object:
    samples, size = None, 0
    if type(batch) is _Witnessed:
        batch, samples, size = batch.batch, batch.before.samples, batch.before.size
    elif _keeps_the_order(internals.collate_of(iterator)):
        samples = history.IN_ORDER
    if state.is_on:
        try:
            trail = _trail_of(iterator)
            keys = trail.drawn.get(0) if trail.is_stream else trail.drawn.pop(task, None)
            history.add(trail, batch, internals.batches_given(iterator), keys, samples, size)
        except Exception as trouble:
            if os.environ.get("CUDADBG_BUGS_ARE_FATAL"):
                raise
            history.forget()  # or an older batch would be taken for this one
            notices.say_once(f"a batch could not be followed ({trouble!r:.200}).")
    return batch


def _set_collate() -> None:
    setattr(private.loader_iterator, internals.COLLATE_ATTRIBUTE, _CollateSetter())


def _unset_collate() -> None:
    delattr(private.loader_iterator, internals.COLLATE_ATTRIBUTE)


def _keep_dynamo_out(*functions: Callable[..., object], nor_its_callees: bool) -> None:
    for function in functions:
        internals.never_trace(function, nor_its_callees=nor_its_callees)


_keep_dynamo_out(_draw, _give, _give_from_workers, _Witness.__call__, nor_its_callees=False)
_keep_dynamo_out(
    _note, _note_error, _trail_of, _copy_of, _export, _CollateSetter.__set__, nor_its_callees=True
)


def install() -> None:
    patches.NEXT_DATA.wrap(_give)
    patches.NEXT_DATA_OF_WORKERS.wrap(_give_from_workers)
    patches.NEXT_INDEX.wrap(_draw)
    # Only those two unwrap what a witness gives.
    if patches.NEXT_DATA.remove and patches.NEXT_DATA_OF_WORKERS.remove:
        patches.COLLATE.install(_set_collate, _unset_collate)
