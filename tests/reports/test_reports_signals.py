"""What a process leaves behind, however it ends, and that it still ends the same way."""

import ctypes
import json
import multiprocessing
import os
import signal
import sys
import textwrap
import time

import pytest

import cudadbg
from support import children, faults, jobs, next_line

pytestmark = [pytest.mark.sanitized, pytest.mark.every_python]

RANK = {"RANK": "1", "WORLD_SIZE": "2"}
PRELUDE = """\
import ctypes, faulthandler, multiprocessing, os, signal, sys, threading, time, cudadbg
libc, libc_with_gil = ctypes.CDLL(None), ctypes.PyDLL(None)
watch = lambda: cudadbg.watch(report_dir="cudadbg-reports")
terminate = lambda: os.kill(os.getpid(), signal.SIGTERM)
"""


def play(folder, source, **environment):
    source = PRELUDE + textwrap.dedent(source)
    return children.script(folder, source, env={**os.environ, **environment})


def kinds(folder):
    return [report["kind"] for report in jobs.reports(folder)]


@pytest.mark.parametrize(
    ("ending", "number", "kind"),
    [
        ("libc.kill(os.getpid(), 15)", signal.SIGTERM, "terminated"),
        ("libc_with_gil.kill(os.getpid(), 15)", signal.SIGTERM, "terminated"),
        ("os.abort()", signal.SIGABRT, "crash"),
        ("libc.strlen(None)", signal.SIGSEGV, "crash"),
    ],
)
def test_a_rank_dies_of_its_own_signal_and_names_its_line(tmp_path, ending, number, kind):
    done = play(tmp_path, f"watch()\ndef schritt_ü𠀀():\n    {ending}\nschritt_ü𠀀()", **RANK)
    [report] = jobs.reports(tmp_path)
    assert done.returncode == -number
    assert (report["kind"], report["signal"], report["rank"]) == (kind, number, 1)
    assert report["host"] == os.uname().nodename
    assert abs(report["time"] - time.time()) < children.TIMEOUT
    assert [frame["function"] for frame in report["stack"]] == ["<module>", "schritt_ü𠀀"]
    assert f"at script.py:7, `{ending}`" in jobs.summary(tmp_path)


def test_an_abort_in_another_python_thread_names_that_threads_line(tmp_path):
    play(tmp_path, "watch()\nthreading.Thread(target=lambda: os.abort()).start()\ntime.sleep(60)")
    assert jobs.reports(tmp_path)[0]["stack"][-1]["function"] == "<lambda>"


@pytest.mark.unsanitized("ASan gives each thread a signal stack of its own")
@pytest.mark.parametrize(
    "start",
    [
        "overflow()",
        "faulthandler.enable(); overflow()",
        "cudadbg.unwatch(); faulthandler.enable(); watch(); overflow()",
        "threading.Thread(target=overflow).start()",
        "threading.Thread(target=lambda: (watch(), overflow())).start()",
    ],
)
def test_a_stack_overflow_is_a_crash(tmp_path, start):
    source = f"""
        watch()
        def overflow():  # in the C library's parser, as newer Pythons stop their own recursion
            libc.regcomp(ctypes.create_string_buffer(256), b"(" * 10**6, 1)
        {start}
    """
    assert play(tmp_path, source).returncode == -signal.SIGSEGV
    [report] = jobs.reports(tmp_path)
    assert (report["kind"], report["stack"][-1]["function"]) == ("crash", "overflow")


def test_terminating_a_healthy_process_or_a_ranks_workers_is_no_failure(tmp_path):
    assert play(tmp_path, "watch(); terminate()").returncode == -signal.SIGTERM
    source = """
        watch()
        if __name__ == "__main__":
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    pool.apply(os.getpid)
                    pool.apply_async(time.sleep, [60])
                    [worker] = multiprocessing.active_children()
                    time.sleep(0.1)
                assert worker.exitcode in (-signal.SIGTERM, 0)
    """
    done = play(tmp_path, source, **RANK)
    assert (done.returncode, done.stderr) == (0, "")
    assert os.listdir(tmp_path) == ["script.py"]


@pytest.mark.parametrize("order", ["{0}; watch()", "watch(); {0}", "watch(); {0}; watch()"])
class TestTheProgramsOwnHandling:
    def test_a_handler_runs_and_a_good_end_leaves_nothing(self, tmp_path, order):
        handler = "lambda *_: print(len(os.listdir('cudadbg-reports')))"
        setup = order.format(f"signal.signal(signal.SIGTERM, {handler})")
        done = play(tmp_path, f"{setup}\nterminate()\nprint('went on')", **RANK)
        assert (done.returncode, done.stdout) == (0, "1\nwent on\n")
        assert os.listdir(tmp_path) == ["script.py"]

    def test_an_ignored_signal_stays_ignored_also_in_children(self, tmp_path, order):
        setup = order.format("signal.signal(signal.SIGTERM, signal.SIG_IGN)")
        done = play(tmp_path, f"{setup}\nterminate()\nos.system('kill $$; echo alive')", **RANK)
        assert (done.returncode, done.stdout, done.stderr) == (0, "alive\n", "")

    def test_faulthandler_prints_once(self, tmp_path, order):
        done = play(tmp_path, order.format("faulthandler.enable()") + "\nos.abort()")
        assert done.returncode == -signal.SIGABRT
        assert done.stderr.count("Fatal Python error: Aborted") == 1
        assert kinds(tmp_path) == ["crash"]


