"""What each kind of op can do to finite values. An op that is not listed may do anything."""

import enum
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..._text import layout
from . import reads
from .torch_graph import Op, size_of
from .torch_values import Reader


def _kinds(names: str) -> frozenset[str]:
    return frozenset(names.split())


# The results of these three groups are no larger than their operands.
_KEEP_ALL = _kinds(
    "View UnsafeView ReshapeAlias Alias T Transpose Permute Expand Clone Squeeze Unsqueeze Repeat "
    "Flip Roll Unfold Im2Col PixelShuffle PixelUnshuffle Neg Abs ToCopy Cat Stack Unbind Split "
    "SplitWithSizes UnsafeSplit Mean AvgPool2D AvgPool3D AdaptiveAvgPool2D AdaptiveAvgPool3D "
    "UpsampleNearest1D UpsampleNearest2D UpsampleNearest3D UpsampleBilinear2D ReflectionPad1D "
    "ReflectionPad2D ReplicationPad2D ConstantPadNd Relu LeakyRelu Gelu Silu Mish Hardswish "
    "BackwardHookFunction"
)
_PICK = _kinds(
    "Select Slice AsStrided Diagonal Gather IndexSelect Embedding Max Min Amax Amin Topk Sort "
    "MaxPool2DWithIndices MaxPool3DWithIndices AdaptiveMaxPool2D Maximum Minimum"
)
_MASK = _kinds("Where MaskedFill MaskedSelect Index IndexPut Tril Triu")
_BOUNDED = _kinds("Sigmoid Tanh Sin Cos Erf Atan Hardsigmoid Hardtanh Sign")
SOFTMAXES = _kinds("Softmax LogSoftmax SafeSoftmax")
SUMS = _kinds("Add Sub Rsub")
_PRODUCTS = _kinds("Mm Addmm Bmm Baddbmm Mv Addmv Dot Convolution Linear")
_NORMS = _kinds("NativeLayerNorm NativeGroupNorm NativeBatchNorm CudnnBatchNorm FusedRmsNorm")
_PICKING_LOSSES = _kinds("NllLoss NllLoss2D")
_PLAIN_LOSSES = _kinds(
    "MseLoss SmoothL1Loss HuberLoss BinaryCrossEntropy BinaryCrossEntropyWithLogits"
)
_SQUARING = _kinds("MseLoss SmoothL1Loss HuberLoss Var LinalgVectorNorm Norm Std")
_GENTLE = _kinds("Softplus Elu Clamp ClampMin ClampMax LogSigmoid BinaryCrossEntropyWithLogits")
# The operands that give a finite result, and whether the ends of that range do.
_DOMAINS = {
    **dict.fromkeys(("Log", "Log2", "Log10"), (0, math.inf, False)),
    **dict.fromkeys(("Acos", "Asin"), (-1, 1, True)),
    **dict.fromkeys(("Atanh", "Erfinv"), (-1, 1, False)),
    "Log1P": (-1, math.inf, False),
    "Acosh": (1, math.inf, True),
}
_ROOTS = {"Sqrt": "a negative number", "Rsqrt": "0 or a negative number", "Reciprocal": "0"}

_ABSORBING = _BOUNDED - {"Sin", "Cos"} | _kinds(
    "Clamp ClampMin ClampMax Maximum Minimum Amax Amin Softplus Elu Logaddexp Logsumexp"
)

_HUGE = 1e30

LAYERS = _PRODUCTS | _NORMS  # no mask is meant to reach one, and its unseen operand is a bias
_RISKY = _kinds("Div Pow Exp Std Var") | {*_DOMAINS, *_ROOTS}
_TAKE_DATA = SUMS | _kinds("Cat Stack Where IndexPut CopySlices Copy Maximum Minimum Baddbmm")
_TAKE_MASKS = _kinds("Add Where IndexPut Baddbmm")
_NAMES = {
    **dict.fromkeys(("Mm", "Addmm", "Bmm", "Baddbmm"), "a matrix product"),
    **dict.fromkeys(("Sub", "Rsub"), "a subtraction"),
    "Add": "an addition",
    "Mul": "a multiplication",
    "Div": "a division",
    "Pow": "a power",
    "Log1P": "log1p",
    "CopySlices": "a write into part of a tensor",
    "CompiledFunction": "compiled code",
    "CheckpointFunction": "checkpointed code",
}


