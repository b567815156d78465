"""Ways to make the simulated GPU misbehave, and to undo them."""

import ctypes
import itertools
import os
import sys
import traceback

from . import native
from .observe import parse_launch

_PACKAGE = os.path.dirname(__file__)
_fault_numbers = itertools.count()
_armed = {}


class Fault:
    """What fault_on() returns. Both fields are None until a launch has been chosen."""

    def __init__(self):
        self.launch = None
        self.stack = None  # the launching thread's Python frames, outermost first

    @property
    def name(self):
        return self.launch and self.launch.name


@native.TrapCallback
def _on_trap(number, record):
    fault = _armed.pop(number)
    frames = [
        (frame, line)
        for frame, line in traceback.walk_stack(sys._getframe())
        if not frame.f_code.co_filename.startswith(_PACKAGE)
    ]
    fault.stack = traceback.StackSummary.extract(reversed(frames), lookup_lines=False)
    fault.launch = parse_launch(record)


def fault_on(pattern, code=700, skip=0, *, own_kernels=True):
    """Makes a launch fault when it runs: the first whose name has `pattern`, after `skip` of them.

    Case is ignored, "|" separates alternatives, and "" matches every launch, copy and memset.
    With own_kernels=False, the kernels that really run are neither counted nor chosen.
    """
    number = next(_fault_numbers)
    fault = _armed[number] = Fault()
    native.set_trap(number, pattern.encode(), code, skip, own_kernels, _on_trap)
    return fault


def _handle(stream):
    return getattr(stream, "cuda_stream", stream)


def hidden_launch(name="hidden_kernel", stream=0, device=0):
    """Queues a launch that passes no hookable function, like one from a static runtime."""
    if code := native.launch(device, _handle(stream), name.encode(), False):
        raise RuntimeError(f"the launch failed with CUDA error {code}")


def fail_call(name, code, skip=0):
    """Makes one call of a driver or NVML function return `code`. A sticky one kills the context."""
    native.fail_call(name.encode(), code, skip)


class _Undo:
    """Lets a change that has already been made be used in a `with` statement."""

    def __init__(self, undo):
        self._undo = undo

    def __enter__(self):
        return None

    def __exit__(self, *exception):
        self._undo()


def block_calls(name=""):
    """Makes a driver function block until release(); by default, each that needs a context."""
    native.block_calls(name.encode())
    return _Undo(release)


def hang_stream(stream=0, device=0):
    """Queues a kernel that runs until release(). `device` says whose stream 0 is meant."""
    if not native.hang_stream(device, _handle(stream)):
        raise ValueError(f"no such stream, or device {device} has no context")
    return _Undo(release)


def hang_device(device=0):
    """Until release(), nothing on the device completes, and every stream looks busy."""
    if not native.hang_device(device):
        raise ValueError(f"device {device} has no context")
    return _Undo(release)


def release():
    """Ends every hang, and lets blocked calls go on."""
    native.release()


def revive():
    """Test equipment; no real GPU can do this. Brings every context back from a sticky error.

    It also ends hangs and captures, runs the queues dry, and cancels fault_on() and fail_call().
    """
    native.revive()
    _armed.clear()


def configure(**settings):
    """Changes the settings that environment() takes. A `with` block restores them."""
    earlier = {}
    for name, value in settings.items():
        cell = ctypes.c_int64(value)
        if not native.exchange_setting(name.encode(), cell):
            raise TypeError(f"no such setting: {name}")
        earlier[name] = cell.value
    return _Undo(lambda: configure(**earlier))


def set_memory_errors(
    device=0,
    *,
    ecc_corrected=0,
    ecc_uncorrected=0,
    rows_corrected=0,
    rows_uncorrected=0,
    rows_pending=False,
    rows_failed=False,
):
    """Sets what NVML reports for the device of that NVML index. A `with` block zeroes it again."""
    rows = (rows_corrected, rows_uncorrected, rows_pending, rows_failed)
    if not native.set_health(device, (ctypes.c_int64 * 6)(ecc_corrected, ecc_uncorrected, *rows)):
        raise ValueError(f"no device {device}")
    return _Undo(lambda: set_memory_errors(device))


def report_xid(xid, device=0):
    """Sends an Xid event to the NVML event sets that have registered the device."""
    if not native.report_xid(device, xid):
        raise ValueError(f"no device {device}")
