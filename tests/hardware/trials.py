"""One trial in one process: python -m hardware.trials FUNCTION [ARGUMENT]

Each function yields facts. They are recorded as they come, so that a crash loses only later ones.
"""

import contextlib
import ctypes
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_uint, c_uint64, c_void_p

from . import calls
from .gpu import (
    Gpu,
    capability,
    image,
    is_fault,
    new_event,
    new_stream,
    pack,
    poll,
    raw,
)
from .processes import alone, record

# A spin at the head of a stream, so that the host queues everything before any of it runs.
GATE_MS = 10
NO_BARRIER = 1  # CU_STREAM_WRITE_VALUE_NO_MEMORY_BARRIER


def device():
    raw.call("cuInit", 0)
    name, version = ctypes.create_string_buffer(256), c_int()
    raw.call("cuDeviceGetName", name, len(name), 0)
    raw.call("cuDriverGetVersion", byref(version))
    yield {"name": name.value.decode(), "capability": capability(), "driver": version.value}


def hold_open(seconds):
    """Keeps the driver in use. Outside persistence mode it restarts for each lone process."""
    raw.call("cuInit", 0)
    time.sleep(float(seconds))
    return ()


def fault(kind):
    """A marker before each launch, as the recorder places them. The fourth launch faults."""
    guilty, launches, stamp = 4, 20, 0x5EED
    gpu, idle = Gpu(), new_stream()
    allocated = raw.get("cuMemHostAlloc", 4096, raw.PORTABLE_AND_MAPPED)
    gpu.mark(stamp, raw.get("cuMemHostGetDevicePointer_v2", allocated, 0))
    gpu.mark(stamp, gpu.page.address + 8)
    gpu.wait()

    with alone():
        gpu.spin(GATE_MS)
        with contextlib.suppress(RuntimeError):  # the fault came early; reported just below
            for number in range(1, launches + 1):
                gpu.mark(number)
                gpu.fault(kind) if number == guilty else gpu.launch("harmless", 0)
        queued_in_time = gpu.marker == 0
        start = time.perf_counter()
        unobserved = poll(idle, 0.05, is_fault)
    if not is_fault(unobserved):
        unobserved = poll(idle, 0.5, is_fault)
    polled = time.perf_counter()
    error = raw.status("cuStreamSynchronize", gpu.stream)
    waited = time.perf_counter() - polled

    yield {"error": error, "queued_in_time": queued_in_time}
    if not error:
        return
    yield {
        "idle_query_saw_it": is_fault(unobserved),
        # From the end of queueing, so it includes what was left of the gate.
        "idle_query_ms": (polled - start) * 1e3 if is_fault(unobserved) else None,
        # If this is long, the idle query was given up before the driver knew of the fault.
        "later_wait_ms": waited * 1e3,
        "idle_query_after_wait": raw.status("cuStreamQuery", idle),
    }
    time.sleep(0.01)  # for a marker that is still on its way
    yield {
        "registered_memory_intact": gpu.page.words[1] == stamp,
        "marker_before_fault_visible": gpu.marker >= guilty,
        # Markers that were queued too late could not have landed, and would hide an overshoot.
        "overshoot": max(gpu.marker - guilty, 0) if queued_in_time else None,
    }
    yield {"allocated_memory_intact": c_uint.from_address(allocated).value == stamp}


def dead_context(kind: str) -> Iterator[dict[str, int]]:
    """What each call returns once a wait has met the fault."""
    gpu = Gpu()
    ready = calls.prepared(gpu)
    gpu.fault(kind)
    yield {"error": raw.status("cuStreamSynchronize", gpu.stream)}
    for name, call in ready.items():
        yield {name: call()}


def first_call(variant: str) -> Iterator[dict[str, float | None]]:
    """Repeats one call behind a fault that nothing waits for, until it fails."""
    kind, name = variant.split()
    gpu = Gpu()
    call = calls.prepared(gpu)[name]
    with alone():
        gpu.fault(kind)
        start = time.perf_counter()
        while not is_fault(code := call()) and time.perf_counter() < start + 0.6:
            time.sleep(0.002)
        waited = time.perf_counter() - start
    yield {"code": code, "noticed_ms": waited * 1e3 if is_fault(code) else None}
    yield {"error": raw.status("cuStreamSynchronize", gpu.stream)}


