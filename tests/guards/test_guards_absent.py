"""watch() on a PyTorch that is too old for the guards. A newer one is made to look so."""

import contextlib
import io

import pytest

import cudadbg
import support

torch = pytest.importorskip("torch")

from support.guard_cases import ramp, t  # noqa: E402


@pytest.mark.gpu
@pytest.mark.child
def test_an_old_pytorch_is_told_of_once_and_still_recorded():
    vars(torch.library).pop("get_kernel", None)
    with contextlib.redirect_stderr(io.StringIO()) as said:
        cudadbg.watch()
        cudadbg.watch(defer=True)
    assert said.getvalue().count("the guards need PyTorch 2.9 or later") == 1
    x, ids = ramp(4), t([4])
    with pytest.raises(cudadbg.DeviceFault) as caught, cudadbg.watch(sync=True):
        line = support.next_line()
        x.take(ids)
    assert caught.value.origin.lineno == line
