"""The import statement alone, in a fresh interpreter, with bytecode cached."""

import functools
import os
import subprocess
import sys
from collections.abc import Iterator

from ._harness import Figure, best_samples

NEEDS = "host"


def _seconds_to_import(module: str) -> float:
    code = f"from time import perf_counter as now; t = now(); import {module}; print(now() - t)"
    caching = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    return float(subprocess.check_output([sys.executable, "-c", code], env=caching))


def measure() -> Iterator[Figure]:
    samplers = [functools.partial(_seconds_to_import, name) for name in ("cudadbg", "numpy")]
    ours, numpy = best_samples(*samplers, rounds=15)
    yield Figure("import cudadbg", ours, "import numpy", numpy, at_most=1.2)
