"""Deferred checks at the end of a block or a cell, and under tracers."""

import contextlib
import io

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import cudadbg

pytestmark = [pytest.mark.gpu, pytest.mark.child]


def test_an_error_that_a_substitute_caused_gives_way_to_the_check():
    def batch(label):
        with cudadbg.watch():
            safe = cudadbg.safe_targets(torch.tensor([label], device="cuda"), 3)
            assert safe.item() >= 0

    with pytest.raises(cudadbg.CheckError, match="= 3") as caught:
        batch(3)
    assert isinstance(caught.value.__cause__, AssertionError)
    batch(2)


def test_a_cell_shows_its_own_deferred_failure():
    shell = pytest.importorskip("IPython").InteractiveShell.instance()
    shell.user_ns.update(cudadbg=cudadbg, y=torch.tensor([3], device="cuda"))
    shell.run_cell("cudadbg.watch();")
    shown = []
    for classes in (3, 4):
        with contextlib.redirect_stderr(io.StringIO()) as printed:
            assert shell.run_cell(f"safe = cudadbg.safe_targets(y, {classes})").success
        shown.append(printed.getvalue())
    assert "y[0] = 3, but" in shown[0] and shown[1] == ""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", ["jit", "make_fx"])
def test_a_traced_safe_copy_holds_the_input(tracer):
    def function(i):
        return cudadbg.safe_indices(i, 5)

    i = torch.tensor([1, 2], device="cuda")
    traced = torch.jit.trace(function, i) if tracer == "jit" else make_fx(function)(i)
    assert traced(i + 2).tolist() == [3, 4]
