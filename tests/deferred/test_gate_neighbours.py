"""The gate is invisible to optimizers, and holds among other libraries' hooks and wrappers."""

import functools
import gc
import pickle

import pytest
import torch
from torch.optim import optimizer as optimizer_module

import cudadbg
from cudadbg import CheckError
from support import versions

pytestmark = [pytest.mark.gpu, pytest.mark.child]


def table():
    return torch.nn.Embedding(4, 2).cuda()


def backward(model, index):
    model.zero_grad()
    loss = model(cudadbg.safe_indices(torch.tensor([index], device="cuda"), 4)).sum()
    loss.backward()
    return loss


def assert_only_the_bad_batch_is_stopped(model, train):
    for index in (1, 9, 2):
        before = model.weight.tolist()
        if index == 9:
            with pytest.raises(CheckError, match="= 9"):
                train(index)
        else:
            train(index)
        assert (model.weight.tolist() == before) == (index == 9)
    cudadbg.flush()


class Custom(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {})
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["steps"] = torch.zeros((), device=weight.device)
            self.state[weight]["constant"] = torch.ones(1, device=weight.device).expand(2)

    def step(self, closure=None, *, later=None):
        for callee in (closure, later):
            if callee is not None:
                callee()
        with torch.no_grad():
            for weight in self.param_groups[0]["params"]:
                self.state[weight]["steps"] += 1
                weight.sub_(weight.grad)


class Closure:
    def __call__(self):
        return None


@pytest.mark.parametrize("kind", ["custom", "subclass", "wrapped", "pytorch"])
@pytest.mark.parametrize("by_keyword", [False, True])
def test_steps_and_hooks_get_the_very_objects_that_were_passed(kind, by_keyword):
    seen = []

    class Guided(torch.optim.Optimizer if kind == "custom" else torch.optim.SGD):
        if kind == "wrapped":

            @functools.wraps(torch.optim.SGD.step)
            def step(self, closure):
                seen.append(closure)

        elif kind != "pytorch":

            def step(self, closure):
                seen.append(closure)

    model = table()
    optimizer = Guided(model.parameters(), *[{}] * (kind == "custom"))
    backward(model, 1)
    for register in (optimizer.register_step_pre_hook, optimizer.register_step_post_hook):
        register(lambda _, args, kwargs: seen.extend([*args[1:], *kwargs.values()]))
    for given in [Closure(), lambda: None] + [model] * (kind != "pytorch"):
        seen.clear()
        optimizer.step(closure=given) if by_keyword else optimizer.step(given)
        assert [each is given for each in seen] == [True] * (2 if kind == "pytorch" else 3)


@pytest.mark.parametrize("way", ["position", "another keyword", "in backward"])
def test_a_check_inside_a_custom_step_stops_it(way):
    model = table()
    optimizer = Custom(model.parameters())

    def check_in_backward(index):
        loss, ids = model.weight.sum(), torch.tensor([index], device="cuda")
        loss.register_hook(lambda _: (cudadbg.safe_indices(ids, 4), None)[1])
        loss.backward()

    def train(index):
        if way == "in backward":
            optimizer.step(lambda: check_in_backward(index))
        elif way == "position":
            optimizer.step(lambda: backward(model, index))
        else:
            optimizer.step(later=lambda: backward(model, index))

    assert_only_the_bad_batch_is_stopped(model, train)
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    torch.cuda._sleep(500_000_000)
    cudadbg.safe_indices(model.weight.new_full((1,), 9, dtype=torch.long), 4)  # deferred again
    with pytest.raises(CheckError):
        cudadbg.flush()


class Accelerated(torch.optim.Optimizer):
    """As in Accelerate and Lightning, it is an Optimizer by class but never sets itself up."""

    def __init__(self, inner):
        self.inner = inner

    def step(self, closure=None):
        return self.inner.step(closure=closure)


def hidden_behind_a_wrapper(optimizer):
    inner = type(optimizer).step
    type(optimizer).step = lambda *args: inner(*args)
    return optimizer.step


def with_a_scheduler(optimizer):
    torch.optim.lr_scheduler.StepLR(optimizer, 10)
    return optimizer.step


def bound_and_frozen(optimizer):
    gc.freeze()
    return optimizer.step


NEIGHBOURS = {
    "scheduler": with_a_scheduler,
    "class wrapper": hidden_behind_a_wrapper,
    "frozen heap": bound_and_frozen,
    "outer optimizer": lambda optimizer: Accelerated(optimizer).step,
    "unpickled": lambda optimizer: optimizer.step,
}


