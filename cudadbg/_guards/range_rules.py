"""Rules that bound each value by itself. They follow CUDA's kernels, not the CPU's."""

import math

import torch
from torch import Tensor

from .._torch.internals import view_base
from . import caller_shapes, reasons
from .demands import FLOATS, Demand, Demands

_is_deterministic = torch.are_deterministic_algorithms_enabled
_SORTS_INTEGER_SUMS = torch.__version__ < "2.11"  # in deterministic mode; later, floats only
_MASKS = (torch.bool, torch.uint8)


def _along(source: Tensor, dim: int, index: Tensor, wraps: bool, substitute: int | None) -> Demands:
    shape = source.shape
    size = shape[dim] if shape else 1
    low = -size if wraps else 0
    facts = (shape, dim)
    return (
        Demand(index, substitute, "index", low, size - 1, reasons.dimension, facts, id(source)),
    )


def has_empty_slices(source: Tensor, dim: int) -> bool:
    """Whether the slices along `dim` are empty. Then there is nothing to move, and no kernel."""
    return not source.numel() and source.shape.count(0) > (source.shape[dim] == 0)


def slices(self: Tensor, dim: int, index: Tensor) -> Demands:
    return () if has_empty_slices(self, dim) else _along(self, dim, index, False, 0)


def written_slices(self: Tensor, dim: int, index: Tensor) -> Demands:
    """Bounds the index. Deterministic mode hands the work to index_put_, which wraps negatives."""
    return () if has_empty_slices(self, dim) else _along(self, dim, index, _is_deterministic(), 0)


def filled_slices(self: Tensor, dim: int, index: Tensor) -> Demands:
    return () if has_empty_slices(self, dim) else _along(self, dim, index, True, 0)


def sparse_slices(self: Tensor, dim: int, index: Tensor) -> Demands:
    if not self.is_sparse or not self.dim():
        return ()
    return _along(self, dim, index, dim % self.dim() < self.sparse_dim(), None)


def gather(self: Tensor, dim: int, index: Tensor, sparse_grad: bool) -> Demands:
    # A sparse gradient would be built from the original indices, and nothing checks those.
    demands = _along(self, dim, index, False, None if sparse_grad else 0)
    if dim == 0 and view_base(index) is not None and self.dim() == 1:
        return (demands[0]._replace(shape=caller_shapes.shape_before_take_along_dim(index)),)
    return demands


def scatter(
    self: Tensor, dim: int, index: Tensor, src: Tensor | None = None, reduce: str | None = None
) -> Demands:
    if src is None and dim == -1 and caller_shapes.is_from("one_hot", "scatter_"):
        last, shape = self.size(-1) - 1, index.shape[:-1]
        demand = Demand(index, 0, "index", 0, last, reasons.one_hot)
        return (demand._replace(shape=shape, composite="one_hot"),)
    if src is not None and reduce is not None:
        return scatter_reduce(self, dim, index, reduce)
    return _along(self, dim, index, src is not None and _is_deterministic(), 0)


def scatter_reduce(
    self: Tensor, dim: int, index: Tensor, reduce: str = "sum", include_self: bool = True
) -> Demands:
    wraps = (
        _is_deterministic()
        and include_self
        and reduce in ("sum", "add", "mean")
        and (self.is_floating_point() or self.is_complex() or _SORTS_INTEGER_SUMS)
    )
    return _along(self, dim, index, wraps, 0)


def elements(self: Tensor, index: Tensor) -> Demands:
    size = self.numel()
    if not size:
        return ()  # a host error
    return (Demand(index, 0, "index", -size, size - 1, reasons.elements, (self.shape,), id(self)),)


def subscripts(self: Tensor, indices: list[Tensor | None], sorts: bool = False) -> Demands:
    """Bounds x[indices]. The kernel that `sorts` them tests them even with nothing to move."""
    shape = self.shape
    if not self.is_cuda or not (sorts or self.numel()):
        return ()
    demands, masks, dim = [], [], 0
    for position, index in enumerate(indices):
        if index is None:
            dim += 1
        elif index.dtype in _MASKS:
            masks.append(index)
            dim += index.dim()
        elif not index.numel():
            return ()  # the indices broadcast together, so none is read
        else:
            size, where = shape[dim], ("indices", position)
            facts = (shape, dim)
            demands.append(
                Demand(index, 0, where, -size, size - 1, reasons.dimension, facts, id(self))
            )
            dim += 1
    if masks and demands and all(each.values.shape[-1:] in ((), (1,)) for each in demands):
        # A mask with no True is an empty index. The op waits for its masks in any case.
        return demands if all(mask.any() for mask in masks) else ()
    return demands


