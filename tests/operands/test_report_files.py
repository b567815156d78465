"""`cudadbg report` names a bad pointer, however the process ended."""

import os

import pytest

import cudadbg
from cudadbg._reports import reader, summary
from support import forks

torch = pytest.importorskip("torch")

from support import pointer_kernels  # noqa: E402

pytestmark = [pytest.mark.simulator, pytest.mark.child, pytest.mark.slow]


def program(aborts):
    cudadbg.watch(checks=False, report_dir="reports")
    pointer_kernels.load()(torch.ones(4, device="cuda"), torch.ones(4))
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        if aborts:
            os.abort()
        raise


@pytest.mark.parametrize("aborts", [False, True])
def test_a_pointer_to_the_host(aborts, tmp_path):
    assert forks.run(tmp_path, program, aborts)[0] != 0
    reports, problems = reader.read_all(str(tmp_path / "reports"))
    assert not problems and bool(reports[0].launches) == aborts
    text = summary.summary(reports)
    assert "argument 3 points to host memory" in text and "The usual causes" not in text