@pytest.mark.parametrize("neighbour", NEIGHBOURS)
@pytest.mark.parametrize("gate_first", [False, True])
def test_the_gate_holds_with_the_hooks_cleared(neighbour, gate_first):
    model = table()
    if gate_first:
        backward(model, 0)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    if neighbour == "unpickled":
        model, optimizer = pickle.loads(pickle.dumps((model, optimizer)))
    step = NEIGHBOURS[neighbour](optimizer)
    backward(model, 0)
    optimizer_module._global_optimizer_pre_hooks.clear()
    assert_only_the_bad_batch_is_stopped(model, lambda i: (backward(model, i), step()))
    assert_only_the_bad_batch_is_stopped(model, lambda i: step(lambda: backward(model, i)))


def test_the_gate_comes_before_a_hook_that_changes_the_weights():
    model = table()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    optimizer.register_step_pre_hook(lambda *_: (model.weight.data.mul_(0.5), None)[1])
    assert_only_the_bad_batch_is_stopped(model, lambda i: (backward(model, i), optimizer.step()))


def test_an_optimizer_class_from_a_notebook_can_still_be_pickled():
    cloudpickle = pytest.importorskip("cloudpickle")

    class Local(Custom):
        def step(self):
            super().step()

    model = table()
    backward(model, 0)
    model, optimizer = pickle.loads(cloudpickle.dumps((model, Local(model.parameters()))))
    assert_only_the_bad_batch_is_stopped(model, lambda i: (backward(model, i), optimizer.step()))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_step_compiles_whole_and_is_still_gated(backend):
    model = table()
    optimizer = Custom(model.parameters())
    step = torch.compile(lambda: optimizer.step(), backend=backend, fullgraph=True)
    model.weight.sum().backward()
    step()  # compiled before there is a gate
    if backend == "eager":
        optimizer.register_step_pre_hook(lambda *_: None)
    assert_only_the_bad_batch_is_stopped(model, lambda i: (backward(model, i), step()))
    assert optimizer.state[model.weight]["steps"].item() == 3


def test_a_check_in_the_closure_of_a_compiled_step_stops_it():
    model = table()
    optimizer = Custom(model.parameters())
    backward(model, 0)

    @torch.compile(backend="eager", fullgraph=True)
    def step(ids):
        optimizer.step(lambda: cudadbg.check_indices(ids, 4, defer=True))

    assert_only_the_bad_batch_is_stopped(model, lambda i: step(torch.tensor([i], device="cuda")))


def test_pytorchs_own_step_is_still_compiled_and_gated():
    model, graphs = table(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=1, foreach=False)
    step = torch.compile(optimizer.step, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_only_the_bad_batch_is_stopped(model, lambda i: (backward(model, i), step()))
    [graph] = graphs
    assert "add_" in graph.code
    assert_only_the_bad_batch_is_stopped(model, lambda i: step(lambda: backward(model, i)))


@versions.needs_guards
def test_a_guard_in_a_custom_steps_closure_stops_it():
    model = table()
    optimizer = Custom(model.parameters())
    cudadbg.watch(defer=True)

    def train(index):
        optimizer.step(lambda: model(torch.tensor([index], device="cuda")).sum().backward())

    assert_only_the_bad_batch_is_stopped(model, train)


def test_the_compiled_gate_claims_the_weights_and_the_state_themselves():
    """Or Inductor could move an update ahead of it, or would copy every weight."""
    model, graphs = table(), []
    optimizer = Custom(model.parameters())
    backward(model, 0)
    torch.compile(lambda: optimizer.step(), backend=lambda g, _: graphs.append(g) or g)()
    [hold] = [node for node in graphs[0].graph.nodes if node.name == "hold"]
    updated = [node.args[0] for node in graphs[0].graph.nodes if node.name in ("sub_", "iadd")]
    assert len(updated) == 2 and set(hold.args[0]) == set(updated), graphs[0].code


def test_a_dead_gpu_at_the_gate_is_a_fault_that_carries_the_check():
    model, ids = table(), torch.tensor([9], device="cuda")
    optimizer = torch.optim.SGD(model.parameters())
    cudadbg.check_indices(ids, 4, defer=True)
    with pytest.raises(RuntimeError):
        model(ids).tolist()
    with pytest.raises(cudadbg.DeviceFault) as caught:
        optimizer.step()
    assert caught.value.check.value == 9


def test_a_compiled_step_leaves_alone_what_it_does_not_write():
    class Descent(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                if weight.grad is not None:
                    weight.sub_(weight.grad)

    class Wrapper(torch.optim.Optimizer):  # it has no state of its own
        def __init__(self, inner):
            self.inner, self.param_groups = inner, inner.param_groups
            self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks = {}, {}
            self._patch_step_function()

        def step(self):
            self.inner.step()

    cudadbg.watch(defer=True)
    first, second = (torch.ones(1, device="cuda", requires_grad=True) for _ in range(2))
    optimizer = Wrapper(Descent([first, second], {}))
    still_to_come = second * second
    (first * first).backward()
    torch.compile(lambda: optimizer.step(), backend="aot_eager")()
    still_to_come.backward()
    assert (first.item(), second.grad.item()) == (-1, 2)
