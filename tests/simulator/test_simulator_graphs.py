"""The simulator's graphs: edges, updates, and faults inside a replay."""

from ctypes import byref, c_uint64

import pytest

cudasim = pytest.importorskip("cudasim")
pytestmark = [pytest.mark.simulator, pytest.mark.child]


class Gpu:
    """Each kernel that `store(word)` launches sets that word of a registered page to 1."""

    def __init__(self):
        from cudasim import raw

        raw.push_context()
        self.cu, self.page, self.one = raw, raw.RegisteredPage(), raw.upload([1])
        self.stream, self.side = (raw.get("cuStreamCreate", raw.NON_BLOCKING) for _ in range(2))
        self.sum, self.nothing = raw.load("selftest_sum"), raw.load("computes_nothing")

    def store(self, word, stream=None):
        address = self.page.address + 8 * word
        assert self.cu.launch(self.sum, stream or self.stream, address, self.one, 1, block=32) == 0

    def follow(self, stream, other):
        event = self.cu.get("cuEventCreate", 0)
        self.cu.call("cuEventRecord", event, other)
        self.cu.call("cuStreamWaitEvent", stream, event, 0)

    def graph(self, work):
        self.cu.call("cuStreamBeginCapture_v2", self.stream, self.cu.GLOBAL)
        work()
        self.cu.call("cuStreamEndCapture", self.stream, byref(graph := c_uint64()))
        return graph.value

    def executable(self, work):
        return self.cu.get("cuGraphInstantiateWithFlags", self.graph(work), 0)

    def run(self, executable):
        self.cu.call("cuGraphLaunch", executable, self.stream)
        code = self.cu.status("cuStreamSynchronize", self.stream)
        return code, [word for word in range(16) if self.page.words[word]]


@pytest.mark.parametrize(
    ("overshoot", "stored"), [(0, [0]), (1, [0, 1, 9]), (2, [0, 1, 2, 9]), (9, [0, 1, 2, 3, 4, 9])]
)
def test_a_replay_gets_as_far_past_a_fault_as_the_overshoot(overshoot, stored):
    gpu = Gpu()

    def work():
        gpu.store(0)
        gpu.follow(gpu.side, gpu.stream)
        gpu.cu.launch(gpu.nothing, gpu.stream)
        for word in (1, 2, 3):
            gpu.store(word)
        gpu.store(9, gpu.side)
        gpu.follow(gpu.stream, gpu.side)
        gpu.store(4)

    executable = gpu.executable(work)
    cudasim.configure(overshoot=overshoot)
    cudasim.fault_on("computes_nothing")
    assert gpu.run(executable) == (700, stored)


@pytest.mark.parametrize(
    ("change", "code", "stored"),
    [("arguments", 0, [2, 3]), ("a node more", 910, [0, 1]), ("an edge less", 910, [0, 1])],
)
def test_an_update_needs_the_same_nodes_and_edges(change, code, stored):
    gpu = Gpu()

    def work():
        gpu.follow(gpu.side, gpu.stream)
        gpu.store(2)
        gpu.store(3, gpu.side if change == "an edge less" else None)
        if change == "a node more":
            gpu.store(4)
        gpu.follow(gpu.stream, gpu.side)

    executable = gpu.executable(lambda: (gpu.store(0), gpu.store(1)))
    outcome = (c_uint64 * 3)()
    assert gpu.cu.status("cuGraphExecUpdate_v2", executable, gpu.graph(work), outcome) == code
    assert gpu.run(executable) == (0, stored)


def test_the_replays_of_one_executable_wait_for_one_another():
    gpu = Gpu()
    executable = gpu.executable(lambda: gpu.store(0))
    gpu.store(1, gpu.side)
    gpu.cu.call("cuGraphLaunch", executable, gpu.side)
    assert gpu.run(executable) == (0, [0, 1])
