"""The shape that the program gave an operand, where PyTorch reshapes it before the guarded op.

This only ever shapes a message. Overriding the composite ops that reshape would be exact, but it
would change how torch.compile and dispatch modes see them.
"""

import math
import sys
from types import FrameType

import torch
from torch import Tensor

from .._native import core
from .._origin import is_ours
from .._torch.internals import view_base
from .reasons import Shape


def is_one_hot(facts: core.OperandFacts, shape: Shape) -> bool:
    """Whether C++ was filling one place in each row of a tensor that it had just made."""
    if not (facts.subject.may_be_one_hot and facts.writes_fresh_tensor and facts.sizes):
        return False
    return facts.dim == len(shape) - 1 and shape == (*facts.sizes[:-1], 1)


def as_passed(facts: core.OperandFacts, op: str, shape: Shape) -> Shape:
    """Gives the shape that the core found, if it can be that of the checked operand."""
    # Of the ops that call gather, only take_along_dim flattens the caller's indices.
    if facts.passed is None or (op == "gather" and len(shape) != 1):
        return shape
    return tuple(facts.passed) if math.prod(facts.passed) == math.prod(shape) else shape


def shape_of_bags(indices: Tensor, bags: int) -> Shape | None:
    """Recovers the shape of a 2-D input, which F.embedding_bag flattens and does not keep."""
    frame: FrameType | None = sys._getframe()
    while frame and is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None or frame.f_globals is not vars(torch.nn.functional):
        return None
    if frame.f_back and frame.f_back.f_code is torch.nn.EmbeddingBag.forward.__code__:
        return _shape(frame.f_back.f_locals.get("input"))
    shape = _shape(view_base(indices))
    return shape if shape and shape[:-1] == (bags,) else None


def _shape(value: object) -> Shape | None:
    return torch.Tensor.size(value) if isinstance(value, Tensor) else None
