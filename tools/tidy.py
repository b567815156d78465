"""Runs clang-tidy on the files that are named, each with the flags of its own build.

python tools/tidy.py csrc/checks/simd.c tests/sim/core/work.cpp

Headers are checked through the files that include them. Build the extension first.
"""

import functools
import os
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import toolkit

ROOT = Path(__file__).resolve().parents[1]
GENERATED = ROOT / "build" / "generated"


@functools.cache
def simulator_includes() -> list[str]:
    command = [sys.executable, str(ROOT / "tests/sim/run.py"), "--include-flags"]
    return subprocess.check_output(command, text=True).split()


def flags_for(source: Path) -> list[str] | None:
    if source.suffix == ".c":
        folders = [sysconfig.get_path("include"), numpy.get_include(), GENERATED]
        includes = [f"-isystem{folder}" for folder in (*folders, toolkit.cuda_include())]
        return ["-std=c11", "-D_GNU_SOURCE", f"-I{ROOT / 'csrc'}", *includes]
    # One that includes PyTorch's headers is written for an older PyTorch than is installed.
    if source.suffix == ".cpp" and "#include <ATen/" not in source.read_text():
        return ["-std=c++17", *simulator_includes()]
    # As the simulator compiles it. A file that launches kernels itself needs nvcc.
    if source.suffix == ".cu" and "<<<" not in source.read_text():
        return ["-xc++", "-std=c++17", "-include", str(ROOT / "tests/sim/device/shim.h")]
    return None


def is_clean(source: Path) -> bool:
    flags = flags_for(source)
    if flags is None:
        return True
    command = ["clang-tidy", "--quiet", str(source), "--", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        print(done.stdout or done.stderr, end="", flush=True)
    return done.returncode == 0


def main() -> int:
    if not GENERATED.is_dir():
        subprocess.check_call([sys.executable, "setup.py", "--quiet", "build_ext", "-i"], cwd=ROOT)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return not all(list(pool.map(is_clean, map(Path, sys.argv[1:]))))


if __name__ == "__main__":
    sys.exit(main())
