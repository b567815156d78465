"""The driver API through ctypes, for tests that need neither PyTorch nor cudadbg."""

import ctypes
import mmap
from ctypes import byref, c_uint64, c_void_p

NON_BLOCKING = 1
PORTABLE_AND_MAPPED = 3
GLOBAL, THREAD_LOCAL, RELAXED = range(3)

_library = ctypes.CDLL("libcuda.so.1")


def status(name, *arguments):
    """Calls a function, and returns its CUresult. Each int is passed as a 64-bit word."""
    words = [c_uint64(value) if isinstance(value, int) else value for value in arguments]
    return _library[name](*words)


def call(name, *arguments):
    if code := status(name, *arguments):
        raise RuntimeError(f"{name} failed with {code}")


def get(name, *arguments):
    """For a function that returns something through its first argument."""
    result = c_uint64()
    call(name, byref(result), *arguments)
    return result.value


def push_context(device=0):
    call("cuInit", 0)
    context = get("cuDevicePrimaryCtxRetain", device)
    call("cuCtxPushCurrent_v2", context)
    return context


def upload(values):
    """New device memory that holds these 64-bit words, and no more."""
    words = (c_uint64 * len(values))(*values)
    address = get("cuMemAlloc_v2", ctypes.sizeof(words))
    call("cuMemcpyHtoD_v2", address, words, ctypes.sizeof(words))
    return address


def download(address, count):
    words = (c_uint64 * count)()
    call("cuMemcpyDtoH_v2", words, address, ctypes.sizeof(words))
    return list(words)


class RegisteredPage:
    """`words` is the host's view of it, and `address` the device's."""

    def __init__(self):
        self.words = (c_uint64 * 512).from_buffer(mmap.mmap(-1, 4096))
        self.host = ctypes.addressof(self.words)
        call("cuMemHostRegister_v2", self.host, 4096, PORTABLE_AND_MAPPED)
        self.address = get("cuMemHostGetDevicePointer_v2", self.host, 0)


def ptx(name, *, version="7.0", target=60, parameter_bytes=24, max_threads=128):
    """An empty kernel. One named in device/selftest.cu runs that source."""
    return (
        f".version {version}\n.target sm_{target}\n.address_size 64\n"
        f".visible .entry {name}(.param .align 8 .b8 parameter[{parameter_bytes}])\n"
        f".maxntid {max_threads}, 1, 1\n{{ ret; }}\n"
    ).encode()


def load(name):
    return get("cuModuleGetFunction", get("cuModuleLoadData", ptx(name)), name.encode())


def launch(function, stream, *words, grid=1, block=1):
    """Returns the CUresult. The words fill selftest.cu's Arguments."""
    parameter = (c_uint64 * 3)(*words)
    parameters = (c_void_p * 1)(ctypes.addressof(parameter))
    return status("cuLaunchKernel", function, grid, 1, 1, block, 1, 1, 0, stream, parameters, None)
