"""The simulated driver is late, strict and unforgiving, as a real one is."""

import ctypes
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

cudasim = pytest.importorskip("cudasim")
pytestmark = pytest.mark.simulator

NOT_READY = 600


@pytest.fixture
def cu():
    from cudasim import raw

    raw.push_context()
    yield raw
    cudasim.revive()
    raw.get("cuCtxPopCurrent_v2")


@pytest.fixture
def gpu(cu):
    """Two streams, a page of registered memory, and ways to queue work."""
    page = cu.RegisteredPage()
    stream, other = (cu.get("cuStreamCreate", cu.NON_BLOCKING) for _ in range(2))
    nothing = cu.load("computes_nothing")

    def mark(value, on=stream, word=0):
        cu.call("cuStreamWriteValue32_v2", on, page.address + 8 * word, value, 0)

    def event(on=stream):
        handle = cu.get("cuEventCreate", 0)
        cu.call("cuEventRecord", handle, on)
        return handle

    yield types.SimpleNamespace(
        page=page,
        stream=stream,
        other=other,
        mark=mark,
        event=event,
        launch=lambda on=stream: cu.launch(nothing, on),
        sync=lambda on=stream: cu.status("cuStreamSynchronize", on),
    )
    cudasim.revive()
    cu.call("cuMemHostUnregister", page.host)


@pytest.fixture
def blocking(cu):
    stream = cu.get("cuStreamCreate", 0)
    yield stream
    cu.call("cuStreamDestroy_v2", stream)


def in_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def test_a_thread_without_a_context_is_refused(cu):
    assert in_thread(cu.status, "cuCtxSynchronize") == 201
    assert in_thread(cu.get, "cuCtxGetCurrent") == 0
    assert cu.status("cuCtxSynchronize") == 0


def test_unregistered_and_overrun_memory_is_refused(cu, gpu):
    word = ctypes.c_uint64()
    pageable = ctypes.addressof(word)
    assert cu.status("cuMemHostGetDevicePointer_v2", ctypes.byref(word), pageable, 0) == 1
    assert cu.status("cuPointerGetAttribute", ctypes.byref(word), 2, pageable) == 1
    assert cu.status("cuStreamWriteValue32_v2", gpu.stream, pageable, 1, 0) == 1
    assert cu.status("cuStreamWriteValue32_v2", gpu.stream, gpu.page.host, 1, 0) == 1
    assert cu.status("cuMemHostRegister_v2", gpu.page.host + 8, 8, 3) == 712
    assert cu.status("cuMemcpyDtoH_v2", pageable, cu.upload([1]) + 4, 8) == 1


def test_stale_and_foreign_handles_are_refused(cu, gpu):
    event = gpu.event()
    cu.push_context(1)
    try:
        assert gpu.launch(on=0) == 400
        assert cu.status("cuEventRecord", event, 0) == 400
    finally:
        cu.get("cuCtxPopCurrent_v2")
    cu.call("cuStreamDestroy_v2", gpu.other)
    assert gpu.sync(gpu.other) == 400


def test_stream_writes_can_be_unsupported(cu, gpu):
    arguments = gpu.stream, gpu.page.address, 1, 0
    assert cu.status("cuStreamWriteValue32", *arguments) == 801
    with cudasim.configure(stream_writes=False):
        assert cu.status("cuStreamWriteValue32_v2", *arguments) == 801
    assert cu.status("cuStreamWriteValue32_v2", *arguments) == 0


@pytest.mark.parametrize(
    ("name", "options", "code"),
    [
        ("any", {"version": "8.4"}, 0),
        ("any", {"version": "8.5"}, 222),
        ("any", {"target": 90}, 218),
        ("selftest_sum", {"parameter_bytes": 32}, 218),
    ],
)
def test_ptx_is_checked(cu, name, options, code):
    module = ctypes.byref(ctypes.c_uint64())
    with cudasim.configure(driver_version=12040):
        assert cu.status("cuModuleLoadData", module, cu.ptx(name, **options)) == code


