"""Likely causes of a failed check. A hint is given only where the values support it."""

import math
import re
from typing import NamedTuple

Range = tuple[float, float]


class Values(NamedTuple):
    """The extremes of the bad and of the good values; NaNs and ignored values are in neither."""

    bad: Range | None
    good: Range | None
    nans: int = 0
    dtype: str = "int64"

    @property
    def extremes(self) -> Range | None:
        ends = [*(self.bad or ()), *(self.good or ())]
        return (min(ends), max(ends)) if ends else None


_MASK = "this looks like a mask saved as 0 and 255. Make it 0 and 1: mask = mask // 255."
_OVERFLOW = "float16 overflows to infinity above 65504. bfloat16 and float32 reach 3e38."
_NAN = (
    "NaN usually comes from 0/0, log(0), the root of a negative number, or training that has "
    "diverged. Check earlier tensors with check_finite to find where it starts."
)


def for_targets(
    values: Values, n_classes: int, ignore_index: int | None, where: str = "here and to the loss"
) -> str | None:
    if values.bad == (255, 255):
        if n_classes <= 2 and values.good == (0, 0):
            return _MASK
        if n_classes < 255:
            return (
                f"255 usually marks void (unlabelled) pixels. If so, pass ignore_index=255 {where}."
            )
    if values.bad == (n_classes, n_classes):
        if values.good is None or values.good[0] > 0:
            return (
                "the labels look 1-based, or the dataset has one class more than you think "
                "(a stray folder?)."
            )
        return (
            f"0 and {n_classes} both occur, so the dataset has one class more than you think "
            f"(a stray folder? a background class?). The model needs {n_classes + 1} outputs."
        )
    if values.bad == (-1, -1) and values.good == (1, 1) and n_classes == 2:
        return "the labels look like -1 and +1. Make them 0 and 1: y = (y + 1) // 2."
    if values.bad and values.bad in ((-1, -1), (-100, -100)):
        padding = values.bad[0]
        return (
            f"{padding} looks like padding, but ignore_index is {ignore_index}. If so, pass "
            f"ignore_index={padding} {where}."
        )
    return None


def for_indices(values: Values, size: int) -> str | None:
    if size == 0:
        return "the thing being indexed is empty."
    if values.bad == (size, size):
        if values.good is not None and values.good[0] <= 0:
            return f"the largest index equals the size, so the size should be {size + 1}."
        return "the indices look 1-based, or the size is one too small."
    if values.bad == (-100, -100):
        return "-100 is how labels mark padding. Were labels passed in place of indices?"
    if values.bad == (-1, -1):
        return (
            "-1 looks like padding or 'not found'. Mask those entries out, or give them an index."
        )
    return None


def for_embedding(values: Values, rows: int, name: str, length: int) -> str | None:
    """Gives a hint for bad ids. `name` is the table's, and `length` their last dimension."""
    if values.bad is None or values.bad[0] < 0 or rows == 0:
        return for_indices(values, rows)
    first, last = values.bad
    name = name.rpartition(".")[2].lower()
    # Positions run on from the last row with no gap, and never far past the sequence's length.
    counts_up = first == rows and values.good is not None and values.good[1] == rows - 1
    looks_like_positions = not name and counts_up and 0 <= last + 1 - length <= 2 and rows >= 16
    if re.search(r"position|wpe|(^|_)pos(_|$|emb)", name) or looks_like_positions:
        return (
            f"the sequence is longer than the model's {rows} positions. Shorten it: "
            "tokenizer(text, truncation=True, max_length=...)."
        )
    if "token_type" in name:
        return f"token_type_ids must be below {rows} for this model. Does the tokenizer match it?"
    if re.search(r"tok|word|wte|vocab|^shared$", name) or (not name and rows >= 10_000):
        return (
            "the tokenizer has more tokens than the embedding has rows. Use the model's own "
            "tokenizer, or after adding tokens call model.resize_token_embeddings(len(tokenizer))."
        )
    return for_indices(values, rows)


def for_range(values: Values, low: float | None, high: float | None) -> str | None:
    if values.nans:
        return _NAN
    if values.bad is None or values.extremes is None:
        return None
    smallest, largest = values.extremes
    if math.isinf(smallest) or math.isinf(largest):
        return _OVERFLOW if values.dtype == "float16" else None
    is_float = "float" in values.dtype
    if is_float and all(_is_rounding(end, (low, high), values.dtype) for end in values.bad):
        return (
            f"the value misses the bound only by {values.dtype}'s rounding, and comparisons are "
            "exact. Clamp the values, or widen the bound a little."
        )
    if (low, high) != (0, 1):
        return None
    if values.bad == (255, 255) and values.good == (0, 0):
        return _MASK
    if smallest >= 0 and largest == 255:
        return "these look like pixel values from 0 to 255. Divide them by 255."
    if is_float and smallest < 0 and not all(float(end).is_integer() for end in values.bad):
        return (
            "these look like logits, not probabilities. Apply sigmoid or softmax first, or use a "
            "loss that takes logits (BCEWithLogitsLoss)."
        )
    return None


def _is_rounding(value: float, bounds: tuple[float | None, ...], dtype: str) -> bool:
    precision = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 2**-23}.get(dtype, 2**-52)
    return any(bound and abs(value - bound) <= 2 * precision * abs(bound) for bound in bounds)