def assigned_subscripts(
    self: Tensor,
    indices: list[Tensor | None],
    values: Tensor,
    accumulate: bool,
    unsafe: bool = False,
) -> Demands:
    sorts = accumulate or (
        _is_deterministic() and isinstance(values, Tensor) and values.numel() > 1
    )
    # This is the backward of x[indices]. Its kernel takes any index modulo the size.
    return () if sorts and unsafe else subscripts(self, indices, sorts)


def embedding(weight: Tensor, indices: Tensor, padding_idx: int) -> Demands:
    rows, width = weight.shape
    if not width:
        return ()
    substitute = padding_idx if 0 <= padding_idx < rows else 0
    return (Demand(indices, substitute, "indices", 0, rows - 1, reasons.table, (), id(weight)),)


def renormed_rows(self: Tensor, indices: Tensor) -> Demands:
    rows, _ = self.shape
    return (Demand(indices, 0, "indices", -rows, rows - 1, reasons.table, (), id(self)),)


def targets(self: Tensor, target: Tensor, ignore_index: int | None = None) -> Demands:
    shape = self.shape
    last = shape[-1] - 1 if shape else 0
    if last < 0 and ignore_index is None:
        return ()  # a host error
    facts = (shape,)
    return (
        Demand(
            target, ignore_index or 0, "target", 0, last, reasons.classes, facts, 0, ignore_index
        ),
    )


def pixel_targets(self: Tensor, target: Tensor, ignore_index: int) -> Demands:
    shape, passed = self.shape, None
    # An input of 3 or 5+ dimensions arrives as (N, C, 1, the rest).
    if shape[2] == 1 and (passed := caller_shapes.shape_in_functional("target", target)):
        shape = torch.Size((*shape[:2], *passed[1:]))
    last, facts = shape[1] - 1, (shape,)
    return (
        Demand(
            target, ignore_index, "target", 0, last, reasons.classes, facts, 0, ignore_index, passed
        ),
    )


def probabilities(self: Tensor, target: Tensor) -> Demands:
    return (
        Demand(self, 0.5, "self", 0, 1, reasons.probability, kinds=FLOATS),
        Demand(target, 0.5, "target", 0, 1, reasons.probability, kinds=FLOATS),
    )


def unpooled(indices: Tensor, output_size: list[int]) -> Demands:
    size = math.prod(output_size)
    if size <= 0:
        return ()
    passed = caller_shapes.shape_in_functional("indices", indices) if output_size[-1] == 1 else None
    facts = ("output", tuple(output_size))
    return (Demand(indices, 0, "indices", 0, size - 1, reasons.plane, facts, shape=passed),)


def pooled(self: Tensor, indices: Tensor, kernel_size: list[int]) -> Demands:
    plane = tuple(self.shape[-len(kernel_size) :])
    return (
        Demand(indices, 0, "indices", 0, math.prod(plane) - 1, reasons.plane, ("input", plane)),
    )


def chances(self: Tensor, p: Tensor | None = None, out: Tensor | None = None) -> Demands:
    values, argument = (self, "self") if p is None else (p, "p")
    output = self if out is None else out
    if not (output.is_cuda and self.numel()):
        return ()
    # Unless the output is float64, the kernel sees p rounded to float32.
    low, high = (0, 1) if output.dtype == torch.float64 else (-(2.0**-150), 1 + 2.0**-24)
    return (Demand(values, 0, argument, low, high, reasons.probability, kinds=FLOATS),)


def rates(self: Tensor) -> Demands:
    return (Demand(self, 0, "self", 0, None, reasons.not_negative, ("a rate",), kinds=FLOATS),)


def deviations(std: Tensor) -> Demands:
    facts = ("a standard deviation",)
    return (Demand(std, 0, "std", 0, None, reasons.not_negative, facts, kinds=FLOATS),)
