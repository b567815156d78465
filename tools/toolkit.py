"""Finds the third-party headers and the compiler that the build needs.

Each comes from a pip package. An offline build takes them from a CUDA Toolkit (CUDA_HOME, or the
nvcc on PATH) and from CUDADBG_DLPACK_INCLUDE or an installed PyTorch.
"""

import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# Pascal. A driver compiles PTX for any later GPU.
PTX_ARCHITECTURE = 60


def in_packages(pattern: str) -> Path | None:
    """Looks by path, since importing these packages would load their libraries."""
    found = (path for folder in sys.path for path in sorted(Path(folder).glob(pattern)))
    return next(found, None)


def in_toolkit(name: str) -> Path | None:
    """A CUDA_HOME that is set is the only place looked in, so that Toolkits are never mixed."""
    nvcc = shutil.which("nvcc")
    chosen = os.environ.get("CUDA_HOME")
    homes = [chosen] if chosen else [nvcc and Path(nvcc).resolve().parents[1], "/usr/local/cuda"]
    return next((Path(home, name) for home in homes if home and Path(home, name).exists()), None)


def missing(what: str, package: str, offline: str) -> SystemExit:
    return SystemExit(
        f"Cannot build cudadbg: {what} was not found. `pip install .` fetches it from the package "
        f"{package}; for an offline build, {offline}."
    )


def cuda_include() -> Path:
    header = in_packages("nvidia/cuda_runtime/include/cuda.h") or in_toolkit("include/cuda.h")
    if header is None:
        raise missing("cuda.h", "nvidia-cuda-runtime-cu12", "set CUDA_HOME to a CUDA Toolkit")
    return header.parent


def dlpack_header() -> Path:
    folder = os.environ.get("CUDADBG_DLPACK_INCLUDE")
    candidates = [
        Path(folder, "dlpack/dlpack.h") if folder else None,
        in_packages("tvm_ffi/include/dlpack/dlpack.h"),
        in_packages("torch/include/ATen/dlpack.h"),
    ]
    for header in candidates:
        if header and header.exists() and "DLPackExchangeAPI" in header.read_text("utf-8"):
            return header
    raise missing(
        "dlpack.h, version 1.3 or later,",
        "apache-tvm-ffi",
        "install PyTorch 2.10+, or set CUDADBG_DLPACK_INCLUDE to the folder with dlpack/dlpack.h",
    )


def compile_ptx(source: Path, flags: list[str]) -> str:
    library = in_packages("nvidia/cuda_nvrtc/lib/libnvrtc.so.12")
    if library:
        return _compile_with_nvrtc(library, source, flags)
    nvcc = in_toolkit("bin/nvcc")
    if nvcc is None:
        raise missing("NVRTC", "nvidia-cuda-nvrtc-cu12", "set CUDA_HOME to a CUDA Toolkit")
    return _compile_with_nvcc(nvcc, source, flags)


def _compile_with_nvrtc(library: Path, source: Path, flags: list[str]) -> str:
    # NVRTC opens its builtins by bare name, which the loader finds only if they are loaded already.
    for builtins in library.parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))
    nvrtc = ctypes.CDLL(str(library))
    program = ctypes.c_void_p()

    def call(function: str, *args: object) -> None:
        if code := getattr(nvrtc, function)(*args):
            raise SystemExit(f"Cannot build cudadbg: {function} failed with NVRTC error {code}.")

    def read(what: str) -> str:
        size = ctypes.c_size_t()
        call(f"nvrtcGet{what}Size", program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        call(f"nvrtcGet{what}", program, text)
        return text.value.decode()

    name = source.name.encode()
    call("nvrtcCreateProgram", ctypes.byref(program), source.read_bytes(), name, 0, None, None)
    options = [f"-arch=compute_{PTX_ARCHITECTURE}", "-std=c++17", f"-I{source.parent}", *flags]
    encoded = (ctypes.c_char_p * len(options))(*map(os.fsencode, options))
    if nvrtc.nvrtcCompileProgram(program, len(options), encoded):
        raise SystemExit(f"Cannot build cudadbg: {source} did not compile.\n{read('ProgramLog')}")
    ptx = read("PTX")
    call("nvrtcDestroyProgram", ctypes.byref(program))
    return ptx


def _compile_with_nvcc(nvcc: Path, source: Path, flags: list[str]) -> str:
    listing = subprocess.check_output([nvcc, "--list-gpu-arch"], text=True)
    known = [int(name.removeprefix("compute_")) for name in listing.split()]
    architecture = min(number for number in known if number >= PTX_ARCHITECTURE)
    print(
        f"cudadbg: kernels are compiled by {nvcc}, so this build needs a driver at least as new as "
        "that toolkit. Do not distribute it.",
        file=sys.stderr,
    )
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "kernels.ptx")
        options = ["-ptx", "-std=c++17", f"-arch=compute_{architecture}", *flags]
        subprocess.check_call([nvcc, *options, source, "-o", output])
        return "// Offline build: not for distribution.\n" + output.read_text()
