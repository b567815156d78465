"""Compiles what the trials load: python -m hardware.kernels FOLDER CAPABILITY

It uses NVRTC, which comes with PyTorch, so the trials need neither nvcc nor a built cudadbg.
"""

import ctypes
import os
import sys
from pathlib import Path

from support import ROOT


def _load_nvrtc():
    """The newest, since an older one may not know this GPU."""
    folders = [folder for entry in sys.path for folder in Path(entry).glob("nvidia/cu*/lib")]
    folders.append(Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "lib64"))
    found = [path for folder in folders for path in folder.glob("libnvrtc.so.[0-9][0-9]")]
    if not found:
        sys.exit("NVRTC was not found: install PyTorch's CUDA build, or set CUDA_HOME")
    library = max(found, key=lambda path: path.name)
    # NVRTC opens its builtins by bare name, which the loader finds only if they are loaded already.
    for builtins in library.parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))
    return ctypes.CDLL(str(library))


def _compile(nvrtc, source, output, *options):
    """`output` is "PTX" or "CUBIN"."""
    program = ctypes.c_void_p()

    def read(what):
        size = ctypes.c_size_t()
        nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
        data = ctypes.create_string_buffer(size.value)
        nvrtc[f"nvrtcGet{what}"](program, data)
        return data.raw

    name = source.name.encode()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), name, 0, None, None)
    options = [os.fsencode(option) for option in ("-std=c++17", f"-I{source.parent}", *options)]
    if nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
        sys.exit(f"{source} did not compile:\n{read('ProgramLog').decode()}")
    return read(output)


def main(folder, capability):
    nvrtc = _load_nvrtc()
    small = ROOT / "csrc/kernels/kernels.cu", "-DSMALL_KERNELS_ONLY"
    # The trials run cubins, since a driver refuses the PTX of a newer NVRTC. Line information puts
    # the PTX in the cubin, where the simulator reads it.
    for name, output, source, *options in [
        ("small.ptx", "PTX", *small),
        ("small.cubin", "CUBIN", *small, "-lineinfo"),
        ("bad_kernels.cubin", "CUBIN", ROOT / "tests/support/bad_kernels.cu"),
    ]:
        compiled = _compile(nvrtc, source, output, f"-arch=sm_{capability}", *options)
        Path(folder, name).write_bytes(compiled)


if __name__ == "__main__":
    main(*sys.argv[1:])