def test_an_old_driver_lacks_newer_functions(cu):
    dlsym = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)(
        ("dlsym", ctypes.CDLL(None))
    )
    with cudasim.configure(driver_version=12020):
        assert dlsym(ctypes.CDLL("libcuda.so.1")._handle, b"cuFuncGetName") is None
    assert ctypes.string_at(cu.get("cuFuncGetName", cu.load("by_name"))) == b"by_name"


def test_polling_completes_work_late_and_only_up_to_the_event(cu, gpu):
    gpu.mark(1)
    event = gpu.event()
    gpu.mark(2)
    gpu.mark(9, on=gpu.other, word=1)
    syncs = cudasim.counts()["syncs"]
    assert (cu.status("cuEventQuery", event), gpu.page.words[0]) == (NOT_READY, 0)
    assert (cu.status("cuEventQuery", event), gpu.page.words[0]) == (0, 1)
    assert cudasim.counts()["syncs"] == syncs + 2
    assert (gpu.sync(), gpu.page.words[:2]) == (0, [2, 0])


def test_a_full_queue_forces_out_its_oldest_work(gpu):
    for value in range(1, 20001):
        gpu.mark(value)
    assert gpu.page.words[0] == 20000 - 16384


@pytest.mark.parametrize("waits", [True, False])
@pytest.mark.usefixtures("late_faults")
def test_a_missing_wait_between_streams_gives_a_wrong_answer(cu, gpu, waits):
    source, target = cu.upload([0, 0]), cu.upload([0, 0])
    cu.call("cuMemsetD8Async", source, 7, 1, gpu.other)
    if waits:
        cu.call("cuStreamWaitEvent", gpu.stream, gpu.event(gpu.other), 0)
    cu.launch(cu.load("selftest_copy_vector"), gpu.stream, target, source)
    gpu.sync()
    assert cu.download(target, 1) == [7 if waits else 0]


def test_the_legacy_stream_waits_for_blocking_streams_only(gpu, blocking):
    gpu.mark(1, on=blocking)
    gpu.mark(1, word=1)
    gpu.sync(0)
    assert gpu.page.words[:2] == [1, 0]


@pytest.mark.parametrize("overshoot", [0, 1, 2])
@pytest.mark.usefixtures("late_faults")
def test_a_fault_stops_the_queue_and_sticks(cu, gpu, overshoot):
    fault = cudasim.fault_on("NOTHING", code=716, skip=2)
    for value in range(1, 8):
        gpu.mark(value)
        assert gpu.launch() == 0
    assert fault.launch == ("computes_nothing", gpu.stream, 0, "kernel")
    assert "test_a_fault_stops_the_queue_and_sticks" in [frame.name for frame in fault.stack]
    assert cudasim.context_error() == 0
    with cudasim.configure(overshoot=overshoot):
        assert gpu.sync() == 716
    assert gpu.page.words[0] == 3 + overshoot
    assert gpu.launch(gpu.other) == cu.status("cuStreamQuery", gpu.other) == 716
    assert cu.status("cuMemGetInfo_v2", None, None) == 716
    assert cudasim.has_context()


def test_own_kernels_can_be_left_out_of_the_numbering(cu, gpu):
    fault = cudasim.fault_on("", own_kernels=False)
    with cudasim.launch_log() as log:
        cu.launch(cu.load("selftest_sum"), gpu.stream)
        cudasim.hidden_launch("unseen", gpu.other)
    assert [launch.kind for launch in log] == ["own", "library"]
    assert (fault.name, gpu.sync(), gpu.sync(gpu.other)) == ("unseen", 0, 700)


