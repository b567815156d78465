"""Calls of each guarded op, as users write them, with the nearest good and bad operands."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional as F

aten = torch.ops.aten
NAN, INF = math.nan, math.inf


def t(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device="cuda")


def ramp(*shape, dtype=torch.float32):
    """Distinct values whose sums are exact in any order."""
    return torch.arange(1, math.prod(shape) + 1, dtype=dtype, device="cuda").view(shape)


@functools.cache
def start_training():
    """Keeps an optimizer alive, without which watch(defer=True) puts nothing off."""
    return torch.optim.SGD([torch.zeros(1)])


class Case(NamedTuple):
    op: str
    run: Callable  # of x, a 3 x 4 leaf, and the operand
    good: list
    bad: list
    index: tuple
    value: float | None = None  # if it is not bad[index]
    waits: bool = False  # with defer=True too
    asserts: bool = True  # False: CUDA goes out of bounds unchecked
    captures: bool = True
    autocasts: bool = True
    dtype: torch.dtype | None = None

    def operand(self, values):
        return t(values, self.dtype)

    @property
    def bad_value(self):
        if self.value is not None:
            return self.value
        return torch.tensor(self.bad, dtype=self.dtype)[self.index].item()


def _assign(x, i):
    y = x.clone()
    y[:, i] = ramp(3, 2)
    return y


def _out(dtype=torch.float32):
    return torch.empty(0, dtype=dtype, device="cuda")


def _bags(x, ids, offsets, **options):
    return F.embedding_bag(ids, x, offsets, **options)


def _ctc(x, targets):
    return F.ctc_loss(x.view(3, 1, 4).repeat(2, 1, 1).log_softmax(2), targets, [6], [2])


def _fractional(x, i, dims):
    op = aten.fractional_max_pool2d_backward if dims == 2 else aten.fractional_max_pool3d_backward
    ones = [1] * (dims - 2)
    grad = x.detach()[0, :2].view(1, 1, *ones, 1, 2)
    return op(grad, ramp(1, 1, *[2] * (dims - 2), 3, 4), [*ones, 2, 2], [*ones, 1, 2], i)


_WRAPS = {"good": [-4, 3], "bad": [-4, 4], "index": (1,)}
_PLAIN = {"good": [0, 3], "bad": [0, 4], "index": (1,)}
_ROWS = {"good": [[0, 3], [1, 2]], "bad": [[0, 3], [-1, 2]], "index": (1, 0)}
_LABELS = {"good": [0, 3, -100], "bad": [0, 4, -100], "index": (1,)}
_ELEMENTS = {"good": [-12, 11], "bad": [-13, 11], "index": (0,)}
_CHANCES = {"good": [0.0, 1.0, -0.0, 0.5], "bad": [0.0, 1.0000001, -0.0, 0.5], "index": (1,)}
_RATES = {"good": [0.0, 2.0, 3.0, 1.0], "bad": [0.0, 2.0, -1e-30, 1.0], "index": (2,)}
_MANY = [0, 1, 2] * 6

CASES = {
    "x[:, i]": Case("index", lambda x, i: x[:, i], **_WRAPS),
    "x[i, j]": Case("index", lambda x, i: x[ramp(2, dtype=torch.long), i], **_WRAPS),
    "x[int32]": Case("index", lambda x, i: x[:, i], **_WRAPS, dtype=torch.int32),
    "x[:, i] = v": Case("index_put", _assign, **_WRAPS, waits=True),
    "index_put": Case("index_put", lambda x, i: x.t().index_put((i,), ramp(2, 3)), **_WRAPS),
    "index_put accumulate": Case(
        "index_put", lambda x, i: x.t().index_put((i,), ramp(2, 3), True), **_WRAPS
    ),
    "index_select": Case("index_select", lambda x, i: x.index_select(1, i), **_PLAIN),
    "index_select many": Case(
        "index_select", lambda x, i: x.index_select(0, i), _MANY, [*_MANY[:-1], 3], (17,)
    ),
    "index_select out": Case(
        "index_select",
        lambda x, i: torch.index_select(x.detach(), 1, i, out=_out()),
        **_PLAIN,
        waits=True,
    ),
    "embedding": Case("embedding", lambda x, i: F.embedding(i, x.t(), -1), **_ROWS),
    "embedding sparse": Case(
        "embedding",
        lambda x, i: F.embedding(i, x, sparse=True),
        [[0, 2]],
        [[0, 3]],
        (0, 1),
        captures=False,
    ),
    "embedding max_norm": Case(
        "embedding_renorm",
        lambda x, i: F.embedding(i, x.clone(), max_norm=1.0),
        [[0, 2]],
        [[0, 3]],
        (0, 1),
        waits=True,
        captures=False,
    ),
    "gather": Case("gather", lambda x, i: x.gather(1, i), **_ROWS),
    "gather sparse_grad": Case(
        "gather",
        lambda x, i: x.gather(1, i, sparse_grad=True),
        **_ROWS,
        waits=True,
        captures=False,
    ),
    "take_along_dim": Case(
        "gather", lambda x, i: x.take_along_dim(i), [0, 11], [0, 12], (1,), dtype=torch.long
    ),
    "scatter": Case("scatter", lambda x, i: x.scatter(1, i, x[:2, :2] * 2), **_ROWS),
    "scatter_ value": Case(
        "scatter", lambda x, i: x.clone().scatter_(-1, i, 1), **_ROWS, waits=True
    ),
    "scatter_add": Case("scatter_add", lambda x, i: x.scatter_add(1, i, x[:2, :2]), **_ROWS),
    "scatter_reduce": Case(
        "scatter_reduce", lambda x, i: x.scatter_reduce(1, i, x[:2, :2] * 9, "amax"), **_ROWS
    ),
    "index_add": Case("index_add", lambda x, i: x.index_add(1, i, x[:, :2]), **_PLAIN),
    "index_reduce": Case(
        "index_reduce", lambda x, i: x.index_reduce(1, i, x[:, :2] * 9, "amax"), **_PLAIN
    ),
    "index_copy": Case("index_copy", lambda x, i: x.index_copy(1, i, x[:, :2]), **_PLAIN),
    "index_fill": Case("index_fill", lambda x, i: x.index_fill(1, i, 2), **_WRAPS),
    "take": Case("take", lambda x, i: x.take(i), **_ELEMENTS),
    "put": Case("put", lambda x, i: x.put(i, x[0, :2]), **_ELEMENTS),
    "one_hot": Case("one_hot", lambda x, i: F.one_hot(i, 4), **_ROWS),
    "masked_scatter": Case(
        "masked_scatter",
        lambda x, mask: x.masked_scatter(mask, x[:2, :3]),
        [True, False, False, True],
        [True, False, True, True],
        (),
        9,
        waits=True,
        captures=False,
    ),
    "sparse index_select": Case(
        "index_select",
        lambda x, i: x.detach().to_sparse().index_select(1, i).to_dense(),
        **_WRAPS,
        waits=True,
        captures=False,
    ),
    "cross_entropy": Case("nll_loss", F.cross_entropy, **_LABELS),
    "cross_entropy smoothed": Case(
        "nll_loss",
        lambda x, y: F.cross_entropy(x, y, ramp(4), label_smoothing=0.5),
        **_LABELS,
        captures=False,
    ),
    "nll_loss ignore_index": Case(
        "nll_loss",
        lambda x, y: F.nll_loss(x, y, ignore_index=255, reduction="none"),
        [0, 255, 3],
        [0, 255, -100],
        (2,),
    ),
    "nll_loss uint8": Case("nll_loss", F.nll_loss, [0, 3, 1], [0, 156, 1], (1,), dtype=torch.uint8),
    "cross_entropy 3-D": Case(
        "nll_loss2d",
        lambda x, y: F.cross_entropy(x[None], y),
        [[0, 2, 1, 1]],
        [[0, 2, 3, 1]],
        (0, 2),
    ),
    "cross_entropy 4-D": Case(
        "nll_loss2d",
        lambda x, y: F.cross_entropy(x.view(1, 3, 2, 2), y),
        [[[0, 2], [-100, 1]]],
        [[[0, 2], [255, 1]]],
        (0, 1, 0),
    ),
    "cross_entropy 5-D": Case(
        "nll_loss2d",
        lambda x, y: F.cross_entropy(x.view(1, 3, 2, 1, 2), y),
        [[[[0, 2]], [[2, 1]]]],
        [[[[0, 2]], [[2, 3]]]],
        (0, 1, 0, 1),
    ),
    "bce input": Case(
        "binary_cross_entropy",
        lambda x, p: F.binary_cross_entropy(p, x[0] / 16),
        **_CHANCES,
        autocasts=False,
    ),
    "bce target": Case(
        "binary_cross_entropy",
        lambda x, p: F.binary_cross_entropy(x[0] / 16, p),
        [0.0, 1.0, 1.0, 0.5],
        [0.0, 1.0, NAN, 0.5],
        (2,),
        autocasts=False,
    ),
    "multi_margin_loss": Case(
        "multi_margin_loss", F.multi_margin_loss, [0, 3, 1], [0, 3, -100], (2,)
    ),
    "multilabel_margin_loss": Case(
        "multilabel_margin_loss",
        lambda x, y: F.multilabel_margin_loss(x[:1], y),
        [[0, 3, -7, 99]],
        [[0, 4, -7, 99]],
        (0, 1),
        asserts=False,
    ),
    "ctc_loss padded": Case(
        "ctc_loss", _ctc, [[1, 3, 99]], [[1, 4, 99]], (0, 1), None, True, False, False
    ),
    "ctc_loss joined": Case("ctc_loss", _ctc, [1, 3], [-1, 3], (0,), None, True, False, False),
    "embedding_bag": Case(
        "embedding_bag",
        lambda x, i: _bags(x.t(), i, ramp(2, dtype=torch.long) - 1, mode="sum"),
        **_PLAIN,
    ),
    "embedding_bag offsets": Case(
        "embedding_bag",
        lambda x, o: _bags(x, ramp(3, dtype=torch.long) - 1, o, mode="sum"),
        [0, 2, 2, 3],
        [0, 2, 1, 3],
        (2,),
    ),
    "embedding_bag last offset": Case(
        "embedding_bag",
        lambda x, o: _bags(x, ramp(3, dtype=torch.long) - 1, o, include_last_offset=True),
        [0, 3, 3],
        [0, 4, 3],
        (1,),
    ),
    "max_unpool1d": Case(
        "max_unpool2d", lambda x, i: F.max_unpool1d(x[:2, :2], i, 2), **_ROWS, dtype=torch.long
    ),
    "max_unpool2d": Case(
        "max_unpool2d",
        lambda x, i: F.max_unpool2d(x[None, :1, :2], i, 2),
        [[[0, 7]]],
        [[[0, 8]]],
        (0, 0, 1),
    ),
    "max_unpool3d": Case(
        "max_unpool3d",
        lambda x, i: F.max_unpool3d(x[None, None, :1, :2], i, 2),
        [[[[0, 15]]]],
        [[[[0, 16]]]],
        (0, 0, 0, 1),
    ),
    "repeat_interleave sum": Case(
        "repeat_interleave",
        lambda x, r: x.repeat_interleave(r, 0, output_size=4),
        [1, 0, 3],
        [1, 0, 2],
        (),
        3,
        waits=True,
    ),
    "repeat_interleave negative": Case(
        "repeat_interleave",
        lambda x, r: x.repeat_interleave(r, 0, output_size=4),
        [4, 0, 0],
        [5, -1, 0],
        (1,),
        waits=True,
    ),
    "segment_reduce offsets": Case(
        "segment_reduce",
        lambda x, o: torch.segment_reduce(x, "sum", offsets=o),
        [0, 2, 2, 3],
        [0, 2, 1, 3],
        (2,),
    ),
    "segment_reduce lengths": Case(
        "segment_reduce",
        lambda x, n: torch.segment_reduce(x, "sum", lengths=n, unsafe=True),
        [2, 0, 1],
        [2, 0, 2],
        (2,),
        asserts=False,
    ),
    "fractional 2-D": Case(
        "fractional_max_pool2d_backward",
        lambda x, i: _fractional(x, i, 2),
        [[[[0, 11]]]],
        [[[[0, 12]]]],
        (0, 0, 0, 1),
    ),
    "fractional 3-D": Case(
        "fractional_max_pool3d_backward",
        lambda x, i: _fractional(x, i, 3),
        [[[[[0, 23]]]]],
        [[[[[0, 24]]]]],
        (0, 0, 0, 0, 1),
    ),
    "multinomial": Case(
        "multinomial", lambda x, p: p.multinomial(2), [0.0, 5.0, 1.0], [0.0, INF, 1.0], (1,)
    ),
    "multinomial zeros": Case(
        "multinomial",
        lambda x, p: p.multinomial(1),
        [[1.0, 1.0], [0.0, 1e-30]],
        [[1.0, 1.0], [0.0, 0.0]],
        (1,),
        0.0,
    ),
    "multinomial overflow": Case(
        "multinomial",
        lambda x, p: p.multinomial(5, True),
        [3e4, 3e4],
        [4e4, 4e4],
        (),
        INF,
        dtype=torch.half,
    ),
    "bernoulli": Case("bernoulli", lambda x, p: p.bernoulli(), **_CHANCES),
    "bernoulli_ rounded": Case(
        "bernoulli",
        lambda x, p: x.detach().clone().bernoulli_(p),
        [0.5, 1 + 1e-12, -1e-300, 0.5],
        [0.5, 1 + 1e-7, 0.0, 0.5],
        (1,),
        waits=True,
        dtype=torch.double,
    ),
    "poisson": Case("poisson", lambda x, rate: torch.poisson(rate), **_RATES),
    "normal": Case("normal", torch.normal, **_RATES),
}


def named_arguments(op, is_bad):
    """Arguments for any overload of `op`, by their names in its schema."""
    x, grad, i = ramp(3, 4), ramp(), 3 + is_bad
    chances = t([0.5, 1.0 + is_bad])
    common = {"self": x, "dim": 1, "reduction": 1, "weight": None, "grad_output": grad}
    by_index = {**common, "index": t([0, i]), "source": ramp(3, 2), "reduce": "amax"}
    scatter = {**common, "index": t([[0, i]]), "src": ramp(1, 2), "value": 2, "reduce": "add"}
    targets = {**common, "target": t([0, i, 1]), "ignore_index": -100, "total_weight": ramp()}
    rows = {"self": ramp(4, 2), "weight": ramp(4, 2), "indices": t([0, i])}
    match op:
        case "index" | "index_put":
            return {"self": x, "indices": [None, t([0, i])], "values": ramp(3, 2)}
        case "index_select" | "index_add" | "index_reduce" | "index_copy" | "index_fill":
            return {**by_index, "value": 2}
        case "embedding" | "embedding_renorm" | "embedding_bag":
            return {**rows, "max_norm": 1.0, "norm_type": 2.0, "offsets": t([0, 1])}
        case "gather" | "scatter" | "scatter_add":
            return scatter
        case "scatter_reduce":
            return {**scatter, "reduce": "sum"}
        case "take" | "put":
            return {"self": x, "index": t([0, 8 + i]), "source": ramp(2)}
        case "masked_scatter":
            return {"self": x, "mask": t([True, is_bad, False, False]), "source": ramp(3)}
        case "nll_loss" | "multi_margin_loss":
            return {**targets, "p": 1, "margin": 1}
        case "nll_loss2d":
            return {**targets, "self": ramp(1, 4, 1, 2), "target": t([[[0, i]]])}
        case "binary_cross_entropy":
            return {"self": chances, "target": t([0.0, 1.0])}
        case "multilabel_margin_loss":
            is_target = t([[0.0, 0, 0, 1]])
            return {**common, "self": x[:1], "target": t([[i, -1, 0, 0]]), "is_target": is_target}
        case "ctc_loss":
            lengths = {"input_lengths": [5], "target_lengths": [2], "blank": 0}
            given = {"log_probs": ramp(5, 1, 4).log_softmax(2), **lengths}
            loss, alpha = aten._ctc_loss(targets=t([1, 3]), **given)
            extra = {"deterministic": True, "zero_infinity": False, "grad": ramp(1)}
            saved = {"neg_log_likelihood": loss, "log_alpha": alpha}
            return {**given, **extra, **saved, "targets": t([1, i], torch.int32)}
        case "max_unpool2d":
            return {"self": ramp(1, 1, 1), "indices": t([[[i]]]), "output_size": [2, 2]}
        case "max_unpool3d":
            geometry = {"output_size": [1, 2, 2], "stride": [2] * 3, "padding": [0] * 3}
            return {"self": ramp(1, 1, 1, 1), "indices": t([[[[i]]]]), **geometry}
        case "repeat_interleave":
            return {"repeats": t([1, i]), "output_size": 4}
        case "segment_reduce":
            return {"data": x, "reduce": "sum", "offsets": t([0, 1, i])}
        case "fractional_max_pool2d_backward" | "fractional_max_pool3d_backward":
            dims = 2 if "2d" in op else 3
            one, sizes = [1] * (dims + 2), [2] * dims
            geometry = {"kernel_size": [1] * dims, "output_size": [1] * dims}
            indices = t(2**dims - 1 + is_bad).view(one)
            return {
                "grad_output": ramp(*one),
                "self": ramp(1, 1, *sizes),
                "indices": indices,
                **geometry,
            }
        case "multinomial" | "poisson":
            return {"self": 1 - chances, "num_samples": 1}
        case "bernoulli":
            return {"self": chances, "p": chances.clone()}
        case "normal":
            return {"mean": 0.5, "std": 1 - chances}
    raise KeyError(op)
