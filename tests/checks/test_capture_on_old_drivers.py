"""A driver before 12.3 cannot load a module during a graph capture, and trying spoils it."""

import contextlib
import io

import pytest
import torch

import cudadbg
from support import SIMULATED, versions

pytestmark = [pytest.mark.simulator, pytest.mark.child, pytest.mark.sanitized]

if SIMULATED:
    import cudasim


def labels_on_a_driver_of(version):
    labels = torch.tensor([0, 1], device="cuda")
    cudasim.configure(driver_version=version)
    return labels


@pytest.mark.parametrize("preparation", ["a newer driver", "a warm-up", "watch"])
def test_a_captured_check_works(preparation):
    labels = labels_on_a_driver_of(12030 if preparation == "a newer driver" else 12020)
    graph = torch.cuda.CUDAGraph()
    if preparation == "a warm-up":
        cudadbg.safe_targets(labels, 3)
    elif preparation == "watch":
        cudadbg.watch(checks=False)
    with torch.cuda.graph(graph):
        safe = cudadbg.safe_targets(labels, 3)
    labels[1] = 7
    graph.replay()
    assert safe.tolist() == [0, -100]
    with pytest.raises(cudadbg.CheckError, match="7"):
        cudadbg.flush()


def test_a_first_check_is_refused_and_the_capture_survives():
    labels, graph = labels_on_a_driver_of(12020), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(RuntimeError, match="Run the same code once before the capture"):
            cudadbg.check_targets(labels, 3)
        doubled = labels * 2
    graph.replay()
    assert doubled.tolist() == [0, 2]
    assert cudadbg.check_targets(labels, 3) is labels


@versions.needs_guards
@pytest.mark.parametrize("is_recording", [True, False])
def test_a_guard_that_first_runs_in_a_capture_never_breaks_it(is_recording):
    labels, graph = labels_on_a_driver_of(12020), torch.cuda.CUDAGraph()
    table = torch.arange(6.0, device="cuda").view(3, 2)
    with contextlib.redirect_stderr(io.StringIO()) as said, contextlib.ExitStack() as capture:
        if is_recording:
            cudadbg.watch()
        capture.enter_context(torch.cuda.graph(graph))
        cudadbg.watch()
        rows = torch.nn.functional.embedding(labels, table)
    graph.replay()
    assert rows.tolist() == [[0, 1], [2, 3]]
    assert ("a guard could not run" in said.getvalue()) == (not is_recording)


def test_a_marker_kernel_on_another_stream_does_not_break_a_capture():
    labels, graph, side = labels_on_a_driver_of(12020), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    cudasim.configure(stream_writes=False)
    with torch.cuda.stream(side):
        spare = labels + 1
    cudadbg.watch(checks=False)
    with cudasim.launch_log() as log, torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        graph.capture_begin()
        doubled = labels * 2
        with torch.cuda.stream(side):
            spare.add_(1)
        graph.capture_end()
    graph.replay()
    assert doubled.tolist() == [0, 2] and "cudadbg_mark" in [launch.name for launch in log]
