"""A fault at any launch of a healthy step accuses no pointer.

CUDADBG_EVERY_LAUNCH=1 tries every launch, and not only a seeded sample.
"""

import itertools
import os
import random

import pytest

import cudadbg
from support import faults

torch = pytest.importorskip("torch")
cudasim = pytest.importorskip("cudasim")

from torch import nn  # noqa: E402

from support.graphs import captured, fault_after  # noqa: E402

pytestmark = [pytest.mark.simulator, pytest.mark.child, pytest.mark.slow]

ACCUSATIONS = (" points to ", " point to ", "bad pointer", "freed after capture")
SAMPLE = 12


def transformer():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = nn.Sequential(nn.Embedding(10, 16), layer, nn.Flatten(), nn.Linear(64, 4)).cuda()
    return model, torch.ones(2, 4, dtype=torch.long)


def cnn():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(36, 4)).cuda(), torch.ones(2, 3, 8, 8)


def test_no_launch_of_a_healthy_step_is_accused():
    cudasim.arithmetic.uninstall()
    cudadbg.watch(checks=False)
    for make, in_graph in itertools.product([transformer, cnn], [False, True]):
        fault_at_launches(make, in_graph)


def fault_at_launches(make, in_graph):
    model, inputs = make()
    optimizer = torch.optim.AdamW(model.parameters(), capturable=in_graph)

    def batch():
        return inputs.cuda(), torch.zeros(2, dtype=torch.long).cuda()

    def step(x, labels):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return x, loss.detach(), [parameter.grad for parameter in model.parameters()]

    # The warm-up's tensors are alive during the capture, and are then freed.
    static, warm_up = batch(), [step(*batch()) for _ in range(2)]
    with cudasim.launch_log() as launches:
        step(*static)
    run = captured(lambda: step(*static)).replay if in_graph else lambda: step(*static)
    del warm_up
    torch.cuda.empty_cache()

    places = range(len(launches))
    assert len(places) > 30
    if not os.environ.get("CUDADBG_EVERY_LAUNCH"):
        places = random.Random(0).sample(places, SAMPLE)
    for place in places:
        cudasim.fault_on("", skip=place, own_kernels=False)
        report = str(fault_after(run))
        assert not any(words in report for words in ACCUSATIONS), report
        faults.revive()
    print(f"{len(places)} launches")
