"""The changes that cudadbg makes to other modules, and the order of its steps at exit."""

import contextlib
import io
import pkgutil
import sys
import threading

import pytest

import cudadbg
from cudadbg._errors import latest
from cudadbg._faults import investigate
from cudadbg._process import patches
from support import ROOT, children, faults, jobs, versions

child = pytest.mark.child


def installed():
    return {patch.target for patch in patches.ALL if patch.is_installed}


def test_the_manual_lists_every_patch():
    page = (ROOT / "docs" / "internals" / "patches.md").read_text()
    rows = [f"| `{p.target}` | {p.lifetime} | To {p.purpose} |" for p in patches.ALL]
    assert [line for line in page.splitlines() if line.startswith("| `")] == rows


@child
def test_every_target_exists():
    for patch in patches.ALL:
        if patch is patches.FIND_KERNEL and not versions.HAS_GUARDS:
            continue
        if patch is patches.COMPILE_GRAPH and versions.torch_is_before((2, 10)):
            continue
        pytest.importorskip(patch.target.partition(":")[0])
        # Each shell, and each iterator, makes this attribute for itself.
        target = patch.target.removesuffix(".events").removesuffix("._collate_fn")
        assert pkgutil.resolve_name(target), patch.target


@child
def test_unwatch_leaves_only_what_is_there_for_good(tmp_path):
    import multiprocessing.process

    start = multiprocessing.process.BaseProcess._bootstrap
    assert installed() == set()
    cudadbg.watch(report_dir=tmp_path)
    assert {patches.CHILD_START.target, patches.BACKWARD.target} <= installed()
    cudadbg.unwatch()
    assert {patch.lifetime for patch in patches.ALL if patch.is_installed} <= {"for good"}
    assert multiprocessing.process.BaseProcess._bootstrap is start


@child
def test_a_target_that_has_gone_is_announced_once():
    import torch

    del torch.autograd._engine_run_backward
    with contextlib.redirect_stderr(io.StringIO()) as said:
        for _ in range(2):
            with cudadbg.watch(checks=False):
                pass
    [line] = said.getvalue().splitlines()
    assert line.startswith("cudadbg: cannot tie a launch to its backward() call, as torch.autograd")


@child
def test_a_patch_that_someone_has_wrapped_stays_in_their_chain_once():
    cudadbg.watch(checks=False)
    ours = sys.excepthook
    theirs = sys.excepthook = lambda *details: ours(*details)
    cudadbg.unwatch()
    cudadbg.watch(checks=False)
    assert sys.excepthook is theirs


@child
def test_a_patch_that_someone_has_thrown_away_is_made_again():
    cudadbg.watch(checks=False)
    theirs = sys.excepthook = lambda *details: None
    cudadbg.watch(checks=False)
    assert sys.excepthook.__wrapped__ is theirs
    sys.excepthook = sys.__excepthook__  # they leave, and put back what they had found long ago
    cudadbg.unwatch()
    assert sys.excepthook is sys.__excepthook__ and not patches.MAIN_EXCEPTHOOK.is_installed


@child
def test_a_patch_that_someone_has_put_back_is_not_made_twice():
    cudadbg.watch(checks=False)
    ours = sys.excepthook
    cudadbg.unwatch()
    sys.excepthook = ours
    cudadbg.watch(checks=False)
    assert sys.excepthook is ours
    cudadbg.unwatch()
    assert sys.excepthook is sys.__excepthook__


@child
def test_a_wrapper_passes_on_exactly_what_it_was_given(tmp_path):
    from torch.distributed import distributed_c10d

    def echo(*args, **kwargs):
        return args, kwargs

    places = [
        (sys, "excepthook"),
        (threading, "excepthook"),
        (distributed_c10d, "_update_default_pg"),
    ]
    for place in places:
        setattr(*place, echo)
    cudadbg.watch(report_dir=tmp_path)
    calls = [((), {"pg": 1, "original": 2}), ((None, None, None), {}), ((1, KeyError(), 3, 4), {})]
    for hook in (getattr(*place) for place in places):
        assert hook is not echo and hook.__name__ == "echo"
        assert [hook(*args, **kwargs) for args, kwargs in calls] == calls


@child
def test_a_child_keeps_the_run_that_it_was_given(tmp_path):
    import multiprocessing

    cudadbg.watch(report_dir=tmp_path)
    process = multiprocessing.get_context("fork").Process()
    run = process.run = lambda: sys.exit(7 if process.run is run else 1)
    process.start()
    process.join()
    assert process.exitcode == 7


@pytest.mark.every_python
def test_the_ways_out_look_and_refuse_as_before(tmp_path):
    source = """
        import inspect, os, pickle, cudadbg

        def state():
            for way in (os._exit, os.execv, os.execve):
                yield id(way), inspect.signature(way), pickle.dumps(way), way in os.supports_fd
                try:
                    way("a", b=1)
                except TypeError as error:
                    yield str(error), error.__traceback__.tb_next

        before = list(state())
        cudadbg.watch()
        assert list(state()) == before and len(before) == 6
        os._exit(status=7)
    """
    done = children.script(tmp_path, source)
    assert (done.returncode, done.stderr) == (7, "")


@child
def test_a_shell_that_has_dropped_our_callback_harms_nothing():
    shell = pytest.importorskip("IPython").InteractiveShell.instance()
    callbacks = shell.events.callbacks["post_run_cell"]
    for _ in range(2):
        cudadbg.watch(checks=False)
        assert [each.__name__ for each in callbacks].count("_after_cell") == 1
        callbacks.clear()
    cudadbg.unwatch()


@pytest.mark.gpu
@child
def test_a_fault_is_investigated_once_and_announced_once(tmp_path):
    import torch

    investigations, announced, original = [], [], investigate._investigate
    investigate._investigate = lambda *given: investigations.append(1) or original(*given)
    latest.fault_listeners.append(announced.append)
    cudadbg.watch(report_dir=tmp_path / jobs.FOLDER)
    faults.launch()
    with pytest.raises(RuntimeError) as caught:
        torch.cuda.synchronize()
    with contextlib.redirect_stderr(io.StringIO()):
        sys.excepthook(caught.type, caught.value, caught.tb)
    [path] = (tmp_path / jobs.FOLDER).iterdir()
    path.unlink()
    for again in (cudadbg.ensure_healthy, cudadbg.flush):
        with pytest.raises(cudadbg.DeviceFault):
            again()
    assert cudadbg.last_error().origin == announced[0].origin
    assert (len(investigations), len(announced), jobs.reports(tmp_path)) == (1, 1, [])


def test_the_steps_at_exit_keep_their_order_and_outlast_one_that_fails(tmp_path):
    source = """
        from cudadbg._process.lifecycle import ExitStep, at_exit
        at_exit(ExitStep.STOP_DEFERRING, lambda: print("first"))
        at_exit(ExitStep.UNCOLLECTED_CHECKS, lambda: 1 / 0)
        at_exit(ExitStep.REPORTS, lambda: print("last"))
    """
    done = children.script(tmp_path, source)
    assert done.stdout == "first\nlast\n" and "ZeroDivisionError" in done.stderr