class Passage(enum.IntEnum):
    """How sure it is that a NaN in an operand gets into the result."""

    NEVER = 0
    MASKED = 1  # the op is there to leave values out
    LIKELY = 2
    SURE = 3


def passage(op: Op) -> Passage:
    if op.kind == "NanToNum":
        return Passage.NEVER
    if op.kind in _MASK or op.kind in ("Nansum", "CopySlices", "Fmax", "Fmin"):
        return Passage.MASKED
    return Passage.LIKELY if op.kind in _PICK or op.kind in _PICKING_LOSSES else Passage.SURE


def may_absorb(op: Op, infinite: torch.Tensor) -> bool:
    """Whether the op may well turn that operand's infinities into finite numbers."""
    if op.kind == "Div":
        return infinite is op.saved.get("other")
    return op.kind in _ABSORBING


def name(op: Op) -> str:
    if op.kind == "ToCopy":
        return f"a cast to {str(op.dtype).removeprefix('torch.')}"
    if op.is_custom or op.kind in _NAMES:
        return _NAMES.get(op.kind, op.kind)
    plain = re.sub(r"^(Native|Cudnn|Fused)", "", op.kind).replace("2D", "2d").replace("3D", "3d")
    return re.sub(r"(?<=[a-z1])(?=[A-Z])", "_", plain).lower()


def may_bring_data(op: Op) -> bool:
    """Whether a NaN may have come in through an operand that cannot be seen."""
    is_hidden = op.is_custom or op.has_lost_tensors or not (op.saved or op.kind in _MASK)
    return op.has_unseen_operand and (op.kind in _TAKE_DATA or is_hidden)


def _is_whole_power(op: Op) -> bool:
    power = op.setting("exponent") if op.kind == "Pow" else None
    return isinstance(power, int | float) and power >= 0 and not power % 1


def is_risky(op: Op) -> bool:
    """Whether it is of a kind that often makes NaN or infinity."""
    return (op.kind in _RISKY and not _is_whole_power(op)) or op.writes_non_finite


def only_brings(op: Op) -> bool:
    """Whether an operand that cannot be seen is far likelier to be at fault than the op."""
    return op.kind in _TAKE_DATA and op.has_unseen_operand


def has_maker(suspects: Sequence[Op]) -> bool:
    """Whether any is a suspect in its own right, and not just for following an unseen operand."""
    is_size_known = True
    for op in suspects:
        is_size_known &= not only_brings(op)
        only_grows = may_overflow(op) and not is_risky(op) and op.dtype != torch.float16
        if not only_brings(op) and (is_size_known or not only_grows):
            return True
    return False


def is_first_layer(op: Op) -> bool:
    """Whether it is a layer whose other operands are weights, as one that takes the input is."""
    sources = [source for source, _ in op.inputs]
    while sources and (only_moves(sources[-1]) or sources[-1].leaf is not None):
        sources += [source for source, _ in sources.pop().inputs]
    return op.kind in LAYERS and not sources


def only_moves(op: Op) -> bool:
    return op.kind in _KEEP_ALL or op.kind in _PICK or op.kind in _MASK


def cannot_make_nan(op: Op) -> bool:
    """Whether finite operands give an infinity at worst."""
    is_plain = not (may_bring_data(op) or op.writes_non_finite)
    return is_plain and op.kind in (*SUMS, "Mul", "Exp", "ToCopy")


def may_overflow(op: Op) -> bool:
    """Whether it makes an infinity only by growing too large."""
    growing = SUMS | _PRODUCTS | _SQUARING | {"Mul", "Sum", "Exp", "ToCopy"}
    return op.kind in growing or _is_whole_power(op)


class Extent(NamedTuple):
    """What is known of a value."""

    largest: float = math.inf  # a bound on the size of its finite elements
    is_masked: bool = False  # it may hold a mask's -inf, or what has become of that


