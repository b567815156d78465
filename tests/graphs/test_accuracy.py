"""Faults at seeded launches inside a captured transformer, which uses two streams."""

import os
import random
import types

import pytest

import cudadbg
from support import SIMULATED, faults

torch = pytest.importorskip("torch")

from support.graphs import captured, fault_after  # noqa: E402

F = torch.nn.functional
pytestmark = [pytest.mark.simulator, pytest.mark.child]

if SIMULATED:
    import cudasim

LAYERS, WIDTH, HEADS, TOKENS = 9, 8, 2, 4
TRIALS, MOST_OVERSHOOT = 200, 3


def layer(x, weights, mask, side):
    """Its attention and its MLP run side by side, as in GPT-J."""
    scale = x.square()
    scale = scale.mean(-1, keepdim=True)
    scale = scale + 1e-6
    scale = scale.rsqrt()
    normed = x * scale
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        gate = normed @ weights[4]
        gate = F.silu(gate)
        up = normed @ weights[5]
        up = up * gate
        fed = up @ weights[6]
    query = normed @ weights[0]
    key = normed @ weights[1]
    value = normed @ weights[2]
    query, key, value = (y.view(TOKENS, HEADS, -1).transpose(0, 1) for y in (query, key, value))
    scores = query @ key.mT
    scores = scores / WIDTH**0.5
    scores = scores.masked_fill(mask, -1e9)
    scores = scores.softmax(-1)
    mixed = scores @ value
    mixed = mixed.transpose(0, 1).reshape(TOKENS, WIDTH)
    mixed = mixed @ weights[3]
    x = x + mixed
    torch.cuda.current_stream().wait_stream(side)
    return x + fed


class Transformer:
    def __init__(self):
        self.side = torch.cuda.Stream()
        self.ids = torch.arange(TOKENS, device="cuda")
        self.table = torch.rand(16, WIDTH, device="cuda")
        self.weights = torch.rand(LAYERS, 7, WIDTH, WIDTH, device="cuda")
        self.mask = torch.ones(TOKENS, TOKENS, device="cuda").triu(1).bool()
        # Each has a file of its own. With shared lines, a window in the wrong layer would pass.
        self.layers = [
            types.FunctionType(layer.__code__.replace(co_filename=f"layer_{n}.py"), globals())
            for n in range(LAYERS)
        ]

    def __call__(self):
        x = F.embedding(self.ids, self.table)
        for each, weights in zip(self.layers, self.weights, strict=True):
            x = each(x, weights, self.mask, self.side)
        logits = x @ self.table.T
        return logits.argmax(-1)


def place(frame):
    return f"{os.path.basename(frame.filename)}:{frame.lineno}"


def every_launch(model):
    """The simulator's own account of an eager run: each launch's name and line."""
    with cudasim.launch_log() as log:
        model()
    launches = [cudasim.fault_on("", code=0, skip=number) for number in range(len(log))]
    model()
    torch.cuda.synchronize()
    assert len({each.launch.stream for each in launches}) == 2
    lines = [
        [place(f) for f in each.stack if "torch" not in f.filename.split(os.sep)][-1]
        for each in launches
    ]
    return [(each.name, line) for each, line in zip(launches, lines, strict=True)]


def trials(count, *, sync):
    """Yields the guilty line and the fault, twice for each launch."""
    cudasim.arithmetic.uninstall()  # no value matters, and a replay is many times quicker
    model = Transformer()
    launches = every_launch(model)
    assert len(launches) >= TRIALS
    cudadbg.watch(checks=False, sync=sync)
    graph = captured(model)
    chosen = [
        0,
        len(launches) - 1,
        *random.Random(0).sample(range(1, len(launches) - 1), count - 2),
    ]
    for number in chosen:
        for overshoot in (number % MOST_OVERSHOOT, MOST_OVERSHOOT):
            name, line = launches[number]
            cudadbg.watch(checks=False)
            cudasim.configure(overshoot=overshoot)
            graph.replay()
            trap = cudasim.fault_on("", skip=1 + number, own_kernels=False)
            fault = fault_after(lambda: (graph.replay(), model.ids + 1))
            assert trap.name == name and "graph.replay()" in fault.origin.frame.source
            yield line, fault
            faults.revive()


@pytest.mark.slow
def test_the_guilty_line_is_always_among_the_sources():
    sizes, overshot = [], 0
    for line, fault in trials(TRIALS, sync=False):
        assert line in list(map(place, fault.sources)), fault
        sizes.append(len(fault.sources))
        overshot += line in str(fault).partition("Captured just before")[2].partition("\n")[0]
    assert overshot >= 10, "the markers never got past a fault"
    assert max(sizes) <= 2 * (16 + 3)
    print(f"{len(sizes)} faults, {overshot} overshot, {sum(sizes) / len(sizes):.1f} lines each")


@pytest.mark.slow
def test_with_sync_the_window_is_the_guilty_kernel_alone():
    for line, fault in trials(25, sync=True):
        assert list(map(place, fault.sources)) == [line], fault
