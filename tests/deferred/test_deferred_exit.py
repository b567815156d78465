"""A failure that nobody collected is printed at exit, and the status is not 0."""

import pytest

import cudadbg
from support import children, forks

pytestmark = pytest.mark.gpu

# It needs no PyTorch, whose import would take most of each test's time.
PRELUDE = """
import atexit, ctypes, multiprocessing, os, sys
from os import _exit, execv
import cudadbg

class Array:
    def __init__(self, value):
        driver, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
        size = ctypes.c_size_t(8)
        assert not driver.cuInit(0)
        assert not driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        assert not driver.cuCtxSetCurrent(context)
        assert not driver.cuMemAlloc_v2(ctypes.byref(address), size)
        assert not driver.cuMemcpyHtoD_v2(address, ctypes.byref(ctypes.c_int64(value)), size)
        data = (address.value, False)
        self.__cuda_array_interface__ = {"shape": (1,), "typestr": "<i8", "data": data}

def check(value=9):
    ids = Array(value)
    cudadbg.check_indices(ids, 3, defer=True)

if __name__ == "__main__":
"""
REPORT = "ids[0] = 9, but indices must be in 0..2"


def run(folder, *lines):
    return children.script(folder, PRELUDE + "".join(f"    {line}\n" for line in lines))


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("pass", 1),
        ("sys.exit(0)", 1),
        ("sys.exit(5)", 5),
        ("os._exit(0)", 1),
        ("os._exit(5)", 5),
        ("os._exit(status=256)", 1),
        ("_exit(0)", 0),
        ("execv('/bin/true', ['true'])", 0),
        ("os.execle('/bin/false', 'false', {})", 1),
        ("os.execvpe('true', ['true'], {'PATH': '/none:/bin'})", 0),
        ("raise KeyError", 1),
        ("cudadbg.flush()", 1),
    ],
)
def test_it_is_printed_once_however_the_program_ends(tmp_path, ending, status):
    done = run(tmp_path, "check()", ending)
    assert (done.returncode, done.stderr.count(REPORT)) == (status, 1), done.stderr
    assert "cudadbg.check_indices(ids, 3, defer=True)" in done.stderr


@pytest.mark.parametrize(
    "lines",
    [["check(1)"], ["check()", "try: cudadbg.flush()", "except cudadbg.CheckError: pass"]],
    ids=["passed", "caught"],
)
def test_otherwise_the_exit_is_quiet(tmp_path, lines):
    done = run(tmp_path, *lines)
    assert (done.returncode, done.stderr) == (0, "")


def test_an_exec_that_fails_leaves_the_failure_to_be_raised(tmp_path):
    done = run(
        tmp_path,
        "check()",
        "try: os.execv('/none', ['none'])",
        "except OSError: pass",
        "try: cudadbg.flush()",
        "except cudadbg.CheckError: print('raised')",
    )
    assert (done.returncode, done.stdout, done.stderr.count(REPORT)) == (0, "raised\n", 1)


def test_the_rest_of_the_exit_still_happens(tmp_path):
    lines = ["atexit.register(print, 'handler')", "log = open('log', 'w')", "log.write('text')"]
    done = run(tmp_path, *lines, "check()")
    assert (done.returncode, done.stdout) == (1, "handler\n")
    assert (tmp_path / "log").read_text() == "text"


def test_a_closed_stderr_does_not_save_the_status(tmp_path):
    assert run(tmp_path, "check()", "sys.stderr.close()").returncode == 1


@pytest.mark.parametrize("earlier", ["pass", "check(1)"])
def test_a_check_in_an_exit_handler_is_not_dropped(tmp_path, earlier):
    assert REPORT in run(tmp_path, "atexit.register(check)", earlier).stderr


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_multiprocessing_child_reports_its_own(tmp_path, method):
    start = f"child = multiprocessing.get_context({method!r}).Process(target=check)"
    done = run(tmp_path, start, "child.start()", "child.join()", "print(child.exitcode)")
    assert (done.returncode, done.stdout, done.stderr.count(REPORT)) == (0, "1\n", 1), done.stderr


def test_a_forked_child_drops_its_parents(tmp_path):
    done = run(
        tmp_path,
        "import threading",
        "check(1)",
        "failed, end = threading.Event(), threading.Event()",
        "threading.Thread(target=lambda: (check(), failed.set(), end.wait()), daemon=True).start()",
        "failed.wait(); cudadbg.ensure_healthy()  # collected, and left for that thread",
        "check()",
        "if not os.fork(): cudadbg.flush(); sys.exit()",
        "print(os.wait()[1])",
    )
    assert (done.returncode, done.stdout, done.stderr.count(REPORT)) == (1, "0\n", 2), done.stderr


def _fault_on_a_checked_index():
    import torch

    table, ids = torch.ones(3, device="cuda"), torch.tensor([9], device="cuda")
    table[cudadbg.check_indices(ids, 3, defer=True)]
    with pytest.raises(cudadbg.DeviceFault) as caught:
        cudadbg.ensure_healthy()
    assert caught.value.check.value == 9


@pytest.mark.child
def test_a_failure_that_explained_a_fault_is_not_reported_again(tmp_path):
    status, said = forks.run(tmp_path, _fault_on_a_checked_index)
    assert (status, REPORT in said) == (0, False), said


def test_it_leaves_a_report_if_asked_to(tmp_path):
    assert run(tmp_path, "cudadbg.watch(report_dir='out')", "check()").returncode == 1
    assert REPORT in children.python("-m", "cudadbg", "report", tmp_path / "out").stdout


@pytest.mark.simulator
def test_a_stuck_gpu_does_not_hold_up_a_watchdog(tmp_path):
    done = run(
        tmp_path,
        "import cudasim; cudadbg._checks.at_exit._SECONDS_TO_WAIT_IF_FAILING = 0.1",
        "check(1); ids = Array(9); cudasim.hang_stream()",
        "cudadbg.check_indices(ids, 3, defer=True)",
        "os._exit(5)",
    )
    assert (done.returncode, "their result is unknown" in done.stderr) == (5, True), done.stderr


def test_checks_lost_to_a_device_reset_do_not_block_later_ones(tmp_path):
    reset = "assert not ctypes.CDLL('libcuda.so.1').cuDevicePrimaryCtxReset_v2(0)"
    done = run(tmp_path, "check(1)", reset, "check()", "cudadbg.flush()")
    assert (done.returncode, done.stderr.count(f"CheckError: {REPORT}")) == (1, 1), done.stderr
    assert "program ended" not in done.stderr


def test_an_earlier_exit_handler_cannot_swallow_the_failure(tmp_path):
    watch = "cudadbg.watch(report_dir='reports')"  # which has a step of its own at exit
    done = run(tmp_path, watch, "atexit.register(cudadbg.flush)", "check()")
    assert done.returncode == 1 and REPORT in done.stderr
    assert "Exception ignored" not in done.stderr
