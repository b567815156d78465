"""Python's report of a fault and the signal handler's name the same line, just as surely.

An abort that leaves the GIL free makes one process write both. Nothing here needs PyTorch.
"""

import os
import signal
import textwrap

import pytest

from support import children, faults, jobs

pytestmark = [pytest.mark.sanitized, pytest.mark.every_python]

SCRIPT = """\
import ctypes, cudadbg
from support import SIMULATED, faults
if SIMULATED:
    import cudasim
    cudasim.configure(early_faults=False)
launch = faults.extension().launch
cudadbg.watch(report_dir="cudadbg-reports", sync={sync})
launch(b"harmless", None)
faults.arm("bad_store")
{body}
ctypes.CDLL("libcuda.so.1").cuCtxSynchronize()
ctypes.CDLL(None).abort()
"""
GUILTY = 'launch(b"bad_store", None)'
THEN_ANOTHER = f'{GUILTY}\nlaunch(b"harmless", None)'


def both(folder, body, sync=False, **environment):
    """Gives the certainty and the summary of each report: the signal handler's, then Python's."""
    faults.extension_path()
    source = SCRIPT.format(sync=sync, body=textwrap.dedent(body))
    done = children.script(folder, source, env={**os.environ, **environment})
    assert done.returncode == -signal.SIGABRT, done.stderr
    by_signal, by_python = reports = jobs.reports(folder)
    assert "signal" in by_signal and "DeviceFault" in by_python["message"]
    assert len({(each["device"], each["code"]) for each in reports}) == 1
    paths = sorted((folder / jobs.FOLDER).iterdir())
    summaries = [jobs.command("report", path, cwd=folder).stdout for path in paths]
    return [each["certainty"] for each in reports], summaries


def headlines(summaries):
    return [summary.partition(" failed")[2].partition("\n")[0] for summary in summaries]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("settings", "certainty", "lead"),
    [
        ({}, "likely", "most likely at"),
        ({"CUDA_LAUNCH_BLOCKING": "1"}, "likely", "most likely at"),
        ({"sync": True}, "exact", "at"),
    ],
    ids=["plain", "launch blocking", "sync"],
)
def test_one_fault_gets_one_line(tmp_path, settings, certainty, lead):
    certainties, summaries = both(tmp_path, THEN_ANOTHER, **settings)
    line = jobs.line_of(tmp_path, GUILTY, "script.py")
    assert headlines(summaries) == [f", {lead} {line}, `{GUILTY}`"] * 2
    assert certainties == [certainty] * 2


@pytest.mark.simulator
def test_with_no_markers_both_list_every_launch_since_the_last_wait(tmp_path):
    refuse = "cudasim.configure(stream_writes=False); cudasim.fail_call('cuModuleLoadData', 801)"
    body = f'{refuse}\nlaunch(b"harmless", None)\n{THEN_ANOTHER}'
    certainties, summaries = both(tmp_path, body)
    assert (certainties, headlines(summaries)) == (["window"] * 2, [""] * 2)
    assert all("bad_store" in summary for summary in summaries)


@pytest.mark.simulator
def test_neither_blames_another_launch_for_one_that_has_left_the_ring(tmp_path):
    body = f"""
        side, non_blocking = ctypes.c_void_p(), 1
        ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(side), non_blocking)
        {GUILTY}
        for _ in range(17_000):
            launch(b"harmless", side)
    """
    certainties, summaries = both(tmp_path, body)
    assert (certainties, headlines(summaries)) == (["window"] * 2, [""] * 2)
    assert all("harmless" not in summary for summary in summaries)


@pytest.mark.simulator
def test_neither_blames_a_line_for_a_hardware_error(tmp_path):
    body = 'cudasim.fault_on("harmless", code=214)\nlaunch(b"harmless", None)'
    _, summaries = both(tmp_path, body)
    assert headlines(summaries) == [""] * 2
    assert all("a hardware error, not a bug in your code" in summary for summary in summaries)
