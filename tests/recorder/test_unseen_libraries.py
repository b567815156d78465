"""Reports beside a library that holds NVIDIA's static runtime.

On the simulator that runtime looks the driver up and then gives up, so its fault is queued for it.
"""

import ctypes
import sys

import pytest

import cudadbg
from cudadbg._recorder import unseen
from support import SIMULATED, faults, versions

torch = pytest.importorskip("torch")

from support.recording import body_line, fault_in, lines, ones  # noqa: E402

pytestmark = [pytest.mark.gpu, pytest.mark.child]


def load_static_library():
    """Gives its launch function, and what a report says of it."""
    path = faults.extension_path("static")
    return ctypes.CDLL(path).launch, f"{path.name} has also used the GPU"


def bad_fill():
    x, bad = ones(), torch.tensor([9], device="cuda")

    def run():
        x * 2
        x.index_fill_(0, bad, 0)
        x + 1

    return run


@pytest.mark.parametrize("used_before", [False, True], ids=["watch first", "use first"])
def test_a_launch_that_had_started_keeps_its_line(used_before):
    run = bad_fill()
    if not used_before:
        cudadbg.watch(checks=False)
    launch, named = load_static_library()
    assert unseen.at_work() == ()
    launch(b"harmless", None)
    fault = fault_in(run)
    assert named in str(fault) and body_line(run, 2) in lines(fault.candidates)
    if SIMULATED:
        assert (fault.certainty, fault.origin.lineno) == ("likely", body_line(run, 2))
        assert "one on another stream may be it" in str(fault)


def test_a_launch_that_never_started_is_not_blamed():
    (launch, named), x = load_static_library(), ones()
    launch(b"harmless", None)

    def run():
        x * 2
        launch(b"bad_store", None)
        if SIMULATED:
            import cudasim

            cudasim.fault_on("bad_store")
            cudasim.hidden_launch("bad_store")
        x + 1

    fault = fault_in(run)
    assert (fault.certainty, fault.origin) == ("window", None) and named in str(fault)
    assert "No recorded launch was running" in str(fault)
    assert lines(fault.candidates) == [body_line(run)]


def test_a_launch_from_before_the_library_was_noticed_is_only_a_candidate():
    cudadbg.watch(checks=False)
    run, x = bad_fill(), ones()
    launch, named = load_static_library()
    for _ in range(70):  # the next search is at the 128th
        x + 1
    launch(b"harmless", None)
    fault = fault_in(run)
    assert (fault.certainty, fault.origin) == ("window", None) and named in str(fault)
    assert body_line(run, 2) in lines(fault.candidates) and "ost likely" not in str(fault)


def test_pytorch_alone_leaves_no_library_unseen():
    cudadbg.watch()
    model = torch.nn.Sequential(torch.nn.Conv1d(1, 2, 1), torch.nn.Linear(4, 2)).cuda()
    model(ones(2, 1, 4)).sum().backward()
    torch.optim.AdamW(model.parameters()).step()
    assert unseen.at_work() == ()


@versions.needs_cuda_core
def test_an_unseen_extension_has_the_name_that_it_is_imported_by():
    from cuda.bindings import runtime

    runtime.cudaGetDeviceCount()
    [name] = unseen.at_work()
    assert name.startswith("cuda.bindings.") and name in sys.modules