class Judgement(NamedTuple):
    extent: Extent
    is_suspect: bool = False  # it may have made a NaN or an infinity
    proof: str | None = None  # why it must have


def _undefined(op: Op, reader: Reader) -> str | bool:
    """Says why the op must have failed on its saved operands, or whether it may have."""
    x, other = op.saved.get("self"), op.saved.get("other")
    if op.kind in _DOMAINS and x is not None and reader.contents(x):
        (low, high, has_ends), (least, most) = _DOMAINS[op.kind], reader.extremes(x)
        if reader.bad(x) and least == most == 0:  # it has no finite value
            return False
        for end, is_outside in ((least, least < low), (most, most > high)):
            if is_outside or (end in (low, high) and not has_ends):
                result = "NaN" if is_outside else "infinite"
                return f"Its input holds {layout.number(end)}, and {name(op)} of that is {result}."
        return False
    if op.kind == "Div" and other is not None and (zero := reader.has_zero(other)) is not None:
        return zero and "It divides by 0."
    if op.kind == "Pow" and x is not None and type(power := op.setting("exponent")) in (int, float):
        if power % 1 and -math.inf < (least := reader.extremes(x)[0]) < 0:
            return f"It raises {layout.number(least)} to the power {power:g}, which gives NaN."
        return bool(power < 0 and reader.has_zero(x)) and f"It raises 0 to the power {power:g}."
    if op.kind in ("Std", "Var", "Mean") and op.inputs and (results := math.prod(op.shape)):
        count, correction = size_of(op.inputs[0]) // results, op.setting("correction")
        if count <= (0 if op.kind == "Mean" else 1 if correction is None else correction):
            return f"It is taken over {count} value{'s' * (count != 1)}, which gives NaN."
        return False
    if op.kind in _PLAIN_LOSSES and op.setting("reduction") == 1 and not size_of(op.inputs[0]):
        return "It is a mean over 0 values, which gives NaN."
    if op.kind in _NORMS and op.setting("training") is not False:  # it keeps 1 / deviation
        kept = (reader.bad(x) for key, x in op.saved.items() if key.startswith("result"))
        return any(bad and bad.has_plus_inf for bad in kept)
    if op.kind in _PICKING_LOSSES and op.setting("reduction") == 1:  # the mean
        if (total := op.saved.get("total_weight")) is None:
            return True
        return bool(reader.has_zero(total)) and (
            "Every target is ignore_index or has a weight of 0, so the mean is 0/0."
        )
    if op.setting("training") is False and (variance := op.saved.get("running_var")) is not None:
        least = reader.extremes(variance)[0]
        return -math.inf < least < -(op.setting("eps") or 0) and "Its running variance is negative."
    if op.kind == "MaskedFill" and op.line and not reads.fills_with_number(op.line):
        return True  # autograd does not keep the value
    return is_risky(op) and op.kind != "Exp"


def _largest(op: Op, sizes: list[float], reader: Reader) -> float:
    """Bounds the finite results, given such bounds for the operands."""
    kind, most = op.kind, max(sizes, default=math.inf)
    terms = max(map(size_of, op.inputs), default=1)
    product = math.prod(max(size, 1.0) for size in sizes)
    if only_moves(op) or (op.writes_non_finite and kind not in SUMS):
        return most
    if kind in _BOUNDED or kind in ("Softmax", "SafeSoftmax"):
        return 10.0
    if kind in _DOMAINS:
        return 1100.0
    if kind in SUMS or kind in _GENTLE or kind == "LogSoftmax":
        return sum(sizes) * max(abs(op.setting("alpha") or 1), 1) + most + 100
    if kind in ("Sum", "Cumsum") or kind in _PICKING_LOSSES:
        return product * terms
    if op.has_lost_tensors:
        return math.inf
    if kind == "Mul":
        return product * (1 if len(sizes) > 1 else abs(op.setting("other") or math.inf))
    if kind == "NativeDropout":
        return most / max(1 - op.setting("p"), 1e-9)
    if kind == "Div" and (divisor := op.saved.get("other")) is not None:
        low, high = reader.extremes(divisor)
        return most / min(abs(low), abs(high)) if low * high > 0 else math.inf
    if kind in _PRODUCTS:
        sides = [op.saved[side].shape for side in ("mat2", "weight", "self") if side in op.saved]
        if kind == "Convolution" and sides:
            return product * math.prod(sides[0]) / min(sides[0][:2])
        return product * (max(sides[0], default=1) if sides else terms)
    if kind in _NORMS:
        return product * terms if op.setting("training") is False else _normed(sizes, terms)
    if kind in _SQUARING:
        return 4 * most * most * terms
    if "Attention" in kind:
        return most if most < 1e15 else math.inf
    if kind == "Sqrt":
        return math.sqrt(most)
    if kind == "Exp":
        return math.exp(min(most, 709)) if most < 709 else math.inf
    if kind == "Pow" and type(power := op.setting("exponent")) in (int, float) and 0 <= power < 8:
        return float(product**power) if product < 1e38 else math.inf
    return math.inf


