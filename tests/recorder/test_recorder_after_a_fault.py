"""Once a fault has been seen, the hooks make no driver call: PyTorch's errors would list it."""

import contextlib

import pytest
import torch

import cudadbg
from support import SIMULATED, next_line, versions
from support.recording import ones

pytestmark = [pytest.mark.simulator, pytest.mark.child, pytest.mark.sanitized]

if SIMULATED:
    import cudasim

# PyTorch makes these once, around its first error.
PYTORCHS_SET_UP = ("cuGetProcAddress_v2", "cuDriverGetVersion", "cuInit")
GET_NAME = "cuFuncGetName" if versions.torch_is_before((2, 11)) else "cuKernelGetName"
WAYS_TO_NOTICE = {
    "a hooked wait": lambda x: torch.cuda.synchronize(),
    "a copy": lambda x: x.cpu(),
    "a wait that is not hooked": lambda x: torch.cuda.current_stream().record_event().synchronize(),
    "cudadbg itself": lambda x: cudadbg.ensure_healthy(),
}


@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize("way", WAYS_TO_NOTICE)
def test_the_programs_calls_on_a_dead_context_are_only_passed_on(way, sync):
    x, other, side = ones(2, 2), ones(device="cuda:1"), torch.cuda.Stream()
    x @ x
    cudadbg.watch(checks=False, sync=sync)
    cudasim.fault_on("softmax")
    line = next_line()
    x.softmax(0)
    with pytest.raises(RuntimeError):
        WAYS_TO_NOTICE[way](x)

    def driver_calls():
        with cudasim.call_log() as calls:
            for stream in (None, side):
                for work in (x.cos, x.cpu, other.sin, lambda: x @ x, torch.cuda.synchronize):
                    with pytest.raises(RuntimeError), torch.cuda.stream(stream):
                        work()
        return [call for call in calls if call not in PYTORCHS_SET_UP]

    watched = driver_calls()
    cudadbg.unwatch()
    assert watched == driver_calls()
    assert cudadbg.last_error().origin.lineno == line


@pytest.mark.parametrize(
    "first", ["cuStreamIsCapturing", "cuCtxGetId", "cuStreamWriteValue32", GET_NAME]
)
def test_the_call_that_meets_the_fault_is_the_hooks_last(first):
    x = ones()
    cudadbg.watch(checks=False)
    x + x
    cudasim.fail_call(first, 700)
    with cudasim.call_log() as calls, contextlib.suppress(RuntimeError):
        x.cos()
    ours = [call for call in calls if call not in (*PYTORCHS_SET_UP, "cuDevicePrimaryCtxGetState")]
    assert ours[-1].startswith(first) and cudasim.context_error() == 700


def test_the_first_refused_call_is_where_the_fault_was_noticed():
    x = ones()
    cudadbg.watch(checks=False)
    cudasim.fault_on("softmax")
    x.softmax(0)
    with contextlib.suppress(RuntimeError):
        line = next_line()
        torch.cuda.current_stream().record_event().synchronize()
    with contextlib.suppress(RuntimeError):
        x + x
    assert cudadbg.last_error().noticed_at.lineno == line


def test_recording_goes_on_once_a_gpu_that_was_spared_accepts_a_launch():
    cudasim.configure(spread_faults=False)
    x, spared = ones(), ones(device="cuda:1")
    cudadbg.watch(checks=False)
    cudasim.fault_on("softmax")
    with pytest.raises(RuntimeError):
        x.softmax(0).cpu()
    spared + spared
    before = cudasim.counts()["markers"]
    spared + spared
    assert cudasim.counts()["markers"] > before