@pytest.mark.parametrize("hang", ["stream", "device", "call"])
def test_a_hang_blocks_until_released(gpu, cu, hang):
    def wait():
        cu.push_context()
        gpu.sync()

    waiter = threading.Thread(target=wait)
    gpu.mark(1, word=1)
    with {
        "stream": lambda: cudasim.hang_stream(gpu.stream),
        "device": cudasim.hang_device,
        "call": lambda: cudasim.block_calls("cuStreamSynchronize"),
    }[hang]():
        gpu.mark(1)
        waiter.start()
        waiter.join(0.1)
        assert waiter.is_alive()
        assert gpu.page.words[:2] == [0, hang == "stream"]
    waiter.join()
    assert gpu.page.words[0] == 1


def test_any_call_can_be_made_to_fail(cu):
    cudasim.fail_call("cuCtxSynchronize", 2, skip=1)
    with cudasim.call_log() as log:
        assert [cu.status("cuCtxSynchronize") for _ in range(3)] == [0, 2, 0]
    assert log == ["cuCtxSynchronize"] * 3
    cudasim.fail_call("cuMemGetInfo", 700)
    assert cu.status("cuMemGetInfo_v2", None, None) == cu.status("cuCtxSynchronize") == 700


def test_a_kernel_runs_with_its_grid(cu, gpu):
    values = [3**index % 2**50 for index in range(1000)]
    total, function = cu.upload([0]), cu.load("selftest_sum")
    assert cu.launch(function, 0, total, cu.upload(values), 1000, grid=5, block=96) == 0
    assert cu.download(total, 1) == [sum(values)]
    assert cu.launch(function, 0, block=129) == cu.launch(function, 0, grid=0) == 1


def test_blocks_run_out_of_order_and_each_module_has_its_own_globals(cu):
    for _ in range(2):
        order = cu.upload([0] * 7)
        cu.launch(cu.load("selftest_list_blocks"), 0, order, grid=7)
        blocks = cu.download(order, 7)
        assert sorted(blocks) == list(range(7))
        assert blocks not in (sorted(blocks), sorted(blocks, reverse=True))


def test_a_kernel_that_ran_early_still_shows_the_host_late(cu, gpu):
    function, one = cu.load("selftest_sum"), cu.upload([1])
    gpu.page.words[0] = 10
    cu.launch(function, gpu.stream, gpu.page.address, one, 1, block=32)
    first = gpu.event()
    cu.launch(function, gpu.stream, gpu.page.address, one, 1, block=32)
    cudasim.native.settle()
    assert gpu.page.words[0] == 10
    cu.call("cuEventSynchronize", first)
    assert gpu.page.words[0] == 11
    gpu.sync()
    assert gpu.page.words[0] == 12


@pytest.mark.parametrize(
    ("source", "code"),
    [("inside", 0), ("overrun", 700), ("freed", 700), ("host", 700), ("peer", 700), ("odd", 716)],
)
def test_a_bad_access_kills_the_context(cu, gpu, source, code):
    memory, target = cu.upload([1, 2, 3]), cu.upload([0, 0])
    if source == "freed":
        cu.call("cuMemFree_v2", memory)
    elif source == "peer":
        cu.push_context(1)
        memory = cu.upload([1, 2])
        cu.get("cuCtxPopCurrent_v2")
    address = {"overrun": memory + 16, "odd": memory + 8, "host": gpu.page.host}.get(source, memory)
    assert cu.launch(cu.load("selftest_copy_vector"), gpu.stream, target, address) == 0
    assert gpu.sync() == code


def test_mismatched_barriers_fail(cu, gpu):
    cu.launch(cu.load("selftest_mismatched_barriers"), gpu.stream, block=32)
    assert gpu.sync() == 719


def end_capture(cu, stream):
    graph = ctypes.c_uint64()
    return cu.status("cuStreamEndCapture", stream, ctypes.byref(graph)), graph.value


