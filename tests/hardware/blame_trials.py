"""Faults deep in a busy queue, under watch(checks=False).

python -m hardware.blame_trials TRIALS KIND...

Each kind returns a function whose one line is guilty, a good operand for it, and a bad one. With
"graph:" or "sync_graph:" before its name, the fault is inside a replay. With "operands:", it is one
of operand_trials.py's.
"""

import contextlib
import linecache
import os
import random
import signal
import sys
import traceback
import types

import torch
import torch.nn.functional as F

import cudadbg
from cudadbg._recorder import suspects
from support import SIMULATED, faults

from . import operand_trials
from .processes import alone, record

ROUNDS = 24
# About 50 ms. The GPU spins for that long first, so that all the rest is queued before it runs.
GATE_CYCLES = 100_000_000
# How far a stream gets past a fault may depend on how long its next kernels take.
SIDES = (16, 32) if SIMULATED else (64, 2048)
TRIAL_SECONDS = 60
SIDE_BY_SIDE = 6


def _ones(*shape):
    return torch.ones(shape, device="cuda")


def _indices(good, bad, count=32):
    """The two operands. One value in the middle of the second is bad."""
    values = [good] * count
    spoiled = [*values[: count // 2], bad, *values[count // 2 + 1 :]]
    return torch.tensor(values, device="cuda"), torch.tensor(spoiled, device="cuda")


def bad_label():
    logits = _ones(32, 10)
    return lambda labels: F.cross_entropy(logits, labels), *_indices(9, 10)


def bad_id():
    table = _ones(100, 64)
    return lambda ids: F.embedding(ids, table), *_indices(99, 100)


def bad_index():
    values = _ones(100)
    return lambda index: values[index], *_indices(99, 100)


def far_read():
    data = _ones(4, 2)
    good, bad = (torch.tensor([start, start + 1], device="cuda") for start in (0, 2**40))
    return lambda offsets: torch.segment_reduce(data, "sum", offsets=offsets), good, bad


def far_write():
    # The kernel narrows an id to 32 bits, so it is the width that carries the address far away.
    gradient, backward = _ones(32, 1024), torch.ops.aten.embedding_dense_backward
    return lambda ids: backward(gradient, ids, 100, -1, False), *_indices(99, 2_000_000_000)


def _extension(kernel):
    torch.empty(1, device="cuda")
    extension = faults.extension()
    assert extension.load() == 0
    faults.arm(kernel)
    return lambda name: extension.launch(name, None), b"harmless", kernel.encode()


def extension_load():
    return _extension("bad_load")


def extension_store():
    return _extension("bad_store")


def _innocent_work(x):
    """Each op has its own line, so a wrong answer shows how far from the fault it is."""
    y = x + 1
    y = y * 0.5
    y = y.relu()
    y = y @ x
    y = y.softmax(1)
    y = y.tanh()
    y = y - x
    return y.sum(0)


def _place(filename, lineno):
    source = linecache.getline(filename, lineno).strip()
    return f"{os.path.basename(filename)}:{lineno}: {source}"


def _compare(guilty, fault):
    """What the report says of the guilty function."""
    truth = _place(guilty.__code__.co_filename, guilty.__code__.co_firstlineno)
    if not isinstance(fault, cudadbg.DeviceFault):
        return {"verdict": "no fault", "guilty": truth}
    reported, noticed_at, *candidates = (
        origin and _place(origin.filename, origin.lineno)
        for origin in (fault.origin, fault.noticed_at, *fault.candidates)
    )
    return {
        "verdict": "right" if reported == truth else "wrong" if reported else "no line named",
        "guilty": truth,
        "reported": reported,
        "certainty": fault.certainty,
        "among_candidates": truth in candidates,
        "candidates": candidates,
        "noticed_at": noticed_at,
        "code": fault.code,
        "report": str(fault),
    }


def _graph_trial(kind, number, turn, *, sync):
    """Its verdict is on the window alone. `among_sources` also counts the launches before it."""
    cudadbg.watch(checks=False)
    side = SIDES[number % len(SIDES)]
    x, graph = _ones(side, side), torch.cuda.CUDAGraph()
    guilty, good, bad = globals()[kind]()
    operand = good.clone()
    # The guilty launch moves along its segment from trial to trial, starting at the end, where a
    # marker is next. Each round has lines of its own.
    code = _innocent_work.__code__
    rounds = [types.FunctionType(code.replace(co_filename=f"round_{n}"), {}) for n in range(8)]

    def work():
        for each in rounds[:3]:
            each(x)
        for _ in range((7 - number) % 16):
            x.neg()
        guilty(operand)
        for each in rounds[3:]:
            each(x)

    work()
    with cudadbg.watch(checks=False, sync=sync), torch.cuda.graph(graph):
        work()
    graph.replay()
    operand.copy_(bad)
    torch.cuda.synchronize()
    with turn(), contextlib.suppress(RuntimeError):
        graph.replay()
        torch.cuda.synchronize()

    truth = _place(guilty.__code__.co_filename, guilty.__code__.co_firstlineno)
    if not isinstance(fault := cudadbg.last_error(), cudadbg.DeviceFault):
        return {"verdict": "no fault", "guilty": truth}
    found = suspects.attribute([fault.device]).graph
    window = [
        line for launch in (found.suspects if found else ()) for line in suspects.origins(launch)
    ]
    window, sources = (
        [_place(*line.frame[:2]) for line in each] for each in (window, fault.sources)
    )
    return {
        "verdict": "right" if truth in window else "wrong" if window else "no line named",
        "guilty": truth,
        "among_sources": truth in sources,
        "launches_in_window": len(window),
        "certainty": fault.certainty,
        "code": fault.code,
        "side": side,
        "report": str(fault),
    }


def trial(kind, number=0, turn=contextlib.nullcontext):
    """Kills this process's context, and returns the facts. `turn` is held while it measures."""
    where, _, kind = kind.rpartition(":")
    if where == "operands":
        return operand_trials.trial(kind, turn)
    if where:
        return _graph_trial(kind, number, turn, sync=where == "sync_graph")
    cudadbg.watch(checks=False)
    side = SIDES[number % len(SIDES)]
    guilty_round = random.Random(number).randrange(ROUNDS // 3, 2 * ROUNDS // 3)
    x, gate = _ones(side, side), torch.cuda.Event()
    guilty, good, bad = globals()[kind]()
    # A kernel's first launch may wait for the GPU, which would empty the queue.
    torch.cuda._sleep(1)
    _innocent_work(x)
    guilty(good)
    torch.cuda.synchronize()

    facts = {"side": side, "queued_in_time": False}
    with turn():
        try:
            torch.cuda._sleep(GATE_CYCLES)
            gate.record()
            for each in range(ROUNDS):
                if each == guilty_round:
                    guilty(bad)
                _innocent_work(x)
            facts["queued_in_time"] = not gate.query()
            torch.cuda.synchronize()
        except RuntimeError as error:  # from whichever call noticed
            facts["error"] = str(error).partition("\n")[0]
    return _compare(guilty, cudadbg.last_error()) | facts


def _fork_trial(kind, number):
    if child := os.fork():
        return child
    signal.alarm(TRIAL_SECONDS)
    try:
        record(kind=kind, **trial(kind, number, alone))
    except BaseException:
        record(kind=kind, verdict="failed", failure=traceback.format_exc()[-1500:])
    finally:
        os._exit(0)


def main(trials, *kinds):
    """Forks each trial, which saves the seconds that importing PyTorch takes. Kinds take turns."""
    waiting = [(kind, number) for number in range(int(trials)) for kind in kinds]
    width, running = min(len(os.sched_getaffinity(0)), SIDE_BY_SIDE), {}
    while waiting or running:
        while waiting and len(running) < width:
            kind, number = waiting.pop(0)
            running[_fork_trial(kind, number)] = kind
        child, status = os.wait()
        kind = running.pop(child, None)
        if kind and (code := os.waitstatus_to_exitcode(status)):
            record(kind=kind, verdict="failed", failure=f"it died with status {code}")


if __name__ == "__main__":
    main(*sys.argv[1:])
