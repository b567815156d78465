"""Markers never spoil what a program does with a graph, and the window follows the graph."""

import contextlib
import ctypes
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_uint64

import pytest

import cudadbg
from cudadbg import _core
from support import SIMULATED, forks, resident_bytes, versions

torch = pytest.importorskip("torch")

from support import graphs  # noqa: E402
from support.graphs import FIRST, GUILTY, LAST, Chain, fault_after, texts  # noqa: E402

pytestmark = [pytest.mark.gpu, pytest.mark.child]

if SIMULATED:
    import cudasim

SETTINGS = {"unwatched": None, "watched": {}, "sync": {"sync": True}}
UPDATE_FAILED, TOPOLOGY_CHANGED = 910, 2
_kept = []  # PyTorch frees a graph's memory with its object


def switch_to(setting):
    if SETTINGS[setting] is None:
        cudadbg.unwatch()
    else:
        cudadbg.watch(checks=False, **SETTINGS[setting])


def raw_graph(function):
    _kept.append(graphs.captured(function, keep_graph=True))
    return _kept[-1].raw_cuda_graph()


def update(executable, graph, function="cudaGraphExecUpdate"):
    outcome = (c_uint64 * 3)()
    return graphs.status(function, executable, graph, outcome), outcome[0]


def parent_of(*children):
    """Gives a graph whose branches are these, and their nodes."""
    parent = graphs.get("cuGraphCreate", 0)
    return parent, [graphs.get("cuGraphAddChildGraphNode", parent, 0, 0, one) for one in children]


def forked(chain):
    """It ends in two branches, and so in two exit nodes."""
    side, x = torch.cuda.Stream(), chain.x

    def work():
        x.cos()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            chain()
        for _ in range(20):
            x.clone()
        torch.cuda.current_stream().wait_stream(side)

    return work


@pytest.mark.parametrize(("launches", "added"), [(16, 0), (17, 5), (32, 5), (33, 6), (203, 16)])
def test_how_many_nodes_a_graph_gains(launches, added):
    cudadbg.watch(checks=False)
    x = torch.ones(4, device="cuda")
    graph = raw_graph(lambda: [x.add_(1) for _ in range(launches)])
    assert len(graphs.nodes(graph)) == launches + added


def check_updates(shape, function="cudaGraphExecUpdate"):
    for before, after in itertools.product(SETTINGS, repeat=2):
        old, new = Chain(10), Chain(10)
        switch_to(before)
        executable = graphs.instantiate(shape(old))
        switch_to(after)
        graph = shape(new)
        nodes = graphs.nodes(graph)
        for _ in range(2):
            assert update(executable, graph, function) == (0, 0), (before, after)
        assert graphs.launch(executable) == graphs.status("cudaPeekAtLastError") == 0
        assert new.has_run() and not old.has_run() and graphs.nodes(graph) == nodes
        graphs.call("cudaGraphExecDestroy", executable)