def probe_in_capture(variant):
    """The "global" variants leave the capture mode alone, as a control."""
    mode, thread = variant.split()
    gpu, idle = Gpu(), new_stream()

    def probe():
        wanted = c_int(raw.RELAXED if mode == "relaxed" else raw.GLOBAL)
        raw.call("cuCtxPushCurrent_v2", gpu.context)
        raw.call("cuThreadExchangeStreamCaptureMode", byref(wanted))
        code = raw.status("cuStreamQuery", idle)
        raw.call("cuThreadExchangeStreamCaptureMode", byref(wanted))
        raw.get("cuCtxPopCurrent_v2")
        return code

    gpu.begin_capture()
    gpu.launch("mark", gpu.page.address, 1)
    with ThreadPoolExecutor(1) as pool:
        yield {"query": probe() if thread == "same-thread" else pool.submit(probe).result()}
    code, graph = gpu.end_capture()
    if graph:
        gpu.replay(graph)
    yield {"end_capture": code, "capture_intact": gpu.marker == 1}


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("shape", c_uint * 7),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("count", c_uint),
    )


def marker_cost(launch_kind):
    """Microseconds per launch, with each kind of marker before it. Host times include ctypes."""
    count, gpu = 200, Gpu()
    if launch_kind == "dependent" and capability() < 90:
        yield {"not_run": "dependent launch needs compute capability 9.0"}
        return
    cuda = ctypes.CDLL("libcuda.so.1")
    stream, address = c_void_p(gpu.stream), c_uint64(gpu.page.address)
    harmless, mark = c_void_p(gpu.kernels["harmless"]), c_void_p(gpu.kernels["mark"])
    zero, where, shape = pack(0), pack(address.value, 1), (1, 1, 1, 1, 1, 1, 0)
    # A CUlaunchAttribute: PROGRAMMATIC_STREAM_SERIALIZATION, allowed.
    dependent = (c_uint64 * 9)(6, 1)
    config = _LaunchConfig(shape, stream, ctypes.addressof(dependent), 1)
    launch = {
        "plain": lambda: cuda.cuLaunchKernel(harmless, *shape, stream, zero[0], None),
        "dependent": lambda: cuda.cuLaunchKernelEx(byref(config), harmless, zero[0], None),
    }[launch_kind]
    markers = {
        "no_marker": lambda: 0,
        "stream_write": lambda: cuda.cuStreamWriteValue32_v2(stream, address, 1, 0),
        "unfenced_write": lambda: cuda.cuStreamWriteValue32_v2(stream, address, 1, NO_BARRIER),
        "marker_kernel": lambda: cuda.cuLaunchKernel(mark, *shape, stream, where[0], None),
    }
    best = {}
    for name, marker in list(markers.items()) * 7:
        gpu.spin(GATE_MS)
        gate = new_event(gpu.stream)
        start = time.perf_counter()
        for _ in range(count):
            if code := marker() or launch():
                raise RuntimeError(f"queueing with {name} failed with {code}")
        times = {"host": time.perf_counter() - start}
        if raw.status("cuEventQuery", gate):  # still shut, so the GPU never waits for the host
            raw.call("cuEventSynchronize", gate)
            start = time.perf_counter()
            gpu.wait()
            times["device"] = time.perf_counter() - start
        gpu.wait()
        for side, seconds in times.items():
            best.setdefault(f"{side}_us_{name}", []).append(seconds / count * 1e6)
    yield {name: min(samples) for name, samples in best.items()}


def stream_writes():
    gpu = Gpu()

    def write(value):
        return raw.status("cuStreamWriteValue32_v2", gpu.stream, gpu.page.address, value, 0)

    code = write(1)
    gpu.wait()
    yield {"write": code, "landed": gpu.marker == 1}
    gpu.begin_capture()
    code = write(2)
    ended, graph = gpu.end_capture()
    gpu.wait()
    yield {"write_in_capture": code, "end_capture": ended, "landed_in_capture": gpu.marker == 2}
    for replay in ("first", "second") if graph else ():
        gpu.page.words[0] = 0
        gpu.replay(graph)
        yield {f"landed_in_{replay}_replay": gpu.marker == 2}


