"""The replay of a graph with a guard raises its own failure, unless training will stop it."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cudadbg
from cudadbg import CheckError
from cudadbg._gpu import streams
from support import versions

pytestmark = [pytest.mark.gpu, pytest.mark.child, versions.needs_guards]


class Model:
    def __init__(self, *, trains=False):
        self.table = torch.nn.Embedding(5, 2).cuda()
        self.ids = torch.zeros(2, dtype=torch.long, device="cuda")
        self.optimizer = torch.optim.SGD(self.table.parameters(), lr=1) if trains else None
        self.table.weight.grad = torch.zeros_like(self.table.weight)

    def serve(self):
        with torch.no_grad():
            return self.table(self.ids)

    def backward(self):
        self.optimizer.zero_grad(set_to_none=False)
        self.table.weight.gather(0, self.ids[None]).sum().backward()

    def whole_step(self):
        self.backward()
        self.optimizer.step()

    def weights(self):
        return self.table.weight.tolist()


def captured(function, graph=None):
    graph = graph or torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph


def assert_raises_its_own(model, replay):
    for index in (1, 9, 2, 8, 3):
        model.ids.fill_(index)
        if index < 5:
            replay()
            continue
        with pytest.raises(CheckError, match="replay of a CUDA graph") as caught:
            replay()
        assert caught.value.value == index and "weights" not in str(caught.value)
    cudadbg.flush()


@pytest.mark.parametrize("defer", [False, True])
@pytest.mark.parametrize("trains", [False, True])
def test_a_server_gets_the_error_from_the_replay_that_has_the_bad_value(defer, trains):
    cudadbg.watch(defer=defer)
    model = Model(trains=trains)
    assert_raises_its_own(model, captured(model.serve).replay)


@pytest.mark.parametrize("way", ["side stream", "unwatch", "keep_graph", "bound early", "again"])
def test_every_way_to_replay(way):
    cudadbg.watch()
    model, graph = Model(), torch.cuda.CUDAGraph(keep_graph=way == "keep_graph")
    bound_early = graph.replay
    if way == "again":
        captured(lambda: model.ids + 1, graph).reset()
    captured(model.serve, graph)
    if way == "unwatch":
        cudadbg.unwatch()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if way == "side stream" else None):
        assert_raises_its_own(model, bound_early if way == "bound early" else graph.replay)


@pytest.mark.parametrize("thief", ["check", "flush", "step"])
def test_no_other_thread_takes_the_failure_of_a_replay_that_is_waiting(thief):
    cudadbg.watch(defer=True)
    model, trainer, wait = Model(), Model(trains=True), streams.wait_for_current
    graph, main = captured(model.serve), threading.get_ident()
    steal = {"check": trainer.backward, "flush": cudadbg.flush, "step": trainer.optimizer.step}

    def wait_and_let_the_thief_in(*arguments):
        is_done = wait(*arguments)
        if threading.get_ident() == main:
            with ThreadPoolExecutor(1) as pool:
                thefts.append(pool.submit(steal[thief]).exception())
        return is_done

    streams.wait_for_current, thefts = wait_and_let_the_thief_in, []
    model.ids.fill_(9)
    with pytest.raises(CheckError, match="= 9"):
        graph.replay()
    assert thefts == [None]


def test_the_failure_of_an_interrupted_replay_is_not_blamed_on_the_next():
    def interrupt(*_):
        streams.wait_for_current = wait
        raise KeyboardInterrupt

    cudadbg.watch()
    model, wait = Model(), streams.wait_for_current
    graph, streams.wait_for_current = captured(model.serve), interrupt
    model.ids.fill_(9)
    with pytest.raises(KeyboardInterrupt):
        graph.replay()
    model.ids.fill_(1)
    with pytest.raises(CheckError, match="an earlier batch"):
        graph.replay()
    assert_raises_its_own(model, graph.replay)


@pytest.mark.simulator
@pytest.mark.parametrize("holds", ["nothing", "explicit checks", "a guard no longer"])
def test_a_graph_with_no_guard_does_not_wait(holds):
    import cudasim

    cudadbg.watch(defer=True)
    model = Model()
    guarded = captured(model.serve)
    if holds == "a guard no longer":
        guarded.reset()
        graph = captured(lambda: model.ids + 1, guarded)
    elif holds == "nothing":
        graph = captured(lambda: model.ids + 1)
    else:
        graph = captured(lambda: cudadbg.safe_indices(model.ids, 5))
    model.ids.fill_(9)
    before = cudasim.counts()["syncs"]
    graph.replay()
    graph.replay()
    assert cudasim.counts()["syncs"] == before
    with pytest.raises(CheckError) if holds == "explicit checks" else contextlib.nullcontext():
        cudadbg.flush()


def test_a_replay_inside_a_capture_does_what_it_does_unguarded():
    def outcome(inner):
        try:
            captured(inner.replay).replay()
        except RuntimeError as error:
            return type(error), str(error).splitlines()[0]
        return None

    model = Model()
    plain = captured(model.serve)
    cudadbg.watch()
    guarded = captured(model.serve)
    assert outcome(guarded) == outcome(plain)


@pytest.mark.simulator
def test_a_fault_that_no_guard_explains_is_left_to_pytorch():
    import cudasim

    cudadbg.watch()
    graph = captured(Model().serve)
    cudasim.fault_on("cudaGraphLaunch")
    graph.replay()
    with pytest.raises(RuntimeError, match="illegal memory access") as caught:
        torch.cuda.synchronize()
    assert not isinstance(caught.value, cudadbg.Error)


@pytest.mark.parametrize("stream", ["current", "side"])
def test_in_training_the_step_stops_a_deferred_replay(stream):
    cudadbg.watch(defer=True)
    model = Model(trains=True)
    graph, side = captured(model.backward), torch.cuda.Stream() if stream == "side" else None
    model.ids.fill_(9)
    before = model.weights()
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)
        graph.replay()
    with pytest.raises(CheckError, match="stopped before it changed a weight"):
        model.optimizer.step()
    assert model.weights() == before
    model.ids.fill_(1)
    graph.replay()
    model.optimizer.step()
    assert model.weights() != before


@pytest.mark.parametrize("change", ["no_grad", "unwatch", "no optimizer", "waiting"])
def test_a_training_graph_waits_once_nothing_else_would_stop_it(change):
    cudadbg.watch(defer=True)
    model = Model(trains=True)
    graph = captured(model.backward)
    if change == "no optimizer":
        model.optimizer = None
    elif change == "unwatch":
        cudadbg.unwatch()
    elif change == "waiting":
        cudadbg.watch()
    with torch.set_grad_enabled(change != "no_grad"):
        assert_raises_its_own(model, graph.replay)


@pytest.mark.parametrize("defer", [False, True])
def test_a_step_inside_the_graph_is_said_to_have_changed_the_weights(defer):
    cudadbg.watch(defer=defer)
    model = Model(trains=True)
    graph = captured(model.whole_step)
    model.ids.fill_(9)
    if defer:
        graph.replay()
        model.ids.fill_(1)
    before = model.weights()
    with pytest.raises(CheckError, match="the weights have already changed") as caught:
        graph.replay()
    assert (model.weights() == before) == ("did not run the graph" in str(caught.value)) == defer
    assert "was stopped" not in str(caught.value) and "skip" not in str(caught.value)
    model.ids.fill_(1)
    graph.replay()
    cudadbg.flush()


@pytest.mark.parametrize("forward", ["eager", "graph"])
def test_a_step_in_a_graph_of_its_own_is_gated(forward):
    cudadbg.watch(defer=True)
    model = Model(trains=True)
    step = captured(model.optimizer.step)
    backward = captured(model.backward).replay if forward == "graph" else model.backward
    for index in (1, 9, 2):
        before = model.weights()
        model.ids.fill_(index)
        with pytest.raises(CheckError) if index == 9 else contextlib.nullcontext():
            backward()
            step.replay()
        assert (model.weights() == before) == (index == 9)


@pytest.mark.parametrize("defer", [False, True])
def test_graphed_callables(defer):
    cudadbg.watch(defer=defer)
    model = Model(trains=True)
    graphed = torch.cuda.make_graphed_callables(model.table, (model.ids.clone(),))
    for index in (1, 9, 2):
        before = model.weights()
        model.ids.fill_(index)
        if index == 9:
            with pytest.raises(CheckError, match="= 9"):
                graphed(model.ids)
        else:
            graphed(model.ids).sum().backward()
            model.optimizer.step()
        assert (model.weights() == before) == (index == 9)
    cudadbg.flush()


def test_no_frame_of_cudadbgs_is_in_a_replays_traceback():
    cudadbg.watch()
    model = Model()
    graph = captured(model.serve)
    model.ids.fill_(9)
    with pytest.raises(CheckError) as caught:
        graph.replay()
    assert not [entry for entry in caught.traceback if cudadbg._origin.is_ours(str(entry.path))]
