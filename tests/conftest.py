"""One suite for the simulator and for hardware.

Markers: `gpu` needs either; `simulator` needs the simulator's controls; `real_gpu(reason)` needs
hardware; `child` runs the test in its own process, where it may kill the context. A test marked
`child(unless_simulated=True)` saves that process on the simulator, and must revive the GPU itself.
"""

import functools
import os
import subprocess
import sys

import pytest

import support
from support import children

# A guard that fails by a bug of ours only tells a user so. In a test it raises.
os.environ["CUDADBG_BUGS_ARE_FATAL"] = "1"


@functools.cache
def _has_gpu():
    # tools/hardware knows already, and asking takes each worker seconds.
    if support.SIMULATED or os.environ.get("CUDADBG_HAS_GPU"):
        return True
    code = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


@pytest.fixture
def late_faults(monkeypatch):
    """For a test of what is queued behind a fault, which --early-faults would refuse. It does not
    reach the process of a `child` test."""
    import cudasim

    monkeypatch.setenv("CUDASIM_EARLY_FAULTS", "0")
    with cudasim.configure(early_faults=False):
        yield


def pytest_configure():
    if os.environ.get("CUDADBG_REQUIRE_SIMULATOR") and not support.SIMULATED:
        raise pytest.UsageError("the simulator's tests would be skipped: use tests/sim/run.py")


def pytest_report_header():
    return f"GPU: {'simulated' if support.SIMULATED else 'real' if _has_gpu() else 'none'}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("simulator") and not support.SIMULATED:
        pytest.skip("needs the simulator: python tests/sim/run.py -m pytest")
    if (marker := item.get_closest_marker("real_gpu")) and (support.SIMULATED or not _has_gpu()):
        pytest.skip(f"needs a real GPU: {marker.args[0]}")
    if item.get_closest_marker("gpu") and not _has_gpu():
        pytest.skip("needs a GPU, or the simulator: python tests/sim/run.py -m pytest")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    needs_gpu = item.get_closest_marker("gpu") or item.get_closest_marker("simulator")
    if report.skipped and needs_gpu and os.environ.get("CUDADBG_REQUIRE_SIMULATOR"):
        report.outcome = "failed"
        report.longrepr = f"a simulator test was skipped: {report.longrepr}"
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("child")
    if not marker or (support.SIMULATED and marker.kwargs.get("unless_simulated")):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    children.call(pyfuncitem.obj, **arguments)
    return True
