"""A fault in the backward pass names its forward line."""

import ctypes
import functools
import os
import pickle
import signal

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import cudadbg
from support import SIMULATED, faults, forks, jobs, versions
from support.graphs import captured, fault_after, texts
from support.recording import fault_in, lines, ones

from . import test_forward_lines as steps
from .test_forward_lines import leaf, shares_the_process, unwatched_afterwards  # noqa: F401

if SIMULATED:
    import cudasim

pytestmark = pytest.mark.gpu
simulator = pytest.mark.simulator

GUILTY = "y = y.gather(0, ids)"
STRIDE = int(os.environ.get("CUDADBG_LAUNCH_STRIDE", "7"))  # 1 makes every launch fault in turn


def model(x, ids):
    y = x.sin()
    y = y.gather(0, ids)
    y = y.tanh()
    return y.sum()


def spoilt_loss(run=model):
    """Gives a loss whose forward pass was sound, and whose backward pass gets a bad index."""
    ids = torch.zeros(4, 4, dtype=torch.long, device="cuda")
    loss = run(leaf(), ids)
    ids.data.fill_(99)
    return loss


@pytest.mark.sanitized
@shares_the_process
def test_the_forward_line_is_in_every_form_of_the_error():
    cudadbg.watch(checks=False)
    loss = spoilt_loss()
    fault = fault_in(lambda: loss.backward(), sync=not SIMULATED)
    assert "loss.backward()" in fault.origin.frame.source and texts(fault.sources) == [GUILTY]
    place, line = str(fault).partition("It belongs to the backward pass of:\n")[2].split("\n")[:2]
    assert place.endswith(", in model") and line.strip() == GUILTY
    assert GUILTY in fault._repr_html_() and fault.to_dict()["sources"][0]["source"] == GUILTY
    assert pickle.loads(pickle.dumps(fault)).sources == fault.sources


@shares_the_process
def test_a_forward_pass_from_before_watch_has_no_line():
    loss = spoilt_loss()
    cudadbg.watch(checks=False, sync=True)
    model(leaf(), torch.zeros(4, 4, dtype=torch.long, device="cuda"))
    fault = fault_after(lambda: loss.backward())
    assert "loss.backward()" in fault.origin.frame.source
    assert fault.sources == () and "belongs" not in str(fault)


@shares_the_process
@pytest.mark.parametrize("recomputes", [False, True])
@versions.needs_guards
def test_a_guard_that_stops_the_fault_names_the_forward_line_too(recomputes):
    cudadbg.watch()
    loss = spoilt_loss(
        functools.partial(checkpoint, model, use_reentrant=False) if recomputes else model
    )
    with pytest.raises(cudadbg.CheckError) as caught:
        loss.backward()
    named = str(caught.value).partition("It belongs to the backward pass of:")[2]
    assert (GUILTY in named) if not recomputes else not named
    assert caught.value.origin.frame.source == GUILTY


def fault_at_launch(step, number):
    """Gives the fault of one launch of backward, and anomaly mode's line for the node behind it."""
    with steps.anomaly_mode():
        loss = step("cuda", [])
    nodes, started = steps.nodes_under(loss), [None]
    accumulators = {x for node in nodes for x, _ in node.next_functions} - {None, *nodes}
    for node in *nodes, *accumulators:
        line = None if node in accumulators else steps.anomaly_line(node)
        node.register_prehook(lambda _, line=line: None if truth.name else started.append(line))
    truth = cudasim.fault_on("", skip=number, own_kernels=False)
    try:
        loss.backward()
        torch.cuda.synchronize()
    except RuntimeError:
        return cudadbg.last_error(), started[-1]
    return None, None