SHAPES = {
    "a chain": raw_graph,
    "two streams": lambda chain: raw_graph(forked(chain)),
    "a child graph": lambda chain: parent_of(raw_graph(chain))[0],
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.sanitized
def test_an_update_works_between_any_two_settings(shape):
    check_updates(SHAPES[shape])


@pytest.mark.simulator
def test_an_update_through_an_old_driver():
    torch.ones(1, device="cuda")
    cudasim.configure(driver_version=12020)
    check_updates(SHAPES["two streams"], "cuGraphExecUpdate_v2")


@versions.needs_cuda_core
def test_an_update_through_bindings_that_were_in_use_before_watch():
    from cuda.bindings import driver

    new = Chain()
    _, executable = driver.cuGraphInstantiate(raw_graph(Chain()), 0)
    switch_to("watched")
    assert driver.cuGraphExecUpdate(executable, raw_graph(new))[0] == 0
    assert driver.cuGraphLaunch(executable, 0) == (0,) and new.has_run()


@pytest.mark.parametrize(("before", "after"), [("watched", "sync"), ("unwatched", "watched")])
@pytest.mark.sanitized
def test_a_child_graph_is_replaced_in_an_executable(before, after):
    old, new = Chain(), Chain()
    switch_to(before)
    parent, [node] = parent_of(raw_graph(old))
    executable = graphs.instantiate(parent)
    switch_to(after)
    graphs.call("cuGraphExecChildGraphNodeSetParams", executable, node, raw_graph(new))
    graphs.launch(executable)
    assert new.has_run() and not old.has_run()


@pytest.mark.parametrize("before", SETTINGS)
def test_an_update_with_other_work_fails_as_it_would_have(before):
    switch_to(before)
    old = Chain()
    executable = graphs.instantiate(raw_graph(old))
    switch_to("watched")
    assert update(executable, raw_graph(Chain(25))) == (UPDATE_FAILED, TOPOLOGY_CHANGED)
    assert graphs.launch(executable) == 0


@pytest.mark.parametrize("before", SETTINGS)
def test_after_an_update_the_lines_are_the_new_graphs(before):
    chain = Chain()
    switch_to(before)
    x = torch.ones(4, device="cuda")
    executable = graphs.instantiate(raw_graph(lambda: ([x.cos() for _ in range(51)], x.clone())))
    switch_to("watched")
    assert update(executable, raw_graph(chain)) == (0, 0)
    chain.spoil()
    fault = fault_after(graphs.launch, executable)
    lines = texts(fault.sources)
    assert GUILTY in lines and not any("cos" in line for line in lines)
    is_whole = before != "watched"
    assert (LAST in lines) == ("How far the replay got is not known" in str(fault)) == is_whole


@pytest.mark.parametrize("copy", ["clone", "child", "grandchild"])
@pytest.mark.parametrize("padding", [2, 24])
def test_a_copy_keeps_the_lines_when_its_original_is_gone(copy, padding):
    cudadbg.watch(checks=False)
    chain = Chain(padding)
    first = graph = graphs.get("cudaGraphClone", raw_graph(chain))
    if copy == "clone":
        graph = graphs.get("cudaGraphClone", graph)
    for _ in range(copy.count("child") + copy.count("grand")):
        graph = parent_of(graph)[0]
    graphs.call("cudaGraphDestroy", first)
    executable = graphs.instantiate(graph)
    graphs.call("cudaGraphDestroy", graph)
    chain.spoil()
    fault = fault_after(graphs.launch, executable)
    assert GUILTY in texts(fault.sources) and (LAST in texts(fault.sources)) == (padding == 2)
    assert fault.certainty == "likely" and "not recorded" not in str(fault)


@pytest.mark.parametrize("copies", ["executables", "children"])
@pytest.mark.sanitized
def test_copies_that_may_run_at_once_make_the_whole_graph_suspect(copies):
    cudadbg.watch(checks=False)
    chain = Chain()
    graph = raw_graph(chain)
    if copies == "children":
        graph = parent_of(graph, graph)[0]
    else:
        graphs.launch(graphs.instantiate(graph), torch.cuda.Stream())
    executable = graphs.instantiate(graph)
    chain.spoil()
    fault = fault_after(graphs.launch, executable)
    assert {FIRST, GUILTY, LAST} <= {*texts(fault.sources)} and "run at once" in str(fault)


def test_a_node_that_was_added_by_hand_is_admitted():
    innocent, chain = Chain(0), Chain(0)
    unseen = raw_graph(chain)
    cudadbg.watch(checks=False, sync=True)
    graph = raw_graph(innocent)
    graphs.get("cuGraphAddChildGraphNode", graph, 0, 0, unseen)
    executable = graphs.instantiate(graph)
    chain.spoil()
    assert "work that was not recorded" in str(fault_after(graphs.launch, executable))


def test_a_capture_into_an_existing_graph_gets_lines_and_no_markers():
    chain, stream, graph = Chain(), torch.cuda.Stream(), graphs.get("cuGraphCreate", 0)
    cudadbg.watch(checks=False)
    with torch.cuda.stream(stream):
        chain()  # so that the allocator has its blocks
        graphs.call("cuStreamBeginCaptureToGraph", stream.cuda_stream, graph, 0, 0, 0, 2)
        chain()
        graphs.call("cudaStreamEndCapture", stream.cuda_stream, byref(c_uint64()))
    assert len(graphs.nodes(graph)) == 52
    chain.spoil()
    assert GUILTY in texts(fault_after(graphs.launch, graphs.instantiate(graph)).sources)


@pytest.mark.parametrize("sync", [False, True])
def test_a_call_that_captures_nothing_needs_no_join(sync):
    cudadbg.watch(checks=False, sync=sync)
    x, side = torch.zeros(4, device="cuda"), torch.cuda.Stream()

    def work():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(16):
                x.add_(1)
        torch.cuda.current_stream().wait_stream(side)
        graphs.call("cudaMemsetAsync", x.data_ptr(), 0, 0, side.cuda_stream)

    graphs.captured(work).replay()
    assert x.tolist() == [16] * 4


class _Config(ctypes.Structure):
    _fields_ = (
        ("sizes", ctypes.c_uint * 7),
        ("stream", c_uint64),
        ("attributes", ctypes.c_void_p),
        ("count", ctypes.c_uint),
    )


def launch_with(kernel, attribute, value=1):
    attributes = (c_uint64 * 9)(attribute, value)
    stream = torch.cuda.current_stream().cuda_stream
    config = _Config((1, 1, 1, 1, 1, 1, 0), stream, ctypes.addressof(attributes), 1)
    cycles = c_uint64()
    graphs.call(
        "cuLaunchKernelEx", byref(config), kernel, (c_uint64 * 1)(ctypes.addressof(cycles)), 0
    )


def spin_kernel():
    torch.ones(1, device="cuda")
    module = graphs.get("cuModuleLoadData", _core.ptx()[1].encode())
    return graphs.get("cuModuleGetFunction", module, b"cudadbg_spin")


def places_of_markers(graph, kernel):
    def function(node):
        parameters = (c_uint64 * 16)()
        graphs.call("cuGraphKernelNodeGetParams_v2", node, parameters)
        return parameters[0]

    return [at for at, node in enumerate(graphs.nodes(graph)) if function(node) != kernel]


@pytest.mark.simulator  # a GPU before Hopper refuses the attribute
def test_a_marker_waits_for_a_launch_that_is_not_programmatic():
    overlap, kernel = 6, spin_kernel()
    cudadbg.watch(checks=False)
    graph = raw_graph(lambda: [launch_with(kernel, overlap, 14 < n < 20) for n in range(22)])
    assert places_of_markers(graph, kernel) == [20, 23, 24, 25, 26]


@pytest.mark.simulator
def test_no_marker_takes_the_programmatic_edge_of_a_kernel_and_an_update_keeps_it():
    kernel, count = spin_kernel(), c_uint64(1)
    programmatic = (ctypes.c_ubyte * 8)(1, 0, 1)

    def work():
        stream, tail = torch.cuda.current_stream().cuda_stream, ctypes.POINTER(c_uint64)()
        for number in range(18):
            if number == 16:
                state = byref(ctypes.c_int())
                graphs.call(
                    "cuStreamGetCaptureInfo_v2", stream, state, 0, 0, byref(tail), byref(count)
                )
                graphs.call(
                    "cuStreamUpdateCaptureDependencies_v2", stream, tail, programmatic, 1, 1
                )
            launch_with(kernel, 0)

    plain = graphs.instantiate(raw_graph(work))
    cudadbg.watch(checks=False)
    graph = raw_graph(work)
    assert places_of_markers(graph, kernel)[0] == 17
    assert update(plain, graph) == (0, 0)


def wait_until_records_are_freed():
    """The driver tells of a graph's end from another thread."""
    deadline = time.monotonic() + 60
    while _core.recorded_graphs():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.sanitized
def test_a_record_lasts_as_long_as_any_copy_of_its_graph():
    cudadbg.watch(checks=False)
    executable = graphs.instantiate(raw_graph(Chain()))
    _kept.clear()
    time.sleep(0.05)
    assert _core.recorded_graphs() == 1
    graphs.call("cudaGraphExecDestroy", executable)
    wait_until_records_are_freed()
    with contextlib.suppress(RuntimeError):  # and a capture that fails leaves none
        graphs.captured(torch.cuda.synchronize)
    wait_until_records_are_freed()


@pytest.mark.simulator  # a real driver's own memory comes and goes
@pytest.mark.slow
def test_ten_thousand_graphs_meet_no_limit_and_leave_nothing():
    cudadbg.watch(checks=False)
    chain, stream = Chain(), torch.cuda.Stream()
    x, handle = chain.out.data_ptr(), stream.cuda_stream
    with cudadbg.watch(checks=False, sync=True):
        assert len(graphs.nodes(raw_graph(chain.out.zero_))) > 1
    _kept.clear()

    def executable():
        graph = c_uint64()
        graphs.call("cudaStreamBeginCapture", handle, 0)
        for _ in range(17):
            graphs.call("cudaMemsetAsync", x, 0, 4, handle)
        graphs.call("cudaStreamEndCapture", handle, byref(graph))
        made = graphs.instantiate(graph.value)
        graphs.call("cudaGraphDestroy", graph)
        return made

    def run(count):
        for _ in range(count):
            graphs.launch(made := executable())
            graphs.call("cudaGraphExecDestroy", made)
            torch.cuda.synchronize()
        wait_until_records_are_freed()
        return resident_bytes(), cudasim.call_counts()["cuMemHostRegister_v2"]

    run(1000)
    for _ in range(16384):  # the ring's own pages
        graphs.call("cudaMemsetAsync", x, 0, 4, 0)
    (memory, pinnings), (memory_after, pinnings_after) = run(1000), run(8000)
    assert memory_after - memory < 1_000_000 and pinnings_after == pinnings
    alive = [executable() for _ in range(2000)]
    assert _core.recorded_graphs() == len(alive)
    graph = graphs.captured(chain)
    chain.spoil()
    lines = texts(fault_after(graph.replay).sources)
    assert GUILTY in lines and LAST not in lines


def _in_the_fork():
    assert _core.recorded_graphs() == 0
    cudadbg.unwatch()
    cudadbg.watch(checks=False)
    assert cudadbg.last_error() is None


@pytest.mark.sanitized
def test_a_fork_forgets_the_graphs_and_the_parent_keeps_them(tmp_path):
    cudadbg.watch(checks=False)
    chain = Chain()
    graph = graphs.captured(chain)
    assert forks.run(tmp_path, _in_the_fork) == (0, "")
    chain.spoil()
    assert GUILTY in texts(fault_after(graph.replay).sources)


@pytest.mark.sanitized
def test_threads_capture_update_and_destroy_at_once():
    cudadbg.watch(checks=False)
    words = torch.zeros(4, dtype=torch.uint8, device="cuda")
    thread_local = 1

    def work(number, stream):
        def graph_that_stores(value):
            graphs.call("cudaStreamBeginCapture", stream.cuda_stream, thread_local)
            for _ in range(20):
                graphs.call("cudaMemsetAsync", address + number, value, 1, stream.cuda_stream)
            graphs.call("cudaStreamEndCapture", stream.cuda_stream, byref(graph := c_uint64()))
            return graph.value

        for value in range(1, 21):
            first, second = graph_that_stores(0), graph_that_stores(value)
            executable = graphs.instantiate(first)
            assert update(executable, second) == (0, 0)
            assert graphs.launch(executable, stream) == 0
            graphs.call("cudaGraphExecDestroy", executable)
            graphs.call("cudaGraphDestroy", first)
            graphs.call("cudaGraphDestroy", second)

    address, streams = words.data_ptr(), [torch.cuda.Stream() for _ in words]
    graphs.call("cudaPeekAtLastError")  # which loads the extension
    torch.cuda.synchronize()
    with ThreadPoolExecutor(len(streams)) as pool:
        list(pool.map(work, range(len(streams)), streams))
    torch.cuda.synchronize()
    assert words.tolist() == [20] * 4
    wait_until_records_are_freed()
