"""Lets a library that holds its own copy of the CUDA runtime, as CuPy does, run on the simulator.

That copy needs the driver's private export tables. So its entry points are made to jump to the
simulator's runtime, which leaves them as far out of a recorder's sight as they were.
"""

import ctypes
import mmap
import platform
import re
import struct
import subprocess
from pathlib import Path

_process = ctypes.CDLL(None, use_errno=True)
_process.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

_JUMP = bytes.fromhex("ff2500000000")  # x86-64: jmp *0(%rip)


def _mappings():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return [(int(line.partition("-")[0], 16), line.split(maxsplit=5)[-1]) for line in lines]


def _functions(path, *options):
    command = ["nm", "--defined-only", "--print-size", *options, path]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = re.findall(r"^(\w+) (\w+) [tT] (cuda[A-Z]\w*)$", listing, re.MULTILINE)
    return {name: (int(offset, 16), int(size, 16)) for offset, size, name in found}


def _write_code(address, code):
    page = address - address % mmap.PAGESIZE
    length, usual = address + len(code) - page, mmap.PROT_READ | mmap.PROT_EXEC
    if _process.mprotect(page, length, usual | mmap.PROT_WRITE) != 0:
        raise OSError(ctypes.get_errno(), "cannot change the library's code")
    ctypes.memmove(address, code, len(code))
    _process.mprotect(page, length, usual)


def replace(path):
    """Call it once the library is loaded, and before its first CUDA call. It needs its symbols."""
    if platform.machine() != "x86_64":
        raise NotImplementedError("only x86-64 code can be changed")
    path, mappings = str(Path(path).resolve()), _mappings()
    base = min(start for start, file in mappings if file == path)
    runtime = next(file for _, file in mappings if file.endswith("/libcudasim_runtime.so"))
    runtime_base = min(start for start, file in mappings if file == runtime)
    own, simulated = _functions(path), _functions(runtime, "--dynamic")
    if not own:
        raise ValueError(f"{path} has no symbols of a CUDA runtime")
    for name in own.keys() & simulated.keys():
        jump = _JUMP + struct.pack("P", runtime_base + simulated[name][0])
        offset, size = own[name]
        if size >= len(jump):
            _write_code(base + offset, jump)
