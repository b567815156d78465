"""The host time of whole training steps in which guarded ops are frequent.

Every index comes from the host, so that the steps also run on the simulator without arithmetic.
"""

import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import cudadbg

from ._harness import Figure, best_samples

NEEDS = "gpu"

_WIDTH, _CLASSES = 64, 10


class Gcn(nn.Module):
    """Three graph convolutions, with the ops that PyTorch Geometric uses for them."""

    def __init__(self, nodes: int = 256, edges: int = 1024) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(_WIDTH, out) for out in (_WIDTH, _WIDTH, _CLASSES))
        self.x = torch.rand(nodes, _WIDTH).cuda()
        self.source, self.target = torch.randint(nodes, (2, edges)).cuda()
        self.labels = torch.randint(_CLASSES, (nodes,)).cuda()

    def forward(self) -> Tensor:
        x, source, target = self.x, self.source, self.target
        for layer in self.layers:
            degree = x.new_ones(len(x)).scatter_add_(0, target, x.new_ones(len(target))).rsqrt()
            messages = layer(x).index_select(0, source) * (degree[source] * degree[target])[:, None]
            places = target[:, None].expand_as(messages)
            x = (
                messages.new_zeros(len(x), messages.size(1))
                .scatter_add_(0, places, messages)
                .relu()
            )
        return F.cross_entropy(x, self.labels)


class MixtureOfExperts(nn.Module):
    """Two layers of eight experts, each run on its own tokens as Mixtral's are. Routes are fixed."""

    def __init__(self, tokens: int = 128, layers: int = 2, experts: int = 8) -> None:
        super().__init__()
        self.table, self.head = nn.Embedding(_CLASSES, _WIDTH), nn.Linear(_WIDTH, _CLASSES)
        self.routers = nn.ModuleList(nn.Linear(_WIDTH, experts) for _ in range(layers))
        self.experts = nn.ModuleList(
            nn.ModuleList(nn.Linear(_WIDTH, _WIDTH) for _ in range(experts)) for _ in range(layers)
        )
        self.ids = torch.randint(_CLASSES, (tokens,)).cuda()
        chosen = torch.rand(tokens, experts).topk(2).indices
        self.chosen = chosen.cuda()
        self.routes = [[at.cuda() for at in torch.where(chosen == n)] for n in range(experts)]

    def forward(self) -> Tensor:
        x = self.table(self.ids)
        for router, experts in zip(self.routers, self.experts, strict=True):
            weights = router(x).softmax(-1).gather(1, self.chosen)
            mixed = torch.zeros_like(x)
            for expert, (rows, ranks) in zip(experts, self.routes, strict=True):
                mixed.index_add_(0, rows, expert(x[rows]) * weights[rows, ranks, None])
            x = x + mixed
        return F.cross_entropy(self.head(x), self.ids)


def _samplers(model: nn.Module) -> Iterator[Callable[[], float]]:
    optimizer = torch.optim.AdamW(model.cuda().parameters())

    def step() -> float:
        torch.cuda.synchronize()
        started = time.perf_counter()
        optimizer.zero_grad()
        model().backward()
        optimizer.step()
        return time.perf_counter() - started

    def sample(**settings: bool) -> float:
        if settings:
            cudadbg.watch(record=False, **settings)
        seconds = min(step() for _ in range(3))
        cudadbg.unwatch()
        return seconds

    yield from (sample, lambda: sample(defer=False), lambda: sample(defer=True))


def measure(seconds: float = 3) -> Iterator[Figure]:
    for name, model in (("GCN", Gcn), ("mixture of experts", MixtureOfExperts)):
        plain, waiting, deferred = best_samples(*_samplers(model()), seconds=seconds)
        yield Figure(f"{name}, guarded", waiting, "a plain step", plain)
        yield Figure(f"{name}, with defer=True", deferred, "a plain step", plain)
