"""A kernel that copies one word, `*to = *from`, and so really faults on a bad pointer.

It is PTX, which a real driver compiles and the simulator interprets. Its name gives its types.
"""

import ctypes
import struct
from ctypes import c_uint, c_uint64, c_void_p

import torch

from . import ptx_kernels

TYPED = "_Z4copyiPfPKf"  # copy(int, float *, const float *)
UNTYPED = "copy"
WAYS = ("plain", "ex", "cooperative", "extra", "library")
_BUFFER, _BUFFER_SIZE = 1, 2


class _Config(ctypes.Structure):
    _fields_ = [
        ("shape", c_uint * 7),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    ]


def _ptx(name):
    return f"""{ptx_kernels.HEADER}
    .visible .entry {name}(.param .u32 count, .param .u64 to, .param .u64 from) {{
        .reg .b64 d<2>; .reg .b32 word;
        ld.param.u64 d0, [to];
        ld.param.u64 d1, [from];
        ld.global.u32 word, [d1];
        st.global.u32 [d0], word;
        ret;
    }}
    """.encode()


def load(name=TYPED, way="plain"):
    """Returns copy(to, from), which takes tensors or addresses, and uses PyTorch's stream."""
    driver = ptx_kernels.driver()
    if way == "library":
        module = driver.get("cuLibraryLoadData", _ptx(name), 0, 0, 0, 0, 0, 0)
        kernel = driver.get("cuLibraryGetKernel", module, name.encode())
    else:
        module = driver.get("cuModuleLoadData", _ptx(name))
        kernel = driver.get("cuModuleGetFunction", module, name.encode())

    def copy(*operands):
        addresses = [x.data_ptr() if isinstance(x, torch.Tensor) else x for x in operands]
        packed = ctypes.create_string_buffer(struct.pack("iQQ", 1, *addresses), 24)
        each = (c_void_p * 3)(*(ctypes.addressof(packed) + offset for offset in (0, 8, 16)))
        stream, shape = torch.cuda.current_stream().cuda_stream, (1, 1, 1, 1, 1, 1, 0)
        if way == "ex":
            driver.call("cuLaunchKernelEx", ctypes.byref(_Config(shape, stream)), kernel, each, 0)
        elif way == "cooperative":
            driver.call("cuLaunchCooperativeKernel", kernel, *shape, stream, each)
        elif way == "extra":
            size = c_uint64(len(packed))
            extra = (_BUFFER, ctypes.addressof(packed), _BUFFER_SIZE, ctypes.addressof(size), 0)
            driver.call("cuLaunchKernel", kernel, *shape, stream, 0, (c_void_p * 5)(*extra))
        else:
            driver.call("cuLaunchKernel", kernel, *shape, stream, each, 0)

    copy.module, copy.kernel = module, kernel
    return copy
