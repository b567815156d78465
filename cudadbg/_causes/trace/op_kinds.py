"""What the trace must know of an op by its name, and why one gives a NaN or an infinity."""

import functools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..._native import core

# These give memory that nothing has written.
BLANK = re.compile(r"(new_)?empty(_like|_strided|_permuted)?|resize(_as)?|_resize_output")
# These take only the shape of their tensors, whose memory may even be gone.
SHAPE_ONLY = re.compile(r"\w+_like|new_\w+|resize(_as)?|_resize_output")
# These never read what they write over.
OVERWRITES = re.compile(r"copy|fill|zero|uniform|normal|bernoulli|random|exponential")
# These move values without computing with them.
MOVES = re.compile(
    r"\w*copy|clone|cat|concat|[hvd]?stack|where|fill|masked_(fill|select|scatter)|take\w*|gather"
    r"|index(_select|_put|_fill)?|scatter|(slice|select)_(scatter|backward)|embedding|repeat\w*"
    r"|tile|flip\w*|roll|tri[lu]|diag\w*|pad\w*|constant_pad_nd|_?unsafe_\w+|type_as|sort|topk"
)
# These do the same to each item of their lists.
FOR_EACH = re.compile(r"\w+::_(amp_)?foreach_|\w+::_fused_(adam|sgd|adagrad)")
TESTS = re.compile(r"is\w+|eq|ne|equal|allclose")
_PRODUCTS = re.compile(r"\w*(mm|matmul|linear|convolution)|conv\w+")
# No mask is meant for these.
LAYERS = re.compile(_PRODUCTS.pattern + r"|\w*(_norm|gelu|silu|mean)")
SOFTMAX = re.compile(r"\w*(softmax|attention|cross_entropy)\w*")
# From finite numbers, and with no division by zero, these reach infinity only by overflow.
_OVERFLOWS = re.compile(
    r"\w*(copy|mm|matmul|linear|sum|prod|norm|attention|_backward|convolution)|conv\w+|add\w*|r?sub"
    r"|mul|div|true_divide|reciprocal|exp\w*|pow|square|[cs][oi][sn]h|dot|mv|mean|var|dropout"
    r"|mse_loss|type_as"
)
_ADDENDS = {"add": (0, 1), "addmm": (0,), "baddbmm": (0,), "linear": (2,)}
_DIVISORS = {"div": 1, "true_divide": 1, "divide": 1, "remainder": 1, "fmod": 1, "addcdiv": 2}
_DIVISORS |= {"reciprocal": 0, "rsqrt": 0}
_LOWEST = {"log": 0, "log2": 0, "log10": 0, "log1p": -1, "sqrt": 0, "rsqrt": 0, "acosh": 1}
_WITHIN_ONE = ("acos", "asin", "arccos", "arcsin", "atanh", "arctanh", "erfinv")


@functools.cache
def stem(name: str) -> str:
    """Gives "add" for "aten::_foreach_add_"."""
    return name.removeprefix("aten::").removeprefix("_foreach_").rstrip("_")


def is_added(op: str, operand: core.TracedOperand) -> bool:
    """Whether the op only adds this input, and so cannot change the sign of its infinity."""
    return operand.place in _ADDENDS.get(op, ())


class Reason(NamedTuple):
    text: str
    is_overflow: bool = False


def _has_zero(operand: core.TracedOperand) -> bool:
    return operand.low == 0 if operand.kind == "number" else operand.zeros > 0


def domain_error(op: str, inputs: Sequence[core.TracedOperand], *, is_nan: bool) -> Reason | None:
    """Explains a result that no wider dtype would mend."""
    at = {operand.place: operand for operand in inputs}
    if (first := at.get(0)) is None:
        return None
    low, high = first.low or 0, first.high or 0
    if is_nan and op in _LOWEST and low < _LOWEST[op]:
        return Reason(f"{op} is not defined below {_LOWEST[op]}, and its input goes lower.")
    if op in _WITHIN_ONE and max(-low, high) >= 1:
        return Reason(f"{op} needs values between -1 and 1.")
    if not is_nan and op.startswith("log") and op in _LOWEST and low <= _LOWEST[op]:
        return Reason("The logarithm of 0 is -inf.")
    if (divisor := at.get(_DIVISORS.get(op, -1))) and _has_zero(divisor):
        if not is_nan:
            return Reason("It divides by zero.")
        if op in ("remainder", "fmod") or _has_zero(at.get(divisor.place - 1, divisor)):
            return Reason("It divides zero by zero.")
    if op == "pow":
        power = at[1].low if 1 in at else None  # a whole number is not recorded
        if is_nan and low < 0 and power is not None:
            return Reason("A negative number has no fractional power.")
        if not is_nan and _has_zero(first) and power is not None and power < 0:
            return Reason("A negative power of 0 is a division by zero.")
    return None


def explain(
    op: str, inputs: Sequence[core.TracedOperand], result: core.TracedOperand, *, is_nan: bool
) -> Reason | None:
    if reason := domain_error(op, inputs, is_nan=is_nan):
        return reason
    if not is_nan:
        if not _OVERFLOWS.fullmatch(op):
            return None
        if result.dtype != "float16":
            return Reason(f"This is an overflow: the result is too large for {result.dtype}.", True)
        return Reason("This is a float16 overflow: float16 holds nothing above 65,504.", True)
    sizes = [math.prod(operand.shape) for operand in inputs if operand.place == 0]
    if op.startswith(("std", "var")) and sizes == [math.prod(result.shape)]:
        return Reason(f"The {op} of a single value is NaN, since it divides by n - 1 = 0.")
    if sizes == [0]:
        return Reason("Its input is empty, so it divides zero by zero.")
    if SOFTMAX.fullmatch(op) and any(operand.minus_infs for operand in inputs):
        return Reason("A softmax gives NaN for a row in which every value is -inf, or masked.")
    if op.startswith(("cross_entropy", "nll_loss")):
        return Reason("This loss is NaN if every target is ignored, as it then divides 0 by 0.")
    infinite = [x for x in inputs if x.plus_infs or x.minus_infs or x.low in (math.inf, -math.inf)]
    if infinite and op == "mul":
        return Reason(
            "An infinity times 0 is NaN. To leave values out, use where() or masked_fill()."
        )
    if infinite and op in ("add", "sub", "rsub"):
        return Reason("An infinity minus an infinity is NaN.")
    if _PRODUCTS.fullmatch(op) and (result.plus_infs or result.minus_infs) and not infinite:
        return Reason(f"This is an overflow: its terms are too large for {result.dtype}.", True)
    return None
