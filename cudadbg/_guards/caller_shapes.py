"""Undoing the reshapes that happen between the user's call and the guarded op.

Overriding the composite ops that do them would change how torch.compile and dispatch modes see
those ops, so the calling frame is asked instead, and only when an operand looks reshaped.
"""

import sys
from types import FrameType

import torch
from torch import Tensor

from .._origin import is_ours
from .._torch.internals import view_base

_FUNCTIONAL = torch.nn.functional.__file__


def _caller() -> FrameType | None:
    """Finds the frame that called into PyTorch. Autograd's threads have none."""
    frame: FrameType | None = sys._getframe(2)
    while frame and is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def _shape_if_same_size(original: object, operand: Tensor) -> tuple[int, ...] | None:
    if isinstance(original, Tensor) and original.numel() == operand.numel():
        return original.shape
    return None


def is_from(composite: str, op: str) -> bool:
    """Whether the calling code uses `composite`, and never `op` itself."""
    frame = _caller()
    return bool(frame and composite in frame.f_code.co_names and op not in frame.f_code.co_names)


def shape_in_functional(parameter: str, operand: Tensor) -> tuple[int, ...] | None:
    """Gives the shape of that parameter of the torch.nn.functional function that is calling."""
    frame = _caller()
    if frame is None or frame.f_code.co_filename != _FUNCTIONAL:
        return None
    return _shape_if_same_size(frame.f_locals.get(parameter), operand)


def shape_of_bags(indices: Tensor, bags: int) -> tuple[int, ...] | None:
    """Recovers the shape of a 2-D input, which F.embedding_bag flattens and does not keep."""
    frame = _caller()
    if frame is None or frame.f_code.co_filename != _FUNCTIONAL:
        return None
    if frame.f_back and frame.f_back.f_code is torch.nn.EmbeddingBag.forward.__code__:
        return _shape_if_same_size(frame.f_back.f_locals.get("input"), indices)
    shape = _shape_if_same_size(view_base(indices), indices)
    return shape if shape and shape[:-1] == (bags,) else None


def shape_before_take_along_dim(index: Tensor) -> tuple[int, ...] | None:
    is_reshaped = is_from("take_along_dim", "gather")
    return _shape_if_same_size(view_base(index), index) if is_reshaped else None
