"""Small PTX kernels, run through the driver API alone. The driver may be real or simulated."""

import ctypes
import functools
import sys

from . import ROOT

sys.path.append(str(ROOT / "tests/sim/python"))

HEADER = ".version 8.0\n.target sm_80\n.address_size 64\n"


def entry(body, name="kernel"):
    """`memory` holds the kernel's argument, `thread` its rank, and `mine` that rank's word."""
    return f"""
    .visible .entry {name}(.param .u64 argument) {{
        .reg .pred p<4>; .reg .b16 h<4>; .reg .b32 r<4>, thread; .reg .b64 d<4>, memory, mine;
        ld.param.u64 memory, [argument];
        mov.u32 r0, %ctaid.x; mov.u32 r1, %ntid.x; mov.u32 r2, %tid.x;
        mad.lo.u32 thread, r0, r1, r2;
        mad.wide.u32 mine, thread, 8, memory;
        {body}
        ret;
    }}
    """


@functools.cache
def driver():
    from cudasim import raw

    raw.push_context()
    return raw


def load(body, before=""):
    module = driver().get("cuModuleLoadData", (HEADER + before + entry(body)).encode())
    return driver().get("cuModuleGetFunction", module, b"kernel")


def launch(function, argument, grid=1, block=1, shared=0):
    """Returns the CUresult of the launch."""
    word = ctypes.c_uint64(argument)
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(word))
    shape = (grid, 1, 1, block, 1, 1, shared)
    return driver().status("cuLaunchKernel", function, *shape, 0, parameters, None)


def run(body, before="", grid=1, block=1, shared=0):
    """Returns the words that the threads leave, which start as zeros."""
    memory = driver().upload([0] * grid * block)
    assert launch(load(body, before), memory, grid, block, shared) == 0
    return driver().download(memory, grid * block)
