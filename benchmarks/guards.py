"""The host time that the guards add to an op, beside the assert that PyTorch users write today."""

from collections.abc import Callable, Iterator

import torch
from torch.nn import functional as F

import cudadbg

from ._harness import Figure, best_samples, best_times, sampler
from ._labels import CLASSES, IGNORE_INDEX, labels

NEEDS = "gpu"


def _timed(function: Callable[[], object], **settings: bool) -> Callable[[], float]:
    """The recorder is off: it has a benchmark of its own. The closing wait is not timed."""
    with cudadbg.watch(record=False, **settings):
        sample = sampler(function)

    def under_watch() -> float:
        with cudadbg.watch(record=False, **settings):
            function()
            return sample()

    return under_watch


def _timed_after_unwatch(function: Callable[[], object]) -> Callable[[], float]:
    sample = sampler(function)

    def after_unwatch() -> float:
        cudadbg.watch(record=False)
        cudadbg.unwatch()
        function()
        seconds = sample()
        torch.cuda.synchronize()
        return seconds

    return after_unwatch


def _beside(function: Callable[[], object], reference: Callable[[], object]) -> float:
    """For comparing with a later time: the machine's speed drifts, and the ratio does not."""
    ours, theirs = best_samples(_timed(function, checks=False), _timed(reference, checks=False))
    return ours / theirs


def measure() -> Iterator[Figure]:
    y = torch.from_numpy(labels(256)).cuda()
    ids = torch.from_numpy(labels(256).clip(0)).cuda()
    x, column = torch.zeros(256, CLASSES).cuda(), ids[:, None]
    table = torch.zeros(CLASSES, 64).cuda()

    def idiom() -> None:
        torch._assert_async(~(((y < 0) | (y >= CLASSES)) & (y != IGNORE_INDEX)).any())

    def unguarded_op() -> object:
        return x + x

    ops = {
        "nll_loss": lambda: F.nll_loss(x, y),
        "gather": lambda: x.gather(1, column),
        "x[ids]": lambda: table[ids],
        "embedding": lambda: F.embedding(ids, table),
    }
    # The bare times come before the first guard, so they would show anything that unwatch() left.
    bare = {name: _beside(op, unguarded_op) for name, op in ops.items()}
    _optimizer = torch.optim.SGD([torch.zeros(1)])  # a guard defers only in training

    on, off = best_samples(_timed(unguarded_op), _timed(unguarded_op, checks=False), seconds=1.5)
    yield Figure("an op with no guard", on, "with checks=False", off, at_most=1.05)

    peer = "the _assert_async idiom"
    for name, op in ops.items():
        samplers = [_timed(op), _timed(op, defer=True), _timed_after_unwatch(op)]
        *times, unit, theirs = best_samples(
            *samplers, _timed(unguarded_op), _timed(idiom), seconds=3
        )
        # The op after unwatch() is the steadier baseline, as it is timed in turns with the others.
        waiting, deferred = (time - times[2] for time in times[:2])
        off = times[2] - bare[name] * unit
        # Its guard stands above autograd too, and the op calls another that has one.
        limits = (0.65, 0.52) if name == "embedding" else (0.45, 0.36)
        yield Figure(f"{name}, added by its guard", waiting, peer, theirs, at_most=limits[0])
        yield Figure(f"{name}, added with defer=True", deferred, peer, theirs, at_most=limits[1])
        yield Figure(f"{name}, added after unwatch()", off, peer, theirs, at_most=0.05)

    # A guard cannot cost less than PyTorch's trip through a Python kernel, plus one of these.
    waiting, copying, theirs = best_samples(
        _timed(lambda: cudadbg.check_targets(y, CLASSES)),
        _timed(lambda: cudadbg.safe_targets(y, CLASSES)),
        _timed(idiom),
    )
    yield Figure("a check that waits, alone", waiting, peer, theirs)
    yield Figure("a deferred check and its copy, alone", copying, peer, theirs)

    def empty_block(checks: bool) -> None:
        with cudadbg.watch(checks=checks):
            pass

    guarded, unguarded = best_times(lambda: empty_block(True), lambda: empty_block(False))
    yield Figure("an empty `with watch():` block", guarded, "with checks=False", unguarded)
