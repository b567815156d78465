"""explain()."""

import os
from typing import IO

from .result import Explanation


def explain(
    text: str | bytes | os.PathLike[str] | IO[str] | IO[bytes] | BaseException,
) -> Explanation:
    """Say what a log or a traceback means. A str is the log itself; name a file with a Path."""
    from . import diagnosis

    return diagnosis.diagnose(text)
