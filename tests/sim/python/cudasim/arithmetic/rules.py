"""Which values make a CUDA kernel assert, or go out of bounds.

A rule gets an op's arguments as CPU tensors. It replaces those that the CPU kernel would reject or
trust, reading them as generously as any CUDA path does, and names the kernel that would fail. If
the real op launches no such kernel (an empty output, deterministic mode), nothing fails; if it
hands the work to another op, that op's rule applies.
"""

import math
from typing import NamedTuple

import torch

ASSERT = 710
ILLEGAL_ADDRESS = 700

RULES = {}


class Failure(NamedTuple):
    kernel: str  # a pattern, as for fault_on()
    code: int


def rule(*names):
    """An op's overloads and its in-place form share the rule."""

    def register(function):
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _fails(bad, kernel, code=ASSERT):
    return Failure(kernel, code) if torch.as_tensor(bad).any() else None


def _narrowed(index):
    """As a kernel with 32-bit indices sees it."""
    return index.int().to(index.dtype)


def _outside(index, size, wraps=False):
    index = index.long()
    return (index < (-size if wraps else 0)) | (index >= size)


def _folded(index, size):
    return (index.long() % size).to(index.dtype) if size else index


def _extent(tensor, dim):
    return tensor.size(dim) if tensor.dim() else 1


def _index_rule(names, argument, size_of, kernel, *, wraps=False, narrows=False, code=ASSERT):
    @rule(*names.split())
    def check(a):
        index, size = getattr(a, argument), size_of(a)
        index = _narrowed(index) if narrows else index
        setattr(a, argument, _folded(index, size))
        return kernel and _fails(_outside(index, size, wraps), kernel, code)


def _along_dim(a):
    return _extent(a.self, a.dim)


def _classes(a):
    return _extent(a.self, -1)


def _plane(dims):
    return lambda a: math.prod(a.self.shape[-dims:])


def _output_plane(a):
    return math.prod(a.output_size)


_index_rule("gather", "index", _along_dim, "scatter_gather|vectorized_gather")
_index_rule("scatter scatter_add scatter_reduce", "index", _along_dim, "scatter")
_index_rule("index_add index_reduce", "index", _along_dim, "indexFunc", narrows=True)
_index_rule("index_copy", "index", _along_dim, "index_copy")
_index_rule("index_fill", "index", _along_dim, "index_fill", wraps=True)
_index_rule("take put", "index", lambda a: a.self.numel(), "take_put", wraps=True)
_index_rule(
    "embedding_renorm",
    "indices",
    lambda a: len(a.self),
    "renorm_kernel",
    wraps=torch.__version__ >= "2.14",  # 2.11's binary has no kernel that wraps them
)
_index_rule("multi_margin_loss", "target", _classes, "MultiMarginLoss", narrows=True)
_index_rule(
    "multi_margin_loss_backward",
    "target",
    _classes,
    "MultiMarginLoss",
    narrows=True,
    code=ILLEGAL_ADDRESS,
)
_index_rule("max_unpool2d", "indices", _output_plane, "max_unpooling", narrows=True)
_index_rule("max_unpool3d", "indices", _output_plane, "max_unpooling")
_index_rule("fractional_max_pool2d_backward", "indices", _plane(2), "fractional", narrows=True)
_index_rule("fractional_max_pool3d_backward", "indices", _plane(3), "fractional")
# CUDA's outcome is not known for these, but the CPU's kernels trust the indices.
_index_rule(
    "max_pool2d_with_indices_backward adaptive_max_pool2d_backward", "indices", _plane(2), None
)
_index_rule(
    "max_pool3d_with_indices_backward adaptive_max_pool3d_backward", "indices", _plane(3), None
)


@rule("index_select")
def _index_select(a):
    size = _along_dim(a)
    if a.self.is_sparse:
        wraps = a.dim % a.self.dim() < a.self.sparse_dim()
        failure = _fails(_outside(a.index, size, wraps), "index_select")
    else:
        a.index = _narrowed(a.index)
        failure = _fails(_outside(a.index, size), "indexSelect")
    a.index = _folded(a.index, size)
    return failure


@rule("index", "_index_put_impl")
def _advanced_index(a):
    dim, bad, a.indices = 0, False, list(a.indices)
    for position, index in enumerate(a.indices):
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            a.indices[position] = index.bool()
            dim += index.dim()
            continue
        if index is not None:
            bad |= bool(_outside(index, a.self.size(dim), wraps=True).any())
            a.indices[position] = _folded(index, a.self.size(dim))
        dim += 1
    return _fails(bad, "index_kernel|index_put_kernel|vectorized_gather")


@rule("masked_scatter")
def _masked_scatter(a):
    missing = int(a.mask.expand(a.self.shape).sum()) - a.source.numel()
    if missing > 0:
        a.source = torch.cat([a.source.flatten(), a.source.new_zeros(missing)])
    return _fails(missing > 0, "masked_scatter_size_check")


def _targets(a, target, classes):
    bad = _outside(target, classes) & (target != a.ignore_index)
    a.target = target.masked_fill(bad, a.ignore_index)
    return _fails(bad, "nll_loss")


@rule("nll_loss_forward", "nll_loss_backward")
def _nll_loss(a):
    return _targets(a, a.target.long(), _classes(a))


@rule("nll_loss2d_forward")
def _nll_loss2d(a):
    return _targets(a, _narrowed(a.target) if a.reduction else a.target, a.self.size(1))


@rule("nll_loss2d_backward")
def _nll_loss2d_backward(a):
    return _targets(a, a.target, a.self.size(1))


def _is_probability(tensor):
    return (tensor >= 0) & (tensor <= 1)


