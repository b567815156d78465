"""explain() on large logs, in the page cache."""

import functools
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path

import cudadbg

from ._harness import Figure, best_samples

NEEDS = "host"

_ASSERT = (
    "../aten/src/ATen/native/cuda/Loss.cu:250: nll_loss_forward_reduce_cuda_kernel_2d: block: "
    "[0,0,0], thread: [5,0,0] Assertion `t >= 0 && t < n_classes` failed.\n"
)
_STEP = "epoch 3 step 1200/50000 loss=0.2513 lr=3.0e-04 grad_norm=1.27 tokens/s=48211"
SHAPES = {
    "plain lines": f"{_STEP}\n",
    "prefixed lines": f"[rank0]: 2025-03-04 10:00:01,123 INFO {_STEP}\n",
    "no newline": f"{_STEP} ",
    "all asserts": _ASSERT,
}


def _write(path: Path, line: str, mebibytes: int) -> None:
    block = line * (2**20 // len(line))
    with path.open("w") as file:
        file.writelines([*[block] * mebibytes, _ASSERT])


def _explain(path: Path) -> None:
    assert "nll_loss" in cudadbg.explain(path).ops


def _read_lines(path: Path) -> None:
    with path.open() as file:
        assert sum("Assertion" in line for line in file)


def _seconds(function: Callable[[Path], None], path: Path) -> float:
    start = time.process_time()
    function(path)
    return time.process_time() - start


def _peak_memory(path: Path) -> int:
    tracemalloc.start()
    _explain(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def measure(mebibytes: int = 32) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        large, small = Path(folder, "large.log"), Path(folder, "small.log")
        for shape, line in SHAPES.items():
            _write(large, line, mebibytes)
            _write(small, line, mebibytes // 4)
            runs = [(_explain, large), (_explain, small), (_read_lines, large)]
            samplers = [functools.partial(_seconds, *run) for run in runs]
            ours, quarter, loop = best_samples(*samplers, seconds=0, rounds=2)
            name = f"explain, {mebibytes} MiB, {shape}"
            yield Figure(name, ours, "a quarter of it, times 4", 4 * quarter, at_most=1.5)
            yield Figure(name, ours, "a Python loop that seeks one word", loop)
        peaks = _peak_memory(large), _peak_memory(small)
        yield Figure(f"{name}, memory", peaks[0], "a quarter of it", peaks[1], "B", at_most=1.1)