@simulator
@pytest.mark.slow
@pytest.mark.parametrize("step", [x for x in steps.STEPS if x is not steps.checkpoints])
@shares_the_process
def test_each_launch_of_backward_gets_anomaly_modes_line(step):
    cudadbg.watch(checks=False)
    step("cuda", []).backward()
    number, named = 1, 0
    while (found := fault_at_launch(step, number))[0]:
        fault, line = found
        assert lines(fault.sources) == ([line] if line else []), number
        faults.revive()
        number, named = number + STRIDE, named + bool(line)
    assert named
    print(step.__name__, number // STRIDE, "launches,", named, "with a line")


@simulator
@pytest.mark.sanitized
@pytest.mark.parametrize("use_reentrant", [True, False])
@shares_the_process
def test_a_checkpoints_second_forward_pass_is_not_put_on_its_last_line(use_reentrant):
    def run(x, ids):
        return checkpoint(model, x, ids, use_reentrant=use_reentrant)

    cudadbg.watch(checks=False)
    loss = spoilt_loss(run)
    fault = fault_after(lambda: loss.backward())
    assert fault.origin.frame.source == GUILTY
    assert [line.function for line in fault.sources] == ["run"]

    faults.revive()
    loss = run(leaf(), torch.zeros(4, 4, dtype=torch.long, device="cuda"))
    cudasim.fault_on("tanh_backward")
    fault = fault_after(lambda: loss.backward())
    assert "loss.backward()" in fault.origin.frame.source
    assert texts(fault.sources) == ["y = y.tanh()"]
    assert "run" in [frame.function for frame in fault.sources[0].stack]


@simulator
@shares_the_process
def test_a_custom_function_keeps_its_own_line_as_the_origin():
    cudadbg.watch(checks=False)
    x = leaf()
    y = steps.Double.apply(x)
    gradient = ones(4, 4)
    cudasim.fault_on("")
    fault = fault_after(lambda: torch.autograd.grad(y, x, gradient))
    assert fault.origin.frame.source == "return gradient * 2"
    assert texts(fault.sources) == ["y = steps.Double.apply(x)"]


def spoilt_graph():
    x, ids = leaf(), torch.zeros(4, 4, dtype=torch.long, device="cuda")
    torch.autograd.grad(model(x, ids), x)
    x = leaf()
    graph = captured(lambda: torch.autograd.grad(model(x, ids), x))
    cudasim.fault_on("tanh_backward")
    return graph, x, ids


@simulator
@pytest.mark.slow
@shares_the_process
def test_a_captured_backward_pass_keeps_its_lines_after_the_nodes_are_forgotten():
    cudadbg.watch(checks=False, sync=True)
    graph, *_kept = spoilt_graph()
    for _ in range(2**17):
        steps.private.bare_node()
    fault = fault_after(graph.replay)
    forward, capture = texts(fault.sources)
    assert forward == "y = y.tanh()" and "torch.autograd.grad" in capture
    assert "in the backward pass of:" in str(fault) and "`y = y.tanh()`" in str(fault)


@simulator
@pytest.mark.slow
@pytest.mark.child
def test_a_compiled_backward_with_no_fused_lines_names_the_compiled_call():
    cudadbg.watch(checks=False)
    compiled = torch.compile(model, backend="aot_eager")
    loss = spoilt_loss(lambda x, ids: compiled(x, ids))
    fault = fault_after(lambda: loss.backward())
    assert texts(fault.sources) == ["loss = spoilt_loss(lambda x, ids: compiled(x, ids))"]


def _fail_in_backward(ending):
    if SIMULATED:
        cudasim.configure(early_faults=False)
    cudadbg.watch(checks=False, report_dir=jobs.FOLDER)
    if ending == "signal in a graph":
        graph, *_kept = spoilt_graph()
        graph.replay()
    elif ending == "signal in a checkpoint":
        spoilt_loss(lambda *inputs: checkpoint(model, *inputs, use_reentrant=False)).backward()
    else:
        spoilt_loss().backward()
    if ending == "exception":
        torch.cuda.synchronize()
    ctypes.PyDLL("libcuda.so.1").cuCtxSynchronize()
    os.abort()


@simulator
@pytest.mark.parametrize(
    ("ending", "lead", "text"),
    [
        ("exception", "belongs", GUILTY),
        pytest.param("signal", "belongs", GUILTY, marks=pytest.mark.sanitized),
        ("signal in a checkpoint", "belongs", "checkpoint(model"),
        ("signal in a graph", "may belong", "y = y.tanh()"),
    ],
)
@pytest.mark.slow
@pytest.mark.child
def test_report_files(tmp_path, ending, lead, text):
    code, stderr = forks.run(tmp_path, _fail_in_backward, ending)
    assert code == (1 if ending == "exception" else -signal.SIGABRT), stderr
    [report] = jobs.reports(tmp_path)
    assert report["sources"] and ("message" in report) == (ending == "exception")
    assert text in jobs.summary(tmp_path).partition(f"It {lead} to the backward pass of:")[2]