def _as_probability(tensor):
    return tensor.nan_to_num(0.5).clamp(0, 1)


@rule("binary_cross_entropy")
def _binary_cross_entropy(a):
    good = _is_probability(a.self).all() and _is_probability(a.target).all()
    a.self, a.target = _as_probability(a.self), _as_probability(a.target)
    return _fails(not good, "binary_cross_entropy")


@rule("multilabel_margin_loss_forward", "multilabel_margin_loss_backward")
def _multilabel_margin_loss(a):
    target = _narrowed(a.target)
    unread = (target < 0).cumsum(-1) > 0
    bad = (target >= _classes(a)) & ~unread
    a.target = target.masked_fill(unread | bad, -1)
    return _fails(bad, "multilabel_margin", ILLEGAL_ADDRESS)


@rule("_ctc_loss", "_ctc_loss_backward", "_cudnn_ctc_loss")
def _ctc_loss(a):
    lengths = torch.as_tensor(a.target_lengths)
    has_input = torch.as_tensor(a.input_lengths) > 0
    bad = _outside(a.targets, a.log_probs.size(-1))
    a.targets = a.targets.masked_fill(bad, 0)
    if bad.dim() == 1:
        bad = bad[: int(lengths.sum())] & has_input.repeat_interleave(lengths)
    else:
        bad &= (torch.arange(bad.size(1)) < lengths[:, None]) & has_input[:, None]
    return _fails(bad, "ctc_loss|CTCLoss", ILLEGAL_ADDRESS)


@rule("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(a):
    # The first offset is never read, nor is the extra one.
    starts = (a.offsets[:-1] if a.include_last_offset else a.offsets).clone()
    starts[:1] = 0
    ordered = starts.clamp(0, len(a.indices)).cummax(0).values
    a.offsets = torch.nn.functional.pad(
        ordered, (0, int(a.include_last_offset)), value=len(a.indices)
    )
    bad = _outside(a.indices, len(a.weight)).any() or not torch.equal(starts, ordered)
    a.indices = _folded(a.indices, len(a.weight))
    return _fails(bad and len(starts) * a.weight.size(1) > 0, "EmbeddingBag_updateOutput")


@rule("embedding_dense_backward", "_embedding_bag_backward", "_embedding_bag_dense_backward")
def _embedding_backward(a):
    outside = _outside(a.indices, a.num_weights)
    bad = outside & (a.indices != a.padding_idx)
    a.indices = a.indices.masked_fill(outside, 0)
    if hasattr(a, "grad_output"):
        a.grad_output = a.grad_output.masked_fill(outside.unsqueeze(-1), 0)
    else:
        a.maximum_indices = a.maximum_indices.clamp(-1, a.num_weights - 1)
    kernels = "embedding_backward_feature|sum_and_scatter|compute_grad_weight|accGradParameters"
    return _fails(bad, kernels, ILLEGAL_ADDRESS)


_index_rule(
    "_embedding_bag_per_sample_weights_backward",
    "indices",
    lambda a: len(a.weight),
    "per_sample_weights",
    code=ILLEGAL_ADDRESS,
)


@rule("repeat_interleave")
def _repeat_interleave(a):
    if a.output_size is None or a.repeats.numel() == 0:
        return None
    if (a.repeats >= 0).all() and a.repeats.sum() == a.output_size:
        return None
    a.repeats = torch.zeros_like(a.repeats)
    a.repeats[0] = a.output_size
    return Failure("compute_cuda_kernel", ASSERT)


@rule("segment_reduce", "_segment_reduce_backward")
def _segment_reduce(a):
    size = a.data.size(a.axis)
    offsets = a.offsets
    if offsets is None:
        offsets = torch.nn.functional.pad(a.lengths.cumsum(-1), (1, 0))
    safe = offsets.clamp(0, size).cummax(-1).values
    if torch.equal(safe, offsets):
        return None
    a.offsets, a.lengths = safe, None
    # In one dimension only the mean has a kernel that asserts.
    if (offsets.diff() < 0).any() and (a.data.dim() > 1 or a.reduce == "mean"):
        return Failure("segment_reduce_|post_sum_div", ASSERT)
    return _fails(_outside(offsets, size + 1), "segment_reduce_|SegmentedReduce", ILLEGAL_ADDRESS)


@rule("multinomial")
def _multinomial(a):
    bad = ~(a.self.isfinite() & (a.self >= 0)).all(-1, keepdim=True)
    bad |= (a.self == 0).all(-1, keepdim=True)
    overflows = a.self.sum(-1).isinf().any()
    a.self = a.self.masked_fill(bad, 1)
    return _fails(bad.any() or overflows, "sampleMultinomialWithReplacement")


@rule("bernoulli")
def _bernoulli(a):
    name = "p" if hasattr(a, "p") else "self"
    p, output = getattr(a, name), getattr(a, "out", a.self)
    if not isinstance(p, torch.Tensor):
        return None
    setattr(a, name, _as_probability(p))
    return _fails(~_is_probability(p if output.dtype == torch.float64 else p.float()), "bernoulli")


@rule("poisson")
def _poisson(a):
    bad = ~(a.self >= 0)
    a.self = a.self.masked_fill(bad, 0)
    return _fails(bad, "poisson")


@rule("normal")
def _normal(a):
    """The real op does the checking, through _assert_async."""
    if isinstance(a.std, torch.Tensor):
        a.std = a.std.masked_fill(~(a.std >= 0), 0)


@rule("_assert_async")
def _assert_async(a):
    bad = a.self == 0
    a.self = torch.ones_like(a.self)
    return _fails(bad, "assert_async")
