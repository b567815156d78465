"""What a trial works with: the driver through ctypes, so that its process starts fast."""

import ctypes
import os
import sys
import time
from ctypes import byref, c_int, c_uint64, c_void_p
from pathlib import Path

from support import ROOT, faults

sys.path.append(str(ROOT / "tests/sim/python"))
from cudasim import raw  # only a thin wrapper of libcuda.so.1, real or not

NOT_READY = 600
NOWHERE = 0x7E0000000000  # as in bad_kernels.cu
# At 2 GHz. A slower clock makes every spin longer, but none waits for the host.
CYCLES_PER_MS = 2_000_000


def image(name):
    """A file that kernels.py made."""
    return Path(os.environ["HARDWARE_FILES"], name).read_bytes()


def attribute(number):
    value = c_int()
    raw.call("cuDeviceGetAttribute", byref(value), number, 0)
    return value.value


def capability():
    return attribute(75) * 10 + attribute(76)


def new_stream():
    return raw.get("cuStreamCreate", raw.NON_BLOCKING)


def new_event(stream):
    event = raw.get("cuEventCreate", 2)  # without timing
    raw.call("cuEventRecord", event, stream)
    return event


def poll(stream, seconds, until):
    """Queries `stream` until `until(code)` or the time is up, and returns the last code."""
    deadline = time.perf_counter() + seconds
    while not until(code := raw.status("cuStreamQuery", stream)) and time.perf_counter() < deadline:
        time.sleep(0.0001)
    return code


def is_fault(code):
    return code not in (0, NOT_READY)


def pack(*words):
    """One kernel parameter made of 64-bit words, as cuLaunchKernel takes it."""
    parameter = (c_uint64 * len(words))(*words)
    return (c_void_p * 1)(ctypes.cast(parameter, c_void_p)), parameter


class Gpu:
    """The first GPU, with a stream, a page for markers, and every kernel loaded."""

    def __init__(self):
        self.context = raw.push_context()
        self.stream = new_stream()
        self.page = raw.RegisteredPage()
        ours = raw.get("cuModuleLoadData", image("small.cubin"))
        bad = raw.get("cuModuleLoadData", image("bad_kernels.cubin"))
        self.kernels = {
            name: raw.get("cuModuleGetFunction", bad, f"_Z{len(name)}{name}y".encode())
            for name in ("harmless", *faults.CODES)
        }
        for name in ("spin", "mark"):
            self.kernels[name] = raw.get("cuModuleGetFunction", ours, f"cudadbg_{name}".encode())
        # A kernel's first launch may wait for the GPU. Given 0, the assert holds.
        for name in ("harmless", "spin", "bad_assert"):
            self.launch(name, 0)
        self.wait()

    def launch(self, name, *words, stream=None):
        parameters, _keep_alive = pack(*words)
        shape = (1, 1, 1, 1, 1, 1, 0)
        stream = stream or self.stream
        raw.call("cuLaunchKernel", self.kernels[name], *shape, stream, parameters, None)

    def spin(self, milliseconds, stream=None):
        self.launch("spin", int(milliseconds * CYCLES_PER_MS), stream=stream)

    def fault(self, kind):
        faults.arm(kind)
        self.launch(kind, NOWHERE)

    def mark(self, value, address=None, stream=None):
        address = address or self.page.address
        raw.call("cuStreamWriteValue32_v2", stream or self.stream, address, value, 0)

    @property
    def marker(self):
        return self.page.words[0]

    def wait(self):
        raw.call("cuStreamSynchronize", self.stream)

    def begin_capture(self):
        raw.call("cuStreamBeginCapture_v2", self.stream, raw.GLOBAL)

    def end_capture(self):
        """Returns the CUresult, and the graph ready to launch if that is 0."""
        graph = c_uint64()
        if code := raw.status("cuStreamEndCapture", self.stream, byref(graph)):
            return code, None
        return 0, raw.get("cuGraphInstantiateWithFlags", graph.value, 0)

    def replay(self, graph):
        raw.call("cuGraphLaunch", graph, self.stream)
        self.wait()
