"""One fault ends every GPU of the process. Every report must still name the one that had it."""

import contextlib
import ctypes
import multiprocessing
import os
import signal

import pytest
import torch

import cudadbg
from support import SIMULATED, jobs, next_line
from support.recording import body_line, fault_in, lines, ones

pytestmark = [pytest.mark.simulator, pytest.mark.child, pytest.mark.sanitized]
each_gpu = pytest.mark.parametrize("guilty", [0, 1])

if SIMULATED:
    import cudasim


def work_beside_a_stray_context(device, code=700):
    """Queues a fault on `device`, after a little work on the other GPU. Returns its line."""
    ones(device=1 - device)
    torch.cuda.set_device(device)
    x = ones()
    cudasim.fault_on("softmax", code=code)
    line = next_line()
    x.softmax(0)
    return line


def wait_quietly(device=None):
    with contextlib.suppress(RuntimeError):
        torch.cuda.synchronize(device)


@each_gpu
@pytest.mark.parametrize("was_noticed", [False, True])
def test_health_names_the_gpu_with_unfinished_launches(guilty, was_noticed):
    cudadbg.watch(checks=False)
    work_beside_a_stray_context(guilty)
    if was_noticed:
        wait_quietly()
    torch.cuda.set_device(1 - guilty)
    result = cudadbg.health(timeout=60)
    assert (result.status, [gpu.context for gpu in result.devices]) == ("poisoned", ["dead"] * 2)
    assert result.advice.startswith(f"cuda:{guilty} stopped")
    assert f"cuda:{1 - guilty}" not in result.advice
    assert cudadbg.last_error().device == guilty


@each_gpu
def test_with_nothing_recorded_the_current_gpu_is_named_and_the_doubt_is_said(guilty):
    work_beside_a_stray_context(guilty)
    advice, fault = cudadbg.health(timeout=60).advice, cudadbg.last_error()
    assert advice.startswith(f"cuda:{guilty} stopped") and fault.device == guilty
    for text in (advice, str(fault)):
        assert f"so it may have come from cuda:{1 - guilty}." in text


@each_gpu
def test_an_unseen_fault_is_put_on_the_gpu_that_launched_last(guilty):
    cudadbg.watch(checks=False)
    ones(device=1 - guilty), ones(device=guilty)
    cudasim.fault_on("hidden")
    cudasim.hidden_launch(device=guilty)
    wait_quietly(guilty)
    fault = cudadbg.last_error()
    assert (fault.device, fault.origin) == (guilty, None)
    assert f"may have come from cuda:{1 - guilty}" in str(fault)


@each_gpu
def test_a_fault_that_is_noticed_on_the_innocent_gpu(guilty):
    cudadbg.watch(checks=False)
    line = work_beside_a_stray_context(guilty)
    with contextlib.suppress(RuntimeError):
        torch.cuda.current_stream().record_event().synchronize()
    with pytest.raises(cudadbg.DeviceFault) as caught:
        cudadbg.to_device(torch.ones(1), f"cuda:{1 - guilty}")
    fault = caught.value
    assert (fault.device, fault.certainty, fault.origin.lineno) == (guilty, "likely", line)
    assert "may have come from" not in str(fault)


def test_two_busy_gpus_are_a_window_that_starts_with_the_older_launch():
    x, y = ones(), ones(device="cuda:1")

    def run():
        y + y
        cudasim.hang_stream(device=1)
        y * 2
        x.softmax(0)
        torch.cuda.synchronize(0)

    cudasim.fault_on("softmax")
    fault = fault_in(run)
    assert (fault.device, fault.certainty, fault.origin) == (1, "window", None)
    assert lines(fault.candidates[:2]) == [body_line(run, 3), body_line(run, 4)]
    assert "may have come from cuda:0" in str(fault)


def test_a_busy_gpu_that_was_spared_is_no_suspect():
    cudasim.configure(spread_faults=False)
    x, y = ones(), ones(device="cuda:1")

    def run():
        x * 2
        y.softmax(0)
        torch.cuda.synchronize(1)

    cudasim.fault_on("softmax")
    fault = fault_in(run)
    assert (fault.device, fault.origin.lineno) == (1, body_line(run, 2))
    assert [gpu.context for gpu in cudadbg.health(timeout=60).devices] == ["alive", "dead"]


@each_gpu
def test_old_memory_errors_on_the_innocent_gpu_do_not_excuse_the_program(guilty):
    cudadbg.watch(checks=False)
    cudasim.set_memory_errors(1 - guilty, ecc_uncorrected=1)
    work_beside_a_stray_context(guilty)
    result = cudadbg.health(timeout=60)
    assert result.status == "poisoned" and result.advice.startswith(f"cuda:{guilty} stopped")
    assert f"Apart from that, cuda:{1 - guilty} has had 1 uncorrectable" in result.advice