def other_stream(kind):
    """The fault waits for the tenth of another stream's steps, each about 0.1 ms long."""
    trigger, steps = 10, 300
    gpu, other = Gpu(), new_stream()
    with alone():
        gpu.spin(4 * GATE_MS, other)
        for step in range(1, steps + 1):
            gpu.spin(0.1, other)
            gpu.mark(step, stream=other)
            if step == trigger:
                event = new_event(other)
        raw.call("cuStreamWaitEvent", gpu.stream, event, 0)
        gpu.fault(kind)
        queued_in_time = gpu.marker == 0
        error = raw.status("cuStreamSynchronize", gpu.stream)
        raw.status("cuStreamSynchronize", other)
    yield {"error": error, "queued_in_time": queued_in_time}
    if error and queued_in_time:
        yield {"steps_after_fault": gpu.marker - trigger, "ran_to_its_end": gpu.marker == steps}


def jit():
    from cudadbg import _core

    os.environ["CUDA_CACHE_DISABLE"] = "1"
    raw.push_context()
    checks, small = _core.ptx()
    for name, ptx in (("small", small), ("checks", checks)):
        start = time.perf_counter()
        code = raw.status("cuModuleLoadData", byref(c_uint64()), ptx.encode())
        yield {f"load_{name}": code, f"load_{name}_ms": (time.perf_counter() - start) * 1e3}


def stall(action):
    """Does the call wait for a kernel that is running?"""
    gpu = Gpu()

    def load():
        module = raw.get("cuModuleLoadData", image("small.ptx"))
        raw.get("cuModuleGetFunction", module, b"cudadbg_mark")

    act = {
        "load": load,
        "register": raw.RegisteredPage,
        "allocate-pinned": lambda: raw.get("cuMemHostAlloc", 4096, raw.PORTABLE_AND_MAPPED),
    }[action]
    kept = []  # a registered page must stay mapped
    for name, milliseconds in (("idle", 0), ("busy", 200)):
        gpu.spin(milliseconds)
        start = time.perf_counter()
        kept.append(act())
        yield {f"{name}_ms": (time.perf_counter() - start) * 1e3}
    yield {"kernel_had_ended": raw.status("cuStreamQuery", gpu.stream) == 0}
    gpu.wait()


def launch_blocking(variant):
    """For "at-start", experiments.py sets the variable."""
    moment, value = variant.split("=")
    if moment == "after-init":
        raw.call("cuInit", 0)
    if moment == "after-context":
        raw.push_context()
    os.environ["CUDA_LAUNCH_BLOCKING"] = value
    gpu = Gpu()
    blocked = []
    for _ in range(3):  # one launch that does not block is proof; one that seems to is not
        gpu.spin(GATE_MS)
        blocked.append(raw.status("cuStreamQuery", gpu.stream) == 0)
        gpu.wait()
    yield {"blocking": all(blocked)}


def assert_text():
    gpu = Gpu()
    with tempfile.TemporaryFile() as log:

        def was_printed():
            return b"Assertion" in os.pread(log.fileno(), 4096, 0)

        saved = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            gpu.fault("bad_assert")
            yield {"query": poll(gpu.stream, 2, is_fault), "text_after_query": was_printed()}
            raw.status("cuStreamSynchronize", gpu.stream)
            yield {"text_after_wait": was_printed()}
        finally:
            os.dup2(saved, 2)


def xid(kind):
    gpu, nvml = Gpu(), ctypes.CDLL("libnvidia-ml.so.1")
    bus_id, handle, events = ctypes.create_string_buffer(32), c_void_p(), c_void_p()
    raw.call("cuDeviceGetPCIBusId", bus_id, len(bus_id), 0)
    setup = (
        nvml.nvmlInit_v2()
        or nvml.nvmlDeviceGetHandleByPciBusId_v2(bus_id, byref(handle))
        or nvml.nvmlEventSetCreate(byref(events))
        or nvml.nvmlDeviceRegisterEvents(handle, c_uint64(8), events)  # XidCriticalError
    )
    yield {"root": os.geteuid() == 0, "nvml_setup": setup}
    if setup:
        return
    gpu.fault(kind)
    error = raw.status("cuStreamSynchronize", gpu.stream)
    event = (c_uint64 * 4)()  # nvmlEventData_t: device, type, data, two instance ids
    code = nvml.nvmlEventSetWait_v2(events, event, 500)
    yield {"error": error, "nvml_wait": code, "xid": None if code else event[2]}


if __name__ == "__main__":
    for facts in globals()[sys.argv[1]](*sys.argv[2:]):
        record(**facts)
