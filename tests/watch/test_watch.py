"""Starting and stopping watch(): in blocks, scripts, threads, cells and forked children."""

import _imp
import ctypes
import os
import sys
import threading

import pytest
import torch

import cudadbg
from cudadbg._watch import api as watch_api
from support import children, faults

gpu, simulator, child = pytest.mark.gpu, pytest.mark.simulator, pytest.mark.child


def behaviour():
    """(markers, waits) that one launch causes."""
    import cudasim

    x = torch.ones(1, device="cuda")
    before = cudasim.counts()
    x + x
    return tuple(cudasim.counts()[name] > before[name] for name in ("markers", "syncs"))


OFF, RECORDING, SYNC = (False, False), (True, False), (True, True)


@simulator
@child
def test_settings_are_replaced_and_restored():
    assert behaviour() == OFF
    for _ in range(100):  # a rerun cell
        cudadbg.watch(sync=True)
        cudadbg.watch()
    assert behaviour() == RECORDING and len(watch_api._layers) <= 2
    with cudadbg.watch(sync=True):
        assert behaviour() == SYNC
        with cudadbg.watch(record=False):
            assert behaviour() == OFF
            cudadbg.watch()
        assert behaviour() == SYNC
        cudadbg.unwatch()
        assert behaviour() == OFF
    assert behaviour() == RECORDING
    cudadbg.unwatch()
    cudadbg.unwatch()
    assert behaviour() == OFF


@simulator
@child
def test_blocks_in_two_threads_may_end_in_any_order():
    entered, release = threading.Event(), threading.Event()

    def other():
        with cudadbg.watch(sync=True):
            entered.set()
            release.wait()

    thread = threading.Thread(target=other)
    with cudadbg.watch():
        thread.start()
        entered.wait()
    assert behaviour() == SYNC
    release.set()
    thread.join()
    assert behaviour() == OFF


@child
def test_unwatch_puts_everything_back():
    def state():
        maps = [line.split()[:2] for line in open("/proc/self/maps") if "libtorch" in line]  # noqa: SIM115
        functions = (sys.excepthook, threading.excepthook, _imp.create_dynamic, ctypes._dlopen)
        return maps, functions, list(sys.meta_path), torch.autograd._engine_run_backward

    before = state()
    cudadbg.watch(checks=False)
    assert state()[0] == before[0] and state() != before
    cudadbg.unwatch()
    assert state() == before


def test_a_wrong_setting_is_named():
    with pytest.raises(TypeError, match="sync must be True or False, not 'yes'"):
        cudadbg.watch(sync="yes")


@simulator
@child
def test_watch_makes_no_driver_call_before_the_program_has_a_context():
    import cudasim

    with cudasim.call_log() as calls:
        cudadbg.watch()
        torch.ones(2).sum()
    assert calls == []
    with cudadbg.watch():
        assert cudadbg.last_error() is None
    assert not cudasim.initialised()


@gpu
def test_a_bare_watch_before_import_torch_reports_uncaught_errors(tmp_path):
    faults.extension_path()
    result = children.script(
        tmp_path,
        """
        import sys, threading, cudadbg
        cudadbg.watch(checks=False, sync=True)
        assert "torch" not in sys.modules
        import torch

        def work():
            x = torch.ones(3, device="cuda", requires_grad=True)
            index = torch.zeros(32, dtype=torch.long, device="cuda")
            loss = x.gather(0, index).sum()
            index.data.fill_(7)
            loss.backward()
            loss.item()

        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        print("THEN", file=sys.stderr)
        torch.cuda.synchronize()
        """,
    )
    assert result.returncode == 1
    first, later = result.stderr.split("THEN")
    traceback, report = first.split("cudadbg.DeviceFault: ")
    assert 'File "script.py", line 11, in work\n      loss.backward()' in report
    assert "scatter_gather" in report and "in the backward pass" in report
    later_traceback, reminder = later.split("cudadbg: ")
    assert reminder == "the GPU had already stopped (device-side assert, from script.py:11).\n"
    for each in (traceback, later_traceback):
        assert "CUDA error: device-side assert triggered" in each


@gpu
@child
def test_a_cell_is_named_after_its_code_has_been_freed():
    import contextlib
    import gc
    import io

    shell = pytest.importorskip("IPython").InteractiveShell.instance()
    shell.user_ns.update(cudadbg=cudadbg, torch=torch, faults=faults)
    shell.run_cell("cudadbg.watch(sync=True); torch.ones(1, device='cuda'); faults.arm('bad_load')")
    shell.run_cell("pass\nfaults.extension().launch(b'bad_load', None)  # this one", True)
    gc.collect()
    shown = io.StringIO()
    with contextlib.redirect_stderr(shown), contextlib.redirect_stdout(shown):
        shell.run_cell("torch.cuda.synchronize()", True)
    fault = cudadbg.last_error()
    assert (
        fault.origin.lineno == 2 and "# this one" in str(fault) and "# this one" in shown.getvalue()
    )


@pytest.mark.simulator
@child
def test_a_rerun_cell_does_not_take_over_the_earlier_runs_fault():
    import contextlib
    import io

    import cudasim
    from ipykernel.compiler import XCachingCompiler  # which names a cell by its text alone

    shell = pytest.importorskip("IPython").InteractiveShell.instance(
        compiler_class=XCachingCompiler
    )
    cudasim.configure(early_faults=False)
    shell.user_ns.update(cudadbg=cudadbg, torch=torch, faults=faults)
    launch = "torch.cuda.synchronize()\nfaults.extension().launch(b'bad_load', None);"
    with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
        shell.run_cell("cudadbg.watch(); torch.ones(1, device='cuda');", True)
        shell.run_cell(launch, True)
        shell.run_cell("faults.arm('bad_load')", True)
        shell.run_cell(launch, True)  # its fault stays queued
        shell.run_cell(launch, True)
    with (
        contextlib.redirect_stderr(io.StringIO()) as said,
        contextlib.redirect_stdout(io.StringIO()),
    ):
        shell.run_cell(launch, True)
    with pytest.raises(cudadbg.DeviceFault) as caught:
        cudadbg.ensure_healthy()
    assert "launched by:\n    Cell In[4], line 2" in str(caught.value)
    assert "Noticed later at Cell In[5], line 1" in str(caught.value)
    assert "launched by Cell In[4], line 2" in said.getvalue()


def in_fork(function):
    if (pid := os.fork()) == 0:
        try:
            os._exit(0 if function() else 2)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1]


@gpu
@child
def test_a_child_forked_before_cuda_starts_is_recorded():
    def work():
        faults.launch()
        with pytest.raises(cudadbg.DeviceFault) as caught:
            cudadbg.ensure_healthy()
        return caught.value.certainty == "exact"

    cudadbg.watch(sync=True)
    assert in_fork(work) == 0
    assert torch.ones(2, device="cuda").sum().item() == 2 and cudadbg.last_error() is None


@gpu
@child
def test_forking_while_another_thread_launches():
    def work():
        with cudadbg.watch(), pytest.raises(cudadbg.CheckError):
            cudadbg.check_targets([9], 5)
        return True

    stop, extension = threading.Event(), faults.extension()

    def launch():
        while not stop.is_set():
            extension.launch(b"harmless", None)

    cudadbg.watch()
    torch.ones(1, device="cuda")
    thread = threading.Thread(target=launch)
    thread.start()
    try:
        assert [in_fork(work) for _ in range(10)] == [0] * 10
    finally:
        stop.set()
        thread.join()
    cudadbg.ensure_healthy()