def test_a_runtime_that_handles_bad_accesses_keeps_them(tmp_path):
    source = "libc.signal(11, libc.getpid); watch(); libc.kill(os.getpid(), 11)"
    assert (play(tmp_path, source).returncode, jobs.reports(tmp_path)) == (0, [])


def test_a_handler_that_was_set_and_taken_back_costs_no_report(tmp_path):
    source = "watch()\nsignal.signal(15, signal.signal(15, print))\nterminate()"
    assert play(tmp_path, source, **RANK).returncode == -signal.SIGTERM
    assert kinds(tmp_path) == ["terminated"]


def test_unwatch_gives_the_signals_back(tmp_path):
    source = """
        caught = lambda: [line for line in open("/proc/self/status") if "SigCgt" in line]
        cudadbg.watch()
        before = caught()
        watch()
        assert caught() != before
        cudadbg.unwatch()
        assert caught() == before
        os.abort()
    """
    assert play(tmp_path, source).returncode == -signal.SIGABRT
    assert os.listdir(tmp_path) == ["script.py"]


def test_a_forked_child_reports_as_itself_and_no_thread_is_added(tmp_path):
    source = """
        cudadbg.watch()
        threads = len(os.listdir("/proc/self/task"))
        watch()
        assert len(os.listdir("/proc/self/task")) == threads
        if not (child := os.fork()):
            os.abort()
        print(child, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    done = play(tmp_path, source)
    [report] = jobs.reports(tmp_path)
    assert done.stdout == f"{report['pid']} {-signal.SIGABRT}\n"
    assert report["worker"]


def test_a_full_disk_leaves_no_part_of_a_file(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)); watch()\n"
    for ending, status in [("os.abort()", -signal.SIGABRT), ("1 / 0", 1)]:
        done = play(tmp_path, limit + ending)
        assert done.returncode == status
        assert "could not write a report" in done.stderr
        assert os.listdir(tmp_path / jobs.FOLDER) == []


CHECK = "cudadbg.check_targets([10], 10)"
BLOCK = f"with watch(): {CHECK}"
PEER = "RuntimeError('[gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:1')"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (f"watch()\ntry: {CHECK}\nexcept ValueError: pass", []),
        (f"try:\n {BLOCK}\nexcept ValueError: pass\nraise cudadbg.CheckError('unwatched')", []),
        ("watch(); sys.exit(3)", []),
        ("watch(); threading.Thread(target=lambda: 1 / 0).start()", []),
        (f"watch(); {CHECK}", ["check"]),
        (BLOCK, ["check"]),
        (f"watch(); sys.excepthook = print; {CHECK}", ["check"]),
        (f"watch(); raise {PEER}", ["peer"]),
        (f"watch()\ntry: 1 / 0\nfinally: raise {PEER}", ["error"]),
        ("watch(); raise RuntimeError('the download timed out')", ["error"]),
    ],
)
def test_which_errors_are_failures(tmp_path, source, expected):
    play(tmp_path, source)
    assert kinds(tmp_path) == expected


def test_a_bad_folder_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="file is not a folder"):
        cudadbg.watch(report_dir=tmp_path / "file" / "reports")
    with pytest.raises(TypeError, match="report_dir must be a folder's path"):
        cudadbg.watch(report_dir=True)
    with pytest.raises(ValueError, match="report_dir must be a folder's path"):
        cudadbg.watch(report_dir="")


def _end_on_the_gpu(folder, gpu, ending):
    import torch

    cudadbg.watch(report_dir=folder / jobs.FOLDER)
    torch.ones(1, device="cuda")
    if gpu == "dead":
        faults.arm("bad_store")
        (folder / "line").write_text(str(next_line()))
        faults.extension().launch(b"bad_store", None)
        ctypes.CDLL("libcuda.so.1").cuCtxSynchronize()
    elif gpu == "stuck":
        import cudasim

        cudasim.block_calls()
    libc = ctypes.PyDLL(None) if ending == "abort, GIL held" else ctypes.CDLL(None)
    if ending == "terminate":
        libc.kill(os.getpid(), signal.SIGTERM)
    elif ending == "exit":
        sys.exit(0)
    libc.prctl(15, b"pt_nccl_watchdg")  # PR_SET_NAME, which a new thread inherits
    sys.setswitchinterval(100)
    libc.pthread_create(ctypes.byref(ctypes.c_void_p()), None, libc.abort, None)
    libc.sleep(100)


def end_on_the_gpu(folder, gpu, ending):
    """From a test's own process, which has PyTorch loaded and has not started CUDA."""
    faults.extension_path()
    cudadbg.watch(report_dir=folder / jobs.FOLDER)
    fork = multiprocessing.get_context("fork")
    process = fork.Process(target=_end_on_the_gpu, args=(folder, gpu, ending))
    process.start()
    process.join(60)
    process.kill()
    return process.exitcode


