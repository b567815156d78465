"""Replays of a CUDA graph that was captured under watch(), beside those of a plain one."""

import contextlib
from collections.abc import Callable, Iterator

import torch

import cudadbg

from ._harness import Figure, best_samples
from ._language_model import Size, loss, model_and_ids
from ._models import Step, plain, watched

NEEDS = "real gpu"

_REPLAYS = 8  # in one sample, so that the GPU need not wait for the host
# Each is in effect for the capture and for the replays, and has this target.
_SETTINGS: dict[str, tuple[dict[str, bool], float | None]] = {
    "recorded": ({"checks": False}, 1.02),
    "watch()": ({}, 1.02),
    "watch(sync=True)": ({"sync": True}, None),
}


def training(size: Size) -> Step:
    model, ids = model_and_ids(size)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)

    def step() -> None:
        optimizer.zero_grad()
        loss(model, ids).backward()
        optimizer.step()

    return step


def decoding(size: Size) -> Step:
    """Its kernels are as short as any, so a marker's share is at its largest."""
    model, ids = model_and_ids(size._replace(layers=3 * size.layers, batch=1, tokens=1))
    return torch.no_grad()(lambda: model(ids).argmax(-1))


def _sampler(step: Step, settings: dict[str, bool] | None) -> Callable[[], float]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with contextlib.nullcontext() if settings is None else cudadbg.watch(**settings):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
        with torch.cuda.graph(graph, stream=stream):
            step()

    def replays() -> None:
        for _ in range(_REPLAYS):
            graph.replay()

    sample = plain if settings is None else watched(**settings)
    return lambda: sample(replays) / _REPLAYS


def measure(size: Size = Size(), seconds: float = 2) -> Iterator[Figure]:  # noqa: B008
    for name, make in {"a training step": training, "one token": decoding}.items():
        step = make(size)
        every = [None, *(settings for settings, _ in _SETTINGS.values())]
        samplers = [_sampler(step, settings) for settings in every]
        alone, *times = best_samples(*samplers, seconds=seconds, rounds=2)
        for (setting, (_, limit)), time in zip(_SETTINGS.items(), times, strict=True):
            yield Figure(f"replay of {name}, {setting}", time, "a plain one", alone, at_most=limit)
