"""Finds the topics, and runs each in a process of its own."""

import ast
import contextlib
import dataclasses
import functools
import importlib
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

from ._harness import SIMULATED

ROOT = Path(__file__).resolve().parents[1]

_FIND_GPU = """
import ctypes
cuda, name = ctypes.CDLL("libcuda.so.1"), ctypes.create_string_buffer(256)
assert cuda.cuInit(0) == cuda.cuDeviceGetName(name, 256, 0) == 0
print(name.value.decode())
"""


def topics() -> dict[str, str]:
    """Each topic's NEEDS. It is read without importing the topic, which may import PyTorch."""
    found = {}
    for path in sorted(Path(__file__).parent.glob("[!_]*.py")):
        for statement in ast.parse(path.read_text()).body:
            if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "NEEDS":
                found[path.stem] = ast.literal_eval(statement.value)
        if found.get(path.stem) not in ("host", "gpu", "real gpu", "simulator"):
            raise SystemExit(f"{path} needs a valid NEEDS: see benchmarks/__init__.py")
    return found


@functools.cache
def real_gpu() -> str | None:
    if SIMULATED:
        return None
    done = subprocess.run([sys.executable, "-c", _FIND_GPU], capture_output=True, text=True)
    return done.stdout.strip() or None


def machine() -> dict[str, Any]:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    facts = {
        "cpu": model[1] if model else platform.machine(),
        "cores": os.cpu_count(),
        "gpu": real_gpu(),
        "python": platform.python_version(),
    }
    for package in ("numpy", "torch"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    return facts


def place(needs: str) -> str | None:
    """The label of a topic's figures, or None if it cannot run here."""
    if needs == "host":
        return "host"
    if needs != "simulator" and real_gpu():
        return "GPU"
    return None if needs == "real gpu" else "simulated"


def plan(topic: str) -> tuple[dict[str, Any], list[str]]:
    """The topic's empty result, and Python's arguments for measuring it, if that can be done here.

    They need one more: the file that gets each figure as a line of JSON.
    """
    where = place(topics()[topic])
    status = "not reached" if where else "not measured: no GPU"
    result = {"topic": topic, "where": where or "GPU", "status": status, "figures": []}
    simulator = ["tests/sim/run.py", "--no-arithmetic"] if where == "simulated" else []
    return result, [*simulator, "-m", __name__, topic] if where else []


def run(topic: str, timeout: float | None = None) -> dict[str, Any]:
    """The figures of a topic that fails or runs out of time are kept, as far as it got."""
    result, arguments = plan(topic)
    if not arguments:
        return result
    with tempfile.NamedTemporaryFile("r") as lines:
        command = [sys.executable, *arguments, lines.name]
        child = subprocess.Popen(command, cwd=ROOT, stdout=sys.stderr, process_group=0)
        try:
            status = f"failed with status {child.returncode}" if child.wait(timeout) else "done"
        except subprocess.TimeoutExpired:
            status = "cut: out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        figures = [json.loads(line) for line in lines if line.endswith("\n")]
    return result | {"status": status, "figures": figures}


def _measure(topic: str, path: str) -> None:
    with open(path, "w") as lines:
        for figure in importlib.import_module(f"benchmarks.{topic}").measure():
            record = {**dataclasses.asdict(figure), "ratio": figure.ratio, "met": figure.met}
            print(json.dumps(record), file=lines, flush=True)


if __name__ == "__main__":
    _measure(*sys.argv[1:])
