"""Real bad kernels. Use them only in a child process. On the simulator they fault by name."""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from . import ROOT, SIMULATED

# What the simulator reports for each. A real GPU may choose another sticky code for the last two.
CODES = {
    "bad_load": 700,
    "bad_store": 700,
    "bad_assert": 710,
    "misaligned": 716,
    "bad_shared": 700,
    "bad_trap": 719,
}


def _in_packages(pattern):
    return next((path for folder in sys.path for path in sorted(Path(folder).glob(pattern))), None)


def tool(name):
    """nvcc or ptxas, from a pip package or from a CUDA Toolkit."""
    found = _in_packages(f"nvidia/cu*/bin/{name}") or shutil.which(name)
    found = found or shutil.which(name, path="/usr/local/cuda/bin")
    assert found, f"{name} was not found: install the test requirements, or a CUDA Toolkit"
    return str(found)


@functools.cache
def extension_path(runtime_kind="shared"):
    """The path of bad_kernels.cu as a shared library, with a "shared" or "static" CUDA runtime."""
    source = Path(__file__).with_name("bad_kernels.cu")
    nvcc = tool("nvcc")
    digest = hashlib.sha256(source.read_bytes() + nvcc.encode()).hexdigest()[:16]
    library = ROOT / "build" / "tests" / f"bad_kernels_{runtime_kind}_{digest}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")
        # The pip packages have no unversioned libcudart.so for `-cudart shared` to find.
        runtime = sorted(Path(nvcc).parents[1].glob("lib*/libcudart.so.*"))
        link = ["-cudart", runtime_kind]
        if runtime and runtime_kind == "static":
            link += ["-L", runtime[0].parent]
        elif runtime:
            link = ["-cudart", "none", "-Xlinker", f"{runtime[0]},-rpath,{runtime[0].parent}"]
        flags = ["-shared", "-Xcompiler", "-fPIC", "-arch=sm_75", *link]
        subprocess.run([nvcc, *flags, source, "-o", draft], check=True)
        draft.replace(library)
    return library


@functools.cache
def extension():
    library = ctypes.CDLL(str(extension_path()))
    library.launch.argtypes = [ctypes.c_char_p, ctypes.c_void_p]
    return library


def arm(kernel):
    """Call before launching `kernel` through extension()."""
    if SIMULATED and kernel in CODES:
        import cudasim

        cudasim.fault_on(kernel, code=CODES[kernel])


def launch(kernel="bad_store"):
    """Queues one kernel on PyTorch's current stream, and does not wait for it."""
    import torch

    torch.empty(1, device="cuda")
    arm(kernel)
    code = extension().launch(kernel.encode(), torch.cuda.current_stream().cuda_stream)
    assert code == 0, f"launching {kernel} gave {code}"


def revive():
    """Simulator only: undoes a fault, and makes cudadbg forget it, as a new process would."""
    import cudasim

    from cudadbg._process import lifecycle

    cudasim.revive()
    lifecycle.reset()
