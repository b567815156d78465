"""The driver calls that cudadbg makes, each ready to be tried in any state of the context."""

import ctypes
import mmap
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p
from functools import partial

from .gpu import Gpu, image, new_event, new_stream, pack, raw

_DEVICE_ORDINAL = 9  # CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL


def prepared(gpu: Gpu) -> dict[str, Callable[[], int]]:
    """Each call by name. It returns its CUresult, and uses an idle stream of its own."""
    idle, kernel = new_stream(), gpu.kernels["harmless"]
    event, spare_event = new_event(idle), new_event(idle)
    raw.call("cuStreamSynchronize", idle)
    memory, page = raw.upload([0]), (c_uint64 * 512).from_buffer(mmap.mmap(-1, 4096))
    module = raw.get("cuModuleLoadData", image("small.cubin"))
    text = ctypes.create_string_buffer(256)

    def out() -> object:
        return byref(c_uint64())

    arguments = {
        "cuInit": (0,),
        "cuDriverGetVersion": (out(),),
        "cuGetErrorName": (700, out()),
        "cuDeviceGetCount": (out(),),
        "cuDeviceGet": (out(), 0),
        "cuDeviceGetAttribute": (out(), 75, 0),
        "cuDeviceGetName": (text, len(text), 0),
        "cuDeviceGetPCIBusId": (text, len(text), 0),
        "cuDeviceTotalMem_v2": (out(), 0),
        "cuDevicePrimaryCtxGetState": (0, out(), out()),
        "cuDevicePrimaryCtxRetain": (out(), 0),
        "cuCtxGetCurrent": (out(),),
        "cuCtxGetDevice": (out(),),
        "cuCtxGetId": (gpu.context, out()),
        "cuCtxSetCurrent": (gpu.context,),
        "cuCtxPushCurrent_v2": (gpu.context,),
        "cuCtxPopCurrent_v2": (out(),),
        "cuThreadExchangeStreamCaptureMode": (byref(c_int(raw.GLOBAL)),),
        "cuFuncGetName": (byref(c_char_p()), kernel),
        "cuPointerGetAttributes": (
            1,
            byref(c_int(_DEVICE_ORDINAL)),
            (c_void_p * 1)(ctypes.addressof(text)),
            memory,
        ),
        "cuMemGetInfo_v2": (out(), out()),
        "cuMemHostGetDevicePointer_v2": (out(), gpu.page.host, 0),
        "cuMemHostRegister_v2": (page, 4096, raw.PORTABLE_AND_MAPPED),
        "cuModuleLoadData": (out(), image("small.cubin")),
        "cuModuleGetFunction": (out(), module, b"cudadbg_mark"),
        "cuStreamCreate": (out(), raw.NON_BLOCKING),
        "cuStreamIsCapturing": (idle, out()),
        "cuStreamQuery": (idle,),
        "cuEventCreate": (out(), 2),
        "cuEventQuery": (event,),
        "cuEventRecord": (event, idle),
        "cuEventDestroy_v2": (spare_event,),
        "cuStreamWriteValue32_v2": (idle, gpu.page.address + 16, 1, 0),
        "cuMemcpyDtoHAsync_v2": (gpu.page.host + 24, memory, 8, idle),
        "cuLaunchKernel": (kernel, 1, 1, 1, 1, 1, 1, 0, idle, pack(0)[0], None),
        "cuStreamSynchronize": (idle,),
        "cuCtxSynchronize": (),
    }
    return {name: partial(raw.status, name, *values) for name, values in arguments.items()}
