"""Correct programs that lean on what cudadbg hooks. Each returns all that it can observe.

A program calls `start` where a user would call watch().
"""

import collections
import contextlib
import random
import signal
import threading
import warnings

import torch
from torch import nn
from torch.nn import functional as F

from .guard_cases import ramp, start_training, t, without_arithmetic


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.bags = nn.Embedding(9, 4), nn.EmbeddingBag(9, 4)
        self.head = nn.Linear(4, 5)

    def forward(self, ids, labels):
        x = self.table(ids) + self.bags(ids)[:, None]
        logits = self.head(x[:, labels[0] % 2].index_select(0, labels[1, :2] % 2))
        chosen = logits.gather(2, labels[..., None]).mean() + (logits * F.one_hot(labels, 5)).mean()
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten()) + chosen


def batch(last_id=8, last_label=4):
    return t([[0, 1, 2], [3, 4, last_id]]), t([[0, 1, 2], [3, 0, last_label]])


def _weights_and_gradients(model):
    return [(each.tolist(), each.grad.tolist()) for each in model.parameters()]


def _outcome(call):
    try:
        return call().tolist()
    except Exception as error:
        return type(error).__name__, str(error)


def scaled_training_and_sampling(start):
    start()
    model, scaler = Tagger().cuda(), torch.amp.GradScaler(init_scale=4)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for _ in range(2):
        optimizer.zero_grad()
        scaler.scale(model(*batch())).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
    with torch.inference_mode():
        drawn = model.table(batch()[0][0]).softmax(1).multinomial(2).tolist()
    return _weights_and_gradients(model), drawn, torch.cuda.get_rng_state().tolist()


def custom_optimizers(start):
    class Guided(torch.optim.Optimizer):
        def step(self, model, closure=None, *, scale):
            seen.append((model is tagger, closure is evaluate, closure.name))
            closure()
            with torch.no_grad():
                for each in model.parameters():
                    each.sub_(each.grad, alpha=scale)
            return "stepped"

    def evaluate():
        tagger.zero_grad()
        loss = tagger(*batch())
        loss.backward()
        return loss

    tagger, seen, evaluate.name = Tagger().cuda(), [], "evaluate"
    guided = Guided(tagger.parameters(), {})
    start()
    seen += [guided.step(tagger, closure=evaluate, scale=0.1) for _ in range(2)]
    seen.append(torch.optim.LBFGS(tagger.parameters(), max_iter=2).step(evaluate).item())
    return seen, _weights_and_gradients(tagger)


def scoped_overrides(start):
    @contextlib.contextmanager
    def doubled():
        library = torch.library.Library("aten", "IMPL")
        beneath = torch.library.get_kernel("aten::take", "CUDA")

        def kernel(*args):
            return 2 * beneath.call_boxed(*args)

        with warnings.catch_warnings(action="ignore"):
            library.impl("take", kernel, "CUDA", with_keyset=True, allow_override=True)
        yield
        library._destroy()

    def take():
        return _outcome(lambda: ramp(3).take(t([2])))

    start_training()
    with doubled():
        watching = start()
        seen = [take()]
    seen.append(take())
    with doubled():
        with watching, doubled():
            seen.append(take())
        seen.append(take())
        with doubled():
            start()
            seen.append(take())
        seen.append(take())
    return [*seen, take()]


def signal_storm(start):
    """Counts how each exception of a handler arrived, and what state the handler found."""

    class Timeout(RuntimeError):
        pass

    class Seen(torch.Tensor):
        pass

    def handler(*_):
        nonlocal has_fired
        has_fired = True
        seen[(weight * 2).requires_grad, type(subclass + 1).__name__] += 1
        raise kind

    x, ids, weight = ramp(2, 2), t([[1], [0]]), torch.ones(1, requires_grad=True)
    subclass, seen = torch.ones(1).as_subclass(Seen), collections.Counter()
    offsets, flat = t([0]), t([1, 0])
    source = "def f(x, i, o):\n  torch.embedding_bag(x, i, o)\n  return x.index_select(0, i)\n"
    scripted = torch.jit.CompilationUnit(source).f
    loops = [lambda: x[ids, ids], lambda: scripted(x, flat, offsets)]
    without_arithmetic()
    start_training()
    start()
    signal.signal(signal.SIGALRM, handler)
    for loop in loops:
        for _ in range(5):
            loop()
        for kind in (Timeout, SystemExit, KeyboardInterrupt) * 60:
            has_fired = False
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0002, 0.002))
                while not has_fired:
                    loop()
                seen["lost"] += 1
            except BaseException as error:
                seen[kind.__name__, type(error).__name__] += 1
    return dict(seen)


def errors_of_pytorchs_own(start):
    def changed_in_place():
        ids = t([1])
        y = F.embedding(ids, ramp(4, 2).requires_grad_()).sum()
        ids.zero_()
        y.backward()

    calls = [
        changed_in_place,
        lambda: ramp(4).gather(3, t([1])),
        lambda: ramp(4).gather(0, t([1.0])),
        lambda: ramp(4)[t([1]), t([1])],
        lambda: F.nll_loss(ramp(2, 4), t([1])),
        lambda: F.embedding_bag(t([1]), ramp(4), t([0])),
        lambda: ramp(4).multinomial(0),
        lambda: ramp(4).requires_grad_().index_fill_(0, t([1]), 0),
    ]
    start_training()
    start()
    return [_outcome(call) for call in calls]


def graphs_streams_and_threads(start):
    start_training()
    start()
    model, data, graph, seen = Tagger().cuda(), batch(), torch.cuda.CUDAGraph(), []

    def on_a_stream():
        with torch.cuda.stream(torch.cuda.Stream()):
            seen.append(model(*data).item())

    torch.cuda.synchronize()
    thread = threading.Thread(target=on_a_stream)
    thread.start()
    thread.join()
    with torch.no_grad(), torch.cuda.graph(graph):
        rows = model.table(data[0]).gather(1, data[1][..., None] % 3)
    for last_id in (0, 7):
        data[0].copy_(batch(last_id)[0])
        graph.replay()
        seen.append(rows.tolist())
    return seen


PROGRAMS = (
    scaled_training_and_sampling,
    custom_optimizers,
    scoped_overrides,
    signal_storm,
    errors_of_pytorchs_own,
    graphs_streams_and_threads,
)
