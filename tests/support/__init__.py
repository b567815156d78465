"""What the tests share."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SIMULATED = os.environ.get("CUDASIM") == "1"


def next_line():
    """The number of the line after the caller's."""
    return sys._getframe(1).f_lineno + 1