FORBIDDEN = {
    "query": (900, lambda cu, gpu: cu.status("cuStreamQuery", gpu.stream)),
    "wait": (900, lambda cu, gpu: gpu.sync()),
    "context wait": (900, lambda cu, gpu: cu.status("cuCtxSynchronize")),
    "captured event": (907, lambda cu, gpu: cu.status("cuEventQuery", gpu.event())),
}
UNSAFE = {
    "other query": lambda cu, gpu: cu.status("cuStreamQuery", gpu.other),
    "other event": lambda cu, gpu: cu.status("cuEventQuery", gpu.event(gpu.other)),
    "allocation": lambda cu, gpu: cu.status("cuMemAlloc_v2", (ctypes.c_uint64 * 1)(), 8),
}


@pytest.mark.parametrize("name", FORBIDDEN)
def test_waiting_for_a_capture_spoils_it_in_any_mode(cu, gpu, name):
    code, attempt = FORBIDDEN[name]
    cu.call("cuStreamBeginCapture_v2", gpu.stream, cu.RELAXED)
    assert attempt(cu, gpu) == code
    assert gpu.launch() == end_capture(cu, gpu.stream)[0] == 901


@pytest.mark.parametrize("relaxed", [False, True])
@pytest.mark.parametrize("name", UNSAFE)
def test_a_global_capture_bars_other_threads_unless_they_relax(cu, gpu, name, relaxed):
    def attempt():
        cu.push_context()
        if relaxed:
            cu.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(ctypes.c_int(cu.RELAXED)))
        return UNSAFE[name](cu, gpu)

    cu.call("cuStreamBeginCapture_v2", gpu.stream, cu.GLOBAL)
    outcome = in_thread(attempt), end_capture(cu, gpu.stream)[0]
    assert outcome == ((0, 0) if relaxed else (900, 901))


def test_the_legacy_stream_is_barred_while_a_blocking_stream_captures(cu, gpu, blocking):
    assert cu.status("cuStreamBeginCapture_v2", 0, cu.GLOBAL) == 900
    cu.call("cuStreamBeginCapture_v2", blocking, cu.GLOBAL)
    assert cu.status("cuStreamIsCapturing", 0, ctypes.byref(ctypes.c_int())) == 906
    assert gpu.launch(blocking) == 0
    assert (gpu.launch(0), end_capture(cu, blocking)[0]) == (906, 901)


@pytest.mark.parametrize("joins", [True, False])
def test_a_forked_capture_must_join(cu, gpu, joins):
    cu.call("cuStreamBeginCapture_v2", gpu.stream, cu.GLOBAL)
    cu.call("cuStreamWaitEvent", gpu.other, gpu.event(), 0)
    gpu.launch(gpu.other)
    if joins:
        cu.call("cuStreamWaitEvent", gpu.stream, gpu.event(gpu.other), 0)
    assert end_capture(cu, gpu.stream)[0] == (0 if joins else 904)


def test_captured_kernels_run_at_each_replay_only(cu, gpu):
    function, five = cu.load("selftest_sum"), cu.upload([5])
    cu.call("cuStreamBeginCapture_v2", gpu.stream, cu.GLOBAL)
    cu.launch(function, gpu.stream, gpu.page.address, five, 1, block=32)
    executable = cu.get("cuGraphInstantiateWithFlags", end_capture(cu, gpu.stream)[1], 0)
    for _ in range(3):
        cu.call("cuGraphLaunch", executable, gpu.stream)
    assert (gpu.page.words[0], gpu.sync(), gpu.page.words[0]) == (0, 0, 15)


def test_a_user_object_outlives_its_graph_its_executable_and_their_last_replay(cu, gpu):
    ended, threads = threading.Event(), []
    end = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(
        lambda _: (threads.append(threading.get_ident()), ended.set())[1]
    )
    state, graph = ctypes.c_int(), ctypes.c_uint64()
    cu.call("cuStreamBeginCapture_v2", gpu.stream, cu.GLOBAL)
    cu.call(
        "cuStreamGetCaptureInfo_v2", gpu.stream, ctypes.byref(state), 0, ctypes.byref(graph), 0, 0
    )
    user_object = cu.get("cuUserObjectCreate", 0, end, 1, 1)
    cu.call("cuGraphRetainUserObject", graph, user_object, 1, 0)
    cu.call("cuUserObjectRelease", user_object, 1)
    assert cu.status("cuUserObjectRelease", user_object, 1) == 1
    gpu.launch(gpu.stream)
    executable = cu.get("cuGraphInstantiateWithFlags", end_capture(cu, gpu.stream)[1], 0)
    cu.call("cuGraphDestroy", graph)
    cu.call("cuGraphLaunch", executable, gpu.stream)
    cu.call("cuGraphExecDestroy", executable)
    assert not ended.wait(0.05)
    gpu.sync()
    assert ended.wait(60) and threads != [threading.get_ident()]


