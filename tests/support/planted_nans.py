"""Training steps of a small transformer and a small CNN, each with one NaN planted by real ops.

    step = planted_nans.make(seed)      # the seed picks the model, the kind and the place
    cudadbg.check_finite(step.loss())   # fails
    step.kind, step.line, step.module   # the truth

For an op, `line` is the line of this file that makes the first NaN, or the infinity that leads to
it, and `module` is the path of the innermost module that is running. For "weight", `module` is the
parameter's path. For "input" both are None, and `row` is the bad row of the batch.
"""

import inspect
import math
import os
import random
import sys

import torch
import torch.nn.functional as F
from torch import nn

# The tests run the first few seeds. Set this to 100 for the full count.
COUNT = int(os.environ.get("CUDADBG_PLANTED_NANS", "18"))
BATCH, WIDTH, CLASSES = 4, 8, 5


def _log(x, chosen):
    shifted = x.abs() + 1 - chosen * 1e4
    return torch.log(shifted)  # born


def _sqrt(x, chosen):
    shifted = x.abs() + 1 - chosen * 1e4
    return shifted.sqrt()  # born


def _zero_by_zero(x, chosen):
    kept = (x.abs() + 1) * ~chosen
    return (x * kept) / kept  # born


def _inf_minus_inf(x, chosen):
    masked = x.masked_fill(chosen, -math.inf)  # a mask, which is no cause
    doubled = masked * 2
    return doubled - masked  # born


def _exp_overflow(x, chosen):
    large = x + chosen * 1e4
    return large.exp()  # born


def _product_overflow(x, chosen):
    large = x.abs() + chosen * 1e30
    return large * large  # born


def _half_overflow(x, chosen):
    large = x + chosen * 1e6
    small = large.half()  # born
    return small.to(x.dtype)


OPS = {
    "log": _log,
    "sqrt": _sqrt,
    "0/0": _zero_by_zero,
    "inf-inf": _inf_minus_inf,
    "exp overflow": _exp_overflow,
    "product overflow": _product_overflow,
    "float16 overflow": _half_overflow,
}
KINDS = (*OPS, "input", "weight")


def _line_of(op):
    lines, first = inspect.getsourcelines(op)
    return first + next(n for n, line in enumerate(lines) if line.endswith("# born\n"))


class _Plantable(nn.Module):
    """Each call of spot() is a place where an op may be planted."""

    spots = 0
    planted = None  # the spot's number, the op, and the seed for the elements that it spoils

    def spot(self, number, x):
        if self.planted is None or self.planted[0] != number:
            return x
        _, op, seed = self.planted
        chosen = torch.zeros(x.numel(), dtype=torch.bool)
        chosen[random.Random(seed).sample(range(x.numel()), 1 + seed % 7)] = True
        return op(x, chosen.view(x.shape).to(x.device))


class Attention(_Plantable):
    spots = 3

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        batch, length, _ = x.shape
        qkv = self.qkv(self.spot(0, x))
        q, k, v = qkv.view(batch, length, 3, 2, WIDTH // 2).permute(2, 0, 3, 1, 4)
        scores = q @ k.transpose(-1, -2) / 2
        mask = torch.full((length, length), -math.inf, device=x.device).triu(1)
        weights = (scores + mask).softmax(-1)
        mixed = weights @ self.spot(1, v)
        mixed = mixed.transpose(1, 2).reshape(batch, length, WIDTH)
        return self.spot(2, self.out(mixed))


class Mlp(_Plantable):
    spots = 3

    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        x = self.spot(0, self.up(x))
        x = self.spot(1, F.gelu(x))
        return self.spot(2, self.down(x))


class Layer(_Plantable):
    spots = 2

    def __init__(self):
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.norm2, self.mlp = nn.LayerNorm(WIDTH), Mlp()

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        x = self.spot(0, x)
        x = x + self.mlp(self.norm2(x))
        return self.spot(1, x)


class Transformer(nn.Module):
    input_shape = (BATCH, 5, 3)

    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(3, WIDTH)
        self.positions = nn.Parameter(torch.randn(5, WIDTH))
        self.layers = nn.ModuleList([Layer(), Layer()])
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        x = self.embed(x) + self.positions
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x).mean(1))


class Residual(_Plantable):
    spots = 4

    def __init__(self):
        super().__init__()
        self.conv1, self.norm1 = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.conv2, self.norm2 = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)

    def forward(self, x):
        y = self.spot(0, self.conv1(x))
        y = self.spot(1, self.norm1(y))
        y = self.spot(2, F.relu(y))
        y = self.norm2(self.conv2(y))
        y += x
        return self.spot(3, y.relu_())


class Cnn(nn.Module):
    input_shape = (BATCH, 3, 8, 8)

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        self.blocks = nn.Sequential(Residual(), Residual())
        self.head = nn.Linear(4, CLASSES)

    def forward(self, x):
        x = self.blocks(self.stem(x))
        return self.head(x.mean((2, 3)))


class Step:
    """A model, its optimizer and one batch. `kind` is None for a healthy one."""

    line = module = row = None

    def __init__(self, architecture, kind, seed, device="cuda"):
        choose = random.Random(seed)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.model, self.kind = architecture(), kind
            inputs = torch.randn(architecture.input_shape)
            self.labels = torch.randint(CLASSES, (BATCH,)).to(device)
        if kind == "input":
            self.row = choose.randrange(BATCH)
            row = inputs[self.row].view(-1)
            row[choose.randrange(len(row))] = math.nan
        elif kind == "weight":
            self.module, weight = choose.choice(list(self.model.named_parameters()))
            weight.data.view(-1)[choose.randrange(weight.numel())] = math.nan
        elif kind:
            modules = self.model.named_modules()
            spots = [(*each, n) for each in modules for n in range(getattr(each[1], "spots", 0))]
            self.module, module, number = choose.choice(spots)
            module.planted, self.line = (number, OPS[kind], seed), _line_of(OPS[kind])
        self.inputs = inputs.to(device)
        self.optimizer = torch.optim.SGD(self.model.to(device).parameters(), lr=0.01, momentum=0.9)

    def __repr__(self):
        return f"<{type(self.model).__name__}: {self.kind} in {self.module}>"

    def loss(self):
        logits = self.model(self.inputs)
        return F.cross_entropy(logits, self.labels)

    def places(self):
        """Runs the forward pass, and lists each op's (line of this file, module's path) in order.

        The path is None outside the model, and the class's name for the model itself.
        """
        paths = {module: path for path, module in self.model.named_modules()}
        paths[self.model] = type(self.model).__name__
        found = []

        class Listing(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                frame, lines, modules = sys._getframe(1), [], []
                while frame:
                    lines += [frame.f_lineno] * (frame.f_code.co_filename == __file__)
                    if frame.f_code.co_name == "forward":
                        modules.append(paths.get(frame.f_locals.get("self")))
                    frame = frame.f_back
                found.append((lines[0], next(iter(modules), None)))
                return function(*args, **(kwargs or {}))

        with Listing():
            self.loss()
        return found


def make(seed, device="cuda"):
    """Any 18 seeds in a row give every kind in both models."""
    return Step((Transformer, Cnn)[seed % 2], KINDS[seed % len(KINDS)], seed, device)
