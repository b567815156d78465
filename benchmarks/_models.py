"""The three models whose training steps are timed, and how a step is timed."""

import time
from collections.abc import Callable, Iterator

import torch
from torch import nn

import cudadbg

from ._harness import Figure, best_samples

Step = Callable[[], None]
Sampler = Callable[[Step], float]


def _training(model: nn.Module, loss: Callable[[], torch.Tensor]) -> Step:
    optimizer = torch.optim.AdamW(model.cuda().parameters(), lr=1e-5)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            value = loss()
        value.backward()
        optimizer.step()

    return step


def gpt2_small(batch: int, side: int) -> Step:
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("cuda"):  # the host would take seconds to draw the weights
        model = GPT2LMHeadModel(GPT2Config())
    ids = torch.randint(model.config.vocab_size, (batch, 4 * side), device="cuda")
    return _training(model, lambda: model(ids, labels=ids).loss)


def resnet50(batch: int, side: int) -> Step:
    from torchvision.models import resnet50

    model = resnet50()
    images = torch.randn(8 * batch, 3, side, side, device="cuda")
    labels = torch.randint(1000, (8 * batch,), device="cuda")
    return _training(model, lambda: nn.functional.cross_entropy(model(images), labels))


def lstm(batch: int, side: int) -> Step:
    """One small cell at a time, so that launching takes longer than computing."""
    cell = nn.LSTMCell(128, 128)
    inputs = torch.randn(side // 2, batch, 128, device="cuda")

    def loss() -> torch.Tensor:
        state = cell(inputs[0])
        for x in inputs[1:]:
            state = cell(x, state)
        return state[0].square().mean()

    return _training(cell, loss)


LAUNCH_BOUND = "launch-bound LSTM"
MODELS = {"GPT-2 small": gpt2_small, "ResNet-50": resnet50, LAUNCH_BOUND: lstm}


def plain(step: Step) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def watched(**settings: bool) -> Sampler:
    def sample(step: Step) -> float:
        with cudadbg.watch(**settings):
            return plain(step)

    return sample


def step_times(name: str, batch: int, side: int, seconds: float, *samplers: Sampler) -> list[float]:
    """Each sampler's best time for a step of the model."""
    step = MODELS[name](batch, side)
    # A first step loads libraries and compiles kernels, and would use up the seconds.
    for sample in samplers:
        sample(step)
    return best_samples(*(lambda s=s: s(step) for s in samplers), seconds=seconds, rounds=4)


def for_each_model(measure: Callable[[str], Iterator[Figure]]) -> Iterator[Figure]:
    """Raises only at the end, so that one model's missing package does not cost the others."""
    errors = []
    for name in MODELS:
        try:
            yield from measure(name)
        except Exception as error:
            error.add_note(f"while measuring {name}")
            errors.append(error)
    if errors:
        raise ExceptionGroup("some models were not measured", errors)
