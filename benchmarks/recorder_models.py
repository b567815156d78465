"""Training steps with the recorder, beside a plain run and CUDA_LAUNCH_BLOCKING=1.

CUDA reads that variable once, so the blocking run is a child process of this one.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

import torch
from torch import nn

import cudadbg

from ._harness import Figure, best_samples

NEEDS = "real gpu"

Step = Callable[[], None]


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


MODELS = {"GPT-2 small": gpt2_small, "ResNet-50": resnet50, "launch-bound LSTM": lstm}


def _sample(step: Step) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def _recorded(step: Step) -> float:
    with cudadbg.watch(checks=False):
        return _sample(step)


def _times(name: str, size: list[int], *samplers: Callable[[Step], float]) -> list[float]:
    step = MODELS[name](*size)
    return best_samples(*(lambda s=s: s(step) for s in samplers), seconds=2, rounds=4)


def measure(batch: int = 8, side: int = 224) -> Iterator[Figure]:
    command = [sys.executable, "-m", __spec__.name, str(batch), str(side)]
    output = subprocess.check_output(command, env={**os.environ, "CUDA_LAUNCH_BLOCKING": "1"})
    for name, blocking in json.loads(output.splitlines()[-1]).items():
        plain, recorded = _times(name, [batch, side], _sample, _recorded)
        limit = None if MODELS[name] is lstm else 1.02
        yield Figure(f"{name}, recorded", recorded, "a plain step", plain, at_most=limit)
        yield Figure(f"{name}, launch blocking", blocking, "a plain step", plain)
        if MODELS[name] is lstm:
            peer = "launch blocking's"
            yield Figure(
                f"{name}, added time", recorded - plain, peer, blocking - plain, at_most=0.2
            )


if __name__ == "__main__":
    size = [int(argument) for argument in sys.argv[1:]]
    print(json.dumps({name: _times(name, size, _sample)[0] for name in MODELS}))