@each_gpu
def test_a_memory_error_is_put_on_the_one_gpu_that_counted_it(guilty):
    cudasim.set_memory_errors(guilty, ecc_uncorrected=1)
    work_beside_a_stray_context(guilty, code=214)
    torch.cuda.set_device(1 - guilty)
    result = cudadbg.health(timeout=60)
    assert result.status == "hardware_error" and f"cuda:{1 - guilty}" not in result.advice


def test_an_xid_on_the_idle_gpu_clears_the_busy_ones_line():
    cudadbg.watch(checks=False)
    work_beside_a_stray_context(1, code=719)
    cudasim.report_xid(79, device=0)
    wait_quietly()
    fault = cudadbg.last_error()
    assert (fault.device, fault.origin) == (0, None) and "Xid 79" in str(fault)


@pytest.mark.parametrize(("xids", "device"), [({0: 74}, 1), ({1: 74, 0: 48}, 0)])
def test_only_an_xid_that_stops_a_gpu_moves_the_blame(xids, device):
    cudadbg.watch(checks=False)
    work_beside_a_stray_context(1, code=214)
    for gpu, xid in xids.items():
        cudasim.report_xid(xid, device=gpu)
    wait_quietly()
    assert cudadbg.last_error().device == device


@pytest.mark.parametrize(("code", "counted_on"), [(220, [0]), (214, [0, 1])])
def test_old_memory_errors_do_not_take_over_a_hardware_fault(code, counted_on):
    cudadbg.watch(checks=False)
    for gpu in counted_on:
        cudasim.set_memory_errors(gpu, ecc_uncorrected=1)
    work_beside_a_stray_context(1, code=code)
    assert cudadbg.health(timeout=60).advice.startswith("cuda:1 stopped")


def test_a_failed_check_on_the_idle_gpu_does_not_outrank_an_unfinished_launch():
    cudadbg.watch(checks=False)
    cudadbg.check_finite(ones(device=0) * torch.nan, defer=True)
    line = work_beside_a_stray_context(1)
    wait_quietly()
    fault = cudadbg.last_error()
    assert (fault.device, fault.origin.lineno, fault.check) == (1, line, None)
    assert "may have come from cuda:0" in str(fault)
    with pytest.raises(cudadbg.Error):
        cudadbg.flush()


def test_with_nothing_recorded_a_failed_check_shows_the_gpu():
    ones(device=0)
    table, index = ones(device=1), torch.tensor([9], device=1)
    table[cudadbg.check_indices(index, 4, defer=True)]
    wait_quietly(1)
    advice = cudadbg.health(timeout=60).advice
    assert advice.startswith("cuda:1 stopped") and "cuda:0" not in advice
    assert cudadbg.last_error().device == 1


def test_the_error_code_is_that_of_the_guilty_gpu():
    cudasim.configure(spread_faults=False)
    cudadbg.watch(checks=False)
    work_beside_a_stray_context(1, code=710)
    cudasim.fault_on("hidden", code=719)
    cudasim.hidden_launch(device=0)
    wait_quietly(0), wait_quietly(1)
    assert (cudadbg.last_error().device, cudadbg.last_error().code) == (1, 710)


def _abort_after_a_fault(folder, guilty, record):
    cudadbg.watch(checks=False, record=record, report_dir=folder / jobs.FOLDER)
    (folder / "line").write_text(str(work_beside_a_stray_context(guilty)))
    ctypes.CDLL("libcuda.so.1").cuCtxSynchronize()
    os.abort()  # with the GIL held, so only the signal handler can report


def report_of_an_abort(folder, guilty, record=True):
    fork = multiprocessing.get_context("fork")
    process = fork.Process(target=_abort_after_a_fault, args=(folder, guilty, record))
    process.start()
    process.join(60)
    [report] = jobs.reports(folder)
    assert process.exitcode == -signal.SIGABRT and "DeviceFault" not in str(report)
    return report


@each_gpu
def test_the_signal_handler_names_the_gpu_and_the_line(tmp_path, guilty):
    report = report_of_an_abort(tmp_path, guilty)
    assert (report["device"], report["other_devices"]) == (guilty, [])
    headline = jobs.summary(tmp_path).partition("\n")[0]
    assert f"most likely at {__file__}:{(tmp_path / 'line').read_text()}," in headline


def test_the_signal_handler_admits_that_it_cannot_tell_the_gpu(tmp_path):
    assert report_of_an_abort(tmp_path, 1, record=False)["other_devices"] == [1]
    assert "so it may have come from cuda:1." in jobs.summary(tmp_path)