@pytest.mark.gpu
@pytest.mark.child
@pytest.mark.parametrize(
    ("ending", "status", "from_python"),
    [
        ("abort", -signal.SIGABRT, True),
        ("abort, GIL held", -signal.SIGABRT, False),
        ("terminate", -signal.SIGTERM, True),
        ("exit", 0, True),
    ],
)
@pytest.mark.pytorch
def test_a_fault_that_python_never_saw_is_named(tmp_path, ending, status, from_python):
    assert end_on_the_gpu(tmp_path, "dead", ending) == status
    assert set(kinds(tmp_path)) == {"fault"}
    assert ("DeviceFault" in json.dumps(jobs.reports(tmp_path))) == from_python
    headline, rest = jobs.summary(tmp_path).split("\n", 1)
    assert f"most likely at {__file__}:{(tmp_path / 'line').read_text()}," in headline
    assert "bad_store" in rest


@pytest.mark.gpu
@pytest.mark.child
@pytest.mark.pytorch
def test_a_watchdog_that_aborts_beside_a_live_gpu_only_waited(tmp_path):
    assert end_on_the_gpu(tmp_path, "alive", "abort") == -signal.SIGABRT
    assert jobs.reports(tmp_path)[0]["gpu"] == "alive"
    text = jobs.summary(tmp_path)
    assert text.startswith("No process reported a failure of its own.")
    assert "aborted by NCCL's watchdog" in text


def _leave_a_failure_uncollected():
    import torch

    cudadbg.safe_targets(torch.tensor([10], device="cuda"), 10)


@pytest.mark.gpu
@pytest.mark.child
@pytest.mark.pytorch
def test_a_deferred_failure_that_nobody_collected_is_reported(tmp_path):
    cudadbg.watch(report_dir=tmp_path / jobs.FOLDER)
    process = multiprocessing.get_context("fork").Process(target=_leave_a_failure_uncollected)
    process.start()
    process.join()
    [report] = jobs.reports(tmp_path)
    assert (process.exitcode, report["kind"]) == (1, "check")
    assert report["place"]["function"] == "_leave_a_failure_uncollected"


@pytest.mark.simulator
@pytest.mark.child
@pytest.mark.pytorch
def test_a_stuck_driver_does_not_keep_the_process_alive(tmp_path):
    assert end_on_the_gpu(tmp_path, "stuck", "abort") == -signal.SIGABRT
    [report] = jobs.reports(tmp_path)
    assert (report["kind"], report["gpu"]) == ("crash", "unknown")


def _exit_at_once_after_a_fault():
    import torch

    table, index = torch.ones(4, device="cuda"), torch.tensor([9], device="cuda")
    try:
        table[cudadbg.check_indices(index, 4, defer=True)].item()
    finally:
        os._exit(1)


@pytest.mark.gpu
@pytest.mark.child
@pytest.mark.pytorch
def test_an_immediate_exit_reports_the_fault_and_not_only_its_check(tmp_path):
    cudadbg.watch(checks=False, report_dir=tmp_path / jobs.FOLDER)
    process = multiprocessing.get_context("fork").Process(target=_exit_at_once_after_a_fault)
    process.start()
    process.join()
    assert kinds(tmp_path) == ["fault"]


@pytest.mark.gpu
@pytest.mark.child
@pytest.mark.pytorch
def test_a_fault_from_before_there_was_a_folder_is_reported(tmp_path):
    faults.launch()
    with pytest.raises(cudadbg.DeviceFault):
        cudadbg.ensure_healthy()
    with pytest.raises(cudadbg.DeviceFault), cudadbg.watch(report_dir=tmp_path / jobs.FOLDER):
        pass
    assert kinds(tmp_path) == ["fault"]


@pytest.mark.parametrize(("age", "left"), [(0, 2), (3600, 1)])
def test_a_rank_that_handled_sigterm_keeps_its_report_if_another_has_just_failed(
    tmp_path, age, left
):
    source = f"""
        watch(); signal.signal(signal.SIGTERM, print); terminate()
        open("cudadbg-reports/other.json", "w").close()
        os.utime("cudadbg-reports/other.json", (time.time() - {age},) * 2)
    """
    assert play(tmp_path, source, **RANK).returncode == 0
    assert len(os.listdir(tmp_path / jobs.FOLDER)) == left
