"""Reading through a user's DataLoader without its shuffling or its pinned memory."""

import contextlib
import multiprocessing
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils import data

from .._torch import internals
from .targets import BatchReader, Blocks, Failure, OnGpu, Target, failure

_WHOLE_DATASET_SAMPLERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)


def own_collate(loader: data.DataLoader[Any]) -> Callable[[Any], Any] | None:
    is_default = loader.collate_fn in (data.default_collate, data.default_convert)
    return None if is_default else loader.collate_fn


def draws_from_everything(loader: data.DataLoader[Any]) -> bool:
    """Whether some epoch, on some rank, may draw any sample of the dataset."""
    has_own_batches = loader.batch_sampler is not None and loader.batch_size is None
    return type(loader.sampler) in _WHOLE_DATASET_SAMPLERS and not has_own_batches


def _can_reach_workers(loader: data.DataLoader[Any], collate: object) -> bool:
    context = loader.multiprocessing_context or multiprocessing
    method = context.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    try:
        return method == "fork" or bool(pickle.dumps(collate))
    except (pickle.PicklingError, AttributeError, TypeError):  # a lambda
        return False


def copy(
    loader: data.DataLoader[Any], collate: Callable[[Any], Any], order: Iterable[Any] | None = None
) -> data.DataLoader[Any]:
    """Copies the loader. `order` replaces its batch sampler, or its sampler if it has none."""
    options: dict[str, Any] = {"batch_size": loader.batch_size}
    if order is not None and loader.batch_sampler is not None:
        options = {"batch_sampler": order}
    elif order is not None:
        options["sampler"] = order
    if loader.num_workers and _can_reach_workers(loader, collate):
        shared = ("num_workers", "worker_init_fn", "multiprocessing_context", "timeout")
        options |= {name: getattr(loader, name) for name in shared}
    # With a generator of its own, it leaves the program's random numbers as they were.
    return data.DataLoader(
        loader.dataset, collate_fn=collate, generator=torch.Generator(), **options
    )


@contextlib.contextmanager
def _iterate(loader: data.DataLoader[Any]) -> Iterator[Iterator[Any]]:
    """Stops the workers afterwards. An error leaves them in a cycle, which is slow to collect."""
    batches = iter(loader)
    try:
        yield batches
    finally:
        internals.stop_loader_workers(batches)


def stream(loader: data.DataLoader[Any]) -> Iterator[list[Any]]:
    with _iterate(loader) as batches:
        yield from batches


def blocks(loader: data.DataLoader[Any], order: Iterable[Any], reader: BatchReader) -> Blocks:
    with _iterate(loader) as batches:
        for drawn in order:
            numbers = drawn if reader.is_batched else [drawn]
            try:
                targets = next(batches)
            except OnGpu:
                raise
            except Exception:
                targets = [_load_alone(loader.dataset, number, reader) for number in numbers]
                if all(isinstance(target, Target) for target in targets):
                    raise  # no sample is to blame: a worker died, or the batch does not collate
            yield numbers, targets


def _load_alone(dataset: Any, number: Any, reader: BatchReader) -> Target | Failure:
    try:
        return reader([dataset[number]] if reader.is_batched else dataset[number])[0]
    except Exception as error:
        return failure("loading it", error)
