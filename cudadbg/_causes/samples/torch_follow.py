"""Standing in a DataLoader's iterators, to learn each batch and the indices that it was made of."""

import collections
import functools
import os
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch
from torch.utils import data

from ..._arrays import torch_tensors
from ..._native import core
from ..._process import notices, patches
from ..._torch import internals
from ..._torch.internals import private
from . import history
from .history import Trail, inbox, state

_Method = Callable[[Any], Any]

_FOLLOWED = "_cudadbg_followed"
_PACKAGE = __name__.partition(".")[0] + "."
# For one batch's samples, which may have to cross from a worker.
_LIMITS_FOR_SAMPLES = (32 << 10, 1 << 10, 1 << 20, False, False)
_IN_ORDER, _UNSEEN = (history.IN_ORDER, 0), (None, 0)
_MOST_UNFILED, _LARGE = 32, 128 << 10  # batches, and the bytes of one that is filed at once


def _export(tensor: torch.Tensor) -> object:
    with private.no_torch_function():
        return None if torch_tensors.why_unreadable(tensor) else torch_tensors.export(tensor)


core.link_sketches(torch.Tensor, _export, collections.UserDict)
core.enable_numpy()


class _Witnessed:
    """A batch on its way to the iterator, with a sketch of its samples and the size of that."""

    def __init__(self, batch: object, samples: tuple[object, int]) -> None:
        self.batch, self.samples = batch, samples

    def pin_memory(self) -> "_Witnessed":
        return _Witnessed(private.pin_batch(self.batch), self.samples)


class _Witness:
    """Sketches the samples before a collate_fn gets them. It may sort them, or drop some."""

    def __init__(self, collate: Callable[[Any], object]) -> None:
        self.collate = collate

    def __call__(self, samples: Any) -> _Witnessed:
        before: tuple[object, int] = _IN_ORDER  # the dataset has made the batch itself
        if type(samples) is list:
            try:
                before = core.sketch(tuple(samples), _LIMITS_FOR_SAMPLES)[:2]
            except MemoryError:
                before = _UNSEEN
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


class _Followed:
    """What is kept in an iterator."""

    def __init__(self, iterator: object) -> None:
        dataset = internals.dataset_of(iterator)
        self.trail = Trail(iterator, dataset, is_stream=isinstance(dataset, data.IterableDataset))
        self.generation = state.generation
        # A stream's tasks are all alike.
        self.has_tasks = isinstance(iterator, private.workers_iterator) and not self.trail.is_stream
        self.drawn: dict[int, object] = {}  # by task
        self.keys: object = None  # of the batch that is being given
        self.samples = _IN_ORDER if _keeps_the_order(internals.collate_of(iterator)) else _UNSEEN

    def keys_of(self, iterator: object, tasks: set[int]) -> object:
        """Gives those of the one task that is no longer open. With in_order=False it may be any."""
        if not self.has_tasks:
            return self.keys
        tasks -= internals.open_tasks(iterator).keys()
        return self.drawn.pop(tasks.pop(), None) if len(tasks) == 1 else None


def _follow(iterator: object) -> _Followed:
    followed: _Followed | None = iterator.__dict__.get(_FOLLOWED)
    if followed is None or followed.generation != state.generation:
        followed = vars(iterator)[_FOLLOWED] = _Followed(iterator)
    return followed


def _drawing(original: _Method) -> _Method:
    def draw(iterator: Any) -> object:
        try:
            keys = original(iterator)
        except Exception as error:
            _leave_out_this_frame(error)
            raise
        if state.is_on:
            followed = iterator.__dict__.get(_FOLLOWED)
            if followed is None or followed.generation != state.generation:
                followed = _follow(iterator)
            followed.keys = keys.copy() if type(keys) is list else _copy_of(keys)
            if followed.has_tasks:
                followed.drawn[internals.next_task(iterator)] = followed.keys
        return keys

    internals.never_trace(draw, nor_its_callees=False)
    return draw


def _copy_of(keys: Any) -> object:
    """Copies what a sampler drew, since it may use the same array again."""
    if isinstance(keys, torch.Tensor):
        return keys.tolist() if type(keys) is torch.Tensor and keys.is_cpu else None
    if isinstance(keys, list | tuple | range):
        return list(keys)
    return keys.tolist() if type(keys).__module__ == "numpy" else keys


def _giving(original: _Method, *, has_workers: bool) -> _Method:
    """Makes the wrapper that sketches each batch. It calls little, as a batch may be quick."""
    sketch, latest_order, batches_given = core.sketch, core.latest_order, internals.batches_given

    def give(iterator: Any) -> object:
        tasks = set(internals.open_tasks(iterator)) if has_workers else None
        try:
            batch = original(iterator)
        except Exception as error:
            _note_error(iterator, error)
            _leave_out_this_frame(error)
            raise
        samples = None
        if type(batch) is _Witnessed:
            samples, batch = batch.samples, batch.batch
        if not state.is_on:
            return batch
        try:
            followed = iterator.__dict__.get(_FOLLOWED)
            if followed is None or followed.generation != state.generation:
                followed = _follow(iterator)
            trail, number = followed.trail, batches_given(iterator)
            keys = followed.keys if tasks is None else followed.keys_of(iterator, tasks)
            kept, samples = sketch(batch, trail.limits), samples or followed.samples
            inbox.append((trail, number, keys, kept, samples, latest_order(), get_ident()))
            if number < 2 or len(inbox) >= _MOST_UNFILED or kept[1] + samples[1] > _LARGE:
                history.file_inbox()
        except Exception as trouble:
            _give_up(trouble)
        return batch

    internals.never_trace(give, nor_its_callees=False)
    return give


def _note_error(iterator: object, error: Exception) -> None:
    if state.is_on and isinstance(error, StopIteration):
        history.file_inbox()
        trail = _follow(iterator).trail
        trail.ended_at = core.latest_order() if trail.ended_at is None else trail.ended_at


def _give_up(trouble: Exception) -> None:
    if os.environ.get("CUDADBG_BUGS_ARE_FATAL"):
        raise trouble
    history.forget()  # or an older batch would be taken for this one
    notices.say_once(f"a batch could not be followed ({trouble!r:.200}).")


def _set_collate() -> None:
    setattr(private.loader_iterator, internals.COLLATE_ATTRIBUTE, _CollateSetter())


def _unset_collate() -> None:
    delattr(private.loader_iterator, internals.COLLATE_ATTRIBUTE)


internals.never_trace(_Witness.__call__, nor_its_callees=False)
for _function in (
    history.file_inbox,
    _note_error,
    _follow,
    _copy_of,
    _export,
    _CollateSetter.__set__,
):
    internals.never_trace(_function)


def install() -> None:
    patches.NEXT_DATA.replace(functools.partial(_giving, has_workers=False))
    patches.NEXT_DATA_OF_WORKERS.replace(functools.partial(_giving, has_workers=True))
    patches.NEXT_INDEX.replace(_drawing)
    # Only those two unwrap what a witness gives.
    if patches.NEXT_DATA.remove and patches.NEXT_DATA_OF_WORKERS.remove:
        patches.COLLATE.install(_set_collate, _unset_collate)