def _normed(sizes: list[float], terms: int) -> float:
    """A norm adds its squares up in float32, and then scales and shifts."""
    return math.sqrt(terms) * (1 + sum(sizes[1:])) if max(sizes) < 1e15 else math.inf


def judge(op: Op, operands: list[Extent], reader: Reader) -> Judgement:
    is_masked = any(operand.is_masked for operand in operands)
    if op.kind == "NanToNum":
        return Judgement(Extent(torch.finfo(op.dtype).max))
    sizes = [operand.largest for operand in operands]
    sizes += [] if op.added_number is None else [op.added_number]
    brings_data = may_bring_data(op)
    largest = math.inf if brings_data else _largest(op, sizes, reader)
    undefined = _undefined(op, reader)
    limit = torch.finfo(op.dtype).max if op.dtype.is_floating_point else math.inf

    is_narrowing = op.kind == "ToCopy" and any(
        source.dtype.is_floating_point and torch.finfo(source.dtype).max > 2 * limit
        for source, _ in op.inputs
    )
    is_bounded = op.kind in _BOUNDED or op.kind in SOFTMAXES or op.kind in _GENTLE
    is_bounded &= not (op.kind == "LogSoftmax" and op.dtype == torch.float16)
    overflows = not largest < limit and (is_narrowing or not (only_moves(op) or is_bounded))
    overflows |= op.kind in ("Mean", "Gelu") and _HUGE < largest < math.inf  # on the way
    # Scaling by a number leaves a mask as it is.
    scales = op.kind in ("Mul", "Div") and any(
        not x.dim() and reader.has_zero(x) is False for _, x in op.untracked
    )
    keeps_mask = scales or only_moves(op) or op.kind in ("Add", "Exp", *_BOUNDED)
    is_suspect = bool(undefined) or overflows or brings_data or (is_masked and not keeps_mask)
    # Ops that fill in a number do not keep it, so it may be -inf.
    may_mask = op.kind == "MaskedFill" or (brings_data and op.kind in _TAKE_MASKS)
    is_masked = may_mask or (is_masked and op.kind not in ("Exp", "Softmax", *_BOUNDED))
    proof = undefined if isinstance(undefined, str) else None
    return Judgement(Extent(largest, is_masked), is_suspect, proof)


def usual_reason(op: Op, *, is_masked: bool) -> str | None:
    """Says how the op fails, for one that is known to have."""
    if op.writes_non_finite:
        return "The line itself spells out NaN or infinity."
    if op.kind in _ROOTS:
        return f"{name(op)} fails on {_ROOTS[op.kind]}."
    if is_masked and (op.kind in SOFTMAXES or "Attention" in op.kind):
        return "The softmax of a row that is all -inf is NaN. Is a whole row masked out?"
    if is_masked and op.kind in _PICKING_LOSSES:
        return "A target's score is -inf. Is the right class masked out?"
    if is_masked and op.kind in ("Sub", "Mul"):
        return "A mask's -inf reaches it, and both inf - inf and 0 * inf are NaN."
    return None
