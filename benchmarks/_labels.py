"""The labels that several topics check, and how PyTorch users check them today."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

CLASSES = 1000
IGNORE_INDEX = -100


def labels(count: int) -> NDArray[np.int64]:
    """Valid targets. A tenth of them, at random places, are ignore_index."""
    rng = np.random.default_rng(0)
    values = rng.integers(CLASSES, size=count)
    values[rng.integers(count, size=count // 10)] = IGNORE_INDEX
    return values


def idiom(y: Any) -> bool:
    """The exact test for a bad target, in NumPy or in PyTorch."""
    return bool((((y < 0) | (y >= CLASSES)) & (y != IGNORE_INDEX)).any())