@pytest.mark.child  # an Xid cannot be taken back
def test_nvml_reports_errors_and_only_later_xids():
    nvml = pytest.importorskip("pynvml")
    nvml.nvmlInit()
    device = nvml.nvmlDeviceGetHandleByIndex(1)
    same = nvml.nvmlDeviceGetHandleByUUID(nvml.nvmlDeviceGetUUID(device))
    with cudasim.set_memory_errors(1, ecc_uncorrected=3, rows_pending=True):
        kind = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
        assert nvml.nvmlDeviceGetTotalEccErrors(same, kind, nvml.NVML_VOLATILE_ECC) == 3
        assert tuple(nvml.nvmlDeviceGetRemappedRows(same)) == (0, 0, 1, 0)
    events = nvml.nvmlEventSetCreate()
    cudasim.report_xid(13, device=1)
    nvml.nvmlDeviceRegisterEvents(device, nvml.nvmlEventTypeXidCriticalError, events)
    cudasim.report_xid(79, device=1)
    assert nvml.nvmlEventSetWait_v2(events, 0).eventData == 79
    with pytest.raises(nvml.NVMLError_Timeout):
        nvml.nvmlEventSetWait_v2(events, 1)
    nvml.nvmlEventSetFree(events)
    nvml.nvmlShutdown()


@pytest.mark.parametrize("spreads", [True, False])
def test_a_fault_ends_the_other_gpus_once_their_earlier_work_is_done(cu, gpu, spreads):
    cu.push_context(1)
    theirs = cu.get("cuStreamCreate", cu.NON_BLOCKING)
    gpu.mark(1, on=theirs)
    cu.get("cuCtxPopCurrent_v2")
    cudasim.fault_on("computes_nothing")
    gpu.launch()
    gpu.mark(2, on=theirs)
    with cudasim.configure(spread_faults=spreads):
        assert gpu.sync() == 700
    assert (cudasim.context_error(1), gpu.page.words[0]) == ((700, 1) if spreads else (0, 0))


@pytest.mark.parametrize("is_early", [True, False])
@pytest.mark.parametrize("is_real", [True, False])
def test_the_next_launch_can_notice_a_fault(cu, gpu, is_early, is_real):
    with cudasim.configure(early_faults=is_early):
        gpu.mark(1, on=gpu.other)
        if is_real:
            assert cu.launch(cu.load("selftest_sum"), gpu.stream, 64, 64, 64) == 0
        else:
            cudasim.fault_on("computes_nothing")
            assert gpu.launch() == 0
        assert cudasim.context_error() == 0
        assert (gpu.launch(), gpu.page.words[0]) == ((700, 1) if is_early else (0, 0))
    assert gpu.sync() == 700


@pytest.mark.parametrize(("version", "load", "end"), [(12020, 900, 901), (12030, 0, 0)])
def test_an_old_driver_loads_no_module_during_a_capture(cu, gpu, version, load, end):
    handle = ctypes.byref(ctypes.c_uint64())
    cu.call("cuStreamBeginCapture_v2", gpu.stream, cu.RELAXED)
    with cudasim.configure(driver_version=version):
        assert cu.status("cuModuleLoadData", handle, cu.ptx("any")) == load
    assert cu.status("cuStreamEndCapture", gpu.stream, handle) == end
